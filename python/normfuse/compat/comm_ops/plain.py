"""The plain collectives as functions. Each calls its backend's method of the same name."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from normfuse.compat.comm_ops.backend import CommBackend, get_global_backend
from normfuse.compat.comm_ops.groups import Group


def all_reduce(
    tensor: Tensor, group: Group, backend: CommBackend | None = None, op: Any = ReduceOp.SUM
) -> Tensor:
    """The reduction of every rank's tensor. All but floating-point sums go to torch.distributed."""
    return (backend or get_global_backend()).all_reduce(tensor, group, op=op)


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


def reduce_scatter(tensor: Tensor, group: Group, backend: CommBackend | None = None) -> Tensor:
    """This rank's equal slice of the sum, along the first dimension."""
    return (backend or get_global_backend()).reduce_scatter(tensor, group)


def all_to_all_single(
    output: Tensor, input: Tensor, group: Group, backend: CommBackend | None = None
) -> None:
    """Send the r-th equal chunk of `input` to rank r, and write what arrives to `output`."""
    (backend or get_global_backend()).all_to_all_single(output, input, group)


def token_all_gather(
    tensor: Tensor,
    group: Group,
    scattered_num_tokens: Sequence[int],
    backend: CommBackend | None = None,
) -> Tensor:
    """Every rank's tokens, in rank order. Rank r has scattered_num_tokens[r]."""
    return (backend or get_global_backend()).token_all_gather(tensor, group, scattered_num_tokens)


def token_reduce_scatter(
    tensor: Tensor,
    group: Group,
    scattered_num_tokens: Sequence[int],
    backend: CommBackend | None = None,
) -> Tensor:
    """This rank's tokens of the sum. Rank r gets scattered_num_tokens[r]."""
    backend = backend or get_global_backend()
    return backend.token_reduce_scatter(tensor, group, scattered_num_tokens)
