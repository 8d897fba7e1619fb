"""Run a call now, on real tensors, with no autograd and no dispatcher."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from normfuse._torch import mark_written
from normfuse.runtime import checks, devices
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.hints import hint_tail
from normfuse.runtime.request import Backward, Norm, backward_to_ffi, from_ffi, outputs_of, to_ffi
from normfuse.spec import kernels
from normfuse.spec.constants import MAX_LAUNCH_ROWS
from normfuse.spec.operands import BACKWARD

MAX_PARTIAL_ELEMENTS = 1 << 25
_PARTIALS = Backward._fields.index("partials")
_ROWS = "d_out", *(row.name for row in BACKWARD.tensors if row.shape == "rows")
_by_row = attrgetter(*_ROWS, "rstd")


def new_like(tensor: Tensor) -> Tensor:
    """An uninitialised contiguous tensor. empty_like is fastest with no keyword."""
    try:
        is_contiguous = tensor.is_contiguous()
    except RuntimeError:  # it is sparse, and the call's checks will say so by its name
        return tensor
    return torch.empty_like(tensor) if is_contiguous else tensor.new_empty(tensor.shape)


def explain(error: Exception, arguments: Sequence[Any], norms: int = 1) -> Exception:
    """The error to raise. Some bad input fails on its way into the FFI, in others' words."""
    try:
        checks.check_norms(from_ffi(arguments, norms))
    except (TypeError, ValueError) as clearer:
        return clearer
    return error


def run_flat(arguments: Sequence[Any], norms: int = 1) -> None:
    """Run one norm, or the two of a dual norm, given the FFI's arguments."""
    try:
        backend = BACKENDS[arguments[0].device]
        (backend.norm if norms == 1 else backend.dual_norm)(*arguments)
    except Exception as error:
        raise explain(error, arguments, norms) from error.__cause__


def run_norms(*norms: Norm, prefetch: Tensor | None = None) -> None:
    arguments = to_ffi(*norms)
    if prefetch is not None:
        arguments += hint_tail(prefetch, norms[0][0])
    run_flat(arguments, len(norms))
    mark_written([tensor for _, request in norms for tensor in outputs_of(request)])


def _folded(tensor: Tensor | None, columns: int) -> Tensor | None:
    """With two leading dimensions, which one launch covers. Odd strides cost a copy."""
    return None if tensor is None else tensor.flatten(0, -2 - columns)


@lru_cache(256)
def partials_shape(device: torch.device, shape: tuple[int, ...]) -> tuple[int, int]:
    rows, width = prod(shape[:-1]), shape[-1]
    programs = devices.sm_count(device) * kernels.MAX_PROGRAMS_PER_SM
    most_launches = 2 * rows // MAX_LAUNCH_ROWS + 1  # each needs a row of its own
    return max(min(rows, programs, MAX_PARTIAL_ELEMENTS // max(width, 1)), most_launches), width


def run_backward(b: Backward) -> None:
    """Run the backward pass, with the scratch space that the weight's gradient needs."""
    d_out, device = b.d_out, b.d_out.device
    if d_out.ndim > 3 and not all([t is None or t.is_contiguous() for t in _by_row(b)]):
        checks.check_backward(b)
        folded: dict[str, Any] = {name: _folded(getattr(b, name), 1) for name in _ROWS}
        b = b._replace(rstd=_folded(b.rstd, 0), **folded)
    arguments = backward_to_ffi(b)
    if b.d_weight is not None:
        shape = partials_shape(device, d_out.shape)
        arguments[_PARTIALS] = d_out.new_empty(shape, dtype=torch.float32)
    BACKENDS[device].backward(*arguments)
