"""Signalling between ranks for the Iris transport: the twin of csrc/collective/handshake.h.

Every value that a branch depends on comes from an atomic, which Triton runs in one thread and
hands to the rest. A plain load or a clock could differ between threads, and split a barrier.
"""

from typing import Any, NamedTuple

import iris
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer
from triton.language.extra.hip import memrealtime

from normfuse.kernels.iris import layout
from normfuse.spec import constants


class Group(NamedTuple):
    words: Any  # this rank's control words
    bases: Any  # the address of each rank's workspace
    status: Any  # in host memory: what went wrong with each rank
    timeout_ns: Any
    signature: Any  # equal on ranks that make the same call
    rank: Any
    ranks: Any


@triton.jit
def nanoseconds(S: tl.constexpr) -> tl.tensor:
    if S.amd:
        return memrealtime() * 10  # the counter runs at 100 MHz
    else:
        return globaltimer()


@triton.jit
def share_of_call() -> tl.tensor:
    """The programs' shares add up to one call, so a ticket's high bits are the call's number."""
    first = (1 << layout.TICKET_BITS) + 1 - tl.num_programs(0)
    return tl.where(tl.program_id(0) == 0, first, 1).to(tl.int64)


@triton.jit
def call_number(count: tl.tensor) -> tl.tensor:
    return (count >> layout.TICKET_BITS) & ((1 << (64 - layout.TICKET_BITS)) - 1)


@triton.jit
def fail(group: tl.tuple, ranks: tl.tensor, cause: tl.constexpr) -> tl.tensor:
    """Report the ranks in the mask. Returns whether there were any."""
    tl.store(group.status + tl.arange(0, constants.MAX_RANKS), cause, ranks)
    any_rank = tl.max(ranks.to(tl.int64), 0)
    return (tl.atomic_max(group.words + layout.BROKEN, any_rank, sem="relaxed") | any_rank) != 0


@triton.jit
def begin_call(group: tl.tuple) -> tl.tuple:
    """(the call's number, whether the communicator has failed)"""
    number = call_number(
        tl.atomic_add(group.words + layout.TICKETS, share_of_call(), sem="relaxed")
    )
    finished = call_number(tl.atomic_add(group.words + layout.FINISHED, 0, sem="relaxed"))
    overlaps = (tl.arange(0, constants.MAX_RANKS) == group.rank) & (finished != number)
    return number, fail(group, overlaps, constants.CALLS_OVERLAP)


@triton.jit
def end_call(group: tl.tuple) -> None:
    tl.atomic_add(group.words + layout.FINISHED, share_of_call(), sem="relaxed")


@triton.jit
def signal_line(group: tl.tuple, number: tl.tensor, line: tl.tensor) -> tl.tensor:
    """One word for each sender. Calls use two sets in turn, as a peer may be one call ahead."""
    return group.words + layout.SIGNALS + ((number % 2) * layout.LINES + line) * constants.MAX_RANKS


@triton.jit
def store_release(
    group: tl.tuple, words: tl.tensor, value: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> None:
    """Triton has only atomics for this, and GPUs that PCIe joins often lack remote ones."""
    if S.amd:
        # A release on the rank's own memory writes its cache back, and ".wt" has system scope.
        tl.atomic_add(group.words + layout.FINISHED, 0, sem="release", scope="sys")
        tl.debug_barrier()
        tl.store(words, value, mask, cache_modifier=".wt")
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; }",
            "=r,l,l,r",
            [words, value, mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def raise_signals(
    group: tl.tuple, number: tl.tensor, line: tl.tensor, wanted: tl.tensor, S: tl.constexpr
) -> None:
    """Publish this program's stores. A failed rank must not: it no longer waits for readers."""
    # With fewer elements than threads, several threads would each store every signal.
    peers = tl.arange(0, constants.MAX_THREADS)
    mask = (peers < group.ranks) & wanted
    word = signal_line(group, number, line) + group.rank
    offset = word.to(tl.int64) - group.words.to(tl.int64)
    words = (tl.load(group.bases + peers, mask) + offset).to(word.dtype)
    tl.debug_barrier()
    store_release(group, words, number + 1, mask, S)


@triton.jit
def await_signals(
    group: tl.tuple, number: tl.tensor, line: tl.tensor, failed: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Poll this rank's own memory until every peer has raised its signal. Returns `failed`."""
    peers = tl.arange(0, constants.MAX_RANKS)
    words = signal_line(group, number, line) + peers
    missing = (peers < group.ranks) & ~failed
    start = nanoseconds(S)
    deadline, next_look = start + group.timeout_ns, start + layout.STATUS_PERIOD_NS
    waiting = ~failed
    while waiting:
        seen = tl.atomic_add(words, 0, mask=missing, sem="acquire", scope="sys")
        missing = missing & (seen != number + 1)
        waiting = tl.max(missing.to(tl.int32), 0) != 0
        if waiting:
            now = nanoseconds(S)
            # The host's word lies across PCIe, so only long waits read it, now and then.
            host = tl.load(group.status + group.rank, now > next_look, other=0, volatile=True)
            next_look = tl.where(now > next_look, now + layout.STATUS_PERIOD_NS, next_look)
            leaves = (host & constants.LEAVING != 0) & (now > start + constants.LEAVING_TIMEOUT_NS)
            deadline = tl.where(leaves, start, deadline)
            ends = (now > deadline) | (host & constants.CAUSE_MASK == constants.ABORTED)
            failed = (
                tl.atomic_max(group.words + layout.BROKEN, ends.to(tl.int64), sem="relaxed") != 0
            )
            waiting = ~failed
    # A program that has barely waited was stopped by another's failure, and blames nobody.
    overdue = nanoseconds(S) + group.timeout_ns // 2 > deadline
    tl.store(group.status + peers, constants.RANK_MISSING, missing & overdue)
    tl.debug_barrier()
    return failed


@triton.jit
def announce(group: tl.tuple, number: tl.tensor, failed: tl.tensor, S: tl.constexpr) -> None:
    """Tell every rank which call this one is making."""
    peers = tl.arange(0, constants.MAX_RANKS)
    speaks = ~failed & (tl.program_id(0) == 0)
    word = signal_line(group, number, layout.SIGNATURE_LINE) + group.rank + 0 * peers
    mask = (peers < group.ranks) & speaks
    iris.store(word, group.signature, group.rank, peers, group.bases, mask=mask)
    raise_signals(group, number, layout.HEADER_LINE, speaks, S)


@triton.jit
def hear_from_all(
    group: tl.tuple, number: tl.tensor, failed: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    failed = await_signals(group, number, layout.HEADER_LINE, failed, S)
    peers = tl.arange(0, constants.MAX_RANKS)
    present = (peers < group.ranks) & ~failed
    words = signal_line(group, number, layout.SIGNATURE_LINE) + peers
    signatures = tl.atomic_add(words, 0, mask=present, sem="relaxed", scope="sys")
    return fail(group, present & (signatures != group.signature), constants.RANK_DISAGREES) | failed
