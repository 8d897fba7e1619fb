"""Run a call now, on real tensors, with no autograd and no dispatcher."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from normfuse import catalog, checks, devices
from normfuse.request import Backward, Request
from normfuse.runtime.backends import BACKENDS, split_norms
from normfuse.runtime.rows import MAX_LAUNCH_ROWS

# The kernels write behind torch's back. Autograd needs to hear of it, to protect saved tensors.
mark_written = torch._C._increment_version

MAX_PARTIAL_ELEMENTS = 1 << 25


# Inductor's allocator skips the dispatcher, which halves an allocation's host time. It uses the
# current GPU. Being private, it is used only where it exists.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)


def new_like(tensor: Tensor) -> Tensor:
    """An uninitialised contiguous tensor. empty_like is fastest with no keyword."""
    return torch.empty_like(tensor) if tensor.is_contiguous() else tensor.new_empty(tensor.shape)


def new_pair(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """new_like of each. The fast way pays only when two allocations share its preparation."""
    if _allocate and x.is_cuda and x.is_contiguous() and x.get_device() == _current_gpu():
        shape, strides = tuple(x.shape), x.stride()
        return _allocate(shape, strides, x.dtype), _allocate(shape, strides, residual.dtype)
    return new_like(x), new_like(residual)


def explain(error: Exception, arguments: tuple[Any, ...]) -> Exception:
    """The error to raise. Some bad input fails on its way into the FFI, in others' words."""
    try:
        checks.check_norms(split_norms(arguments))
    except (TypeError, ValueError) as clearer:
        return clearer
    return error


def run_norms(*norms: tuple[Tensor, Request]) -> None:
    """Run one norm, or the two of a dual norm."""
    arguments = tuple(field for x, request in norms for field in (x, *request))
    try:
        backend = BACKENDS[norms[0][0].device]
        (backend.norm if len(norms) == 1 else backend.dual_norm)(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    mark_written([tensor for _, request in norms for tensor in request.outputs()])


def _folded(tensor: Tensor | None, columns: int) -> Tensor | None:
    """With two leading dimensions, which one launch covers. Odd strides cost a copy."""
    return None if tensor is None else tensor.flatten(0, -2 - columns)


def run_backward(b: Backward) -> None:
    """Run the backward pass, with the scratch space that the weight's gradient needs."""
    if b.d_out.dim() > 3:
        checks.check_backward(b)
        tensors = "d_out", "d_residual_out", "saved", "d_x", "d_residual"
        folded: dict[str, Any] = {name: _folded(getattr(b, name), 1) for name in tensors}
        b = b._replace(rstd=_folded(b.rstd, 0), **folded)
    if b.d_weight is not None:
        rows, width = prod(b.d_out.shape[:-1]), len(b.d_weight)
        programs = devices.sm_count(b.d_out.device) * catalog.MAX_PROGRAMS_PER_SM
        most_launches = 2 * rows // MAX_LAUNCH_ROWS + 1  # each needs a row of its own
        shares = max(min(rows, programs, MAX_PARTIAL_ELEMENTS // max(width, 1)), most_launches)
        b = b._replace(partials=b.d_out.new_empty((shares, width), dtype=torch.float32))
    BACKENDS[b.d_out.device].backward(*b)
