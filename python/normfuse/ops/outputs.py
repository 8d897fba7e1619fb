"""How to ask for FP8, what comes back, and how a request gets its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from normfuse.runtime import devices
from normfuse.runtime.expect import expect_dtype, expect_tensor
from normfuse.runtime.request import Request
from normfuse.spec import flags, formats


@dataclass(frozen=True)
class Fp8:
    """How to quantise the rounded result y: `values = fp8(clamp(y / scale))`.

    scale: "block" for one scale per 128 columns, or "row" for one per row, each
        `max(amax, 1e-10) / largest FP8 value`; or a static scale, as a number or a one-element
        fp32 tensor.
    power_of_two: round each computed scale up to a power of two before quantising.
    row_major: lay block scales out row by row. By default their strides are
        `(1, rows rounded up to 4)`, as GEMMs take them, and the padding is zeros.
    e5m2: give e5m2 in place of e4m3, with a static scale.
    keep_unquantized: write y as well.
    least_scale: raise any smaller computed scale to this, before `power_of_two`.
    """

    scale: Literal["block", "row"] | float | Tensor = "block"
    power_of_two: bool = False
    row_major: bool = False
    e5m2: bool = False
    keep_unquantized: bool = False
    least_scale: float = field(default=0.0, kw_only=True)


BLOCK_SCALES = Fp8()
COMPUTED_FORMATS = {f.name: f.flag for f in formats.FORMATS if f.rule != "given"}


class Quantized(NamedTuple):
    """An FP8 result. `scales` is fp32: [rows, width / 128], [rows, 1], or the static scale's own
    tensor (None if it was a number). `unquantized` is y, if that was asked for."""

    values: Tensor
    scales: Tensor | None = None
    unquantized: Tensor | None = None


# None has the call allocate an output, and False leaves it out.
Output = Tensor | Literal[False] | None


def _has_no_padding(rows: int) -> bool:
    """A traced row count may stand for any, and a test of it would tie the graph to the answer."""
    if torch.compiler.is_compiling() or isinstance(rows, torch.SymInt):
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        return statically_known_true(rows % 4 == 0)
    return rows % 4 == 0


def _new_scales(format: formats.Format, row_major: bool, x: Tensor, shape: Sequence[int]) -> Tensor:
    rows = 1
    for size in shape[:-1]:
        rows *= size
    groups, dtype = format.groups_in(shape[-1]), devices.DTYPES[format.scale]
    if row_major or format.layout == "row-major":
        return x.new_empty((rows, groups), dtype=dtype)
    # GEMMs read the padding, and the kernels do not write it.
    new = x.new_empty if _has_no_padding(rows) else x.new_zeros
    return new((groups, (rows + 3) // 4 * 4), dtype=dtype).t()[:rows]


def expect_quant(quant: object) -> Fp8:
    if not isinstance(quant, Fp8):
        raise TypeError(f"quant must be a normfuse.Fp8, not {type(quant).__name__}")
    return quant


def fp8_outputs(
    x: Tensor, shape: Sequence[int], quant: Fp8, out: object
) -> tuple[Quantized, Any, int]:
    """(the result, the static scale, the flags). What `out` lacks is new, for rows of `shape`."""
    element = devices.element_dtype("e5m2" if quant.e5m2 else "e4m3", x.device)
    if out is None:
        values, scales, y = x.new_empty(shape, dtype=element), None, None
    elif isinstance(out, Quantized):
        values, scales, y = out
        expect_tensor("values", values)
    else:
        raise TypeError(f"out must be a normfuse.Quantized, not {type(out).__name__}")
    if quant.e5m2:  # the kernels go by the dtype alone
        expect_dtype("values", values.dtype, [element])
    if y is None and quant.keep_unquantized:
        y = x.new_empty(shape)

    options, static_scale = flags.POWER_OF_TWO if quant.power_of_two else 0, 1.0
    if isinstance(quant.scale, str):
        if quant.scale not in COMPUTED_FORMATS:
            raise ValueError(
                f'scale is "{quant.scale}", but must be "block", "row", a number or a tensor'
            )
        format = formats.FORMAT[quant.scale]
        if quant.e5m2 and "e5m2" not in format.elements:
            raise ValueError(f'e5m2 needs a static scale, but scale is "{quant.scale}"')
        options |= format.flag
        scales = _new_scales(format, quant.row_major, x, shape) if scales is None else scales
    elif isinstance(quant.scale, Tensor):
        scales = quant.scale
    else:
        scales, static_scale = None, quant.scale
    return Quantized(values, scales, y), static_scale, options


def with_out(
    request: Request,
    x: Tensor,
    shape: Sequence[int],
    quant: Fp8 | None,
    out: object,
    residual_out: object = None,
) -> tuple[Request, Any]:
    """FP8 outputs if there is a `quant`, and else a plain one. Each refuses the other's `out`."""
    if quant is None:
        y = x.new_empty(shape) if out is None else out
        return request._replace(out=y, residual_out=residual_out), y
    result, static_scale, options = fp8_outputs(x, shape, expect_quant(quant), out)
    request = request._replace(
        out=result.unquantized, residual_out=residual_out, values=result.values,
        scales=result.scales, static_scale=static_scale, flags=request.flags | options,
        least_scale=quant.least_scale,
    )  # fmt: skip
    return request, result


def residual_out_for(residual: Tensor, residual_out: Output) -> Any:
    if residual_out is None:
        return residual.new_empty(residual.shape)
    return None if residual_out is False else residual_out
