"""Open a kernel transport on every rank: find room, map peer memory, and try it out.

A rank that went on alone would hang the rest, so each step's outcome is shared before the next.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from normfuse.comm import connection, heap, iris, native, survey, trial, waiting
from normfuse.comm.call import Settings, Transport
from normfuse.comm.errors import CollectiveError
from normfuse.comm.rendezvous import Rendezvous
from normfuse.runtime import devices

T = TypeVar("T")
WORKSPACE_BYTES = {"native": native.workspace_bytes, "iris": iris.workspace_bytes}
KERNEL_TRANSPORTS: dict[str, Callable[[Settings, heap.Slab], Transport]] = {
    "native": native.NativeTransport,
    "iris": iris.IrisTransport,
}
STRANDED_AFTER = 2.0  # seconds in an allocator, once a peer has failed in it


class Refused(Exception):
    """Every rank has learnt that this way does not work, and may go on to the next."""


class _Stranded(heap.PeerFailed):
    """And this rank's thread is still in the allocator."""


def _lacks_memory(error: Exception) -> bool:
    """The allocators pass on the driver's own words, under several types."""
    said = str(error).lower().replace("_", " ")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in said


class Opener:
    def __init__(
        self,
        settings: Settings,
        group: dist.ProcessGroup,
        meeting: Rendezvous,
        reports: list[survey.Report],
        timeout: float,
    ) -> None:
        self._settings, self._group, self._meeting = settings, group, meeting
        self._reports, self._timeout = reports, timeout
        self._dead_heaps: set[str] = set()
        self.reasons: list[str] = []  # for each way that was passed over

    def open(self, name: str) -> tuple[Transport, heap.Slab] | None:
        try:
            if problem := survey.transport_problem(name, self._reports):
                raise Refused(problem)
            size = WORKSPACE_BYTES[name](self._settings)
            self._step(partial(self._prepare, name))
            self._step(partial(self._expect_room, size))
            if self._settings.ranks == 1:
                slab = self._step(lambda: heap.on_one_device(size, self._settings.device, 1)[0])
                return self._step(partial(self._start, name, self._settings, slab)), slab
        except Refused as refusal:
            self.reasons.append(f"not {name}: {refusal}")
            return None
        # A link that has failed one transport's trial would only delay the other's.
        for source in [s for s in (heap.IRIS, heap.SYMMETRIC) if s not in self._dead_heaps]:
            try:
                with ExitStack() as undo:
                    slab = self._map(source, size, undo)
                    self._try_out(name, slab)
                    transport = self._step(partial(self._start, name, self._settings, slab))
                    undo.pop_all()
                return transport, slab
            except Refused as refusal:
                self.reasons.append(f"not {name} with peer memory from {source}: {refusal}")
        return None

    def _step(self, work: Callable[[], T], may_be_short: bool = False) -> T:
        """work(), once it has succeeded on every rank."""
        try:
            result = work()
        except Exception as error:  # whatever it is, the other ranks must hear of it
            note = {
                "text": f"on rank {self._settings.rank}, {str(error) or repr(error)}",
                "memory": _lacks_memory(error) and not may_be_short,
                "bystander": isinstance(error, heap.PeerFailed),
                "stranded": isinstance(error, _Stranded),
            }
            self._meeting.raise_alarm()
            with suppress(CollectiveError):  # this rank's own fault is the better report
                self._share(note)
            raise
        self._share(None)
        return result

    def _share(self, own: dict[str, Any] | None) -> None:
        """Raises the same error on every rank, if any has a failure to tell of."""
        notes = [note for note in self._meeting.exchange(own, self._timeout) if note]
        if not notes:
            return
        first = min(notes, key=lambda note: (note["bystander"], not note["memory"]))
        if any(note["stranded"] for note in notes):
            raise RuntimeError(
                f"{first['text']}. That left other ranks inside the allocator, so this process "
                "group's own collectives can no longer be used"
            )
        # If no rank has room the limits are too large, and the torch transport needs none.
        if first["memory"] and sum(not note["bystander"] for note in notes) < self._settings.ranks:
            raise torch.OutOfMemoryError(f"out of memory {first['text']}")
        raise Refused(first["text"])

    def _start(self, name: str, settings: Settings, slab: heap.Slab) -> Transport:
        transport = KERNEL_TRANSPORTS[name](settings, slab)
        waiting.synchronize(settings.device)
        return transport

    def _prepare(self, name: str) -> None:
        """Make the trial's call alone, so that no rank waits in it for another's compiler."""
        s = self._settings
        waiting.synchronize(s.device)
        connection.release_dropped()
        if s.ranks > 1:
            alone = s._replace(rank=0, ranks=1, max_tokens=1, hidden=min(s.hidden, 128))
            (slab,) = heap.on_one_device(WORKSPACE_BYTES[name](alone), s.device, 1)
            trial.run(self._start(name, alone, slab), alone, "one rank")

    def _expect_room(self, size: int) -> None:
        s = self._settings
        sharers = len(survey.ranks_on_gpu_of(self._reports, s.rank))
        if devices.free_bytes(s.device) < size * sharers:
            torch.cuda.empty_cache()  # peer memory does not come from torch's pool
        if (free := devices.free_bytes(s.device)) < size * sharers:
            each = f" for each of {sharers} ranks on this GPU" if sharers > 1 else ""
            raise MemoryError(
                f"the workspace needs {size:,} bytes{each}, but {free:,} are free; lower "
                "max_tokens or hidden, or free some memory"
            )

    def _map(self, source: str, size: int, undo: ExitStack) -> heap.Slab:
        device = self._settings.device
        if problem := survey.heap_problem(source, self._reports):
            raise Refused(problem)
        if source == heap.IRIS:
            # It allocates and maps in one collective, in which no rank must run short.
            self._step(partial(self._expect_room, heap.bytes_taken(source, size)), True)
            work = partial(heap.from_iris, size)
        else:
            local = self._step(partial(heap.allocate_symmetric, size, device))
            indices_repeat = len({each["index"] for each in self._reports}) < len(self._reports)
            work = partial(heap.map_symmetric, local, self._group, indices_repeat)

        def map_slab() -> heap.Slab:
            slab = self._beside_peers(source, work)
            undo.callback(slab.release)
            return slab

        return self._step(map_slab)

    def _beside_peers(self, source: str, work: Callable[[], heap.Slab]) -> heap.Slab:
        """An allocator's own collective waits long for a peer that has failed, and deafly."""
        device = self._settings.device

        def on_device() -> heap.Slab:
            devices.make_current(device)
            return work()

        mapping = waiting.in_thread(on_device)
        try:
            waiting.poll(lambda: mapping.done() or self._meeting.is_alarmed(), self._timeout)
            if not waiting.poll(mapping.done, STRANDED_AFTER):
                raise _Stranded(f"{source} did not finish mapping its peers")
        except BaseException:
            heap.stranded.add(source)
            if source == heap.IRIS:  # its NCCL barrier would hold up every wait for the device
                waiting.in_thread(self._group.abort)
            raise
        return mapping.result()

    def _try_out(self, name: str, slab: heap.Slab) -> None:
        for channel, push_limit in trial.PUSH_LIMITS.items():
            settings = self._settings._replace(timeout=trial.TIMEOUT, push_limit=push_limit)
            transport = self._step(partial(self._start, name, settings, slab))
            try:
                self._step(partial(trial.run, transport, settings, channel))
            except Refused as refusal:
                self._dead_heaps.add(slab.source)
                raise Refused(f"{refusal}; check the GPUs' links, IOMMU and ACS") from None
