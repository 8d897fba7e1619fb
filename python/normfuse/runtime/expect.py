"""The checks of one argument by itself. csrc/launch/tensor.cc raises the same errors."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.devices import DTYPES
from normfuse.spec import constants, formats

FLOATS = tuple(DTYPES[name] for name in formats.FLOATS)


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def expect_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        given = "None" if value is None else type(value).__name__
        raise TypeError(f"{name} must be a tensor, not {given}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor")
    if value.dim() > constants.MAX_DIMS:
        raise ValueError(
            f"{name} has {value.dim()} dimensions, but may have at most {constants.MAX_DIMS}"
        )
    return value


def expect_memory(name: str, tensor: Tensor) -> None:
    """Fake tensors have no addresses, so this is for real ones alone."""
    if tensor.is_meta or not tensor.numel():
        return
    address, size = tensor.data_ptr(), tensor.element_size()
    # A subclass that only wraps other tensors, as DTensor does, has its storage at null.
    if address == tensor.storage_offset() * size:
        raise ValueError(f"{name} has elements but no data")
    if address % size:
        raise ValueError(f"{name} starts at an address that is no multiple of its element size")


def expect_absent(name: str, value: object, because: str) -> None:
    if value is not None:
        raise ValueError(f"{name} must be None {because}")


def expect_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")


def expect_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        *others, last = map(_spelled, dict.fromkeys(allowed))
        needed = f"{', '.join(others)} or {last}" if others else last
        raise TypeError(f"{name} has dtype {_spelled(dtype)}, but must be {needed}")


def expect_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must have shape {list(shape)}"
        )


def expect_two_dimensions(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have two dimensions")


def expect_one_element(name: str, tensor: Tensor) -> None:
    if tensor.numel() != 1:
        raise ValueError(f"{name} has {tensor.numel()} elements, but must have one")


def expect(
    name: str,
    tensor: Tensor | None,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
) -> None:
    """Check a tensor's device, dtype and shape, if it is there."""
    if tensor is not None:
        expect_device(name, tensor, device)
        expect_dtype(name, tensor.dtype, dtypes)
        expect_shape(name, tensor, shape)


def expect_number(name: str, value: Any) -> Any:
    """Any real number, such as a Fraction or one of numpy's, as a float."""
    if isinstance(value, float | torch.SymFloat):
        return value
    if not isinstance(value, int | Real):
        raise TypeError(f"{name} must be a number")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # the FFI could not carry it
        raise ValueError(f"{name} does not fit in 64 bits, so it must be given as a float")
    return float(value)


def expect_integer(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but must be from {least} to {most}")


def expect_rows(name: str, x: Tensor) -> None:
    """Check the tensor whose rows a call normalises."""
    expect_tensor(name, x)
    expect_dtype(name, x.dtype, FLOATS)
    expect_width(name, x)


def expect_width(name: str, x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but must have at least one")
    if x.shape[-1] > constants.MAX_WIDTH:
        raise ValueError(
            f"{name} has width {x.shape[-1]}, but may have at most {constants.MAX_WIDTH}"
        )
