"""The suites of the collectives: with ranks as streams on one GPU, and as processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

import normfuse
from normfuse import Communicator
from normfuse.cli import torchrun
from normfuse.cli.bench import peer_ranks, verify
from normfuse.cli.bench.timing import (
    CALLS_PER_GRAPH,
    OURS,
    UNFUSED,
    Case,
    Context,
    Step,
    time_graphs,
    time_on_host,
)
from normfuse.comm.call import balanced_split
from normfuse.runtime import devices
from normfuse.testing import local_ranks

ALGORITHMS = {"always push": 1 << 40, "never push": 0}
Steps = Callable[[Context, Communicator, int, int], tuple[Step, Step]]
Listed = Callable[..., Iterator[tuple[str, Callable[[], peer_ranks.AllReduce]]]]


def _all_reduce(context: Context, comm: Communicator, rows: int, width: int) -> tuple[Step, Step]:
    """(fused, unfused), on one rank's buffers."""
    (x, residual, y, total), weight = context.random(4, rows, width), context.random(width)
    fused = partial(comm.all_reduce_rms_norm, x, residual, weight, out=y, residual_out=total)
    norm = partial(normfuse.add_rms_norm, y, residual, weight, out=y, residual_out=total)
    return fused, lambda: (comm.all_reduce(x, out=y), norm())


def _reduce_scatter(
    context: Context, comm: Communicator, rows: int, width: int
) -> tuple[Step, Step]:
    own = balanced_split(rows, comm.world_size)[comm.rank]
    x, weight = context.random(rows, width), context.random(width)
    residual, y, total = context.random(3, own, width)
    fused = partial(comm.reduce_scatter_rms_norm, x, residual, weight, out=y, residual_out=total)
    norm = partial(normfuse.add_rms_norm, y, residual, weight, out=y, residual_out=total)
    return fused, lambda: (comm.reduce_scatter(x, out=y), norm())


def _all_gather(context: Context, comm: Communicator, rows: int, width: int) -> tuple[Step, Step]:
    counts, parts = balanced_split(rows, comm.world_size), [1536, 512, width - 2048]
    x, gathered = context.random(counts[comm.rank], width), context.random(rows, width)
    (x1, x2, _), (w1, w2, _) = gathered.split(parts, 1), context.random(width).split(parts)
    outputs: dict[str, Any] = {
        "out1": context.random(rows, 1536),
        "out2": context.random(rows, 512),
    }
    fused = partial(
        comm.all_gather_dual_rms_norm, x, w1, w2, counts=counts, out=gathered, **outputs
    )
    norm = partial(normfuse.dual_rms_norm, x1, w1, x2, w2, **outputs)
    return fused, lambda: (comm.all_gather(x, counts=counts, out=gathered), norm())


def _calls(rows: int) -> int:
    return CALLS_PER_GRAPH if rows <= 8 else 50 if rows <= 64 else 10


def time_ranks(comms: Sequence[Communicator], steps: Sequence[Step], rows: int) -> float:
    microseconds = time_graphs([[step] for step in steps], _calls(rows))
    for comm in comms:
        comm.check()
    return microseconds


def _time_peer(
    context: Context, connect: Callable[[], peer_ranks.AllReduce], n: int, rows: int, width: int
) -> float:
    def buffers() -> tuple[Tensor, ...]:
        x, residual, y, total = context.random(4, rows, width)
        return x, residual, context.random(width), y, total

    function, ranks = connect(), [buffers() for _ in range(n)]
    steps = [[partial(function, rank, *tensors)] for rank, tensors in enumerate(ranks)]
    microseconds = time_graphs(steps, _calls(rows))
    verify.all_reduced(ranks)
    return microseconds


def _peers(
    context: Context, n: int, rows: int, width: int, listed: Listed = peer_ranks.all_reduces
) -> list[tuple[str, Callable[[], float]]]:
    sms = devices.sm_count(context.device)
    return [
        (name, partial(_time_peer, context, connect, n, rows, width))
        for name, connect in listed(context.peers, context.device, sms, n, rows, width)
    ]


def _stream_cases(
    context: Context,
    name: str,
    make_steps: Steps,
    usual: dict[int, Sequence[int]],
    peers: Listed | None = None,
) -> Iterator[Case]:
    if not context.on_gpu:
        context.problems[name] = "ranks as streams need a GPU"
        return
    for n in context.ranks:
        for rows, width in context.shapes(usual):
            with ExitStack() as stack:
                comms = [
                    stack.enter_context(c)
                    for c in local_ranks(n, max_tokens=rows, hidden=width, persistent=False)
                ]
                fused, unfused = zip(
                    *(make_steps(context, c, rows, width) for c in comms), strict=True
                )
                contenders: list[tuple[str, Callable[[], float]]] = [
                    (OURS, partial(time_ranks, comms, fused, rows)),
                    (UNFUSED, partial(time_ranks, comms, unfused, rows)),
                ]
                if peers:
                    contenders += _peers(context, n, rows, width, peers)
                yield Case(f"{name}, {n} ranks, {rows} x {width}", name, contenders)


def all_reduce(context: Context) -> Iterator[Case]:
    usual: dict[int, Sequence[int]] = dict.fromkeys((4096, 7168), (1, 2, 4, 8))
    return _stream_cases(context, "all-reduce", _all_reduce, usual, peer_ranks.all_reduces)


def all_reduce_middle(context: Context) -> Iterator[Case]:
    usual: dict[int, Sequence[int]] = dict.fromkeys((4096, 7168), (16, 32, 64, 128, 256, 512))
    return _stream_cases(context, "all-reduce", _all_reduce, usual, peer_ranks.on_shares)


def fusion(context: Context) -> Iterator[Case]:
    rows = 8, 64, 512, 4096
    yield from _stream_cases(context, "all-reduce", _all_reduce, {7168: rows})
    yield from _stream_cases(context, "reduce-scatter", _reduce_scatter, {7168: rows})
    if min(context.widths or [2048]) >= 2048:
        yield from _stream_cases(context, "all-gather", _all_gather, {2112: rows})


def _library_all_reduce(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    dist.all_reduce(x)
    normfuse.add_rms_norm(x, residual, weight, out=x, residual_out=residual)


def link(context: Context) -> Iterator[Case]:
    """Under torchrun: each algorithm beside torch.distributed + norm, to set push_limit from."""
    torchrun.join_world(context.device)
    nccl = dist.get_backend() == "nccl"
    usual: dict[int, Sequence[int]] = dict.fromkeys((4096, 7168), tuple(2**i for i in range(13)))

    def measure(step: Step, rows: int) -> float:
        step()
        if nccl:
            return time_graphs([[step]], _calls(rows))

        def finished_step() -> None:
            step()
            devices.synchronize(context.device)

        return time_on_host(finished_step, 1)

    def ours(rows: int, width: int, push_limit: int | None) -> float:
        with Communicator(max_tokens=rows, hidden=width, timeout=60, push_limit=push_limit) as comm:
            microseconds = measure(_all_reduce(context, comm, rows, width)[0], rows)
            comm.check()
        return microseconds

    with Communicator(max_tokens=1, hidden=8, timeout=60) as probe:
        algorithms = {} if probe.transport == "torch" else ALGORITHMS
        if not algorithms:
            context.problems[" and ".join(ALGORITHMS)] = (
                "the torch transport has no algorithm to choose"
            )

    for rows, width in context.shapes(usual):
        x, residual = context.random(2, rows, width)
        baseline = partial(_library_all_reduce, x, residual, context.random(width))
        contenders: list[tuple[str, Callable[[], float]]] = [
            (OURS, partial(ours, rows, width, None))
        ]
        contenders += [
            (name, partial(ours, rows, width, limit)) for name, limit in algorithms.items()
        ]
        contenders.append((f"{dist.get_backend()} + norm", partial(measure, baseline, rows)))
        yield Case(f"{rows} x {width} ({rows * width * 2} bytes)", "all-reduce", contenders)
    dist.destroy_process_group()


SUITES = {
    "all-reduce": all_reduce,
    "all-reduce-middle": all_reduce_middle,
    "fusion": fusion,
    "link": link,
}
