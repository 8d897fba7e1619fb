"""The short way for an eager call: spell out the FFI's arguments, and leave the checks to it.

Host time matters as much as the kernel's, and a `Request` costs more than the rest of a call. Each
function here gives None, having written nothing, if the call must take the general way.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float8_e5m2

from normfuse._torch import mark_written, needs_operator
from normfuse.ops.outputs import own_padding, quantized_outputs
from normfuse.ops.quant import Fp8, Nvfp4, Quantized, expect_quant
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import explain, new_like
from normfuse.runtime.hints import hint_tail
from normfuse.spec.constants import SCALE_BLOCK
from normfuse.spec.flags import OUT_IS_X, POWER_OF_TWO, RESIDUAL_OUT_IS_RESIDUAL
from normfuse.spec.formats import COMPUTED_SCALE_FLAGS, FORMAT

_COMPUTED = {name: FORMAT[name].flag for name in ("block", "row")}
_BLOCK = _COMPUTED["block"]

Flat = tuple[Any, ...]
# A request's positional arguments, the tensors that it writes, the caller's (y, residual_out), and
# what its format adds to the named tail.
Spelled = tuple[Flat, list[Tensor], tuple[Any, Any], Flat]


def _scale_of(quant: object) -> object:
    return getattr(quant, "scale", None) if type(quant) is not Nvfp4 else quant.global_scale


def spell(
    x: Any, residual: Any, weight: Any, quant: Any, out: Any, total: Any, rstd: Any,
    eps: float, multiplier: float, weight_offset: float, flags: int,
    other: Any = None, shape: Sequence[int] | None = None, suffix: str = "",
) -> Spelled | None:  # fmt: skip
    """One request. `total` is its residual_out, and `shape` its outputs' if that is not x's.

    `other` is one more tensor of the call's, which might need an operator too. Names in the tail
    end in `suffix`.
    """
    y: Any
    target: Any
    values: Any = None
    scales: Any = None
    tail: Flat = ()
    static_scale, format, is_whole = 1.0, 0, False
    if quant is None:
        if needs_operator(x, residual, weight, out, total, rstd, other):
            return None
        if out is False and total is False and rstd is None:
            return None
        is_whole = out is not None
        y = out = None if out is False else out
    else:
        if type(out) is Quantized:
            values, scales, y = out
        elif (y := out) is not None:
            return None
        scale = quant.scale if type(quant) is Fp8 else _scale_of(quant)
        # `out` is whole if it is the result as it stands, as an earlier result is.
        if type(quant) is not Fp8 or values is None or (y is None and quant.keep_unquantized):
            pass
        elif type(scale) is str:
            format = _COMPUTED.get(scale, 0)
            is_whole = format != 0 and scales is not None
        elif type(scale) is float or type(scale) is int:
            is_whole, static_scale = scales is None, scale
        else:
            is_whole = scales is scale and scale is not None
        if is_whole and (
            quant.least_scale != 0 or quant.group_size != 128 or quant.packed or quant.pad_rows
            or quant.amax_limit is not None
            or (quant.e5m2 and (format or getattr(values, "dtype", None) is not float8_e5m2))
        ):  # fmt: skip
            is_whole = False
        elif is_whole and quant.power_of_two:
            flags |= POWER_OF_TWO
        if scale is scales or not isinstance(scale, Tensor):
            scale = None
        if needs_operator(x, residual, weight, y, total, rstd, other, values, scales, scale):
            return None

    try:
        if not is_whole and quant is None:
            y = out = new_like(x) if shape is None else x.new_empty(shape)
        elif not is_whole:
            # torch reads a tuple faster than a Size.
            out, named = quantized_outputs(x, shape or tuple(x.shape), expect_quant(quant), out)
            values, scales, y = named.pop("values"), named.pop("scales", None), out.unquantized
            static_scale, format = named.pop("static_scale", 1.0), named.pop("flags")
            for name, value in named.items():
                tail += name + suffix, value
        elif format == _BLOCK and (padded := own_padding(scales)) is not None:
            # The FFI sees only the padded shape, and not the one that the caller gave.
            width = values.shape[-1]
            if not width or scales.shape != (values.numel() // width, width // SCALE_BLOCK):
                return None
            scales, tail = padded, ("pad_scales" + suffix, True)
        if total is None:
            total = new_like(residual)
    except Exception:  # the general way has the words for it
        return None

    written: list[Any] = [] if values is None else [values]
    if format & COMPUTED_SCALE_FLAGS:
        written.append(scales)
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
    return fields, written, (out, total), tail


def run(x: Tensor, spelled: Spelled, tail: Flat, prefetch: Tensor | None) -> tuple[Any, Any]:
    """One norm, with the names and values in `tail`."""
    fields, written, results, more = spelled
    arguments = (x,) + fields + tail + more  # noqa: RUF005 (unpacking is slower)
    if prefetch is not None:
        arguments += hint_tail(prefetch, x)
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    mark_written(written)
    return results
