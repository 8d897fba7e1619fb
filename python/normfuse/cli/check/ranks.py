"""The ranks of a group that this process drives: all of them as streams, or one under torchrun."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from normfuse import Communicator
from normfuse._torch import spin_gpu
from normfuse.cli.check.world import World
from normfuse.runtime import devices

if TYPE_CHECKING:
    from typing_extensions import Self

Step = Callable[[int], object]  # takes a rank


class Ranks:
    """On a GPU each has a stream. Elsewhere a call ends before it returns, so each has a thread.

    While one waits for another on the same GPU, the host must not wait for that GPU. So a step
    allocates nothing new, and its kernels are loaded beforehand, as `capture` does.
    """

    def __init__(self, comms: Sequence[Communicator], world: World) -> None:
        self.comms, self._world = {comm.rank: comm for comm in comms}, world
        self.n, self.device, self.dtype = comms[0].world_size, comms[0].device, comms[0].dtype
        self.transport, self.transport_reason = comms[0].transport, comms[0].transport_reason
        on_gpu = self.device.type == "cuda"
        self._streams = {rank: torch.cuda.Stream() for rank in self.comms if on_gpu}
        self.can_capture = on_gpu and self.transport != "torch"

    def __enter__(self) -> Self:
        # Collecting a graph ruins a capture, and collecting a communicator waits for the GPU.
        self._collects = gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            for comm in self.comms.values():
                comm.__exit__(*error)
        finally:
            if self._collects:
                gc.enable()

    def __str__(self) -> str:
        return f"{self.n} ranks, {self.transport}"

    def run(self, steps: Sequence[Step]) -> None:
        """All ranks queue a step before any queues the next, so a full queue cannot deadlock."""
        if not self._streams:
            with ThreadPoolExecutor(len(self.comms)) as threads:
                list(threads.map(lambda rank: [step(rank) for step in steps], self.comms))
        for step in steps:
            for rank, stream in self._streams.items():
                with torch.cuda.stream(stream):
                    step(rank)

    def capture(self, steps: Sequence[Step]) -> Step | None:
        """A step that replays these as a graph, if they can be one. It runs none of them."""
        if not self.can_capture:
            return None
        graphs = {rank: torch.cuda.CUDAGraph() for rank in self.comms}

        def record(rank: int) -> None:
            graphs[rank].capture_begin(capture_error_mode="thread_local")  # NCCL has a watchdog
            try:
                for step in steps:
                    step(rank)
            finally:
                graphs[rank].capture_end()

        self.run([record])
        return lambda rank: graphs[rank].replay()

    def delay(self, cycles: int) -> None:
        if self._streams:
            spin_gpu(cycles)

    def exchange(self, value: Any) -> list[Any]:
        """Each process's value, once all have finished their work on the GPU."""
        devices.synchronize(self.device)
        return self._world.exchange(value)

    def check(self) -> None:
        for comm in self.comms.values():
            comm.check()
