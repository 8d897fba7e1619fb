"""How a request gets its outputs."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from normfuse.ops.quant import BLOCK_SCALES, Fields, Fp8, Quant, Quantized, expect_quant
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.expect import expect_dtype, expect_tensor
from normfuse.runtime.formats import element_dtype, values_shape
from normfuse.runtime.request import Request
from normfuse.spec.constants import PADDED_ROWS
from normfuse.spec.formats import Format, round_up, scales_shape

# Release 0.1 had the first three here.
__all__ = [
    "BLOCK_SCALES",
    "Fp8",
    "Output",
    "Quantized",
    "own_padding",
    "quantized_outputs",
    "residual_out_for",
    "with_out",
]

# None has the call allocate an output, and False leaves it out.
Output = Tensor | Literal[False] | None


def _new_scales(format: Format, quant: Any, x: Tensor, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """(the result's scales; and what the kernel writes, if that is another view of them)"""
    dtype = DTYPES[format.scale]
    if format.scale == "e8m0" and torch.compiler.is_compiling():
        written = x.new_empty(shape, dtype=torch.uint8)
        return written.view(dtype), written
    if format.layout == "row-major" or quant.row_major:
        return x.new_empty(shape, dtype=dtype), None
    rows, columns = shape
    padded = x.new_empty((columns, round_up(rows, PADDED_ROWS)), dtype=dtype).t()
    # A traced row count may stand for any, and a test of it would tie the graph to the answer.
    if torch.compiler.is_compiling() or type(rows) is not int:
        return padded[:rows], padded
    if rows % PADDED_ROWS == 0:
        return padded, None
    scales: Any = padded[:rows]
    scales._padded = padded
    return scales, padded


def own_padding(scales: Tensor) -> Tensor | None:
    """An earlier result's scales, with the padding between their columns."""
    padded: Tensor | None = getattr(scales, "_padded", None)
    # A copy of the tensor may have brought the attribute along.
    return padded if padded is not None and padded.data_ptr() == scales.data_ptr() else None


def _padding_of(scales: Tensor, quant: Any, shape: tuple[int, ...]) -> Tensor | None:
    """Given scales with the padding between their columns, if that is the call's to write.

    It lies outside their shape, where a graph cannot write. Release 0.1 left it alone in its own
    format, so there a caller may be keeping other rows in it, unless it is an earlier result's.
    """
    if torch.compiler.is_compiling() or type(scales) is not Tensor or scales.shape != shape:
        return None
    if (padded := own_padding(scales)) is not None:
        return padded
    if quant.group_size == 128 and not quant.packed:
        return None
    rows, columns = round_up(shape[0], PADDED_ROWS), shape[1]
    if rows == shape[0] or scales.stride() != (1, rows) or scales.storage_offset() % PADDED_ROWS:
        return None
    room = scales.untyped_storage().nbytes() // scales.element_size() - scales.storage_offset()
    if room < rows * columns:
        raise ValueError(
            f"scales has strides (1, {rows}), but its memory ends before its last column's padding"
        )
    return scales.as_strided((rows, columns), (1, rows))


def _computed_scales(
    format: Format, quant: Any, fields: Fields, x: Tensor, shape: Sequence[int], scales: Any
) -> Tensor:
    """Returns the result's, and puts in `fields` those that the kernel writes."""
    rows = 1
    for size in shape[:-1]:
        rows *= size
    count = shape[-1] // fields.get("scale_group", format.groups[0]) if format.groups else 1
    pads_rows = "pad_values" in fields
    wanted, written = scales_shape(format, rows, count, "swizzled" in fields, pads_rows), None
    if scales is None:
        scales, written = _new_scales(format, quant, x, wanted)
    elif format.layout == "column-major":
        written = _padding_of(scales, quant, wanted)
    elif torch.compiler.is_compiling() and getattr(scales, "dtype", None) == torch.float8_e8m0fnu:
        raise TypeError(
            "a compiled call cannot write e8m0 scales that it is given; give uint8 ones"
        )
    fields["scales"] = scales if written is None else written
    if pads_rows or (written is not None and format.layout == "column-major"):
        fields["pad_scales"] = True
    result: Tensor = scales
    return result


def quantized_outputs(
    x: Tensor, shape: Sequence[int], quant: Quant, out: object
) -> tuple[Quantized, Fields]:
    """(the result, the request's fields for all of it but y). What `out` lacks is new, for rows of
    `shape`."""
    format, fields = quant._asks()
    is_e5m2 = isinstance(quant, Fp8) and quant.e5m2
    element = element_dtype(format, "e5m2" if is_e5m2 else format.elements[0], x.device)
    if out is None:
        sizes = values_shape(format, shape, "pad_values" in fields)
        values, scales, y = x.new_empty(sizes, dtype=element), None, None
    elif isinstance(out, Quantized):
        values, scales, y = out
        expect_tensor("values", values)
    else:
        raise TypeError(f"out must be a normfuse.Quantized, not {type(out).__name__}")
    if is_e5m2:  # the kernels go by the dtype alone
        expect_dtype("values", values.dtype, [element])
    if y is None and quant.keep_unquantized:
        y = x.new_empty(shape)

    if format.computes_scales:
        scales = _computed_scales(format, quant, fields, x, shape, scales)
    else:
        scales = fields.get("scales")
    fields["values"], fields["flags"] = values, fields.get("flags", 0) | format.flag
    return Quantized(values, scales, y), fields


def with_out(
    request: Request,
    x: Tensor,
    shape: Sequence[int],
    quant: Quant | None,
    out: object,
    residual_out: object = None,
) -> tuple[Request, Any]:
    """Quantised outputs if there is a `quant`, or a plain one. Each refuses the other's `out`."""
    if quant is None:
        y = x.new_empty(shape) if out is None else out
        return request._replace(out=y, residual_out=residual_out), y
    result, fields = quantized_outputs(x, shape, expect_quant(quant), out)
    fields["flags"] |= request.flags
    return request._replace(out=result.unquantized, residual_out=residual_out, **fields), result


def residual_out_for(residual: Tensor, residual_out: Output) -> Any:
    if residual_out is None:
        return residual.new_empty(residual.shape)
    return None if residual_out is False else residual_out
