"""Run a million mixed collective calls on ranks that are streams, and check every bit.

This is the soak of `normfuse check`, at length, and across the point where the counters wrap.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse import Communicator
from normfuse.cli.check.ranks import Ranks
from normfuse.cli.check.soak import Plan, Soak
from normfuse.cli.check.world import World
from normfuse.kernels.iris import layout
from normfuse.testing import local_ranks

WRAP = 1 << (64 - layout.TICKET_BITS)  # where the epoch and every narrower counter wrap too


def counters(comm: Communicator) -> Tensor:
    """The rank's counts of calls started and finished, as both transports place them."""
    slab = comm._endpoint._open().slab
    assert slab is not None
    return slab.local.view(torch.int64)[layout.TICKETS : layout.FINISHED + 1 : layout.FINISHED]


def soak(n: int, options: argparse.Namespace) -> bool:
    """Whether every bit was right. A call that fails raises CollectiveError."""
    plan = Plan(*(getattr(options, field) for field in Plan._fields))
    comms = local_ranks(
        n,
        timeout=options.timeout,
        transport=options.transport,
        max_sms=2**31 - 1,  # an even split, which reaches the most kernels and grids
        **plan.limits(n),
    )
    with Ranks(comms, World()) as ranks:
        first, reported = WRAP - min(options.calls // 2, 5000), 0.0
        for comm in comms:
            counters(comm).fill_((first - WRAP) << layout.TICKET_BITS)
        rounds = Soak(ranks, plan)
        for calls, seconds, wrong, mismatch in rounds.run(options.calls, options.seconds):
            if mismatch:
                print(f"First wrong: {mismatch}")
            if wrong or calls >= options.calls or seconds >= min(reported + 2, options.seconds):
                print(f"{ranks}: {calls:,} calls, {seconds:.0f} s, {wrong} wrong words", flush=True)
                reported = seconds

        counts = {word >> layout.TICKET_BITS for c in comms for word in counters(c).tolist()}
        if counts != {first + calls - WRAP}:
            raise RuntimeError(f"the counters stand at {counts}, not at {first + calls - WRAP}")
    return wrong == 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[2, 4, 8], help="the group sizes")
    add("--calls", type=int, default=1_000_000, help="at each group size")
    add("--seconds", type=float, default=float("inf"), help="the limit at each group size")
    add("--transport", choices=["auto", "native", "iris"], default="auto", help="of the calls")
    add("--widths", type=int, nargs="+", help="4 or more")
    add("--max-rows", type=int, help="of one call in ten; the rest have up to 8")
    add("--push-limit", type=int, help="low, so that every algorithm runs often")
    add("--programs", type=int, help="how many random sequences of calls")
    add("--program-length", type=int, help="calls in a graph")
    add("--timeout", type=float, default=10.0, help="of a wait, in seconds")
    add("--seed", type=int, help="of the programs, the inputs and the skew")
    parser.set_defaults(**Plan()._asdict())
    options = parser.parse_args(arguments)
    if options.calls <= 0 or not options.seconds > 0:
        parser.error("--calls and --seconds must be above 0")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # read as CUDA starts
    return 0 if all(soak(n, options) for n in options.ranks) else 1


if __name__ == "__main__":
    sys.exit(main())
