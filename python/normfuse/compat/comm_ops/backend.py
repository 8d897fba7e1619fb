"""The plain collectives, for tensors of any shape and dtype. Inputs are left unchanged."""

from collections.abc import Callable, Sequence
from math import prod
from operator import index
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled
from torch.distributed import ReduceOp
from torch.nn.functional import pad

from normfuse.compat.comm_ops import distributed
from normfuse.compat.comm_ops.groups import Group
from normfuse.compat.comm_ops.workspaces import LEAST_WIDTH, communicator, existing, reserve
from normfuse.compat.gradients import detached
from normfuse.compat.reshaping import ROW_WIDTH, from_rows, to_rows
from normfuse.runtime.expect import (
    FLOATS,
    expect_device,
    expect_dtype,
    expect_integer,
    expect_tensor,
)

# TokenSpeed's models join tensors for one all-reduce up to this size, and its lanes hold as much.
COMM_ONESHOT_MAX_BYTES = 2 << 20
HALVES = torch.bfloat16, torch.float16
LARGEST_SIZE = 1 << 30

Shapes = Sequence[Sequence[int]]


def _row_width(size: int, width: int) -> int:
    """A tensor's own width where it is a handy one, since such rows need no padding."""
    if not LEAST_WIDTH <= width <= 2 * ROW_WIDTH or size % width:
        return max(1, min(size, ROW_WIDTH))
    return width


def _rows(tensor: Tensor, chunks: int = 1) -> Tensor:
    width = _row_width(tensor.numel() // chunks, tensor.shape[-1] if tensor.dim() else 1)
    return to_rows(detached(tensor), width, chunks)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    rows = _rows(tensor)
    comm = existing(group, rows, *rows.shape)
    # A workspace that was prepared for a number of elements serves any shape.
    if comm is None and existing(group, rows, -(-rows.numel() // ROW_WIDTH), ROW_WIDTH):
        rows = to_rows(rows, ROW_WIDTH)
    comm = comm or communicator(group, rows, len(rows))
    return from_rows(comm.all_reduce(rows), tensor.shape)


def _token_rows(tensor: Tensor) -> Tensor:
    if expect_tensor("tensor", tensor).dim() == 0:
        raise ValueError("tensor has no dimensions, but must have one of tokens")
    return detached(tensor).reshape(len(tensor), prod(tensor.shape[1:]))


def _moved(rows: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """move(rows). A communicator copies bits exactly, so other dtypes travel as bf16."""
    if rows.dtype in FLOATS:
        return move(rows)
    size = rows.shape[1] * rows.element_size()
    sent = rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    received = move(pad(sent, (0, size % 2)).view(torch.bfloat16)).view(torch.uint8)
    return received[:, :size].contiguous().view(rows.dtype)


def _expect_equal_chunks(name: str, tensor: Tensor, ranks: int) -> None:
    if expect_tensor(name, tensor).dim() == 0 or len(tensor) % ranks:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but its first dimension must be a multiple "
            f"of the {ranks} ranks"
        )


def split_sizes(name: str, sizes: Sequence[int], ranks: int, rows: int | None) -> list[int]:
    """The sizes, checked to give each rank a count, and to add up to `rows` if that is known."""
    sizes = [index(size) for size in sizes]
    if len(sizes) != ranks or min(sizes) < 0 or rows not in (None, sum(sizes)):
        what = "rows" if rows is None else f"{rows} rows"
        raise ValueError(f"{name} is {sizes}, but must split {what} among {ranks} ranks")
    return sizes


def _chunk_rows(name: str, tensor: Tensor, sizes: Sequence[int] | None, ranks: int) -> list[int]:
    if sizes is None or tensor.dim() == 0:
        _expect_equal_chunks(name, tensor, ranks)
        return [len(tensor) // ranks] * ranks
    return split_sizes(f"{name}_split_sizes", sizes, ranks, len(tensor))


def _output_for(input: Tensor, output: Tensor) -> Tensor:
    expect_device("output", expect_tensor("output", output), input.device)
    expect_dtype("output", output.dtype, [input.dtype])
    return detached(output)


def _is_apart(output: Tensor, input: Tensor) -> bool:
    """torch.distributed lets a rank gather from its own slice of the output. The kernels do not."""
    return output.untyped_storage().data_ptr() != input.untyped_storage().data_ptr()


def _exchanges_as_given(output: Tensor, input: Tensor, group: Group, gathers: bool) -> bool:
    """Run the call if its tensors are already the rows that `_exchange` would make of them."""
    if type(output) is not Tensor or input.ndim != 2 or output.is_nested:
        return False
    rows, width = input.shape
    total = rows * len(group) if gathers else rows
    if not (
        LEAST_WIDTH <= width <= 2 * ROW_WIDTH
        and output.shape == (total, width)
        and output.dtype is input.dtype in FLOATS
        and output.device == input.device
        and output.layout is torch.strided
        and output.is_contiguous()
        and _is_apart(output, input)
    ):
        return False
    if is_grad_enabled():
        output, input = detached(output), detached(input)
    comm = communicator(group, input, total)
    if gathers:
        comm.all_gather(input, out=output)
    else:
        comm.all_to_all(input, out=output)
    return True


def _exchange(output: Tensor, input: Tensor, group: Group, gathers: bool) -> None:
    """A gather or an all-to-all: either way, `output` gets one chunk from each rank."""
    if _exchanges_as_given(output, input, group, gathers):
        return
    ranks = len(group)
    size = input.numel() * (ranks if gathers else 1)
    output = _output_for(input, output)
    if output.numel() != size:
        raise ValueError(f"output has {output.numel()} elements, but must have {size}")
    rows = _rows(input, 1 if gathers else ranks)
    total = len(rows) * (ranks if gathers else 1)

    def move(x: Tensor, out: Tensor | None = None) -> Tensor:
        comm = communicator(group, x, total)
        return comm.all_gather(x, out=out) if gathers else comm.all_to_all(x, out=out)

    is_plain = rows.numel() == input.numel() and input.dtype in FLOATS
    if _is_apart(output, input) and is_plain and output.is_contiguous():
        move(rows, output.view(total, rows.shape[1]))
    else:
        output.copy_(from_rows(_moved(rows, move), output.shape, ranks))


class CommBackend:
    """Runs the plain collectives on normfuse. A subclass may replace any of them."""

    @overload
    def all_reduce(self, tensor: Tensor, group: Group, op: Any = ...) -> Tensor: ...
    @overload
    def all_reduce(
        self, tensor: Sequence[Tensor], group: Group, op: Any = ...
    ) -> tuple[Tensor, ...]: ...
    def all_reduce(self, tensor: Any, group: Group, op: Any = ReduceOp.SUM) -> Any:
        if isinstance(tensor, (tuple, list)):
            if not tensor:
                raise ValueError("tensor is an empty sequence, but must hold at least one tensor")
            checked = [expect_tensor(f"tensor[{i}]", each) for i, each in enumerate(tensor)]
            return tuple(self.all_reduce(each, group, op) for each in checked)
        op = ReduceOp.SUM if op is None else op
        is_sum = op is ReduceOp.SUM or op == ReduceOp.SUM  # torch 2.11 can trace only the first
        if expect_tensor("tensor", tensor).dtype in FLOATS and is_sum:
            return _sum(tensor, group)
        return distributed.all_reduce(detached(tensor), group, op)

    def prepare_all_reduce_lane(self, group: Group, hidden_dim: int) -> bool:
        expect_integer("hidden_dim", hidden_dim, 1, LARGEST_SIZE)
        size = max(1, COMM_ONESHOT_MAX_BYTES // 2 // hidden_dim) * hidden_dim
        width = _row_width(size, hidden_dim)
        for dtype in HALVES:
            reserve(group, -(-size // width), width, dtype)
        return True

    def prepare_all_reduce_buffers(
        self,
        group: Group,
        *,
        staged_max_numel: int,
        producer_direct_max_numel: int,
        attnres_max_numel: int,
        attnres_max_rows: int,
        enable_lamport: bool,
        moe_tail_max_rows: int,
        dtype: torch.dtype,
    ) -> bool:
        sizes = {
            "staged_max_numel": staged_max_numel,
            "producer_direct_max_numel": producer_direct_max_numel,
            "attnres_max_numel": attnres_max_numel,
        }
        for name, size in sizes.items():
            expect_integer(name, size, 0, LARGEST_SIZE * ROW_WIDTH)
        if dtype not in FLOATS or not any(sizes.values()):
            return False
        reserve(group, -(-max(sizes.values()) // ROW_WIDTH), ROW_WIDTH, dtype)
        return True

    def can_acquire_all_reduce_outputs(
        self, shapes: Shapes, like: Tensor, group: Group, op: Any = None
    ) -> bool:
        return False

    def acquire_all_reduce_outputs(
        self, shapes: Shapes, like: Tensor, group: Group, op: Any = None
    ) -> tuple[Tensor, ...]:
        if not shapes:
            raise ValueError("shapes is empty, but must hold at least one shape")
        return tuple(expect_tensor("like", like).new_empty(shape) for shape in shapes)

    def all_gather(self, tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
        shape = list(expect_tensor("tensor", tensor).shape)
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"dim is {dim}, but tensor has {len(shape)} dimensions")
        stacked = tensor.new_empty((len(group), *shape))
        _exchange(stacked, tensor, group, gathers=True)
        shape[dim] *= len(group)
        return stacked.movedim(0, dim % len(shape)).contiguous().view(shape)

    def all_gather_into_tensor(self, output: Tensor, input: Tensor, group: Group) -> None:
        _exchange(output, expect_tensor("input", input), group, gathers=True)

    def all_gather_single(self, output: Tensor, input: Tensor, group: Group) -> None:
        self.all_gather_into_tensor(output, input, group)

    def reduce_scatter(self, tensor: Tensor, group: Group) -> Tensor:
        ranks = len(group)
        _expect_equal_chunks("tensor", tensor, ranks)
        if tensor.dtype not in FLOATS:
            return self.token_reduce_scatter(tensor, group, [len(tensor) // ranks] * ranks)
        rows = _rows(tensor, ranks)
        own = communicator(group, rows, len(rows)).reduce_scatter(rows)
        return from_rows(own, (len(tensor) // ranks, *tensor.shape[1:]))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        group: Group,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
    ) -> None:
        if output_split_sizes is None and input_split_sizes is None:
            _expect_equal_chunks("input", input, len(group))
            _exchange(output, input, group, gathers=False)
            return
        # A rank knows only its own sizes. Even if those are equal, another rank's may not be.
        output = _output_for(expect_tensor("input", input), output)
        received = _chunk_rows("output", output, output_split_sizes, len(group))
        sent = _chunk_rows("input", input, input_split_sizes, len(group))
        distributed.all_to_all(output, detached(input), group, received, sent)

    def token_all_gather(
        self, tensor: Tensor, group: Group, scattered_num_tokens: Sequence[int]
    ) -> Tensor:
        counts, total = scattered_num_tokens, sum(scattered_num_tokens)
        gathered = _moved(
            _token_rows(tensor),
            lambda x: communicator(group, x, total).all_gather(x, counts=counts),
        )
        return gathered.view(total, *tensor.shape[1:])

    def token_reduce_scatter(
        self, tensor: Tensor, group: Group, scattered_num_tokens: Sequence[int]
    ) -> Tensor:
        rows, counts = _token_rows(tensor), list(scattered_num_tokens)
        if len(counts) != len(group) or sum(counts) != len(rows):
            raise ValueError(
                f"scattered_num_tokens is {counts}, but must split {len(rows)} tokens among "
                f"{len(group)} ranks"
            )
        if tensor.dtype not in FLOATS:
            return torch.split(self.all_reduce(tensor, group), counts)[group.index(dist.get_rank())]
        own = communicator(group, rows, len(rows)).reduce_scatter(rows, counts=counts)
        return own.view(len(own), *tensor.shape[1:])

    def send(self, tensor: Tensor, dst: int, group: Group) -> None:
        distributed.send(detached(expect_tensor("tensor", tensor)), dst, group)

    def recv(
        self, size: Sequence[int], dtype: torch.dtype, device: torch.device, src: int, group: Group
    ) -> Tensor:
        return distributed.recv(size, dtype, torch.device(device), src, group)


_GLOBAL_BACKEND = CommBackend()


def get_global_backend() -> CommBackend:
    """The backend that `backend=None` stands for."""
    return _GLOBAL_BACKEND
