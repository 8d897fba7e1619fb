"""The quantised formats in fp64 on the CPU. It shares no code with the kernels or the backends."""

from typing import Any

import torch
from torch import Tensor

from normfuse import Fp8, Int8, Mx, Nvfp4, Quantized
from normfuse.cli.check.exact import (
    FP32_NOISE,
    Exact,
    expect_rounded,
    expect_same_bits,
    rounded,
    wide,
)
from normfuse.ops.quant import Quant

E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
FP32, E4M3 = torch.float32, torch.float8_e4m3fn

# Between them, every format, layout and option. Each takes any multiple of 128 columns.
EVERY_FORMAT: tuple[Quant, ...] = (
    Mx("fp8", keep_unquantized=True),
    Nvfp4(300.0, keep_unquantized=True),
    Fp8(packed=True, keep_unquantized=True),
    Int8(keep_unquantized=True),
    Mx("fp4", swizzled=False, keep_unquantized=True),
    Fp8(group_size=64, amax_limit=2.5, pad_rows=True, keep_unquantized=True),
    Int8(0.02, keep_unquantized=True),
    Fp8(group_size=32, packed=True, keep_unquantized=True),
)


def _number(scale: Any) -> Tensor:
    return wide(torch.as_tensor(scale, dtype=FP32)).reshape(())


def _group(quant: Quant, width: int) -> int:
    if isinstance(quant, Fp8) and isinstance(quant.scale, str) and quant.scale == "block":
        return quant.group_size
    return 32 if isinstance(quant, Mx) else 16 if isinstance(quant, Nvfp4) else width


def _scales(quant: Quant, amax: Tensor, largest: float) -> Tensor:
    """Of groups that are finite, and not all zero."""
    if isinstance(quant, Mx):
        return (amax / largest).log2().ceil().exp2()
    if isinstance(quant, Nvfp4):
        return rounded(_number(quant.global_scale) * rounded(amax / largest, FP32), E4M3)
    if not isinstance(quant.scale, str):
        return _number(quant.scale).expand_as(amax)
    if isinstance(quant, Int8):
        return rounded(amax / largest, FP32).clamp(min=2.0**-23)
    amax = amax.clamp(min=1e-10).minimum(_number(quant.amax_limit or torch.inf))
    scales = rounded(amax / largest, FP32).maximum(_number(quant.least_scale))
    return scales.log2().ceil().exp2() if quant.power_of_two or quant.packed else scales


def _expect_scales(what: str, found: Tensor, scales: Tensor) -> None:
    """As stored, padding included."""
    rows, count = scales.shape
    if found.dtype == FP32:
        wanted = scales.float()
    else:
        is_e4m3 = found.dtype == E4M3
        wanted = scales.to(E4M3).view(torch.uint8) if is_e4m3 else (scales.log2() + 127).byte()
    row, column = torch.arange(rows)[:, None], torch.arange(count)
    fours = -(-count // 4)
    if found.dim() == 1:
        tile = row // 128 * fours + column // 4
        places = tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4
    else:
        places = row * (4 * fours if found.dtype == torch.int32 else count) + column
    stored = found.view(torch.int32 if found.itemsize == 4 else torch.uint8).cpu()
    stored = stored.flatten().clone(memory_format=torch.contiguous_format).view(wanted.dtype)
    whole = torch.zeros_like(stored)
    whole[places] = wanted
    expect_same_bits(f"{what}, scales", stored, whole)


def _e2m1_pairs(values: Tensor) -> Tensor:
    """The nearest code, where the even ones come first to win a tie."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (values.abs().clamp(max=6)[..., None] - torch.tensor(E2M1)[order]).abs()
    codes = order[distances.argmin(-1)] + 8 * values.signbit()
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()


def expect_quantized(what: str, found: Quantized, y: Tensor, quant: Quant) -> None:
    """Against the rounded rows y that it stands for."""
    (rows, width), dtype = y.shape, found.values.dtype
    is_fp4, is_int8 = dtype == torch.float4_e2m1fn_x2, dtype == torch.int8
    groups = wide(y).reshape(rows, -1, _group(quant, width))
    largest = E2M1[-1] if is_fp4 else 127 if is_int8 else torch.finfo(dtype).max
    scales = _scales(quant, groups.abs().amax(-1), largest)
    if isinstance(getattr(quant, "scale", ""), str):
        assert found.scales is not None
        _expect_scales(what, found.scales, scales)

    scales, values = scales.unsqueeze(-1), found.values.view(torch.uint8).cpu()
    if isinstance(quant, Nvfp4):
        scaled = (groups * rounded(_number(quant.global_scale) / scales, FP32)).where(scales > 0, 0)
    else:
        scaled = groups / scales
    scaled, what = scaled.reshape(rows, width), f"{what}, values"
    expect_same_bits(f"{what}' padding", values[rows:], torch.zeros_like(values[rows:]))
    if is_fp4:
        expect_same_bits(what, values, _e2m1_pairs(rounded(scaled, FP32)))
    elif is_int8:
        wanted = rounded(scaled, FP32).round().clamp(-128, 127).to(dtype)
        expect_same_bits(what, values.view(dtype), wanted)
    else:
        expect_rounded(what, values[:rows].view(dtype), Exact(scaled, FP32_NOISE * scaled.abs()))
