"""The collectives of the Iris transport, as one kernel.

A rank stages its rows in its own workspace and raises a signal on each peer, which then loads them.
Row t belongs to program t % programs on every rank, so a program waits only for its namesakes.
What arrives goes through memory into the local epilogue, which is why the bits equal the unfused.
"""

from functools import cache
from typing import Any, NamedTuple

import iris
import triton
import triton.language as tl

from normfuse.kernels import compiler
from normfuse.kernels.access import column_offset, entry_point
from normfuse.kernels.iris import layout, signals
from normfuse.kernels.passes import finish_rows
from normfuse.kernels.source import read_source
from normfuse.spec import constants, kernels, variants


class Transfer(NamedTuple):
    """Row ranges are [first, end) in the whole tensor."""

    add_in: Any
    result: Any  # takes the rows that arrive
    staging: Any  # `outer` steps between its two slots
    first_rows: Any  # of each owner, and then the row count: a tuple, as a graph must freeze them
    width: Any
    send_first: Any
    send_end: Any
    own_first: Any
    own_end: Any
    receive_first: Any
    receive_end: Any
    relays: Any  # do owners sum their rows first, for the others to fetch?
    sums: Any  # is a result the sum over ranks? If not, it is one sender's row
    exchanges: Any  # is there a result for every sender?
    has_add_in: Any
    owner_norms: Any  # does an owner normalise before it relays?
    norms: Any  # how many jobs to run on the result


@triton.jit
def first_own(first: tl.tensor) -> tl.tensor:
    programs = tl.num_programs(0)
    return first + (tl.program_id(0) + programs - first % programs) % programs


@triton.jit
def row_at(view: tl.tuple, row: tl.tensor) -> tl.tensor:
    return view.data + tl.cast(row, tl.int64) * view.inner


@triton.jit
def fetch(
    group: tl.tuple, pointers: tl.tensor, sender: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    # Translating an address loses its alignment, and with it the wide loads, but for the hint.
    hint: tl.constexpr = 16 if S.aligned else None
    return iris.load(pointers, group.rank, sender, group.bases, mask=mask, other=0.0, hint=hint)


@triton.jit
def receive_row(
    group: tl.tuple,
    t: tl.tuple,
    staged: tl.tensor,
    senders: tl.tuple,
    target: tl.tuple,
    add_in: tl.tuple,
    failed: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write the senders' sum, taken in fp32 in rank order, or one sender's bits, or else NaN."""
    first, end = senders
    for start in range(0, t.width, S.columns):
        columns = start + tl.arange(0, S.columns)
        inside = columns < t.width
        values = fetch(group, staged + columns, first, inside & ~failed, S)
        if end - first > 1:
            total = values.to(tl.float32)
            for sender in tl.range(first + 1, end, loop_unroll_factor=4):
                total += fetch(group, staged + columns, sender, inside & ~failed, S).to(tl.float32)
            values = total.to(values.dtype)
        if add_in[1]:
            term = tl.load(add_in[0] + column_offset(t.add_in, columns, S), inside)
            values = (values.to(tl.float32) + term.to(tl.float32)).to(values.dtype)
        if failed:
            values = tl.full(values.shape, float("nan"), tl.float32).to(values.dtype)
        tl.store(target[0] + column_offset(target[1], columns, S), values, inside)
    tl.debug_barrier()


@triton.jit
def finish_row(job: tl.tuple, outer: tl.tensor, inner: tl.tensor, S: tl.constexpr) -> None:
    zero = tl.full((1, 1), 0, tl.int64)
    finish_rows(job, (zero + outer, zero + inner), zero == 0, S)


@entry_point
def collective(
    group: tl.tuple,
    t: tl.tuple,
    sent: tl.tuple,
    first: tl.tuple,
    second: tl.tuple,
    owner: tl.tuple,
    S: tl.constexpr,
) -> None:
    number, failed = signals.begin_call(group)
    signals.announce(group, number, failed, S)
    slot = t.staging.data + number % 2 * t.staging.outer
    line = layout.PROGRAM_LINES + 2 * tl.program_id(0)
    step = tl.num_programs(0)

    for row in range(first_own(t.send_first), t.send_end, step):
        place, staged = (0, tl.cast(row - t.send_first, tl.int64)), slot + row * t.staging.inner
        for start in range(0, t.width, S.columns):
            columns = start + tl.arange(0, S.columns)[None, :]
            mask = (columns < t.width) & ~failed
            tl.store(staged + columns, read_source(sent, place, columns, mask, S), mask)
    signals.raise_signals(group, number, line, ~failed, S)
    failed = signals.hear_from_all(group, number, failed, S)
    failed = signals.await_signals(group, number, line, failed, S)

    if t.relays:
        # An owner's sum replaces its own contribution, which no other rank reads. A failed rank
        # may still have readers, so its NaN goes to the slot after the two.
        turn = tl.where(failed, 2, number % 2)
        for row in range(first_own(t.own_first), t.own_end, step):
            staged = slot + row * t.staging.inner
            target = t.staging.data + turn * t.staging.outer + row * t.staging.inner, t.staging
            receive_row(group, t, staged, (0, group.ranks), target, (staged, False), failed, S)
            if t.owner_norms:
                finish_row(owner, turn, row - t.own_first, S)
        signals.raise_signals(group, number, line + 1, ~failed, S)
        failed = signals.await_signals(group, number, line + 1, failed, S)

    for row in range(first_own(t.receive_first), t.receive_end, step):
        row_owner = 0
        for rank in tl.static_range(1, len(t.first_rows)):
            row_owner += (row >= t.first_rows[rank]).to(tl.int32)
        for turn_of in range(0, tl.where(t.exchanges != 0, group.ranks, 1)):
            sender = tl.where(t.exchanges != 0, turn_of, row_owner)
            senders = (
                tl.where(t.sums != 0, 0, sender),
                tl.where(t.sums != 0, group.ranks, sender + 1),
            )
            local = turn_of * (t.receive_end - t.receive_first) + row - t.receive_first
            result, add_in = row_at(t.result, local), row_at(t.add_in, local)
            source = slot + row * t.staging.inner
            receive_row(
                group,
                t,
                source,
                senders,
                (result, t.result),
                (add_in, t.has_add_in != 0),
                failed,
                S,
            )
            for index in range(0, t.norms):
                job = first
                if index == 1:
                    job = second
                finish_row(job, 0, local, S)
    signals.end_call(group)


@cache
def specialize(
    dtype: str,
    residual: str | None,
    columns: int,
    loops: bool,
    aligned: bool,
    stages: frozenset[str],
    any_format: bool = False,
) -> compiler.Specialization:
    tile = kernels.Tile(1, columns, min(512, columns // constants.VECTOR), loops, aligned)
    words, status = compiler.Parameter("*i64"), compiler.Parameter("*i32")
    int32, int64 = compiler.INT32, compiler.INT64
    job = compiler.job_parameters(dtype, residual, aligned)
    group = signals.Group(words, words, status, int64, int64, int32, int32)
    first_rows = (int32,) * (constants.MAX_RANKS + 1)
    transfer = Transfer._make((*[job.x] * 3, first_rows, job.width, *[int32] * 12))
    variant = variants.Variant("collective", dtype, residual, tile, tuple(sorted(stages)))
    variant = variant._replace(any_format=any_format)
    return compiler.Specialization(collective, (group, transfer, *[job] * 4), variant)
