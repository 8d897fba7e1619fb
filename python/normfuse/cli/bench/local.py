"""The suites of the local norms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import normfuse
from normfuse.cli.bench import verify
from normfuse.cli.bench.peers import EPS, PEERS
from normfuse.cli.bench.timing import COPY, FEW_ROWS, OURS, Case, Context, time_steps
from normfuse.runtime import devices
from normfuse.runtime.eager import run_backward
from normfuse.runtime.request import Backward

Shapes = dict[int, Sequence[int]]
FEW = "few rows"  # a group of cases

# FlashInfer-Bench's row counts for each width.
ADD_SHAPES: Shapes = {
    2048: (1, 6, 34, 64, 79, 12383, 16254),
    4096: (1, 7, 15, 16, 34, 63, 64, 79, 170, 8804, 10827, 11832, 14418, 14509),
    7168: (1, 7, 18, 32, 64, 539, 11949, 14521),
}
MIDDLE_SHAPES: Shapes = dict.fromkeys(ADD_SHAPES, (256, 512, 1024, 2048, 4096))
WIDE_SHAPES: Shapes = dict.fromkeys((16384, 32768), (1, 16, 64, 512, 4096))
GROWTH_SHAPES: Shapes = {4096: (14509, 29018, 72545, 145090)}
NORM_SHAPES: Shapes = {
    128: (8, 32, 136, 512, 2048, 65016, 520128),
    512: ADD_SHAPES[7168],
    1536: ADD_SHAPES[7168],
    4096: (1, 7, 16, 34, 64, 170, 8804, 14509),
}
QK_SHAPES: Shapes = {128: (1, 16, 64, 8192)}
FP8_SHAPES: Shapes = {7168: (1, 64, 11949), 4096: (8804,)}
BACKWARD_SHAPES: Shapes = {2048: (16254,), 4096: (1024, 14509), 7168: (11949,)}


def _copies(context: Context, moved: int, sets: int, is_few: bool) -> list[Callable[[], float]]:
    """Ways to read half of `moved` bytes and write the other half."""

    def measure(function: Callable[[Tensor, Tensor], Any]) -> float:
        pairs = [context.random(2, moved // 4) for _ in range(sets)]
        return time_steps(context, [partial(function, *pair) for pair in pairs], is_few)

    if not context.on_gpu:
        return [partial(measure, Tensor.copy_)]

    def kernel(block: int) -> float:
        from normfuse.cli.bench.floor import copy  # needs Triton

        return measure(partial(copy, block=block))

    return [partial(kernel, 2048), partial(kernel, 8192)]


def make_case(
    context: Context,
    shape: tuple[int, int],
    bytes_per_element: float,
    make_buffers: Callable[[], Sequence[Any]],
    contenders: Iterable[tuple[str, Callable[..., Any]]],
    check: Callable[..., None] | None = None,
    label: str = "",
    checks_all: bool = False,
) -> Case:
    """Every contender gets the same buffers. `check` takes a peer's function and a set of them,
    or with `checks_all` any contender's."""
    rows, width = shape
    moved = round(rows * width * bytes_per_element)
    is_few = rows <= FEW_ROWS or moved < 1 << 20
    sets = [make_buffers() for _ in range(context.buffer_sets(is_few, moved))]

    def measure(name: str, function: Callable[..., Any]) -> float:
        if check and (checks_all or name in PEERS):
            # Fresh ones: calls in place settle on values that a call hardly changes.
            check(function, *make_buffers())
        return time_steps(context, [partial(function, *buffers) for buffers in sets], is_few)

    timed: list[tuple[str, Callable[[], float]]] = [
        (name, partial(measure, name, function)) for name, function in contenders
    ]
    timed += [(COPY, copy) for copy in _copies(context, moved, len(sets), is_few)]
    group = FEW if is_few else "many rows" if rows >= 8000 else "between"
    return Case(f"{rows} x {width}{label}", group + label, timed)


def torch_contenders(
    context: Context, function: Callable[..., Any]
) -> list[tuple[str, Callable[..., Any]]]:
    if "torch.compile" in context.skipped:  # importing the compiler takes seconds
        return [("torch", function)]
    torch.compiler.reset()  # each shape gets a kernel of its own, with no limit on recompiles
    return [("torch", function), ("torch.compile", torch.compile(function, dynamic=False))]


def _torch_add(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, EPS), total


def _torch_norm(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _our_add(x: Tensor, residual: Tensor, weight: Tensor, prefetch: Tensor | None = None) -> None:
    normfuse.add_rms_norm(x, residual, weight, EPS, out=x, residual_out=residual, prefetch=prefetch)


def add_contenders(context: Context, width: int) -> list[tuple[str, Callable[..., Any]]]:
    """Each takes (x, residual, weight), and works in place or returns both results."""
    return [(OURS, _our_add), *context.peers.add(width), *torch_contenders(context, _torch_add)]


def add(context: Context, usual: Shapes = ADD_SHAPES) -> Iterator[Case]:
    def case(rows: int, width: int) -> Case:
        weight = context.random(width)

        def buffers() -> tuple[Tensor, ...]:
            return *context.random(2, rows, width), weight

        return make_case(
            context, (rows, width), 8, buffers, add_contenders(context, width), verify.add
        )

    return (case(*shape) for shape in context.shapes(usual))


def norm(context: Context) -> Iterator[Case]:
    def ours(x: Tensor, weight: Tensor, out: Tensor) -> None:
        if len(weight) == 128 and len(x) % 8 == 0:  # as [tokens, heads, dim]
            x, out = x.view(-1, 8, 128), out.view(-1, 8, 128)
        normfuse.rms_norm(x, weight, EPS, out=out)

    def case(rows: int, width: int) -> Case:
        weight = context.random(width)

        def buffers() -> tuple[Tensor, ...]:
            x, out = context.random(2, rows, width)
            return x, weight, out

        contenders = [
            (OURS, ours),
            *context.peers.norm(width),
            *torch_contenders(context, _torch_norm),
        ]
        return make_case(context, (rows, width), 4, buffers, contenders, verify.norm)

    return (case(*shape) for shape in context.shapes(NORM_SHAPES))


def dual(context: Context) -> Iterator[Case]:
    """A width of three parts and one, as in 1536 + 512."""

    def case(rows: int, width: int) -> Case:
        split = [width - width // 4, width // 4]
        (x1, x2), (y1, y2) = (packed.split(split, 1) for packed in context.random(2, rows, width))
        w1, w2 = context.random(width).split(split)
        first = partial(normfuse.rms_norm, x1, w1, out=y1)
        contenders: list[tuple[str, Callable[..., Any]]] = [
            (OURS, partial(normfuse.dual_rms_norm, x1, w1, x2, w2, out1=y1, out2=y2)),
            ("wider half", first),
            ("two calls", lambda: (first(), normfuse.rms_norm(x2, w2, out=y2))),
        ]
        return make_case(context, (rows, width), 4, tuple, contenders)

    return (case(*shape) for shape in context.shapes({2048: (1, 7, 18, 32, 64)}))


def qk(context: Context) -> Iterator[Case]:
    """In place, on the 32 query and 8 key heads of a packed projection. The width is a head's."""

    def ours(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> None:
        normfuse.dual_rms_norm(q, q_weight, k, k_weight, EPS, out1=q, out2=k)

    def case(rows: int, width: int) -> Case:
        weights = context.random(2, width)

        def buffers() -> tuple[Tensor, ...]:
            q, k, _ = context.random(rows, 48, width).split([32, 8, 8], 1)
            return q, k, *weights

        contenders = [(OURS, ours), *context.peers.qk(width)]
        return make_case(context, (rows, width), 4 * (32 + 8), buffers, contenders, verify.qk)

    return (case(*shape) for shape in context.shapes(QK_SHAPES))


def fp8(context: Context) -> Iterator[Case]:
    def case(rows: int, width: int, keeps_y: bool) -> Case:
        weight = context.random(width)

        def buffers() -> tuple[Tensor, ...]:
            y, x, residual = context.random(3, rows, width)
            scales = x.new_empty((width // 128, (rows + 3) // 4 * 4), dtype=torch.float32)
            values = torch.empty_like(x, dtype=devices.element_dtype("e4m3", x.device))
            return values, scales, y, x, residual, weight

        def ours(
            values: Tensor, scales: Tensor, y: Tensor, x: Tensor, r: Tensor, w: Tensor
        ) -> None:
            out = normfuse.Quantized(values, scales.t()[:rows], y if keeps_y else None)
            normfuse.add_rms_norm_fp8(x, r, w, EPS, out=out, residual_out=r)

        contenders = [(OURS, ours), *(context.peers.add_fp8() if keeps_y else ())]
        label = " with y" if keeps_y else ""
        moved = 9 if keeps_y else 7
        return make_case(context, (rows, width), moved, buffers, contenders, verify.add_fp8, label)

    return (
        case(*shape, keeps_y) for keeps_y in (True, False) for shape in context.shapes(FP8_SHAPES)
    )


def backward(context: Context) -> Iterator[Case]:
    def case(rows: int, width: int) -> Case:
        weight, d_weight = context.random(2, width)
        rstd = torch.rand(rows, device=context.device) + 0.5

        def buffers() -> tuple[Tensor, ...]:
            d_out, d_residual_out, saved, d_x = context.random(4, rows, width)
            return d_out, d_residual_out, saved, weight, rstd, d_x

        def ours(*tensors: Tensor) -> None:
            run_backward(Backward(*tensors, d_weight=d_weight, eps=EPS, pdl=True))

        contenders = [(OURS, ours), *context.peers.backward(width)]
        return make_case(context, (rows, width), 8, buffers, contenders, verify.backward)

    return (
        case(*shape)
        for shape in context.shapes(BACKWARD_SHAPES if context.on_gpu else {2048: (64,)})
    )


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    "add": add,
    "middle": partial(add, usual=MIDDLE_SHAPES),
    "wide": partial(add, usual=WIDE_SHAPES),
    "growth": partial(add, usual=GROWTH_SHAPES),
    "norm": norm,
    "dual": dual,
    "qk": qk,
    "fp8": fp8,
    "backward": backward,
}
