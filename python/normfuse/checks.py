"""The checks of a local call. csrc/norm/request.cc raises the same errors, word for word."""

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from normfuse import abi, devices
from normfuse.overlap import Use, check_overlaps
from normfuse.request import Backward, Request

FLOATS = tuple(devices.DTYPE_NAMES)
FP32_MAX = torch.finfo(torch.float32).max


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def expect_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        given = "None" if value is None else type(value).__name__
        raise TypeError(f"{name} must be a tensor, not {given}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor")
    return value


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


def expect(
    name: str,
    tensor: Tensor | None,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
) -> None:
    """Check a tensor's device, dtype and shape, if it is there."""
    if tensor is None:
        return
    expect_tensor(name, tensor)
    expect_device(name, tensor, device)
    expect_dtype(name, tensor.dtype, dtypes)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must have shape {list(shape)}"
        )


def expect_number(name: str, value: Any) -> Any:
    if not isinstance(value, float | int | Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number")
    return value


def check_eps(name: str, eps: float) -> None:
    if not 0 <= expect_number(name, eps) <= FP32_MAX:
        raise ValueError(f"{name} is {eps:g}, but must be finite and not negative")


def check_finite(name: str, value: float) -> None:
    if not abs(expect_number(name, value)) <= FP32_MAX:
        raise ValueError(f"{name} is {value:g}, but must be finite")


def check_rows(name: str, x: Tensor) -> None:
    """Check the tensor whose rows a call normalises."""
    expect_tensor(name, x)
    expect_dtype(name, x.dtype, FLOATS)
    if x.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but must have at least one")
    if x.shape[-1] > abi.MAX_WIDTH:
        raise ValueError(f"{name} has width {x.shape[-1]}, but may have at most {abi.MAX_WIDTH}")


def check_request(
    r: Request, x: Tensor, shape: Sequence[int], residual_shape: Sequence[int], suffix: str = ""
) -> None:
    """`shape` is that of the rows that the epilogue sees. A sharded residual has its own."""
    device, either = x.device, (x.dtype, torch.float32)
    expect(f"residual{suffix}", r.residual, device, either, residual_shape)
    expect(f"weight{suffix}", r.weight, device, either, shape[-1:])
    if r.values is None:
        expect_tensor(f"out{suffix}", r.out)
    expect(f"out{suffix}", r.out, device, [x.dtype], shape)
    if r.residual is None:
        expect_absent(f"residual_out{suffix}", r.residual_out, "when there is no residual")
    else:
        expect(f"residual_out{suffix}", r.residual_out, device, [r.residual.dtype], residual_shape)
    expect(f"rstd{suffix}", r.rstd, device, [torch.float32], shape[:-1])
    check_eps("eps2" if suffix == "2" else "eps", r.eps)
    check_finite("multiplier", r.multiplier)
    check_finite("weight_offset", r.weight_offset)
    _check_fp8(r, device, shape, suffix)


def expect_fp8(device: torch.device) -> None:
    target = devices.target_of(device)
    if target is not None and not target.fp8:
        raise ValueError(f"FP8 needs sm_89, gfx942 or later, but {device} is {target.name}")


def _check_fp8(r: Request, device: torch.device, shape: Sequence[int], suffix: str) -> None:
    if r.flags & abi.POWER_OF_TWO and not r.has_dynamic_scales:
        raise ValueError("a static scale cannot be rounded to a power of two")
    if r.values is None and r.scales is None and not r.has_dynamic_scales:
        return
    expect_tensor(f"values{suffix}", r.values)
    expect_fp8(device)
    e4m3, e5m2 = devices.fp8_dtypes(device)
    expect(
        f"values{suffix}", r.values, device, [e4m3, e4m3 if r.has_dynamic_scales else e5m2], shape
    )

    per_block, width = r.flags & abi.SCALE_PER_BLOCK, shape[-1]
    if per_block and width % abi.SCALE_BLOCK:
        raise ValueError(
            f"block scales need a width that is a multiple of {abi.SCALE_BLOCK}, "
            f"but the width is {width}"
        )
    if r.flags & abi.SCALE_PER_ROW and not width:
        raise ValueError("row scales need at least one column, but the width is 0")
    name = f"scale{suffix}"
    if r.has_dynamic_scales:
        wanted = prod(shape[:-1]), width // abi.SCALE_BLOCK if per_block else 1
        expect_tensor(f"scales{suffix}", r.scales)
        expect(f"scales{suffix}", r.scales, device, [torch.float32], wanted)
    elif r.scales is not None:
        expect_device(name, expect_tensor(name, r.scales), device)
        expect_dtype(name, r.scales.dtype, [torch.float32])
        if r.scales.numel() != 1:
            raise ValueError(f"{name} has {r.scales.numel()} elements, but must have one")
    elif not 2.0**-126 <= expect_number(name, r.static_scale) <= 2.0**126:
        raise ValueError(f"{name} is {r.static_scale:g}, but must be from 2^-126 to 2^126")


def uses_of(r: Request, suffix: str, out_replaces: str | None) -> list[Use]:
    return [
        Use(f"residual{suffix}", r.residual),
        Use(f"weight{suffix}", r.weight),
        Use(f"out{suffix}", r.out, True, out_replaces),
        Use(f"residual_out{suffix}", r.residual_out, True, f"residual{suffix}"),
        Use(f"rstd{suffix}", r.rstd, True),
        Use(f"values{suffix}", r.values, True),
        Use(f"scales{suffix}", r.scales, r.has_dynamic_scales),
    ]


def check_norms(norms: Sequence[tuple[Tensor, Request]], overlaps: bool = True) -> None:
    """Check one norm, or the two of a dual norm. Fake tensors have no addresses to overlap."""
    uses = []
    for index, (x, request) in enumerate(norms):
        suffix = str(index + 1) if len(norms) > 1 else ""
        name = f"x{suffix}"
        check_rows(name, x)
        expect_device(name, x, norms[0][0].device)
        expect_dtype(name, x.dtype, [norms[0][0].dtype])
        check_request(request, x, x.shape, x.shape, suffix)
        uses += [Use(name, x), *uses_of(request, suffix, name)]
    if overlaps:
        check_overlaps(uses)


def check_backward(b: Backward) -> None:
    """Check the inputs. The package makes the outputs itself."""
    check_rows("d_out", b.d_out)
    device, shape, either = b.d_out.device, b.d_out.shape, (b.d_out.dtype, torch.float32)
    expect("saved", expect_tensor("saved", b.saved), device, either, shape)
    expect("d_residual_out", b.d_residual_out, device, [b.saved.dtype], shape)
    expect("weight", b.weight, device, either, shape[-1:])
    expect("rstd", b.rstd, device, [torch.float32], shape[:-1])
    check_eps("eps", b.eps)
    for name in ("multiplier", "weight_offset", "saved_scale"):
        check_finite(name, getattr(b, name))
