"""One collective call, as every transport receives it."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from normfuse.runtime.request import Norm, Request, outputs_of
from normfuse.spec import constants, flags


class Settings(NamedTuple):
    """A communicator's limits. All but `rank` and `device` are equal on every rank."""

    rank: int
    ranks: int
    max_tokens: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    timeout: float
    push_limit: int | None  # None for the transport's default
    max_sms: int  # that grids are sized for
    max_blocks: int  # in any grid, or 0

    def push_limit_on(self, transport: str) -> int:
        """docs/protocol.md derives the defaults."""
        if self.push_limit is not None:
            return self.push_limit
        if transport != "native":
            return 1_300_000 * self.ranks // max((self.ranks - 1) ** 2, 1)
        each = constants.PUSH_BYTES_PER_SM if self.ranks > 2 else constants.PAIR_PUSH_BYTES_PER_SM
        return self.max_sms * each


class Call(NamedTuple):
    """In the order of the FFI. A plain collective's request passes its rows through to `out`."""

    op: int
    x: Tensor
    add_in: Tensor | None
    gathered: Tensor | None  # only in a gather with a dual norm, which alone uses `second`
    max_sms: int
    first: Request
    second: Request
    counts: Sequence[int]  # each rank's rows
    tag: int = 0
    prefetch: Tensor | None = None

    @property
    def rows(self) -> int:
        return sum(self.counts)

    @property
    def is_plain(self) -> bool:
        return bool(self.first.flags & flags.PASS_THROUGH)

    @property
    def is_sharded(self) -> bool:
        return bool(self.first.flags & flags.SHARDED_RESIDUAL)

    def first_rows(self) -> list[int]:
        return [0, *accumulate(self.counts)]

    def dual_parts(self) -> list[Norm]:
        """The columns of `gathered` that each norm takes."""
        if self.gathered is None or self.first.weight is None or self.second.weight is None:
            return []
        first, second = self.first.weight.numel(), self.second.weight.numel()
        return [
            (self.gathered[:, :first], self.first),
            (self.gathered[:, first : first + second], self.second),
        ]

    def outputs(self) -> list[Tensor]:
        gathered = [] if self.gathered is None else [self.gathered]
        return gathered + outputs_of(self.first) + outputs_of(self.second)

    def signature(self, *more: object) -> int:
        """63 bits that are equal on ranks that make the same call."""
        widths = [self.x.shape[1], *(part.shape[1] for part, _ in self.dual_parts())]
        facts = self.op, self.is_plain, self.is_sharded, widths, list(self.counts), self.tag, more
        return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], "little") >> 1


class Transport(Protocol):
    def run(self, call: Call) -> None:
        """Check the call, and then start it on the current stream."""

    def failures(self) -> dict[int, int]:
        """The cause for each rank that is known to be at fault. It does not wait for the GPU."""

    def abort(self) -> None:
        """End this rank's waits, and fail. Any thread may call it."""

    def leaving(self) -> AbstractContextManager[None]:
        """Meanwhile, a wait for a peer lasts at most LEAVING_TIMEOUT_NS."""


def balanced_split(rows: int, ranks: int) -> list[int]:
    return [(rows + ranks - 1 - rank) // ranks for rank in range(ranks)]
