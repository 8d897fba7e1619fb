"""The part of a request that names a quantised format: its checks, and its fields in a job.

csrc/norm/format.cc is its twin, and raises the same errors.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from normfuse.runtime import devices
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.expect import (
    expect,
    expect_device,
    expect_dtype,
    expect_one_element,
    expect_tensor,
)
from normfuse.runtime.request import Request, computes_scales
from normfuse.spec import flags, formats
from normfuse.spec.constants import PADDED_ROWS
from normfuse.spec.formats import DTYPE, Format, round_up, scales_shape
from normfuse.spec.operands import FORMAT_OPERANDS

NVFP4 = formats.FORMAT["NVFP4"]


def format_of(r: Request) -> Format:
    bits = r.flags & formats.FORMAT_FLAGS
    if bits in formats.BY_FLAG:
        return formats.BY_FLAG[bits]
    if bits & formats.COMPUTED_SCALE_FLAGS == formats.COMPUTED_SCALE_FLAGS:
        raise ValueError("scales can be per row or per block, but not both")
    raise ValueError(f"flags has bits {bits} that name no quantised format")


def scale_columns(r: Request) -> int:
    """Those that share a computed scale, or 0 for the whole row."""
    return r.scale_group or (*format_of(r).groups, 0)[0]


def scales_in_row(r: Request, width: int) -> int:
    group = scale_columns(r)
    return width // group if group else 1


def scale_spans_groups(r: Request, width: int) -> bool:
    """Then no kernel can both normalise and quantise: `out` is written, and quantised after."""
    if not r.group_size or r.group_size >= width or not computes_scales(r):
        return False
    return bool(not scale_columns(r) or r.group_size % scale_columns(r))


def element_dtype(format: Format, name: str, device: torch.device) -> torch.dtype:
    return devices.element_dtype(name, device) if format.takes_fnuz else DTYPES[name]


def values_shape(format: Format, shape: Sequence[int], padded: bool) -> tuple[int, ...]:
    lanes = DTYPE[format.elements[0]].lanes
    if lanes == 1 and not padded:
        return tuple(shape)
    leading = [round_up(prod(shape[:-1]), PADDED_ROWS)] if padded else shape[:-1]
    return *leading, *[width // lanes for width in shape[-1:]]


def _check_options(r: Request, format: Format, suffix: str) -> None:
    if r.flags & flags.POWER_OF_TWO and not format.computes_scales:
        raise ValueError("a static scale cannot be rounded to a power of two")
    if r.least_scale and not format.computes_scales:
        raise ValueError("a static scale cannot have a least_scale")
    if r.flags & flags.POWER_OF_TWO and r.flags & (flags.MX_SCALES | flags.FP4 | flags.INT8):
        raise ValueError(f"{format.name} scales take no power_of_two")
    for row in FORMAT_OPERANDS:
        value = getattr(r, row.name)
        if row.name not in format.takes and (value is not None if row.default is None else value):
            raise ValueError(f"{format.name} scales take no {row.name}")
    if r.scale_group and r.scale_group not in format.groups:
        groups = ", ".join(map(str, format.groups))
        raise ValueError(f"scale_group{suffix} is {r.scale_group}, but must be one of {groups}")


def _check_number(name: str, scale: float) -> None:
    if not 2.0**-126 <= scale <= 2.0**126:
        raise ValueError(f"{name} is {scale:g}, but must be from 2^-126 to 2^126")


def _address(of_bytes: torch.Tensor) -> int:
    """A fake tensor has none, but its memory will be aligned."""
    is_real = type(of_bytes) is torch.Tensor and not of_bytes.is_meta
    return of_bytes.data_ptr() if is_real else int(of_bytes.storage_offset())


def _check_scales(r: Request, device: torch.device, shape: Sequence[int], name: str) -> None:
    format = format_of(r)
    if not shape[-1] and not scale_columns(r):
        raise ValueError(f"{format.name} scales need at least one column, but the width is 0")
    count = scales_in_row(r, shape[-1])
    wanted = scales_shape(format, prod(shape[:-1]), count, r.swizzled, r.pad_scales)
    scales = expect_tensor(name, r.scales)
    expect(name, scales, device, [DTYPES[dtype] for dtype in format.scale_dtypes], wanted)
    if r.swizzled and scales.numel() and (scales.stride(0) != 1 or _address(scales) % 4):
        raise ValueError(f"{name} is swizzled, so it must be contiguous and 4-byte aligned")


def check_format(r: Request, device: torch.device, shape: Sequence[int], suffix: str) -> None:
    format = format_of(r)
    _check_options(r, format, suffix)
    expect_tensor(f"values{suffix}", r.values)
    if (group := scale_columns(r)) and shape[-1] % group:
        raise ValueError(
            f"{format.name} scales need a width that is a multiple of {group}, "
            f"but the width is {shape[-1]}"
        )
    elements = [element_dtype(format, name, device) for name in format.elements]
    expect(f"values{suffix}", r.values, device, elements, values_shape(format, shape, r.pad_values))

    name = f"scale{suffix}"
    if format.computes_scales:
        _check_scales(r, device, shape, f"scales{suffix}")
        if format is NVFP4 and r.global_scale is None:
            _check_number(f"global_{name}", r.static_scale)
    elif r.scales is not None:
        expect_device(name, r.scales, device)
        expect_dtype(name, r.scales.dtype, [DTYPES[format.scale]])
        expect_one_element(name, r.scales)
    else:
        _check_number(name, r.static_scale)


def job_fields(r: Request, shape: Sequence[int]) -> dict[str, Any]:
    format, group = format_of(r), scale_columns(r)
    has_tensor = (r.global_scale if format is NVFP4 else r.scales) is not None
    return {
        "static_scale": 1.0 if has_tensor else float(r.static_scale),
        "least_scale": float(format.least_scale or r.least_scale),
        "row_scales": scales_in_row(r, shape[-1]),
        "scale_shift": max(group.bit_length() - 1, 0),
        "all_rows": prod(shape[:-1]),
        "values_stride": r.values.stride(0) if r.pad_values else 0,
    }
