"""The suite of what a call costs the host: each eager call, and the first in a process."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

from torch.nn import functional

from normfuse import add_rms_norm, rms_norm
from normfuse.cli.bench.timing import OURS, Case, Context, Step, time_on_host
from normfuse.runtime import devices

FIRST_CALL = """
import sys, time, torch, normfuse
x, residual, weight = torch.randn(3, 4096, dtype=torch.bfloat16, device=sys.argv[1])
x.sum().item()
start = time.perf_counter()
normfuse.add_rms_norm(x, residual, weight)
normfuse.runtime.devices.synchronize(x.device)
print((time.perf_counter() - start) * 1e6)
"""


def _first_call(context: Context, prelude: str) -> float:
    command = [sys.executable, "-c", prelude + FIRST_CALL, str(context.device)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def host(context: Context) -> Iterator[Case]:
    x, r, w = context.random(1, 4096), context.random(1, 4096), context.random(4096)

    def case(label: str, ours: Step, name: str, other: Step) -> Case:
        # Batches are short enough never to fill the launch queue. The two take turns, and each
        # keeps its best, since a host's speed drifts.
        measure = partial(time_on_host, calls=500, between=partial(devices.synchronize, x.device))
        turns: list[tuple[str, Callable[[], float]]] = [
            (OURS, partial(measure, ours)),
            (name, partial(measure, other)),
        ]
        return Case(label, label, turns * (5 if context.on_gpu else 1))

    def torch_norm() -> object:
        return functional.rms_norm(x, (4096,), w, 1e-6)

    yield case(
        "add_rms_norm in place",
        lambda: add_rms_norm(x, r, w, out=x, residual_out=r),
        "Tensor.add_",
        lambda: x.add_(r),
    )
    yield case("rms_norm, allocating", lambda: rms_norm(x, w), "F.rms_norm", torch_norm)
    yield case("add_rms_norm, allocating", lambda: add_rms_norm(x, r, w), "F.rms_norm", torch_norm)
    for label, prelude in ("first call", ""), ("first call, tvm_ffi imported", "import tvm_ffi"):
        yield Case(label, label, [(OURS, partial(_first_call, context, prelude))])


SUITES = {"host": host}
