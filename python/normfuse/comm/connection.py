"""What a communicator holds, and how it is given back: by close(), the collector, or at exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from normfuse.comm import nccl, waiting
from normfuse.comm.call import Settings, Transport
from normfuse.comm.errors import describe
from normfuse.comm.heap import Slab
from normfuse.runtime.log import warn_once

COLLECTOR_TIMEOUT = 0.1

_OPEN: set["Connection"] = set()
_DROPPED: list["Connection"] = []  # collected while the device could not be waited for
_INHERITED: list["Connection"] = []
_LEAVING = threading.RLock()


@dataclass(eq=False)
class Connection:
    settings: Settings
    name: str
    reason: str
    transport: Transport
    slab: Slab | None
    for_cpu: Transport | None
    order: Tensor  # each traced call mutates it, so that no compiler reorders calls or drops one
    is_fallback: bool = False  # it has the torch transport, which was not asked for

    def __post_init__(self) -> None:
        _OPEN.add(self)

    def failures(self) -> dict[int, int]:
        return self.transport.failures() or (self.for_cpu.failures() if self.for_cpu else {})

    def abort(self) -> None:
        self.transport.abort()
        if self.for_cpu:
            self.for_cpu.abort()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the device. Whatever interrupts that aborts the calls that it waited for."""
        try:
            waiting.synchronize(self.settings.device, timeout)
        except BaseException as error:
            if timeout is None or not isinstance(error, futures.TimeoutError):
                self.abort()
            raise

    def _release(self, timeout: float | None) -> None:
        """Needs no barrier: a peer's mapping keeps this rank's memory alive while it reads."""
        try:
            # Freed under a running kernel, the workspace would take the context down with it.
            if self.slab is not None:
                self.wait(timeout)
                self.slab.release()
        except BaseException:
            _DROPPED.append(self)
            raise
        _OPEN.discard(self)

    def close(self) -> None:
        self._release(None)
        if self.slab is not None:
            release_dropped()

    def drop(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The collector's close(). It must not hold up a program that is on its way out."""
        if is_finalizing() or self not in _OPEN:  # then this module's names may be gone
            return
        self.for_cpu = None  # it holds the process group, whose port a new world may need
        on_gpu = self.slab is not None and self.settings.device.type == "cuda"
        if on_gpu and torch.cuda.is_current_stream_capturing():  # which forbids the wait
            _DROPPED.append(self)
            return
        with suppress(futures.TimeoutError):
            self._release(COLLECTOR_TIMEOUT)


def new_order(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, device=device)


def release_dropped() -> None:
    while _DROPPED:
        _DROPPED.pop()._release(None)


@contextmanager
def leaving() -> Iterator[None]:
    """Meanwhile every wait for a peer times out soon. A wait for the device lasts as long as any
    communicator's, so this covers all of them."""
    with _LEAVING, ExitStack() as stack:
        for connection in list(_OPEN):
            stack.enter_context(connection.transport.leaving())
        nccl.end_stuck()
        yield


@atexit.register
def _leave_at_exit() -> None:
    healthy = [connection for connection in list(_OPEN) if not connection.failures()]
    with leaving():
        for connection in list(_OPEN):
            if connection.slab is not None:
                connection.wait()
    for failures in filter(None, map(Connection.failures, healthy)):
        warn_once(f"At exit, {describe(failures)}. To wait for late ranks, call close() first")


def _disown() -> None:
    """A forked child shares its parent's status words, and can neither wait for its GPU nor free
    its memory."""
    _INHERITED.extend(_OPEN)
    _OPEN.clear()
    _DROPPED.clear()


os.register_at_fork(after_in_child=_disown)
