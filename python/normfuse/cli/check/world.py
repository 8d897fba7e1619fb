"""The processes of one run: several under torchrun, and otherwise one."""

from typing import Any

import torch.distributed as dist

from normfuse.comm.rendezvous import Rendezvous

TIMEOUT = 400.0


class NotRun(Exception):
    """The check could not run here, so what it covers is unverified."""


class World:
    """They meet in the group's store, which works whatever state a GPU is in."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._meeting = None if group is None else Rendezvous(group)

    def _meet(self, value: Any, has_finished: bool) -> tuple[list[Any], list[int]]:
        """(each process's value, the ranks that have finished their check)"""
        note = value, has_finished
        notes = [note] if self._meeting is None else self._meeting.exchange(note, TIMEOUT)
        return [note[0] for note in notes], [rank for rank, note in enumerate(notes) if note[1]]

    def exchange(self, value: Any) -> list[Any]:
        """Each process's value, in the midst of a check."""
        values, finished = self._meet(value, False)
        if finished:
            raise NotRun(f"rank {finished[0]} stopped early")
        return values

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, between checks. It stops any that are still in one."""
        while True:
            values, finished = self._meet(value, True)
            if len(finished) == self.size:
                return values
