"""How calls are timed, and what a suite hands over to be timed."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.cli.bench.peers import Peers

OURS, COPY, UNFUSED = "normfuse", "copy", "unfused"
HINTED = "prefetch"  # our call, told the next GEMM's weight
PLAIN = "plain"  # our call without the fusion that a suite is about
GEMMS = "gemms"  # ends the name of a suite whose figures are differences, which can be 0 or less
FEW_ROWS = 170
CALLS_PER_GRAPH = 200
REPLAYS = 9

Step = Callable[[], Any]


class Case(NamedTuple):
    """Each contender is a function that measures it. One named twice keeps its better time."""

    label: str
    group: str  # cases are summarised by group
    contenders: list[tuple[str, Callable[[], float]]]


class Result(NamedTuple):
    suite: str
    label: str
    group: str
    times: dict[str, float]


@dataclass
class Context:
    device: torch.device
    peers: Peers
    rows: list[int] | None
    widths: list[int] | None
    ranks: list[int]
    skipped: set[str]
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def shapes(self, usual: dict[int, Sequence[int]]) -> Iterator[tuple[int, int]]:
        """(rows, width): the user's, else the suite's own, of which a CPU takes the small ones."""
        for width in self.widths or usual:
            own = usual.get(width, next(iter(usual.values())))
            counts = self.rows or [n for n in own if self.on_gpu or n <= FEW_ROWS]
            if not counts:
                self.problems[OURS] = "a suite's own shapes are too large for a CPU; pass --rows"
            for rows in counts:
                yield rows, width

    def buffer_sets(self, is_few: bool, bytes_each: int) -> int:
        """Few rows stay in the cache, as they do in decoding. Many must come from memory,
        even in place, where a set takes half the bytes that a call moves."""
        if is_few or not self.on_gpu:
            return 1
        l2: int = torch.cuda.get_device_properties(self.device).L2_cache_size
        return min(-(-16 * l2 // bytes_each), 1000)

    @contextmanager
    def excusing(self, name: str) -> Iterator[None]:
        """A rival's failure is noted, and only our own ends the run."""
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            self.problems[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    def measure(self, case: Case) -> dict[str, float]:
        times: dict[str, float] = {}
        for name, measure in case.contenders:
            if name not in self.skipped:
                with self.excusing(name):
                    times[name] = min(measure(), times.get(name, float("inf")))
        return times


def time_on_host(step: Step, calls: int, between: Step = lambda: None) -> float:
    """Median microseconds that the host spends on a call."""
    times = []
    for _ in range(REPLAYS + 1):
        between()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])


@cache
def _stream(index: int) -> torch.cuda.Stream:
    """Kept, so that every contender is timed on the same streams."""
    return torch.cuda.Stream()


def time_graphs(streams_steps: Sequence[Sequence[Step]], calls: int) -> float:
    """Median microseconds a call. Each list of steps is cycled through in a graph of its own, and
    the graphs replay side by side."""
    streams = [_stream(index) for index in range(len(streams_steps))]
    graphs = [torch.cuda.CUDAGraph() for _ in streams_steps]
    torch.cuda.synchronize()
    for graph, stream, steps in zip(graphs, streams, streams_steps, strict=True):
        # Keeping each step's last result makes a function that allocates rotate its outputs too.
        results: list[Any] = [None] * len(steps)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            try:
                for call in range(calls):
                    results[call % len(steps)] = None
                    results[call % len(steps)] = steps[call % len(steps)]()
            finally:
                graph.capture_end()

    times = []
    for _ in range(REPLAYS):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:  # the first replay absorbs the skew between the launches
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            event.record(streams[0])
        torch.cuda.synchronize()
        times.append(events[0].elapsed_time(events[1]) * 1e3 / calls)
    return float(statistics.median(times))


def time_steps(context: Context, steps: Sequence[Step], is_few: bool) -> float:
    if not context.on_gpu:
        return time_on_host(steps[0], 1)
    steps[0]()  # whatever it must compile, it does before the capture
    return time_graphs(
        [steps], CALLS_PER_GRAPH if is_few else max(len(steps), 4 // len(steps) * len(steps))
    )
