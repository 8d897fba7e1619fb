"""The words in host memory where a failed kernel says what went wrong, and the host ends waits."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from normfuse.comm.call import Settings
from normfuse.spec import constants

_ALL_WELL = bytes(4 * constants.MAX_RANKS)


class Status:
    """Pinned, so that the GPU and the host can each read and write it with no synchronisation."""

    def __init__(self, settings: Settings) -> None:
        pinned = settings.device.type == "cuda"
        self._words = torch.zeros(
            constants.MAX_RANKS, dtype=torch.int32, device="cpu", pin_memory=pinned
        )
        self.address = self._words.data_ptr()
        self._view = (ctypes.c_int32 * constants.MAX_RANKS).from_address(self.address)
        # By the byte, so that a flag never overwrites a cause that a kernel has just written.
        self._own = (ctypes.c_uint8 * 4).from_address(self.address + 4 * settings.rank)

    def failures(self) -> dict[int, int]:
        if bytes(self._view) == _ALL_WELL:
            return {}
        causes = (word & constants.CAUSE_MASK for word in self._view)
        return {rank: cause for rank, cause in enumerate(causes) if cause}

    def abort(self) -> None:
        if not self.failures():  # else the waits are ending already, and that is the better report
            self._own[0] = constants.ABORTED

    @contextmanager
    def leaving(self) -> Iterator[None]:
        self._own[3] = constants.LEAVING >> 24
        try:
            yield
        finally:
            self._own[3] = 0
