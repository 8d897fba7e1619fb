"""The communicators behind comm_ops, made as calls come to need them.

The choice depends only on what all ranks of a call agree on, so they all make it alike. An outgrown
communicator is kept, because a captured graph may still use it. It goes with its process group.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse import Communicator
from normfuse.compat.comm_ops.groups import Group, default_device, process_group_manager
from normfuse.compat.liveness import when_destroyed

# Below these, a smaller workspace saves less than making another one costs.
LEAST_WIDTH = 128
LEAST_ELEMENTS = 1 << 20

_COMMUNICATORS: dict[tuple[dist.ProcessGroup, torch.dtype, torch.device], list[Communicator]] = {}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def existing(group: Group, like: Tensor, rows: int, width: int) -> Communicator | None:
    """One already made that takes so many rows of that width, of `like`'s dtype and device."""
    device = like.device
    pg = process_group_manager.for_device(group, device)
    for comm in _COMMUNICATORS.get((pg, like.dtype, device), ()):
        if rows <= comm.max_tokens and width <= comm.hidden:
            return comm
    return None


def communicator(group: Group, x: Tensor, rows: int, hint: int = 0) -> Communicator:
    """One that takes `rows` rows like x's, and `hint` rows too."""
    width = x.shape[-1]
    if (comm := existing(group, x, max(rows, hint), width)) is not None:
        return comm
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"a call of {max(rows, hint)} rows of width {width} needs a new workspace, which "
            "cannot be made during CUDA graph capture: call prepare_all_reduce_fusion, or make a "
            "call of that size, before capturing"
        )
    # Doubling bounds how many are made. Each has a width of its own, or else one call with many
    # rows and another with long ones would ask for their product.
    hidden = _power_of_two(max(width, LEAST_WIDTH))
    tokens = max(hint if rows <= hint else _power_of_two(rows), LEAST_ELEMENTS // hidden)
    pg = process_group_manager.for_device(group, x.device)
    comm = Communicator(pg, max_tokens=tokens, hidden=hidden, dtype=x.dtype, device=x.device)
    key = pg, x.dtype, x.device
    _COMMUNICATORS.setdefault(key, []).append(comm)
    when_destroyed(pg, lambda: _close(_COMMUNICATORS.pop(key, [])))
    return comm


def _close(comms: list[Communicator]) -> None:
    """As `with` would: this waits for late peers, unless an exception is on its way."""
    for comm in comms:
        comm.__exit__(*sys.exc_info())


def reserve(group: Group, rows: int, width: int, dtype: torch.dtype) -> None:
    """Make one now, on the current GPU, for calls of up to that size."""
    communicator(group, torch.empty(0, width, dtype=dtype, device=default_device()), rows, rows)
