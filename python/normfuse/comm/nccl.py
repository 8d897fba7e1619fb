"""End NCCL operations that wait for a lost peer. Only aborting their process group can."""

import os
import time
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist

from normfuse.comm.waiting import poll
from normfuse.spec import constants

TO_START = 1.0  # seconds
TO_FINISH = constants.LEAVING_TIMEOUT_NS / 1e9


class Operation(NamedTuple):
    queued_at: float
    started: torch.cuda.Event  # from just before it on its stream
    work: dist.Work


class Queue:
    """One transport's operations that may be unfinished."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.was_aborted = group, False
        self.operations: list[Operation] = []
        _QUEUES.add(self)

    def add(self, started: torch.cuda.Event, work: dist.Work) -> None:
        unfinished = [each for each in self.operations if not each.work.is_completed()]
        self.operations = [*unfinished, Operation(time.monotonic(), started, work)]

    def abort(self) -> None:
        """Spares the group if all finish soon."""
        if not poll(lambda: all(each.work.is_completed() for each in self.operations), TO_FINISH):
            self.abort_group()

    def abort_group(self) -> None:
        self.operations, self.was_aborted = [], True
        self._group.abort()


_QUEUES: WeakSet[Queue] = WeakSet()
os.register_at_fork(after_in_child=_QUEUES.clear)


def end_stuck() -> None:
    """Of every transport, oldest first, since one that is stuck holds up those behind it."""
    pairs = [(each, queue) for queue in list(_QUEUES) for each in queue.operations]
    for operation, queue in sorted(pairs, key=lambda pair: pair[0].queued_at):
        if queue.was_aborted:
            continue
        if not poll(operation.started.query, TO_START):
            return  # the host's own work is ahead of it, and its peers may yet need it
        if not poll(operation.work.is_completed, TO_FINISH):
            queue.abort_group()
