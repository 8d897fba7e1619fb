"""What every check is given: the device, the sizes to try on it, and the other processes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.cli.check.world import NotRun, World
from normfuse.runtime import backends, devices
from normfuse.runtime.expect import FLOATS


class NotApplicable(Exception):
    """No install of normfuse has what the check covers on this kind of GPU."""


class Sizes(NamedTuple):
    dtypes: Sequence[torch.dtype] = FLOATS
    # Each tile of the backward pass, the usual hidden sizes, and rows that loop or are unaligned.
    widths: Sequence[int] = (
        128,
        256,
        512,
        1024,
        2048,
        3072,
        4096,
        6144,
        7168,
        9216,
        20480,
        111,
        2305,
    )
    # Between them, every band of the rules that choose a kernel.
    rows_per_sm: Sequence[float] = 1 / 8, 1 / 4, 1 / 2, 1, 3 / 2, 4, 16, 33
    distinct_rows: int = 61
    variant_step: int = 1  # 1 checks every Triton kernel of the forward pass
    collective_shapes: Sequence[tuple[int, int]] = (1, 4096), (7, 111), (3, 7168), (37, 1024)
    local_ranks: Sequence[int] = 2, 4, 8
    soak_programs: tuple[int, int] = 4, 32  # how many, and the calls in each
    heads: int = 11  # that rotate: three tokens of them fill more than a block


# On the jit backend each kernel takes a second or more to compile.
SIZES = {
    "aot": Sizes(),
    "jit": Sizes([torch.bfloat16], [4096, 111], [1, 33], 61, 23, [(7, 1024)], [2]),
    "torch": Sizes(),
}


class Machine:
    def __init__(self, device: torch.device, world: World, seconds: float) -> None:
        self.device, self.world, self.soak_seconds = device, world, seconds
        self.backend, self.reason, _ = backends.choose(device)
        self.sizes = SIZES[self.backend]
        target = devices.target_of(device)
        self.has_clusters = target is not None and target.clusters
        self.is_amd = target is not None and target.amd
        self.generator = torch.Generator()

    def random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Drawn on the CPU, so that every machine and rank checks the same numbers."""
        return torch.randn(shape, generator=self.generator).to(dtype).to(self.device)

    def expect_kernels(self) -> None:
        if self.backend == "torch":
            raise NotRun(self.reason)

    def row_counts(self, width: int) -> list[int]:
        """Up to 2^25 elements, which any GPU has room for."""
        sms = devices.sm_count(self.device)
        counts = {int(share * sms) for share in self.sizes.rows_per_sm}
        return sorted({max(2, min(rows, (1 << 25) // width)) for rows in counts})
