"""An engine's communicators: one for each set of ranks that sums before a norm."""

from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from typing import Any

import torch
from torch import Tensor

import normfuse
from normfuse.engines import lost_ranks
from normfuse.engines.attach import Report

# Of an engine's own limit for a step, so that our error, which names the rank, comes first.
SHARE_OF_WATCHDOG = 0.8


@dataclass(eq=False)
class Reducer:
    """A group's all-reduce. In a deterministic mode it must be ours at every size, since the
    engine's sums in another order."""

    comm: normfuse.Communicator
    engines_own: Callable[[Tensor], Tensor]
    is_deterministic: bool

    def takes(self, rows: int) -> bool:
        return 0 < rows <= self.comm.max_tokens

    def fuses(self, x: Tensor) -> bool:
        return self._suits(x) and self.takes(x.shape[:-1].numel())

    def _suits(self, x: Tensor) -> bool:
        return x.dtype == self.comm.dtype and 0 < x.shape[-1] <= self.comm.hidden

    def all_reduce(self, x: Tensor) -> Tensor:
        if not (self.is_deterministic and self._suits(x)):
            return self.engines_own(x)
        rows = x.reshape(-1, x.shape[-1])
        total, step = rows.new_empty(rows.shape), self.comm.max_tokens
        for start in range(0, len(rows), step):
            self.comm.all_reduce(rows[start : start + step], out=total[start : start + step])
        return total.view(x.shape)


def connect(
    group: Any, log: Logger, report: Report, *, max_tokens: int, hidden: int, dtype: torch.dtype,
    device: torch.device, watchdog: float, is_deterministic: bool,
) -> Reducer | None:  # fmt: skip
    """For either engine's GroupCoordinator. All its ranks call this, and get one answer."""
    try:
        comm = lost_ranks.EngineCommunicator(
            group.cpu_group, max_tokens=max_tokens, hidden=hidden, dtype=dtype, device=device,
            timeout=SHARE_OF_WATCHDOG * watchdog,
            transport="native" if device.type == "cuda" else "auto",
        )  # fmt: skip
    except normfuse.CollectiveError:
        raise
    except (RuntimeError, ValueError) as error:
        report.notes.append(f"left the all-reduce of {group.unique_name}: {error}")
        return None
    lost_ranks.watch(comm, log)
    sizes = "at every size" if is_deterministic else f"up to {max_tokens} tokens"
    report.notes.append(
        f"took the all-reduce of {group.unique_name} before a norm, {sizes}, on the "
        f"{comm.transport} transport with {comm.workspace_bytes >> 20} MiB"
    )
    return Reducer(comm, group.all_reduce, is_deterministic)
