"""The suites of what a norm costs where a model calls it: between GEMMs with cold weights.

A layer is the call, a projection up and a projection down. The cost is the time of a CUDA graph of
layers less that of the same graph with no call, for each layer. It is below zero if the call speeds
up the GEMM after it by more than it takes.
"""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normfuse
from normfuse._torch import scaled_mm
from normfuse.cli.bench import local, models, verify
from normfuse.cli.bench.peers import EPS, FLASHINFER, PEERS, SGLANG
from normfuse.cli.bench.timing import GEMMS, HINTED, OURS, Case, Context, Step
from normfuse.testing import local_ranks

LAYERS = 24  # their weights are many times the L2
TURNS = 21
ROWS = (1, 16, 64)
PROJECTIONS = {2048: 4096, 4096: 6144, 7168: 2304}  # any other width projects to itself
# (width, projection): a shard of a small model's, and then those of larger ones' MLPs.
MORE_PROJECTIONS = (2048, 1024), (4096, 1024), (2560, 10240), (4096, 14336), (8192, 10240)


class Layers(NamedTuple):
    rows: int
    width: int
    inner: int
    norms: int = 1  # the weights that a call takes after x and the residual
    values: Tensor | None = None  # the GEMMs are FP8, and the first reads this in place of y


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


def costs(context: Context, contenders: models.Contenders, layers: Layers) -> list[float]:
    """Microseconds for each. They take turns in a shuffled order, since clocks drift."""
    rows, width, inner, norms, values = layers
    x, residual = context.random(rows, width), context.random(rows, width)
    middle, dtype = context.random(rows, inner), x.dtype if values is None else values.dtype
    ups = [(context.random(inner, width) / width**0.5).to(dtype) for _ in range(LAYERS)]
    downs = [(context.random(width, inner) / inner**0.5).to(dtype) for _ in range(LAYERS)]
    weights = [1 + context.random(norms, width) / 10 for _ in range(LAYERS)]
    # In FP8 the second GEMM reads stand-ins, so that no other kernel comes between the two.
    activations, one = middle.to(dtype), torch.ones((), device=context.device)

    def multiply(rows: Tensor, weight: Tensor, out: Tensor) -> None:
        if values is None:
            torch.mm(rows, weight.t(), out=out)
        else:
            scaled_mm(rows, weight.t(), one, out)

    def step(name: str, call: verify.Function) -> None:
        total = residual
        for weight, up, down in zip(weights, ups, downs, strict=True):
            hint = {"prefetch": up} if name == HINTED else {}
            y, total = verify.outputs(call(x, total, *weight, **hint), (x, total))
            multiply(y if values is None else values, up, middle)
            multiply(activations, down, x)

    replays = [
        _capture(partial(step, *each)) for each in [("", lambda *tensors: None), *contenders]
    ]
    times: list[list[float]] = [[] for _ in replays]
    for turn in range(TURNS):
        for index in random.Random(turn).sample(range(len(replays)), len(replays)):
            x.normal_()
            residual.normal_()
            times[index].append(replays[index]())
    bare, *medians = map(statistics.median, times)
    return [(median - bare) / LAYERS for median in medians]


def _case(
    context: Context,
    contenders: models.Contenders,
    check: Callable[..., None] | None,
    layers: Layers,
) -> Case:
    def is_right(name: str, call: verify.Function) -> bool:
        with context.excusing(name):
            if check and name in (*PEERS, OURS):
                x, residual = context.random(2, layers.rows, layers.width)
                check(call, x, residual, *context.random(layers.norms, layers.width))
            return True
        return False

    # All are timed together, so a peer that fails has to be found first.
    fit = [pair for pair in contenders if pair[0] not in context.skipped and is_right(*pair)]
    fit += [(HINTED, call) for name, call in fit if name == OURS and HINTED not in context.skipped]
    measure_all = cache(lambda: costs(context, fit, layers))

    def measure(index: int) -> float:
        return measure_all()[index]

    return Case(
        f"{layers.rows} x {layers.width} to {layers.inner}",
        "between GEMMs",
        [(name, partial(measure, index)) for index, (name, _) in enumerate(fit)],
    )


def _shapes(context: Context, widths: Sequence[int] = tuple(PROJECTIONS)) -> Iterator[Layers]:
    if not context.on_gpu:
        context.problems[GEMMS] = "CUDA graphs of GEMMs need a GPU"
        return
    for rows, width in context.shapes(dict.fromkeys(widths, ROWS)):
        yield Layers(rows, width, PROJECTIONS.get(width, width))


def gemms(context: Context) -> Iterator[Case]:
    for layers in _shapes(context):
        yield _case(context, local.add_contenders(context, layers.width), verify.add, layers)


def more_gemms(context: Context) -> Iterator[Case]:
    for width, inner in MORE_PROJECTIONS:
        for layers in _shapes(context, [width]):
            contenders = local.add_contenders(context, layers.width)
            yield _case(context, contenders, verify.add, layers._replace(inner=inner))


def sandwich_gemms(context: Context) -> Iterator[Case]:
    for layers in _shapes(context, [4096]):
        contenders = models.sandwich_contenders(context, layers.width)
        yield _case(context, contenders, verify.sandwich, layers._replace(norms=2))


def _fp8_case(context: Context, layers: Layers) -> Case:
    """With a static scale, which is all that the peers have for such a GEMM."""
    rows, width = layers.rows, layers.width
    values, scale = (
        context.random(rows, width).to(torch.float8_e4m3fn),
        torch.ones(1).to(context.device),
    )
    options: dict[str, Any] = {"quant": normfuse.Fp8(scale), "out": normfuse.Quantized(values)}

    def ours(x: Tensor, residual: Tensor, weight: Tensor, prefetch: Tensor | None = None) -> None:
        normfuse.add_rms_norm(
            x, residual, weight, EPS, residual_out=residual, prefetch=prefetch, **options
        )

    def check(call: verify.Function, x: Tensor, residual: Tensor, weight: Tensor) -> None:
        verify.add_static_fp8(call, x, residual, weight, values)

    contenders: list[tuple[str, verify.Function]] = [(OURS, ours)]
    for f in context.peers.exported(f"sglang_add_static_fp8_{width}"):
        contenders.append((SGLANG, lambda x, r, w, f=f: f(x, w, values, r, scale, EPS)))
    for f in context.peers.exported(f"flashinfer_add_static_fp8_pdl_{width}"):
        contenders.append((FLASHINFER, lambda x, r, w, f=f: f(values, x, r, w, rows, scale, EPS)))
    return _case(context, contenders, check, layers._replace(values=values))


def fp8_gemms(context: Context) -> Iterator[Case]:
    return (_fp8_case(context, layers) for layers in _shapes(context))


def _all_reduce_case(
    context: Context, comms: Sequence[normfuse.Communicator], layers: Layers
) -> Case:
    """The peer runs no GEMMs. Its stream starts each call when the GEMM before has ended."""
    (own, peer), stream = comms, torch.cuda.Stream()
    peers_x, peers_residual, *outs = context.random(4, layers.rows, layers.width)

    def ours(x: Tensor, residual: Tensor, weight: Tensor, prefetch: Tensor | None = None) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        own.all_reduce_rms_norm(
            x, residual, weight, out=x, residual_out=residual, prefetch=prefetch
        )
        with torch.cuda.stream(stream):
            peer.all_reduce_rms_norm(
                peers_x, peers_residual, weight, out=outs[0], residual_out=outs[1]
            )
        torch.cuda.current_stream().wait_stream(stream)

    return _case(context, [(OURS, ours)], None, layers)


def all_reduce_gemms(context: Context) -> Iterator[Case]:
    for layers in _shapes(context, [4096, 7168]):
        with ExitStack() as stack:
            group = local_ranks(2, max_tokens=layers.rows, hidden=layers.width, persistent=False)
            comms = list(map(stack.enter_context, group))
            yield _all_reduce_case(context, comms, layers)
            for comm in comms:
                comm.check()


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    GEMMS: gemms,
    f"more-{GEMMS}": more_gemms,
    f"fp8-{GEMMS}": fp8_gemms,
    f"sandwich-{GEMMS}": sandwich_gemms,
    f"all-reduce-{GEMMS}": all_reduce_gemms,
}
