"""Every native collective kernel, in every dtype that it is compiled for, against the oracle."""

from typing import NamedTuple

import pytest
import torch

from collective_cases import Case
from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.spec.natives import NATIVE_KERNELS
from oracle import DTYPES, HALVES
from ranks import ALGORITHMS

pytestmark = pytest.mark.quick

PUSH, PULL = ALGORITHMS["few rows"], ALGORITHMS["many rows"]
# A one-shot kernel needs an SM for each row, and 8 ranks get 2 each of the simulator's 16.
ROWS = 2
# Neither fills its last warp. The first takes block scales.
ALIGNED, UNALIGNED = 384, 333


class Calls(NamedTuple):
    """Calls that take one kernel, on the simulator and on any GPU."""

    kind: str
    ranks: list[int]
    dtypes: list[torch.dtype]
    push_limit: int = PUSH
    width: int = ALIGNED


CASES = {
    # FP8 rules out the common kernels, and a ninth rank the one-shot ones.
    "push": Calls("fp8 norm", [9], DTYPES),
    "pull": Calls("fp8 norm", [3], DTYPES, PULL),
    "push_unaligned": Calls("norm", [3], DTYPES, PUSH, UNALIGNED),
    "pull_unaligned": Calls("norm", [3], DTYPES, PULL, UNALIGNED),
    "push_fused": Calls("experts", [9], HALVES),
    "pull_fused": Calls("sandwich", [3], HALVES, PULL),
    "push_common": Calls("scattered norm", [3], HALVES),
    "pull_common": Calls("norm", [3], HALVES, PULL),
    # Each at the fewest and the most ranks that it serves.
    "one_shot_plain_2": Calls("all_reduce", [2], HALVES),
    "one_shot_plain_4": Calls("all_reduce", [3, 4], HALVES),
    "one_shot_plain_8": Calls("all_reduce", [5, 8], HALVES),
    "one_shot_add_2": Calls("norm", [2], HALVES),
    "one_shot_add_4": Calls("norm", [3, 4], HALVES),
    "one_shot_add_8": Calls("norm", [5, 8], HALVES),
    "one_shot_sandwich_2": Calls("sandwich", [2], HALVES),
    "one_shot_sandwich_4": Calls("sandwich", [3, 4], HALVES),
    "one_shot_sandwich_8": Calls("sandwich", [5, 8], HALVES),
    "one_shot_experts_2": Calls("experts", [2], HALVES),
    "one_shot_experts_4": Calls("experts", [3, 4], HALVES),
    "one_shot_experts_8": Calls("experts", [5, 8], HALVES),
    "one_shot_fused_2": Calls("fp8 sandwich", [2], HALVES),
    "one_shot_fused_4": Calls("fp8 sandwich", [3, 4], HALVES),
    "one_shot_fused_8": Calls("fp8 sandwich", [5, 8], HALVES),
    "one_shot_any_2": Calls("fp8 norm", [2], HALVES),
    "one_shot_any_4": Calls("fp8 norm", [3, 4], HALVES),
    "one_shot_any_8": Calls("fp8 norm", [5, 8], HALVES),
}


def symbol(name, dtype):
    formats = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}
    return f"normfuse_{name}_{formats[dtype]}"


@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize(
    ("name", "n", "dtype"),
    [(name, n, dtype) for name, c in CASES.items() for n in c.ranks for dtype in c.dtypes],
    ids=str,
)
def test_a_kernel_gives_the_right_bits(request, make_ranks, name, n, dtype):
    kind, _, _, push_limit, width = CASES[name]
    ranks = make_ranks(n, max_tokens=ROWS, hidden=width, dtype=dtype, push_limit=push_limit)
    case = Case(kind, n, ROWS, width, ranks.device, dtype=dtype)
    launches = [] if ranks.on_gpu else request.getfixturevalue("simulator").launches
    launches.clear()  # the case has run local norms

    ranks.run(case)
    ranks.check()
    case.verify()
    if not ranks.on_gpu:
        assert [launch.name for launch in launches] == [symbol(name, dtype)] * n


def test_the_cases_cover_the_table():
    table = {k.name: k.dtypes for k in NATIVE_KERNELS if k.module == "collectives"}
    assert {name: tuple(map(DTYPE_NAMES.get, c.dtypes)) for name, c in CASES.items()} == table
