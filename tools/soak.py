"""Run a million mixed collective calls on ranks that are streams, and check every bit.

A few random programs of calls run in a random order, mostly as graphs. Each run has other inputs
than the one before, so stale data cannot pass. A rank checks a whole program's results at once, on
the GPU, so that nothing comes between its calls.
"""

import argparse
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

import normfuse
from normfuse import Communicator
from normfuse.kernels.iris import layout

PLAIN = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
KINDS = (*PLAIN, "norm", "sharded norm", "fp8 norm", "scattered norm", "dual norm")
VARIANTS = 3  # sets of inputs
EAGER_EVERY = 100  # runs of a program
WRAP = 1 << (64 - layout.TICKET_BITS)  # where the epoch and every narrower counter wrap too
LONGEST_DELAY = 40_000  # cycles
FP8 = normfuse.Fp8("row")

Step = Callable[[int], object]  # takes a rank


class Call:
    """A random call. Its inputs are views of a pool: [x, shared by all ranks][element]."""

    def __init__(self, rng: random.Random, n: int, options: argparse.Namespace, pool: int) -> None:
        self.kind, self.width = rng.choice(KINDS), rng.choice(options.widths)
        most = options.max_rows if rng.random() < 0.1 else min(8, options.max_rows)
        rows = rng.randint(0, most)
        self.rows = -(-rows // n) * n if self.kind == "all_to_all" else rows
        owners = rng.choices(range(n), k=self.rows)
        self.counts = [owners.count(rank) for rank in range(n)]
        self._starts = [rng.randrange(0, pool // 2, 8) for _ in range(3)]

    def _inputs(self, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(x, residual, weight)"""
        x, residual, weight = self._starts
        size, shape = self.rows * self.width, (self.rows, self.width)
        return (
            pool[0, x : x + size].view(shape),
            pool[1, residual : residual + size].view(shape),
            pool[1, weight : weight + self.width],
        )

    def _dual_weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        quarter = self.width // 4
        return weight[: 2 * quarter], weight[2 * quarter : 3 * quarter]

    def expected(self, pools: Tensor) -> list[Sequence[Tensor]]:
        """Each rank's outputs, by torch's sums and copies and then the local norms."""
        n, (_, residual, weight) = len(pools), self._inputs(pools[0])
        xs = [self._inputs(pool)[0] for pool in pools]
        if self.kind == "all_to_all":
            return [[torch.cat([x.tensor_split(n)[rank] for x in xs])] for rank in range(n)]
        if self.kind in ("all_gather", "dual norm"):
            whole = torch.cat([x.split(self.counts)[rank] for rank, x in enumerate(xs)])
            if self.kind == "all_gather":
                return [[whole]] * n
            w1, w2 = self._dual_weights(weight)
            first, second = whole[:, : len(w1)], whole[:, len(w1) : len(w1) + len(w2)]
            return [[whole, *normfuse.dual_rms_norm(first, w1, second, w2)]] * n

        total = sum((x.float() for x in xs[1:]), xs[0].float()).to(pools.dtype)
        if self.kind == "fp8 norm":
            q, summed = normfuse.add_rms_norm_fp8(total, residual, weight, quant=FP8)
            assert q.scales is not None
            return [[q.values, q.scales, summed]] * n
        results = [total] if self.kind in PLAIN else normfuse.add_rms_norm(total, residual, weight)
        owned = list(zip(*(result.split(self.counts) for result in results), strict=True))
        if self.kind == "sharded norm":
            return [[results[0], own[1]] for own in owned]
        return [results] * n if self.kind in ("all_reduce", "norm") else [*owned]

    def bind(self, comm: Communicator, pool: Tensor, outs: list[Tensor]) -> Callable[[], object]:
        (x, residual, weight), counts = self._inputs(pool), self.counts
        own_x, own_residual = (tensor.split(counts)[comm.rank] for tensor in (x, residual))
        out, last = outs[0], outs[-1]
        fused = partial(comm.all_reduce_rms_norm, x, weight=weight, out=out, residual_out=last)
        w1, w2 = self._dual_weights(weight)
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: comm.all_reduce(x, out=out),
            "reduce_scatter": lambda: comm.reduce_scatter(x, counts=counts, out=out),
            "all_gather": lambda: comm.all_gather(own_x, counts=counts, out=out),
            "all_to_all": lambda: comm.all_to_all(x, out=out),
            "norm": lambda: fused(residual),
            "sharded norm": lambda: fused(own_residual, sharded_residual=True, counts=counts),
            "fp8 norm": lambda: fused(residual, quant=FP8, out=normfuse.Quantized(*outs[:2])),
            "scattered norm": lambda: comm.reduce_scatter_rms_norm(
                x, own_residual, weight, counts=counts, out=out, residual_out=last
            ),
            "dual norm": lambda: comm.all_gather_dual_rms_norm(
                own_x, w1, w2, counts=counts, out=out, out1=outs[1], out2=last
            ),
        }
        return calls[self.kind]


def lay_out(calls: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[list[Tensor]]]:
    """One zeroed arena of int64 words, and views of it like these tensors, with gaps between."""

    def room(tensor: Tensor) -> int:
        return (tensor.nbytes + 31) // 16 * 16

    size = sum(room(tensor) for tensors in calls for tensor in tensors)
    rest = arena = calls[0][0].new_zeros(size, dtype=torch.uint8)
    views: list[list[Tensor]] = []
    for tensors in calls:
        views.append([])
        for tensor in tensors:
            views[-1].append(rest[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            rest = rest[room(tensor) :]
    return arena.view(torch.int64), views


def packed(calls: Sequence[Sequence[Tensor]]) -> Tensor:
    arena, views = lay_out(calls)
    for targets, sources in zip(views, calls, strict=True):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    return arena


class Ranks:
    """Streams on a GPU; threads on the tests' simulator, which runs a kernel as it is launched."""

    def __init__(self, n: int, options: argparse.Namespace) -> None:
        tokens, hidden = options.max_rows + n, max(options.widths)
        self.comms = normfuse.testing.local_ranks(
            n,
            max_tokens=tokens,
            hidden=hidden,
            timeout=options.timeout,
            transport=options.transport,
            push_limit=options.push_limit,
            max_sms=2**31 - 1,  # an even split, which reaches the most kernels and grids
        )
        self.n, self.device = n, self.comms[0].device
        self.streams = [torch.cuda.Stream() for _ in range(n) if self.device.type == "cuda"]
        self.pool_size = 2 * tokens * hidden
        self.variants = torch.randn(VARIANTS, n, 2, self.pool_size, device=self.device).bfloat16()
        self.variants[:, 1:, 1] = self.variants[:, :1, 1]
        self.pools = self.variants[0].clone()
        self.wrong_words = torch.zeros(n, dtype=torch.int64, device=self.device)

    def counters(self, rank: int) -> Tensor:
        """The rank's counts of calls started and finished, as both transports place them."""
        slab = self.comms[rank]._endpoint._open().slab
        assert slab is not None
        return slab.local.view(torch.int64)[layout.TICKETS : layout.FINISHED + 1 : layout.FINISHED]

    def run(self, steps: Sequence[Step]) -> None:
        """All ranks queue a step before any queues the next, so a full queue cannot deadlock."""
        if not self.streams:
            with ThreadPoolExecutor(self.n) as threads:
                list(threads.map(lambda rank: [step(rank) for step in steps], range(self.n)))
        for step in steps:
            for rank, stream in enumerate(self.streams):
                with torch.cuda.stream(stream):
                    step(rank)

    def delay(self, cycles: int) -> None:
        if self.streams:
            torch.cuda._sleep(cycles)


class Program:
    def __init__(self, rng: random.Random, ranks: Ranks, options: argparse.Namespace) -> None:
        self._ranks, self._rng, self._runs, every = ranks, rng, 0, range(ranks.n)
        # Lengths differ, so that a call meets other slots from run to run.
        length = options.program_length + rng.randrange(4)
        self.calls = [Call(rng, ranks.n, options, ranks.pool_size) for _ in range(length)]
        self._expected = []
        for pools in ranks.variants:
            by_rank = list(zip(*(call.expected(pools) for call in self.calls), strict=True))
            self._expected.append([packed(results) for results in by_rank])
        self._arenas, outs = zip(*map(lay_out, by_rank), strict=True)
        self._steps = [
            self._skewed([call.bind(ranks.comms[r], ranks.pools[r], outs[r][i]) for r in every])
            for i, call in enumerate(self.calls)
        ]
        self._graphs = [torch.cuda.CUDAGraph() for _ in ranks.streams]

    def _skewed(self, by_rank: list[Callable[[], object]]) -> Step:
        def step(rank: int) -> None:
            if self._rng.random() < 0.1 / len(by_rank):
                self._ranks.delay(self._rng.randrange(LONGEST_DELAY))
            by_rank[rank]()

        return step

    def prepare(self, rank: int) -> None:
        """Capture the graph, and load every kernel of a run while no rank waits for another."""
        self._begin(0, rank)
        self._compare(0, rank)
        if self._graphs:
            self._graphs[rank].capture_begin()
            for step in self._steps:
                step(rank)
            self._graphs[rank].capture_end()

    def _begin(self, variant: int, rank: int) -> None:
        self._ranks.pools[rank].copy_(self._ranks.variants[variant, rank])
        self._ranks.delay(self._rng.randrange(LONGEST_DELAY))

    def _compare(self, variant: int, rank: int) -> None:
        self._ranks.wrong_words[rank].add_(
            (self._arenas[rank] != self._expected[variant][rank]).sum()
        )

    def run(self, eagerly: bool) -> None:
        variant, self._runs = self._runs % VARIANTS, self._runs + 1
        replay: list[Step] = [lambda rank: self._graphs[rank].replay()]
        steps = self._steps if eagerly or not self._graphs else replay
        self._ranks.run([partial(self._begin, variant), *steps, partial(self._compare, variant)])


def soak(n: int, options: argparse.Namespace) -> bool:
    """Whether every bit was right. A call that fails raises CollectiveError."""
    rng = random.Random(options.seed + n)
    torch.manual_seed(options.seed)
    ranks = Ranks(n, options)
    programs = [Program(rng, ranks, options) for _ in range(options.programs)]
    first = WRAP - min(options.calls // 2, 5000)
    for rank in range(n):
        ranks.counters(rank).fill_((first - WRAP) << layout.TICKET_BITS)

    def wrong_words() -> int:
        for comm in ranks.comms:
            comm.check()
        return int(ranks.wrong_words.sum())

    wrong_words()  # waits for the set-up, which ran on another stream
    ranks.run([program.prepare for program in programs])
    wrong_words()
    ranks.wrong_words.zero_()
    wrong, calls, runs, start = wrong_words(), 0, 0, time.monotonic()
    elapsed = reported = 0.0
    done = False
    while not done:
        program = rng.choice(programs)
        program.run(eagerly=runs % EAGER_EVERY == 1)
        calls, runs, elapsed = calls + len(program.calls), runs + 1, time.monotonic() - start
        done = calls >= options.calls or elapsed > options.seconds
        if done or elapsed > reported + 2:
            wrong, reported = wrong_words(), elapsed
            done = done or wrong > 0
            name = f"{n} ranks, {ranks.comms[0].transport}"
            print(f"{name}: {calls:,} calls, {elapsed:.0f} s, {wrong} wrong words", flush=True)

    counts = {word >> layout.TICKET_BITS for r in range(n) for word in ranks.counters(r).tolist()}
    if counts != {first + calls - WRAP}:
        raise RuntimeError(f"the counters stand at {counts}, not at {first + calls - WRAP}")
    for comm in ranks.comms:
        comm.close()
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
    add("--widths", type=int, nargs="+", default=[111, 128, 1024, 4096, 7168], help="4 or more")
    add("--max-rows", type=int, default=64, help="of one call in ten; the rest have up to 8")
    add("--push-limit", type=int, default=32768, help="low, so that both algorithms run often")
    add("--programs", type=int, default=8, help="how many random sequences of calls")
    add("--program-length", type=int, default=128, help="calls in a graph")
    add("--timeout", type=float, default=10.0, help="of a wait, in seconds")
    add("--seed", type=int, default=0, help="of the programs, the inputs and the skew")
    options = parser.parse_args(arguments)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # read as CUDA starts
    return 0 if all(soak(n, options) for n in options.ranks) else 1


if __name__ == "__main__":
    sys.exit(main())
