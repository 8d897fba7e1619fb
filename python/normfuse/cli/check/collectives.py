"""The checks of the collectives: between the processes under torchrun, or else between streams.

A rank that stopped at a mismatch would leave the others to time out. So each check makes all its
calls, and only then looks at the results.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import CollectiveError, Communicator, Quantized
from normfuse.cli.check import exact
from normfuse.cli.check.calls import FUSED, KINDS, PLAIN, Call, draw_call, draw_pools, lay_out
from normfuse.cli.check.cases import expect_same_results
from normfuse.cli.check.exact import Mismatch, expect_same_bits
from normfuse.cli.check.machine import Machine
from normfuse.cli.check.ranks import Ranks, Step
from normfuse.cli.check.soak import Plan, Soak
from normfuse.cli.check.world import NotRun
from normfuse.comm import connect
from normfuse.runtime import devices
from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.testing import local_ranks

PUSH_LIMITS = {"push": 1 << 40, "pull": 0}  # that force each channel
TIMEOUT = 10.0
LOST_PEER_TIMEOUT, LOST_PEER_GRACE = 1.0, 2.0


def _group_sizes(machine: Machine) -> Sequence[int]:
    if machine.world.size > 1:
        return [machine.world.size]
    machine.expect_kernels()
    problems = connect.problems("auto", machine.device)
    if None not in problems.values():
        raise NotRun("; ".join(f"no {name} transport: {why}" for name, why in problems.items()))
    return machine.sizes.local_ranks


def _connect(machine: Machine, n: int, timeout: float = TIMEOUT, **settings: Any) -> Ranks:
    settings |= {"timeout": timeout, "device": machine.device}
    if machine.world.size == 1:
        return Ranks(local_ranks(n, **settings), machine.world)
    machine.world.exchange(None)  # or a rank that has stopped would cost the constructor's timeout
    return Ranks([Communicator(**settings)], machine.world)


def _groups(sizes: Sequence[int], name: str) -> str:
    return f"groups of {', '.join(map(str, sizes))} on the {name} transport"


def transport(machine: Machine) -> str:
    with _connect(machine, _group_sizes(machine)[0], max_tokens=1, hidden=8) as ranks:
        return f"{ranks.transport} ({ranks.transport_reason})"


class Outcome(NamedTuple):
    """What one rank got from one call."""

    label: str
    transport: str
    call: Call
    rank: int
    pools: Tensor
    outs: list[Tensor]


def _step(ranks: Ranks, call: Call, pools: Tensor, outs: dict[int, list[Tensor]]) -> Step:
    bound = {rank: call.bind(comm, pools[rank], outs[rank]) for rank, comm in ranks.comms.items()}
    return lambda rank: bound[rank]()


def _outcomes(
    machine: Machine, n: int, dtype: torch.dtype, channel: str, expand: Callable[[Call], list[Call]]
) -> list[Outcome]:
    """Run `expand(call)` for a call of each kind and shape. The list has each rank's in turn."""
    shapes, rng = machine.sizes.collective_shapes, random.Random(n)
    tokens, hidden = max(rows for rows, _ in shapes) + n, max(width for _, width in shapes)
    pools = draw_pools(n, 2 * tokens * hidden, dtype, machine.generator).to(machine.device)
    calls = [
        call
        for kind in KINDS
        for shape in shapes
        for call in expand(draw_call(rng, kind, *shape, n, pools.shape[-1]))
    ]
    limits = {"max_tokens": tokens, "hidden": hidden, "push_limit": PUSH_LIMITS[channel]}
    with _connect(machine, n, dtype=dtype, **limits) as ranks:
        outs = {r: lay_out([call.expected(pools, r) for call in calls])[1] for r in ranks.comms}
        steps = [
            _step(ranks, call, pools, {rank: outs[rank][index] for rank in outs})
            for index, call in enumerate(calls)
        ]
        devices.synchronize(machine.device)
        ranks.capture(steps)
        ranks.exchange(None)  # compiling may have taken one process longer than the timeout
        ranks.run(steps)
        ranks.check()
        ranks.exchange(None)
    setting = f"in {DTYPE_NAMES[dtype]}, {channel}"
    return [
        Outcome(f"{call} {setting}, rank {rank} of {n}", ranks.transport, call, rank, pools, found)
        for rank in outs
        for call, found in zip(calls, outs[rank], strict=True)
    ]


def _verify(outcome: Outcome) -> None:
    """The sum is defined in fp32, so it has one right value. The norms start from that."""
    label, _, call, rank, pools, outs = outcome
    arrived = call.arriving(pools, rank)
    cases, label = call.norms(arrived, pools[rank], rank), f"{label}: "
    if call.kind in (*PLAIN, "dual norm"):
        expect_same_bits(f"{label}the rows", outs[0], arrived)
        for case, y in zip(cases, outs[1:], strict=True):
            case.verify(y, label=label)
    elif call.kind == "sharded norm":
        cases[0].verify(outs[0], label=label)
        total = call.own(cases[0].wanted()[1].value, rank)
        exact.expect_rounded(f"{label}its rows of the sum", outs[1], exact.Exact(total))
    else:
        result = Quantized(*outs[:2]) if call.kind == "fp8 norm" else outs[0]
        cases[0].verify(result, outs[-1], label)


def _each_group(machine: Machine) -> Iterator[tuple[int, torch.dtype]]:
    """Every size in the first dtype, and the first size in every dtype."""
    sizes, dtypes = _group_sizes(machine), machine.sizes.dtypes
    yield from ((n, dtypes[0]) for n in sizes)
    yield from ((sizes[0], dtype) for dtype in dtypes[1:])


def _channel(machine: Machine, channel: str) -> str:
    outcomes = []
    for n, dtype in _each_group(machine):
        outcomes += _outcomes(machine, n, dtype, channel, lambda call: [call])
    for outcome in outcomes:
        _verify(outcome)
    if any(outcome.transport == "torch" for outcome in outcomes):
        raise NotRun("the ranks took the torch transport, which passed, but has no such kernels")
    groups = _groups(_group_sizes(machine), outcomes[0].transport)
    return f"{len(outcomes)} results of every collective against fp64; {groups}"


def push(machine: Machine) -> str:
    return _channel(machine, "push")


def pull(machine: Machine) -> str:
    return _channel(machine, "pull")


def fused_collectives(machine: Machine) -> str:
    def with_plain(call: Call) -> list[Call]:
        return [call, call.plain()] if call.kind in FUSED else []

    sizes, outcomes = _group_sizes(machine)[:1], []
    for channel in PUSH_LIMITS:
        outcomes += _outcomes(machine, sizes[0], machine.sizes.dtypes[0], channel, with_plain)
    for fused, plain in zip(outcomes[::2], outcomes[1::2], strict=True):
        apart = fused.call.unfused(plain.outs[0], fused.pools[fused.rank], fused.rank)
        what = f"{fused.label} against {plain.call.kind} and then the norm"
        expect_same_results(what, fused.outs, apart)
    groups = _groups(sizes, outcomes[0].transport)
    return f"{len(outcomes) // 2} results have the bits of their parts; {groups}"


def soak(machine: Machine) -> str:
    sizes, calls = _group_sizes(machine), 0
    widths = [width for _, width in machine.sizes.collective_shapes]
    most_rows = max(rows for rows, _ in machine.sizes.collective_shapes)
    # Up to two of the widest rows go by one channel, and more by the other.
    plan = Plan(widths, most_rows, 4 * max(widths), *machine.sizes.soak_programs)
    for n in sizes:
        with _connect(machine, n, **plan.limits(n)) as ranks:
            rounds = Soak(ranks, plan)
            *_, last = rounds.run(float("inf"), machine.soak_seconds / len(sizes))
        calls += last.calls
        if last.wrong_words:
            first = last.first_mismatch or "on another rank"
            raise Mismatch(
                f"{first} ({last.wrong_words} wrong words in {last.calls} calls; {ranks})"
            )
    return f"{calls:,} random calls, bit for bit; {_groups(sizes, ranks.transport)}"


def _lose_last_rank(ranks: Ranks) -> tuple[float, dict[int, tuple[Tensor, CollectiveError | None]]]:
    """(how long the others waited, each one's output and error)"""
    x = torch.ones(2, 128, dtype=ranks.dtype, device=ranks.device)
    outs = {rank: torch.zeros_like(x) for rank in ranks.comms}

    def step(rank: int) -> None:
        if rank != ranks.n - 1:
            with suppress(CollectiveError):  # the torch transport raises at once, and again below
                ranks.comms[rank].all_reduce(x, out=outs[rank])

    devices.synchronize(ranks.device)
    ranks.capture([lambda rank: ranks.comms[rank].all_reduce(x, out=outs[rank])])
    ranks.exchange(None)
    start = time.monotonic()
    ranks.run([step])
    found: dict[int, tuple[Tensor, CollectiveError | None]] = {}
    for rank in (rank for rank in ranks.comms if rank != ranks.n - 1):
        try:
            ranks.comms[rank].check()
            found[rank] = outs[rank], None
        except CollectiveError as error:
            found[rank] = outs[rank], error
    # The lost rank keeps its workspace until then.
    return max(ranks.exchange(time.monotonic() - start)), found


def lost_peer(machine: Machine) -> str:
    n, waits = _group_sizes(machine)[0], {}
    for channel, limit in PUSH_LIMITS.items():
        limits = {"max_tokens": 2, "hidden": 128, "push_limit": limit}
        with _connect(machine, n, LOST_PEER_TIMEOUT, **limits) as ranks:
            waits[channel] = _lose_last_rank(ranks)
    for channel, (seconds, found) in waits.items():
        for rank, (out, error) in found.items():
            what = f"{channel}, rank {rank} of {n}, with rank {n - 1} absent"
            if error is None or n - 1 not in error.ranks:
                raise Mismatch(f"{what}: it was not named ({error or 'there was no error'})")
            if not out.isnan().all():
                raise Mismatch(f"{what}: the output was not filled with NaN")
            if not LOST_PEER_TIMEOUT / 2 < seconds < LOST_PEER_TIMEOUT + LOST_PEER_GRACE:
                raise Mismatch(f"{what}: a timeout of {LOST_PEER_TIMEOUT:g} s took {seconds:.2f} s")
    longest = max(seconds for seconds, _ in waits.values())
    return (
        f"rank {n - 1} was named in {longest:.2f} s, with a timeout of {LOST_PEER_TIMEOUT:g} s; "
        + _groups([n], ranks.transport)
    )
