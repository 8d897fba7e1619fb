"""Exchange small values through the process group's store.

Unlike the group's own collectives, a wait here can time out, be interrupted, name who is missing,
and leave the group usable. It never touches the GPU.
"""

import json
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from normfuse.comm.errors import CollectiveError
from normfuse.comm.waiting import poll
from normfuse.spec import constants

_ABANDONED = "abandoned"


class Rendezvous:
    """Each rank's n-th on a group meets every other rank's n-th."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self.is_aborted = False  # any thread may set it, to end a wait
        self._step = 0
        store = group.get_group_store()
        # A rank that missed a meeting would otherwise stay one behind the rest for ever.
        while True:
            made = store.add(f"normfuse/made/{self.rank}", 1)
            self._store = dist.PrefixStore(f"normfuse/{made}", store)  # type: ignore[attr-defined]
            if not self._store.check([_ABANDONED]):
                break

    def exchange(self, value: Any, timeout: float) -> list[Any]:
        """Every rank's value, in rank order. Raises CollectiveError if any fails to come."""
        self._step += 1
        keys = [f"{self._step}/{rank}" for rank in range(self.ranks)]
        notes = None
        with suppress(RuntimeError):  # the store may have died with the rank that hosted it
            self._store.set(keys[self.rank], json.dumps({"value": value}))
            # The store's own wait could be neither interrupted nor aborted.
            if poll(lambda: self.is_aborted or self._store.check(keys), timeout):
                notes = None if self.is_aborted else self._store.multi_get(keys)
        if self.is_aborted:
            self.leave()
            raise CollectiveError({self.rank: constants.ABORTED})
        if notes is None:
            raise CollectiveError(self._give_up(keys))
        read = [json.loads(note) for note in notes]
        if causes := [pair for note in read for pair in note.get("causes", [])]:
            raise CollectiveError(dict(causes))
        # Every rank has reached this step, so none can still be reading the one before.
        with suppress(RuntimeError):  # the store's host may have finished its work, and gone
            self._store.delete_key(f"{self._step - 1}/{self.rank}")
        return [note["value"] for note in read]

    def raise_alarm(self) -> None:
        """Tell ranks that are busy elsewhere that this one brings bad news to the next exchange."""
        self._store.set(f"alarm/{self._step}", "")

    def is_alarmed(self) -> bool:
        return bool(self._store.check([f"alarm/{self._step}"]))

    def leave(self) -> None:
        """Tell the others that this rank has aborted. They may be at this exchange, or the next."""
        for step in (self._step, self._step + 1):
            self._report(step, {self.rank: constants.ABORTED})

    def _report(self, step: int, causes: dict[int, int]) -> None:
        with suppress(RuntimeError):
            self._store.set(f"{step}/{self.rank}", json.dumps({"causes": list(causes.items())}))
            self._store.set(_ABANDONED, "")

    def _give_up(self, keys: list[str]) -> dict[int, int]:
        """The missing ranks. Whoever comes later, or waits longer, is told the same."""
        missing = [rank for rank in range(self.ranks) if rank != self.rank]
        with suppress(RuntimeError):
            missing = [rank for rank in missing if not self._store.check([keys[rank]])] or missing
        causes = dict.fromkeys(missing, constants.RANK_MISSING)
        self._report(self._step, causes)
        return causes
