"""Exchange small values through the process group's store.

Unlike the group's own collectives, a wait here can time out, name who is missing, and leave the
group usable. It never touches the GPU.
"""

import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from normfuse import abi
from normfuse.comm.errors import CollectiveError

_GAVE_UP = "gave up"


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        store = group.get_group_store()
        made = store.add(f"normfuse/made/{self.rank}", 1)
        self._store = PrefixStore(f"normfuse/{made}", store)
        self._step = 0

    def exchange(self, value: Any, timeout: float) -> list[Any]:
        """Every rank's value, in rank order. Raises CollectiveError if any fails to come."""
        self._step += 1
        keys = [f"{self._step}/{rank}" for rank in range(self.ranks)]
        try:
            self._store.set(keys[self.rank], json.dumps(value))
            self._store.wait(keys, timedelta(seconds=max(timeout, 0.001)))  # 0 means for ever
            values = self._store.multi_get(keys)
            # Every rank has reached this step, so none can still be reading the one before.
            self._store.delete_key(f"{self._step - 1}/{self.rank}")
        except RuntimeError as error:
            raise CollectiveError(dict.fromkeys(self._give_up(keys), abi.RANK_MISSING)) from error
        if _GAVE_UP.encode() in values:
            raise CollectiveError({self.rank: abi.RANK_MISSING})
        return [json.loads(value) for value in values]

    def _give_up(self, keys: list[str]) -> list[int]:
        """Warn latecomers off, and return the missing ranks."""
        others = [rank for rank in range(self.ranks) if rank != self.rank]
        with suppress(RuntimeError):  # the store may have died with the rank that hosted it
            self._store.set(keys[self.rank], _GAVE_UP)
            return [rank for rank in others if not self._store.check([keys[rank]])] or others
        return others
