"""What a Communicator has no operation for, and torch.distributed therefore runs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.comm.backends import backends_of, bytes_of, carrier
from normfuse.compat.comm_ops.groups import Group, process_group_manager
from normfuse.runtime.expect import expect_integer


def _route(group: Group, device: torch.device) -> tuple[dist.ProcessGroup, torch.device]:
    """The process group, and where it can exchange bytes."""
    pg = process_group_manager.for_device(group, device)
    return pg, carrier(backends_of(pg), device, device)


def _as_bytes(tensor: Tensor, via: torch.device) -> Tensor:
    """Not every backend takes every dtype."""
    return bytes_of(tensor.to(via).resolve_conj().resolve_neg().contiguous())


def _peer(name: str, index: int, group: Group) -> int:
    expect_integer(name, index, 0, len(group) - 1)
    if group[index] == dist.get_rank():
        raise ValueError(f"{name} is {index}, which is this rank's own index in {group}")
    return group[index]


def all_reduce(tensor: Tensor, group: Group, op: Any) -> Tensor:
    pg, via = _route(group, tensor.device)
    result = tensor.to(via, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(result, op, pg)
    return result.to(tensor.device)


def all_to_all(
    output: Tensor, input: Tensor, group: Group, received: Sequence[int], sent: Sequence[int]
) -> None:
    """Send sent[r] rows to each rank r, and take received[r] rows from it."""
    incoming, outgoing = (
        [rows * prod(tensor.shape[1:]) * tensor.element_size() for rows in counts]
        for tensor, counts in ((output, received), (input, sent))
    )
    own = group.index(dist.get_rank())
    if incoming[own] != outgoing[own]:
        raise ValueError(
            f"the split sizes have this rank send itself {outgoing[own]} bytes, but receive "
            f"{incoming[own]}"
        )
    pg, via = _route(group, input.device)
    arrived = torch.empty(output.shape, dtype=output.dtype, device=via)
    buffers = _as_bytes(arrived, arrived.device), _as_bytes(input, via)
    dist.all_to_all_single(*buffers, incoming, outgoing, pg)
    output.copy_(arrived)


def send(tensor: Tensor, index: int, group: Group) -> None:
    peer = _peer("dst_group_index", index, group)
    pg, via = _route(group, tensor.device)
    dist.send(_as_bytes(tensor, via), peer, pg)


def recv(
    size: Sequence[int], dtype: torch.dtype, device: torch.device, index: int, group: Group
) -> Tensor:
    peer = _peer("src_group_index", index, group)
    pg, via = _route(group, device)
    arrived = torch.empty(size, dtype=dtype, device=via)
    dist.recv(_as_bytes(arrived, arrived.device), peer, pg)
    return arrived.to(device)
