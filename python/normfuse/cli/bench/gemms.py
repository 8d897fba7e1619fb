"""The suites of what a norm costs where a model calls it: between GEMMs with cold weights.

A layer is the call, a projection up and a projection down. The cost is the time of a CUDA graph of
layers less that of the same graph with no call, for each layer. It is below zero if the call speeds
up the GEMM after it by more than it takes.
"""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from normfuse.cli.bench import local, models, verify
from normfuse.cli.bench.peers import PEERS
from normfuse.cli.bench.timing import GEMMS, Case, Context, Step

LAYERS = 24  # their weights are many times the L2
TURNS = 21
ROWS = (1, 16, 64)
PROJECTIONS = {2048: 4096, 4096: 6144, 7168: 2304}  # any other width projects to itself


class Operation(NamedTuple):
    """Its contenders take x, the residual and then the weights."""

    contenders: Callable[[Context, int], models.Contenders]
    check: Callable[..., None]
    weights: int
    widths: Sequence[int]


ADD = Operation(local.add_contenders, verify.add, 1, tuple(PROJECTIONS))
SANDWICH = Operation(models.sandwich_contenders, verify.sandwich, 2, (4096,))


def _capture(step: Step) -> Callable[[], float]:
    """A function that gives the microseconds of one replay."""
    step()  # whatever it must compile, it does before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1e3)

    return replay


def costs(
    context: Context, calls: Sequence[verify.Function], rows: int, width: int, norms: int = 1
) -> list[float]:
    """Microseconds for each call. They take turns in a shuffled order, since clocks drift."""
    inner = PROJECTIONS.get(width, width)
    x, residual = context.random(rows, width), context.random(rows, width)
    middle = context.random(rows, inner)
    ups = [context.random(inner, width) / width**0.5 for _ in range(LAYERS)]
    downs = [context.random(width, inner) / inner**0.5 for _ in range(LAYERS)]
    weights = [1 + context.random(norms, width) / 10 for _ in range(LAYERS)]

    def step(call: verify.Function) -> None:
        total = residual
        for weight, up, down in zip(weights, ups, downs, strict=True):
            y, total = verify.outputs(call(x, total, *weight), (x, total))
            torch.mm(y, up.t(), out=middle)
            torch.mm(middle, down.t(), out=x)

    replays = [_capture(partial(step, call)) for call in (lambda *tensors: None, *calls)]
    times: list[list[float]] = [[] for _ in replays]
    for turn in range(TURNS):
        for index in random.Random(turn).sample(range(len(replays)), len(replays)):
            x.normal_()
            residual.normal_()
            times[index].append(replays[index]())
    bare, *medians = map(statistics.median, times)
    return [(median - bare) / LAYERS for median in medians]


def _case(context: Context, operation: Operation, rows: int, width: int) -> Case:
    def is_right(name: str, call: verify.Function) -> bool:
        with context.excusing(name):
            if name in PEERS or operation is not ADD:
                x, residual = context.random(2, rows, width)
                operation.check(call, x, residual, *context.random(operation.weights, width))
            return True
        return False

    # All are timed together, so a peer that fails has to be found first.
    contenders = [
        (name, call)
        for name, call in operation.contenders(context, width)
        if name not in context.skipped and is_right(name, call)
    ]
    calls = [call for _, call in contenders]
    measure_all = cache(lambda: costs(context, calls, rows, width, operation.weights))

    def measure(index: int) -> float:
        return measure_all()[index]

    return Case(
        f"{rows} x {width}",
        "between GEMMs",
        [(name, partial(measure, index)) for index, (name, _) in enumerate(contenders)],
    )


def gemms(context: Context, operation: Operation = ADD) -> Iterator[Case]:
    if not context.on_gpu:
        context.problems[GEMMS] = "CUDA graphs of GEMMs need a GPU"
        return
    for shape in context.shapes(dict.fromkeys(operation.widths, ROWS)):
        yield _case(context, operation, *shape)


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    GEMMS: gemms,
    f"sandwich-{GEMMS}": partial(gemms, operation=SANDWICH),
}
