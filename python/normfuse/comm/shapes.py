"""An all-reduce takes any leading dimensions, and the transports take one."""

from typing import Any

import torch

from normfuse.ops.experts import Experts
from normfuse.ops.quant import Quantized, expect_quant
from normfuse.runtime.expect import expect_shape, expect_tensor
from normfuse.runtime.formats import values_shape


def given_shape(x: Any) -> torch.Size:
    """Experts have one leading dimension, and that is all that the functions below then read."""
    return torch.Size((0, 0)) if isinstance(x, Experts) else expect_tensor("x", x).shape


def _values_shape(shape: torch.Size, quant: object) -> torch.Size | None:
    """None if they are 2-D whatever x is."""
    format, fields = expect_quant(quant)._asks()
    return None if "pad_values" in fields else torch.Size(values_shape(format, shape, False))


def as_rows(
    name: str, tensor: Any, shape: torch.Size | None, written: bool = False, quant: object = None
) -> Any:
    if shape is None or len(shape) == 2 or tensor is None or tensor is False:
        return tensor
    if isinstance(tensor, Quantized):
        if quant is None:  # the call refuses it
            return tensor
        values = as_rows(name, tensor.values, _values_shape(shape, quant), True)
        return Quantized(values, tensor.scales, as_rows(name, tensor.unquantized, shape, True))
    expect_shape(name, expect_tensor(name, tensor), shape)
    flat = shape[:-1].numel(), shape[-1] if shape else 1
    try:
        return tensor.view(flat) if written else tensor.reshape(flat)
    except RuntimeError:
        raise ValueError(
            f"{name} has strides {tensor.stride()}, but its rows must be evenly spaced"
        ) from None


def as_given(result: Any, given: Any, shape: torch.Size | None, quant: object = None) -> Any:
    """The result with x's leading dimensions, as the caller's own tensor if there was one."""
    if result is None or shape is None or len(shape) == 2:
        return result
    if isinstance(result, Quantized):
        values = as_given(result.values, None, _values_shape(shape, quant))
        return Quantized(values, result.scales, as_given(result.unquantized, None, shape))
    return result.view(shape) if given is None else given
