"""Every native collective kernel, in every dtype that it is compiled for, against the oracle."""

from typing import NamedTuple

import pytest
import torch

from collective_cases import Case
from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.spec.natives import NATIVE_KERNELS
from normfuse.testing import local_ranks
from oracle import DTYPES, HALVES
from ranks import ALGORITHMS, EVEN_SPLIT

pytestmark = pytest.mark.quick

PUSH, PULL = ALGORITHMS["few rows"], ALGORITHMS["many rows"]
# A direct kernel needs an SM for each row, and 8 ranks get 2 each of the simulator's 16.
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
    max_sms: int = EVEN_SPLIT


def sums(name, kind, **settings):
    """Each at the fewest and the most ranks that it serves."""
    ranks = {2: [2], 4: [3, 4], 8: [5, 8]}
    return {f"{name}_{n}": Calls(kind, ranks[n], HALVES, **settings) for n in ranks}


# A capped call has one cluster for each SM, so with one it streams its rows.
CASES = {
    # FP8 rules out the common kernels, and a ninth rank all but the Routers.
    "push": Calls("fp8 norm", [9], DTYPES),
    "pull": Calls("fp8 norm", [3], DTYPES, PULL),
    "push_unaligned": Calls("norm", [3], DTYPES, PUSH, UNALIGNED),
    "pull_unaligned": Calls("norm", [3], DTYPES, PULL, UNALIGNED),
    "pull_fused": Calls("sandwich", [3], HALVES, PULL),
    "push_common": Calls("sharded norm", [3], HALVES),
    "pull_common": Calls("norm", [3], HALVES, PULL),
    "gather_common": Calls("all_gather", [2, 8], HALVES),
    "gather_any": Calls("fp8 dual norm", [3], HALVES, width=512),
    **sums("direct_plain", "all_reduce"),
    **sums("direct_add", "norm"),
    **sums("direct_sandwich", "sandwich"),
    **sums("direct_experts", "experts"),
    **sums("direct_any", "fp8 norm"),
    **sums("direct_fused", "fp8 sandwich"),
    **sums("streaming_common", "norm", max_sms=1),
    "streaming_any_2": Calls("fp8 norm", [2], HALVES, max_sms=1),
    "streaming_any_8": Calls("fp8 norm", [3, 8], HALVES, max_sms=1),
    "streaming_fused_8": Calls("experts", [2, 8], HALVES, max_sms=1),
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
    kind, _, _, push_limit, width, max_sms = CASES[name]
    ranks = make_ranks(n, ROWS, width, dtype=dtype, push_limit=push_limit, max_sms=max_sms)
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


@pytest.mark.parametrize("op", ["reduce_scatter", "all_gather"])
def test_a_plain_call_on_a_shared_gpu_holds_its_dependents(simulator, use_backend, op):
    """It has no `hold_dependents`, and a dependent that fills the GPU would keep a peer out."""
    device, simulator.executes = use_backend("aot"), False
    comms = local_ranks(2, max_tokens=4, hidden=1024, device=device)
    getattr(comms[0], op)(torch.ones(2, 1024, dtype=torch.bfloat16))
    launch = simulator.launches[-1]
    assert "direct" in launch.name or "gather" in launch.name
    assert not launch.pdl
