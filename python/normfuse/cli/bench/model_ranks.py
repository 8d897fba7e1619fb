"""The suites of what a sandwich, or a sum of experts, adds to the fused all-reduce."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

import normfuse
from normfuse import Communicator, Experts
from normfuse.cli.bench import models, peer_ranks, verify
from normfuse.cli.bench.collectives import time_ranks
from normfuse.cli.bench.peers import EPS, SGLANG
from normfuse.cli.bench.timing import OURS, PLAIN, UNFUSED, Case, Context
from normfuse.runtime import devices
from normfuse.testing import local_ranks

TURNS = 2


class Buffers(NamedTuple):
    """One rank's."""

    x: Any  # a tensor, or Experts
    residual: Tensor
    post_weight: Tensor | None
    weight: Tensor
    out: Tensor
    residual_out: Tensor

    def plain(self) -> "Buffers":
        x = self.x.shared if isinstance(self.x, Experts) else self.x
        return self._replace(x=x, post_weight=None)

    def for_sglang(self) -> tuple[Any, ...]:
        if not isinstance(self.x, Experts):
            return self
        source = self.x.rows, self.x.index.flatten(), self.x.gates, self.x.shared
        return *source, self.residual, self.weight, self.out, self.residual_out


def _draw(context: Context, form: str, rows: int, width: int) -> Buffers:
    x, residual, out, residual_out = context.random(4, rows, width)
    post_weight, weight = context.random(2, width)
    if form == "sandwich":
        return Buffers(x, residual, post_weight, weight, out, residual_out)
    source = models.draw_experts(context, rows, width)
    return Buffers(source, residual, None, weight, out, residual_out)


def _fused(comm: Communicator, b: Buffers) -> None:
    outs: dict[str, Any] = {"out": b.out, "residual_out": b.residual_out}
    comm.all_reduce_rms_norm(b.x, b.residual, b.weight, EPS, post_weight=b.post_weight, **outs)


def _unfused(comm: Communicator, b: Buffers) -> None:
    outs: dict[str, Any] = {"out": b.out, "residual_out": b.residual_out}
    comm.all_reduce(b.x, out=b.out)
    if b.post_weight is None:
        normfuse.add_rms_norm(b.out, b.residual, b.weight, EPS, **outs)
    else:
        normfuse.sandwich_rms_norm(b.out, b.residual, b.post_weight, b.weight, EPS, **outs)


def _case(
    context: Context, form: str, comms: Sequence[Communicator], rows: int, width: int
) -> Case:
    n = len(comms)
    ranks = [_draw(context, form, rows, width) for _ in comms]

    def measure(steps: Sequence[Callable[[], Any]], ranks: Sequence[Buffers]) -> float:
        for b in ranks:  # or the contender before would have left the right answer
            b.out.zero_()
            b.residual_out.zero_()
        microseconds = time_ranks(comms, steps, rows)
        verify.all_reduced_sources(ranks)
        return microseconds

    def ours(call: Callable[..., None], ranks: Sequence[Buffers]) -> float:
        return measure([partial(call, *pair) for pair in zip(comms, ranks, strict=True)], ranks)

    def theirs(connect: Callable[[], peer_ranks.AllReduce]) -> float:
        call = connect()
        return measure([partial(call, i, *b.for_sglang()) for i, b in enumerate(ranks)], ranks)

    name = "sglang_sandwich_allreduce" if form == "sandwich" else "sglang_moe_allreduce"
    sms = devices.sm_count(context.device)
    peers = peer_ranks.sglang_fusions(context.peers, name, context.device, sms, n, rows, width)
    contenders: list[tuple[str, Callable[[], float]]] = [
        (OURS, partial(ours, _fused, ranks)),
        (PLAIN, partial(ours, _fused, [b.plain() for b in ranks])),
        *((SGLANG, partial(theirs, connect)) for connect in peers),
    ]
    contenders = [*contenders * TURNS, (UNFUSED, partial(ours, _unfused, ranks))]
    return Case(f"{n} ranks, {rows} x {width}", form, contenders)


def all_reduce(context: Context, form: str) -> Iterator[Case]:
    if not context.on_gpu:
        context.problems[f"all-reduce-{form}"] = "ranks as streams need a GPU"
        return
    for n in context.ranks:
        for rows, width in context.shapes(dict.fromkeys((4096, 7168), (1,))):
            with ExitStack() as stack:
                group = local_ranks(n, max_tokens=rows, hidden=width, persistent=False)
                yield _case(context, form, list(map(stack.enter_context, group)), rows, width)


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    f"all-reduce-{form}": partial(all_reduce, form=form) for form in ("sandwich", "experts")
}
