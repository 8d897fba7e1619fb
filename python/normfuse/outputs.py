"""How to ask for FP8, what comes back, and how a request gets its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from normfuse import abi, devices
from normfuse.checks import expect_dtype, expect_tensor
from normfuse.request import Request


@dataclass(frozen=True)
class Fp8:
    """How to quantise the rounded result y: `values = fp8(clamp(y / scale))`.

    scale: "block" for one scale per 128 columns, or "row" for one per row, each
        `max(amax, 1e-10) / largest FP8 value`; or a static scale, as a number or a one-element
        fp32 tensor.
    power_of_two: round each computed scale up to a power of two before quantising.
    row_major: lay block scales out row by row. By default their strides are
        `(1, rows rounded up to 4)`, as GEMMs take them.
    e5m2: give e5m2 in place of e4m3, with a static scale.
    keep_unquantized: write y as well.
    """

    scale: Literal["block", "row"] | float | Tensor = "block"
    power_of_two: bool = False
    row_major: bool = False
    e5m2: bool = False
    keep_unquantized: bool = False


BLOCK_SCALES = Fp8()


class Quantized(NamedTuple):
    """An FP8 result. `scales` is fp32: [rows, width / 128], [rows, 1], or the static scale's own
    tensor (None if it was a number). `unquantized` is y, if that was asked for."""

    values: Tensor
    scales: Tensor | None = None
    unquantized: Tensor | None = None


def _new_scales(quant: Fp8, x: Tensor, shape: Sequence[int]) -> Tensor:
    rows = 1
    for size in shape[:-1]:
        rows *= size
    blocks = 1 if quant.scale == "row" else shape[-1] // abi.SCALE_BLOCK
    if quant.scale == "row" or quant.row_major:
        return x.new_empty((rows, blocks), dtype=torch.float32)
    return x.new_empty((blocks, (rows + 3) // 4 * 4), dtype=torch.float32).t()[:rows]


def with_fp8(
    request: Request, x: Tensor, shape: Sequence[int], quant: Fp8, out: Quantized | None
) -> tuple[Request, Quantized]:
    """Give the request FP8 outputs of `shape`: those in `out`, and new ones for the rest."""
    if not isinstance(quant, Fp8):
        raise TypeError(f"quant must be a normfuse.Fp8, not {type(quant).__name__}")
    if out is not None and not isinstance(out, Quantized):
        raise TypeError(f"out must be a normfuse.Quantized, not {type(out).__name__}")
    e4m3, e5m2 = devices.fp8_dtypes(x.device)
    if out is None:
        out = Quantized(x.new_empty(shape, dtype=e5m2 if quant.e5m2 else e4m3))
    values, scales, y = out
    expect_tensor("values", values)
    if quant.e5m2:  # the kernels go by the dtype alone
        expect_dtype("values", values.dtype, [e5m2])
    if y is None and quant.keep_unquantized:
        y = x.new_empty(shape)

    flags, static_scale = request.flags | (abi.POWER_OF_TWO if quant.power_of_two else 0), 1.0
    if isinstance(quant.scale, str):
        if quant.scale not in ("block", "row"):
            raise ValueError(
                f'scale is "{quant.scale}", but must be "block", "row", a number or a tensor'
            )
        if quant.e5m2:
            raise ValueError(f'e5m2 needs a static scale, but scale is "{quant.scale}"')
        flags |= abi.SCALE_PER_ROW if quant.scale == "row" else abi.SCALE_PER_BLOCK
        scales = _new_scales(quant, x, shape) if scales is None else scales
    elif isinstance(quant.scale, Tensor):
        scales = quant.scale
    else:
        scales, static_scale = None, quant.scale
    request = request._replace(
        out=y, values=values, scales=scales, static_scale=static_scale, flags=flags
    )
    return request, Quantized(values, scales, y)


def with_out(
    request: Request, x: Tensor, shape: Sequence[int], out: Tensor | None
) -> tuple[Request, Tensor]:
    y = x.new_empty(shape) if out is None else out
    return request._replace(out=y), y


def with_either(
    request: Request,
    x: Tensor,
    shape: Sequence[int],
    quant: Fp8 | None,
    out: Tensor | Quantized | None,
) -> tuple[Request, Tensor | Quantized]:
    """FP8 outputs if there is a `quant`, and else a plain one. Each refuses the other's `out`."""
    if quant is None:
        return with_out(request, x, shape, None if out is None else expect_tensor("out", out))
    return with_fp8(request, x, shape, quant, out)  # type: ignore[arg-type]


def with_residual_out(request: Request, residual_out: Tensor | None) -> tuple[Request, Tensor]:
    residual = expect_tensor("residual", request.residual)
    total = residual.new_empty(residual.shape) if residual_out is None else residual_out
    return request._replace(residual_out=total), total
