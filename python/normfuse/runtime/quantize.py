"""The quantised formats in plain PyTorch: the last stage of reference.py."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.runtime.formats import format_of, scale_columns
from normfuse.runtime.request import Request
from normfuse.spec import constants, flags, formats

MANTISSA = 0x007FFFFF


def _divided(dividend: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch would multiply by the reciprocal of a plain number."""
    return dividend / torch.full_like(dividend, divisor)


def _exponent_above(scale: Tensor) -> Tensor:
    raised = (scale.nan_to_num(0, torch.inf).view(torch.int32) + MANTISSA) >> 23
    return raised.where(~scale.isnan(), 255)


def _float_scales(amax: Tensor, r: Request, largest: float) -> Tensor:
    amax = amax.clamp(max=r.amax_limit or torch.inf).clamp(min=constants.SMALLEST_AMAX)
    scale = _divided(amax, largest).clamp(min=format_of(r).least_scale or r.least_scale)
    if r.flags & (flags.POWER_OF_TWO | flags.PACKED_SCALES):
        scale = (_exponent_above(scale) << 23).view(torch.float32).where(~scale.isnan(), scale)
    return scale


def _scaled(groups: Tensor, r: Request, largest: float) -> tuple[Tensor, Tensor | None]:
    """(what the values round from, each group's computed scale as fp32 or as its byte)"""
    if not format_of(r).computes_scales:
        scale = groups.new_full((), r.static_scale) if r.scales is None else r.scales.reshape(())
        return groups / scale, None
    amax = groups.abs().amax(-1, keepdim=True)
    if r.flags & flags.MX_SCALES:
        exponent = _exponent_above(_divided(amax, largest)).where(~amax.isinf(), 254)
        inverse = ((254 - exponent) << 23).view(torch.float32).clamp(min=2.0**-127)
        return groups * inverse.where(~amax.isnan(), amax), exponent.to(torch.uint8)
    if r.flags & flags.FP4:
        given = r.global_scale
        factor = groups.new_full((), r.static_scale) if given is None else given.reshape(())
        scale = (factor * _divided(amax, largest)).clamp(max=448).to(torch.float8_e4m3fn)
        scaled = (groups * (factor / scale.float())).where(scale.float() != 0, 0)
        return scaled, scale.view(torch.uint8).where(~amax.isnan(), 0x7F)
    scale = _float_scales(amax, r, largest)
    if r.flags & flags.PACKED_SCALES:
        return groups / scale, _exponent_above(scale).to(torch.uint8)
    return groups / scale, scale


def _e2m1_pairs(scaled: Tensor) -> Tensor:
    """A code is a concave function of the magnitude, so it is the least of three lines."""
    size = scaled.abs().clamp(max=6)
    codes = torch.minimum((2 * size).round(), size.round() + 2).minimum((size / 2).round() + 4)
    codes = (codes + 8 * scaled.signbit()).nan_to_num(0).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _store(target: Tensor, rows: Tensor, is_padded: bool) -> None:
    """As bytes where it can, since torch copies neither FP4 nor e8m0 everywhere."""
    rows = pad(rows, (0, 0, 0, -len(rows) % constants.PADDED_ROWS)) if is_padded else rows
    target.view(rows.dtype).copy_(rows.view(target.shape))


def _store_scales(scales: Tensor, r: Request) -> None:
    rows, count = scales.shape
    if r.swizzled:
        scales = pad(scales, (0, -count % 4, 0, -rows % constants.SWIZZLE_ROWS))
        scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3).contiguous()
    elif r.flags & flags.PACKED_SCALES:
        scales = pad(scales, (0, -count % 4)).contiguous().view(torch.int32)
    _store(r.scales, scales, r.pad_scales)


def stage_quantize(y: Tensor, r: Request) -> None:
    width, largest = y.shape[-1], formats.DTYPE[DTYPE_NAMES[r.values.dtype]].largest
    group = scale_columns(r) or width
    scaled, scales = _scaled(y.float().reshape(-1, width // group, group), r, largest)
    scaled = scaled.reshape(-1, width)
    if scales is not None:
        _store_scales(scales.squeeze(-1), r)
    if r.flags & flags.FP4:
        values = _e2m1_pairs(scaled)
    elif r.flags & flags.INT8:
        values = scaled.round().clamp(-128, 127).nan_to_num(0).to(torch.int8)
    else:
        values = scaled.clamp(-largest, largest).to(r.values.dtype).view(torch.uint8)
    _store(r.values, values.contiguous(), r.pad_values)
