"""Both passes of training at the widths of real models, to show any cliff between two tiles."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

import normfuse
from normfuse.cli.bench.local import Shapes
from normfuse.cli.bench.peers import EPS
from normfuse.cli.bench.timing import COPY, OURS, Case, Context, Step, time_steps
from normfuse.runtime.eager import run_backward
from normfuse.runtime.request import Backward

WIDTHS = (
    *(64, 80, 96, 128, 192, 256, 384, 512, 576, 640, 768, 896, 1024, 1152, 1280, 1536, 2048),
    *(2304, 2560, 2880, 3072, 3584, 4096, 4608, 5120, 5376, 6144, 7168, 8192, 9216, 12288),
    *(14336, 16384, 18432, 20480, 24576, 28672, 32768),
)
ELEMENTS = 1 << 27  # in each tensor of rows: 256 MiB


def _forward(weight: Tensor, rstd: Tensor, x: Tensor, out: Tensor) -> None:
    normfuse.rms_norm(x, weight, EPS, out=out, rstd_out=rstd)


def _add_forward(weight: Tensor, rstd: Tensor, *rows: Tensor) -> None:
    x, residual, out, total = rows
    normfuse.add_rms_norm(x, residual, weight, EPS, out=out, residual_out=total, rstd_out=rstd)


def _backward(weight: Tensor, rstd: Tensor, *rows: Tensor) -> None:
    """With a residual, autograd too writes one gradient, which serves x and the residual."""
    d_out, saved, d_x, *d_total = rows
    inputs = d_out, d_total[0] if d_total else None, saved, weight, rstd
    run_backward(Backward(*inputs, d_x, d_weight=torch.empty_like(weight), eps=EPS, pdl=True))


class Pass(NamedTuple):
    name: str
    run: Callable[..., None]
    tensors: int  # of rows, each read or written once


PASSES = (
    Pass("forward", _forward, 2),
    Pass("add forward", _add_forward, 4),
    Pass("backward", _backward, 3),
    Pass("add backward", _backward, 4),
)


def _copies(context: Context) -> list[Callable[[Tensor, Tensor], object]]:
    if not context.on_gpu:
        return [lambda source, target: target.copy_(source)]
    from normfuse.cli.bench.floor import copy  # needs Triton

    return [partial(copy, block=2048), partial(copy, block=8192)]


def widths(context: Context) -> Iterator[Case]:
    """Every case cuts its tensors from one buffer, as filling it takes longer than a case."""
    usual: Shapes = {width: (ELEMENTS // width,) for width in context.widths or WIDTHS}
    cases = [(*shape, each) for each in PASSES for shape in context.shapes(usual)]

    def extent(rows: int, width: int, each: Pass) -> tuple[int, int]:
        """How many sets of tensors take turns, and the elements of one."""
        elements = each.tensors * rows * width
        return context.buffer_sets(False, 2 * elements), elements

    buffer = context.random(max((prod(extent(*one)) for one in cases), default=0))

    def measure(steps: Sequence[Step]) -> Callable[[], float]:
        return partial(time_steps, context, steps, False)

    def case(rows: int, width: int, each: Pass) -> Case:
        weight, rstd = context.random(width), torch.rand(rows, device=context.device) + 0.5
        count, elements = extent(rows, width, each)
        sets = buffer[: count * elements].view(count, elements)
        ours = [partial(each.run, weight, rstd, *one.view(-1, rows, width)) for one in sets]
        # Triton moves whole vectors only if it can see that the count is a multiple of 16.
        halves = [one[: elements // 32 * 32].view(2, -1) for one in sets]
        copies = [[partial(copy, *pair) for pair in halves] for copy in _copies(context)]
        timed = [(OURS, measure(ours)), *((COPY, measure(steps)) for steps in copies)]
        return Case(f"{rows} x {width} {each.name}", each.name, timed)

    return (case(*one) for one in cases)


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {"widths": widths}
