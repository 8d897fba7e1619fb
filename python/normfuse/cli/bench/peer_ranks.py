"""The peers' fused all-reduces, on workspaces that let their ranks be streams on one GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from normfuse.cli.bench.peers import EPS, FLASHINFER, SGLANG, Peers

SGLANG_WIDTHS = (4096, 7168)

AllReduce = Callable[..., Any]  # (rank, x, residual, weight, out, residual_out)


class _FlashInfer:
    """Its table has each rank's two-shot buffer, then flags, then one-shot slots, then counters."""

    def __init__(
        self, function: Any, device: torch.device, n: int, size: int, *settings: int
    ) -> None:
        """`settings` are the function's last arguments, from `one_shot` on."""
        slot = n * size
        words_and_fills = (slot // 2, 0), (n * 256, 0), (3 * slot // 4, -(2**31))  # -0 is "empty"
        self._function, self._settings = function, settings
        # Kept here, since the tables hold only their addresses.
        self._memory = [
            torch.full((words,), fill, dtype=torch.int32, device=device)
            for words, fill in words_and_fills
            for _ in range(n)
        ]
        self._counters = torch.zeros(n, 32, dtype=torch.int32, device=device)
        self._counters[:, 3] = slot
        self._tables = [
            torch.tensor([t.data_ptr() for t in (*self._memory, counters)], device=device)
            for counters in self._counters
        ]

    def __call__(self, rank: int, *tensors: Tensor) -> None:
        self._function(self._tables[rank], rank, *tensors, EPS, *self._settings)


def _sglang(
    function: Any, device: torch.device, n: int, size: int, split: bool, pdl: bool
) -> AllReduce:
    slots = torch.zeros(n, 2 * n, size, dtype=torch.uint8, device=device)
    counters = torch.zeros(n, 16, dtype=torch.int64, device=device)  # a cache line each
    return lambda rank, *tensors: function(
        slots, counters[rank, :1], rank, *tensors, EPS, split, pdl
    )


def all_reduces(
    peers: Peers, device: torch.device, sms: int, n: int, rows: int, width: int
) -> Iterator[tuple[str, Callable[[], AllReduce]]]:
    """For each setting of each peer that is safe here, a function that makes a fresh workspace."""
    # Their blocks spin with no timeout, so every rank's must fit on the GPU at once. A row takes
    # one SM at most, and half are left spare because a cluster cannot start just anywhere.
    if n not in (2, 4, 8) or n * rows > min(64, sms // 2):
        return
    size, switch = rows * width * 2, (False, True)
    for function, pdl in product(peers.exported("flashinfer_allreduce"), switch):
        yield FLASHINFER, partial(_FlashInfer, function, device, n, size, True, pdl)
    if width in SGLANG_WIDTHS:
        # A split row is a block for each 1024 columns, and an SM's registers hold four of those.
        splits = switch if n * rows * (width // 1024) <= 4 * sms // 2 else (False,)
        for function, split, pdl in product(peers.exported("sglang_allreduce"), splits, switch):
            yield SGLANG, partial(_sglang, function, device, n, size, split, pdl)


def on_shares(
    peers: Peers, device: torch.device, sms: int, n: int, rows: int, width: int
) -> Iterator[tuple[str, Callable[[], AllReduce]]]:
    """The same for any count of rows: FlashInfer's one shot and two, each rank on its own SMs."""
    functions = peers.exported("flashinfer_allreduce_on_sms") if n in (2, 4, 8) else []
    # Its two-shot kernel needs a row for each rank, and past 512 in all its one-shot is far behind.
    shots = [one for one in (True, False) if (n * rows <= 512 if one else rows >= n)]
    for function, one_shot, pdl in product(functions, shots, (False, True)):
        size, settings = rows * width * 2, (one_shot, pdl, sms // n)
        yield FLASHINFER, partial(_FlashInfer, function, device, n, size, *settings)


def sglang_fusions(
    peers: Peers, name: str, device: torch.device, sms: int, n: int, rows: int, width: int
) -> Iterator[Callable[[], AllReduce]]:
    """The same for SGLang's all-reduce with a sandwich or with experts, which take more tensors."""
    # These may use all of an SM's registers for one block, so they get far more room.
    if n not in (2, 4, 8) or n * rows > sms // 4 or width not in SGLANG_WIDTHS:
        return
    splits = (False, True) if n * rows * (width // 1024) <= sms // 2 else (False,)
    for function, split, pdl in product(peers.exported(name), splits, (False, True)):
        yield partial(_sglang, function, device, n, rows * width * 2, split, pdl)
