"""The plain collectives as functions. Each calls a method of its backend."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from normfuse.compat.comm_ops.backend import CommBackend, Shapes, get_global_backend
from normfuse.compat.comm_ops.groups import Group
from normfuse.runtime.expect import expect_tensor


@overload
def all_reduce(
    tensor: Tensor, group: Group, backend: CommBackend | None = ..., op: Any = ...
) -> Tensor: ...
@overload
def all_reduce(
    tensor: Sequence[Tensor], group: Group, backend: CommBackend | None = ..., op: Any = ...
) -> tuple[Tensor, ...]: ...
def all_reduce(
    tensor: Any, group: Group, backend: CommBackend | None = None, op: Any = ReduceOp.SUM
) -> Any:
    """The reduction of every rank's tensor, or of each in a tuple.

    All but floating-point sums go to torch.distributed.
    """
    return (backend or get_global_backend()).all_reduce(tensor, group, op=op)


def can_acquire_all_reduce_outputs(
    shapes: Shapes,
    like: Tensor,
    group: Group,
    backend: CommBackend | None = None,
    op: Any = ReduceOp.SUM,
) -> bool:
    """Would acquired tensors save the all-reduce a copy? With normfuse's backend, never."""
    backend = backend or get_global_backend()
    return backend.can_acquire_all_reduce_outputs(shapes, like, group, op=op)


def acquire_all_reduce_outputs(
    shapes: Shapes,
    like: Tensor,
    group: Group,
    backend: CommBackend | None = None,
    op: Any = ReduceOp.SUM,
) -> tuple[Tensor, ...]:
    """A tensor of each shape, to fill and then pass to `all_reduce`."""
    return (backend or get_global_backend()).acquire_all_reduce_outputs(shapes, like, group, op=op)


def all_gather(
    tensor: Tensor, group: Group, dim: int = -1, backend: CommBackend | None = None
) -> Tensor:
    """Every rank's tensor, concatenated along `dim`."""
    return (backend or get_global_backend()).all_gather(tensor, group, dim)


def all_gather_into_tensor(
    output: Tensor, input: Tensor, group: Group, backend: CommBackend | None = None
) -> None:
    """Write every rank's input to `output`, in rank order."""
    (backend or get_global_backend()).all_gather_into_tensor(output, input, group)


def all_gather_single(
    output: Tensor, input: Tensor, group: Group, backend: CommBackend | None = None
) -> None:
    """TokenSpeed's later name for `all_gather_into_tensor`."""
    (backend or get_global_backend()).all_gather_single(output, input, group)


def reduce_scatter(tensor: Tensor, group: Group, backend: CommBackend | None = None) -> Tensor:
    """This rank's equal slice of the sum, along the first dimension."""
    return (backend or get_global_backend()).reduce_scatter(tensor, group)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    group: Group,
    backend: CommBackend | None = None,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
) -> None:
    """Send the r-th chunk of `input` to rank r, and write what arrives to `output`.

    Chunks are equal, unless split sizes give their rows. Every rank gives sizes, or none does.
    """
    sizes = {"output_split_sizes": output_split_sizes, "input_split_sizes": input_split_sizes}
    if output_split_sizes is None and input_split_sizes is None:
        sizes = {}  # a backend written for equal chunks alone takes no such keywords
    (backend or get_global_backend()).all_to_all_single(output, input, group, **sizes)


def token_all_gather(
    tensor: Tensor,
    group: Group,
    scattered_num_tokens: Sequence[int],
    backend: CommBackend | None = None,
) -> Tensor:
    """Every rank's tokens, in rank order. Rank r has scattered_num_tokens[r]."""
    return (backend or get_global_backend()).token_all_gather(tensor, group, scattered_num_tokens)


def token_all_gather_rows(
    rows: Tensor,
    group: Group,
    scattered_num_tokens: Sequence[int],
    backend: CommBackend | None = None,
) -> Tensor:
    """`token_all_gather` of a matrix. TokenSpeed needs it for other dtypes than bf16."""
    if expect_tensor("rows", rows).dim() != 2:
        raise ValueError(f"rows has shape {list(rows.shape)}, but must have two dimensions")
    return token_all_gather(rows, group, scattered_num_tokens, backend)


def token_reduce_scatter(
    tensor: Tensor,
    group: Group,
    scattered_num_tokens: Sequence[int],
    backend: CommBackend | None = None,
) -> Tensor:
    """This rank's tokens of the sum. Rank r gets scattered_num_tokens[r]."""
    backend = backend or get_global_backend()
    return backend.token_reduce_scatter(tensor, group, scattered_num_tokens)


def pp_send(
    tensor: Tensor, dst_group_index: int, group: Group, backend: CommBackend | None = None
) -> None:
    """Send the tensor to the rank at that index of the group."""
    tensor = expect_tensor("tensor", tensor).contiguous()
    (backend or get_global_backend()).send(tensor, dst_group_index, group)


def pp_recv(
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    src_group_index: int,
    group: Group,
    backend: CommBackend | None = None,
) -> Tensor:
    """The tensor that the rank at that index of the group sends. Its size and dtype must match."""
    backend = backend or get_global_backend()
    return backend.recv(torch.Size(size), dtype, device, src_group_index, group)
