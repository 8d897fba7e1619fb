"""An all-reduce takes any leading dimensions, and the transports take one."""

from typing import Any

import torch

from normfuse.ops.experts import Experts
from normfuse.ops.outputs import Quantized
from normfuse.runtime.expect import expect_shape, expect_tensor


def given_shape(x: Any) -> torch.Size:
    """Experts have one leading dimension, and that is all that the functions below then read."""
    return torch.Size((0, 0)) if isinstance(x, Experts) else expect_tensor("x", x).shape


def as_rows(name: str, tensor: Any, shape: torch.Size, written: bool = False) -> Any:
    if len(shape) == 2 or tensor is None or tensor is False:
        return tensor
    if isinstance(tensor, Quantized):
        parts = tensor.values, tensor.unquantized
        values, y = (as_rows(name, part, shape, True) for part in parts)
        return Quantized(values, tensor.scales, y)
    expect_shape(name, expect_tensor(name, tensor), shape)
    flat = shape[:-1].numel(), shape[-1] if shape else 1
    try:
        return tensor.view(flat) if written else tensor.reshape(flat)
    except RuntimeError:
        raise ValueError(
            f"{name} has strides {tensor.stride()}, but its rows must be evenly spaced"
        ) from None


def as_given(result: Any, given: Any, shape: torch.Size) -> Any:
    """The result with x's leading dimensions, as the caller's own tensor if there was one."""
    if result is None or len(shape) == 2:
        return result
    if isinstance(result, Quantized):
        values, y = (as_given(part, None, shape) for part in (result.values, result.unquantized))
        return Quantized(values, result.scales, y)
    return result.view(shape) if given is None else given
