"""The short way for an eager call: spell out the FFI's arguments, and leave the checks to it.

Host time matters as much as the kernel's, and a `Request` costs more than the rest of a call. Each
function here gives None, having written nothing, if the call must take the general way.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float8_e5m2

from normfuse._torch import mark_written, needs_operator
from normfuse.ops.outputs import COMPUTED_FORMATS, Fp8, Quantized, fp8_outputs
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import explain, new_like
from normfuse.runtime.hints import hint_tail
from normfuse.spec.flags import OUT_IS_X, POWER_OF_TWO, RESIDUAL_OUT_IS_RESIDUAL

Flat = tuple[Any, ...]
# A request's positional arguments, the tensors that it writes, and the caller's (y, residual_out).
Spelled = tuple[Flat, list[Tensor], tuple[Any, Any]]


def spell(
    x: Any, residual: Any, weight: Any, quant: Any, out: Any, total: Any, rstd: Any,
    eps: float, multiplier: float, weight_offset: float, flags: int,
    other: Any = None, shape: Sequence[int] | None = None,
) -> Spelled | None:  # fmt: skip
    """One request. `total` is its residual_out, and `shape` its outputs' if that is not x's.

    `other` is one more tensor of the call's, which might need an operator too.
    """
    y: Any
    target: Any
    values: Any = None
    scales: Any = None
    static_scale, format, is_whole = 1.0, 0, False
    if quant is None:
        if needs_operator(x, residual, weight, out, total, rstd, other):
            return None
        if out is False and total is False and rstd is None:
            return None
        is_whole = out is not None
        y = out = None if out is False else out
    else:
        if type(quant) is not Fp8 or quant.least_scale != 0:
            return None
        if type(out) is Quantized:
            values, scales, y = out
        elif (y := out) is not None:
            return None
        # `out` is whole if it is the result as it stands, as an earlier result is.
        if type(scale := quant.scale) is str:
            format = COMPUTED_FORMATS.get(scale, 0)
            is_whole = format != 0 and scales is not None
        elif type(scale) is float or type(scale) is int:
            is_whole, static_scale, scales = scales is None, scale, None
        elif isinstance(scale, Tensor):
            is_whole, scales = scales is scale, scale
        else:
            return None
        if values is None or (y is None and quant.keep_unquantized):
            is_whole = False
        elif quant.e5m2:
            is_whole = is_whole and not format and getattr(values, "dtype", None) is float8_e5m2
        if quant.power_of_two:
            flags |= POWER_OF_TWO
        if needs_operator(x, residual, weight, y, total, rstd, other, values, scales):
            return None

    try:
        if not is_whole and quant is None:
            y = out = new_like(x) if shape is None else x.new_empty(shape)
        elif not is_whole:
            # torch reads a tuple faster than a Size.
            out = fp8_outputs(x, shape or tuple(x.shape), quant, out)[0]
            values, scales, y = out
        if total is None:
            total = new_like(residual)
    except Exception:  # the general way has the words for it
        return None

    written: list[Any] = [] if values is None else [values, scales] if format else [values]
    # A flag is cheaper than handing the same tensor over twice.
    if y is not None:
        written.append(y)
        if y is x:
            y, flags = None, flags | OUT_IS_X
    if total is False:
        total = target = None
    else:
        written.append(target := total)
        if total is residual:
            target, flags = None, flags | RESIDUAL_OUT_IS_RESIDUAL
    if rstd is not None:
        written.append(rstd)
    fields = (residual, weight, y, target, rstd, values, scales,
              eps, multiplier, weight_offset, static_scale, flags | format)  # fmt: skip
    return fields, written, (out, total)


def run(x: Tensor, spelled: Spelled, tail: Flat, prefetch: Tensor | None) -> tuple[Any, Any]:
    """One norm, with the names and values in `tail`."""
    fields, written, results = spelled
    arguments = (x,) + fields + tail  # noqa: RUF005 (unpacking is slower)
    if prefetch is not None:
        arguments += hint_tail(prefetch, x)
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    mark_written(written)
    return results
