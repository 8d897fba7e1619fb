"""Random programs of collective calls, run in a random order, with every bit checked.

Most runs are graphs. Each has other inputs than the one before, so stale data cannot pass. A rank
checks a whole program's results at once, on the GPU, so that nothing comes between its calls.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.cli.check.calls import KINDS, Call, draw_call, draw_pools, lay_out
from normfuse.cli.check.ranks import Ranks, Step

INPUT_SETS = 3
EAGER_EVERY = 100  # runs
LONGEST_DELAY = 40_000  # cycles
ROUND_SECONDS = 0.25  # a round that takes less is doubled


class Plan(NamedTuple):
    widths: Sequence[int] = 111, 128, 1024, 4096, 7168
    max_rows: int = 64  # of one call in ten; the rest have up to 8
    push_limit: int = 65536  # low, so that one shot, two shots and pulls all run often
    programs: int = 8
    program_length: int = 128
    seed: int = 0

    def limits(self, n: int) -> dict[str, Any]:
        """The arguments of the communicators. An all-to-all rounds its rows up."""
        tokens, hidden = self.max_rows + n, max(self.widths)
        return {"max_tokens": tokens, "hidden": hidden, "push_limit": self.push_limit}


class Progress(NamedTuple):
    calls: int
    seconds: float
    wrong_words: int  # over all ranks
    first_mismatch: str | None  # among this process's


def _packed(calls: Sequence[Sequence[Tensor]]) -> Tensor:
    arena, views = lay_out(calls)
    for targets, sources in zip(views, calls, strict=True):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    return arena


class _Program:
    def __init__(self, ranks: Ranks, calls: list[Call], inputs: Tensor, pools: Tensor) -> None:
        self.calls, self._ranks, self._inputs, self._pools = calls, ranks, inputs, pools
        self._runs = 0
        self._replay: Step | None = None
        self._skew = random.Random(f"{calls} {list(ranks.comms)}")
        self._expected, self._arenas, self._outs, self._wrong = {}, {}, {}, {}
        for rank in ranks.comms:
            results = [[call.expected(each, rank) for call in calls] for each in inputs]
            self._expected[rank] = [_packed(each) for each in results]
            self._arenas[rank], self._outs[rank] = lay_out(results[0])
            self._wrong[rank] = torch.zeros_like(self._arenas[rank], dtype=torch.bool)
        self._steps = [self._skewed(index) for index in range(len(calls))]

    def _skewed(self, index: int) -> Step:
        bound: dict[int, Callable[[], object]] = {
            rank: self.calls[index].bind(comm, self._pools[rank], self._outs[rank][index])
            for rank, comm in self._ranks.comms.items()
        }

        def step(rank: int) -> None:
            if self._skew.random() < 0.1 / self._ranks.n:
                self._ranks.delay(self._skew.randrange(LONGEST_DELAY))
            bound[rank]()

        return step

    def prepare(self) -> None:
        """Capture the graph, and load every kernel of a run while no rank waits for another."""
        self._ranks.run([partial(self._begin, 0), partial(self._compare, 0)])
        self._ranks.run([lambda rank: self._wrong[rank].zero_()])
        self._replay = self._ranks.capture(self._steps)

    def _begin(self, inputs: int, rank: int) -> None:
        self._pools[rank].copy_(self._inputs[inputs, rank])
        self._ranks.delay(self._skew.randrange(LONGEST_DELAY))

    def _compare(self, inputs: int, rank: int) -> None:
        self._wrong[rank].logical_or_(self._arenas[rank] != self._expected[rank][inputs])

    def run(self, eagerly: bool) -> None:
        inputs, self._runs = self._runs % INPUT_SETS, self._runs + 1
        steps = self._steps if eagerly or self._replay is None else [self._replay]
        self._ranks.run([partial(self._begin, inputs), *steps, partial(self._compare, inputs)])

    def wrong_words(self) -> int:
        return sum(int(wrong.sum()) for wrong in self._wrong.values())

    def mismatches(self) -> Iterator[str]:
        """Each rank's first. A word in a gap counts towards the output before it."""
        for rank, wrong in self._wrong.items():
            for word in wrong.nonzero()[:1, 0].tolist():
                byte, index, call, out = max(
                    (start, index, call, out)
                    for call, outs in enumerate(self._outs[rank])
                    for index, out in enumerate(outs)
                    if (start := out.storage_offset() * out.element_size()) <= 8 * word
                )
                element = (8 * word - byte) // out.element_size()
                yield f"{self.calls[call]} on rank {rank}: output {index}, near element {element}"


class Soak:
    """Every process must make it from the same plan, and run it with the same limits."""

    def __init__(self, ranks: Ranks, plan: Plan) -> None:
        self._ranks, self._rng = ranks, random.Random(plan.seed + ranks.n)
        rng, generator = self._rng, torch.Generator().manual_seed(plan.seed)
        size = 2 * (plan.max_rows + ranks.n) * max(plan.widths)
        drawn = [draw_pools(ranks.n, size, ranks.dtype, generator) for _ in range(INPUT_SETS)]
        inputs = torch.stack(drawn).to(ranks.device)
        pools = inputs[0].clone()

        def call(kind: str, least: int) -> Call:
            most = plan.max_rows if rng.random() < 0.1 else min(8, plan.max_rows)
            rows = rng.randint(min(least, most), most)
            return draw_call(rng, kind, rows, rng.choice(plan.widths), ranks.n, size)

        def draw(length: int) -> list[Call]:
            """With some rows of every kind, so that not even a short soak misses one."""
            calls = [call(kind, 1) for kind in KINDS]
            calls += [call(kind, 0) for kind in rng.choices(KINDS, k=length - len(KINDS))]
            return rng.sample(calls, len(calls))

        # Lengths differ, so that a call meets other slots from run to run.
        lengths = [plan.program_length + rng.randrange(4) for _ in range(plan.programs)]
        self._programs = [_Program(ranks, draw(length), inputs, pools) for length in lengths]
        ranks.check()  # waits for the set-up, which ran on another stream
        for program in self._programs:
            program.prepare()

    def run(self, most_calls: float, most_seconds: float) -> Iterator[Progress]:
        """Report after each round, until a limit or a wrong bit. A call that fails raises.

        Clocks differ, so the processes go by the slowest, which they learn after each round.
        """
        self._ranks.exchange(None)
        start, seconds, calls, runs, round_runs, wrong = time.monotonic(), 0.0, 0, 0, 2, 0
        while not wrong and calls < most_calls and seconds < most_seconds:
            for _ in range(round_runs):
                if calls < most_calls:
                    program = self._rng.choice(self._programs)
                    program.run(eagerly=runs % EAGER_EVERY == 1)
                    calls, runs = calls + len(program.calls), runs + 1
            self._ranks.check()
            own = sum(program.wrong_words() for program in self._programs)
            times, counts = zip(*self._ranks.exchange([time.monotonic() - start, own]), strict=True)
            round_runs *= 2 if max(times) - seconds < ROUND_SECONDS else 1
            seconds, wrong = max(times), sum(counts)
            found = (text for program in self._programs for text in program.mismatches())
            yield Progress(calls, seconds, wrong, next(found) if own else None)
