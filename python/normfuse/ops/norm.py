"""The local norms. All arithmetic is fp32, over the last dimension:

    u = multiplier * x + residual         residual_out = round(u)
    u = residual_out                      only with round_sum
    n = u * rsqrt(mean(u * u) + eps)
    n = round(n)                          only with round_before_weight
    y = round(n * (weight + weight_offset))

Host time matters here as much as the kernel's, so the plainest eager calls are spelled out here,
and spared even the calls into direct.py.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from torch import Tensor

from normfuse._torch import mark_written, needs_operator
from normfuse.ops import direct, general, recorded
from normfuse.ops.direct import spell
from normfuse.ops.experts import Source, with_source
from normfuse.ops.general import Asked
from normfuse.ops.options import (
    AddRmsNormOptions,
    DualOptions,
    RmsNormOptions,
    option_flags,
    read_group_size,
)
from normfuse.ops.outputs import Output
from normfuse.ops.quant import Quant, Quantized
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import explain, new_like
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.hints import hint_tail
from normfuse.runtime.request import Request
from normfuse.spec.flags import OUT_IS_X, PDL, RESIDUAL_OUT_IS_RESIDUAL

if TYPE_CHECKING:
    from typing_extensions import Unpack

BOTH_IN_PLACE = OUT_IS_X | RESIDUAL_OUT_IS_RESIDUAL


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: None = ..., out: Tensor | None = ..., **options: Unpack[RmsNormOptions],
) -> Tensor: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Quant, out: Quantized | None = ..., **options: Unpack[RmsNormOptions],
) -> Quantized: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Quant | None = ..., out: Output | Quantized = ..., **options: Unpack[RmsNormOptions],
) -> Any: ...  # fmt: skip
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    out: Output | Quantized = None,
    rstd_out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
    group_size: int | None = None,
    prefetch: Tensor | None = None,
) -> Any:
    """u * rsqrt(mean(u * u) + eps) * (weight + weight_offset), where u = multiplier * x.

    `out=x` works in place. With `quant`, the result and `out` are each a Quantized. `rstd_out`,
    fp32 and of x's shape less the width, takes each row's rsqrt. With `group_size`, each run of
    that many columns has its own norm, and the weight has the full width or one group's.
    `prefetch` is a hint of what the next kernel will read, and changes no result.
    """
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    group = 0 if group_size is None else read_group_size(group_size)
    is_plain = quant is None and rstd_out is None
    if not is_plain or needs_operator(x, weight, out):
        if is_plain and out is None and not group:
            options = eps, multiplier, weight_offset, flags, memory_efficient, prefetch
            if (made := recorded.norm(x, None, weight, options)) is not None:
                return made
        if not (is_plain or group) and (
            spelled := spell(x, None, weight, quant, out, False, rstd_out,
                             eps, multiplier, weight_offset, flags)
        ):  # fmt: skip
            return direct.run(x, spelled, (), prefetch)[0]
        request = Request(
            weight=weight, rstd=rstd_out, eps=eps, multiplier=multiplier,
            weight_offset=weight_offset, flags=flags, group_size=group,
        )  # fmt: skip
        asked = Asked(x, request, quant, out)
        return general.run(asked, memory_efficient=memory_efficient, prefetch=prefetch)[0][0]

    y = new_like(x) if out is None else out
    # A flag is cheaper than handing the same tensor over twice.
    target, flags = (None, flags | OUT_IS_X) if y is x else (y, flags)
    arguments: tuple[object, ...] = (x, None, weight, target, None, None, None, None,
                                     eps, multiplier, weight_offset, 1.0, flags)  # fmt: skip
    if group:
        arguments += "group_size", group
    if prefetch is not None:
        arguments += hint_tail(prefetch, x)
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    if out is not None:
        mark_written((out,))
    return y


@overload
def add_rms_norm(
    x: Source, residual: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: None = ..., out: Tensor | None = ..., residual_out: Tensor | None = ...,
    **options: Unpack[AddRmsNormOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def add_rms_norm(
    x: Source, residual: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Quant, out: Quantized | None = ..., residual_out: Tensor | None = ...,
    **options: Unpack[AddRmsNormOptions],
) -> tuple[Quantized, Tensor]: ...  # fmt: skip
@overload
def add_rms_norm(
    x: Source, residual: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Quant | None = ..., out: Output | Quantized = ..., residual_out: Output = ...,
    **options: Unpack[AddRmsNormOptions],
) -> tuple[Any, Any]: ...  # fmt: skip
def add_rms_norm(
    x: Any,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_sum: bool = False,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    out: Output | Quantized = None,
    residual_out: Output = None,
    rstd_out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
    prefetch: Tensor | None = None,
) -> tuple[Any, Any]:
    """The norm of `multiplier * x + residual`, and that sum.

    `out=x, residual_out=residual` works in place. False for either leaves that result out, and
    returns None for it. The options are as in `rms_norm`. x may be an `Experts`.
    """
    flags = PDL
    if round_sum or round_before_weight or not pdl:
        flags = option_flags(round_sum, round_before_weight, pdl)
    # fmt: off
    is_plain = quant is None and rstd_out is None and out is not False
    if (not is_plain or type(residual) is not Tensor
            or needs_operator(x, residual, weight, out, residual_out)):
        if is_plain and out is None and residual_out is None and residual is not None:
            options = eps, multiplier, weight_offset, flags, memory_efficient, prefetch
            if (made := recorded.norm(x, residual, weight, options)) is not None:
                return made  # type: ignore[no-any-return]
        if not is_plain and type(residual) is Tensor and (
            spelled := spell(x, residual, weight, quant, out, residual_out, rstd_out,
                             eps, multiplier, weight_offset, flags)
        ):
            return direct.run(x, spelled, (), prefetch)
        request = Request(expect_tensor("residual", residual), weight, rstd=rstd_out, eps=eps,
                          multiplier=multiplier, weight_offset=weight_offset, flags=flags)
        asked = Asked(*with_source(x, request), quant, out, residual_out)
        return general.run(asked, memory_efficient=memory_efficient, prefetch=prefetch)[0]

    arguments: tuple[object, ...]
    results: tuple[Any, Any]
    if out is x and residual_out is residual:
        results = x, residual
        arguments = (x, residual, weight, None, None, None, None, None,
                     eps, multiplier, weight_offset, 1.0, flags | BOTH_IN_PLACE)
    else:
        results = (
            new_like(x) if out is None else out,
            None if residual_out is False
            else new_like(residual) if residual_out is None else residual_out,
        )
        arguments = (x, residual, weight, results[0], results[1], None, None, None,
                     eps, multiplier, weight_offset, 1.0, flags)
    # fmt: on
    if prefetch is not None:
        arguments += hint_tail(prefetch, x)
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    if out is not None or residual_out is not None:
        mark_written(results[:1] if residual_out is False else results)
    return results


@overload
def dual_rms_norm(
    x1: Tensor, weight1: Tensor | None, x2: Tensor, weight2: Tensor | None, eps: float = ..., *,
    quant: None = ..., quant2: None = ..., out1: Tensor | None = ..., out2: Tensor | None = ...,
    **options: Unpack[DualOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def dual_rms_norm(
    x1: Tensor, weight1: Tensor | None, x2: Tensor, weight2: Tensor | None, eps: float = ..., *,
    quant: Quant | None = ..., quant2: Quant | None = ..., out1: Tensor | Quantized | None = ...,
    out2: Tensor | Quantized | None = ..., **options: Unpack[DualOptions],
) -> tuple[Any, Any]: ...  # fmt: skip
def dual_rms_norm(
    x1: Tensor,
    weight1: Tensor | None,
    x2: Tensor,
    weight2: Tensor | None,
    eps: float = 1e-6,
    *,
    eps2: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    quant2: Quant | None = None,
    out1: Tensor | Quantized | None = None,
    out2: Tensor | Quantized | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
    prefetch: Tensor | None = None,
) -> tuple[Any, Any]:
    """Two norms in one launch. The inputs share a dtype, and may differ in every dimension.

    `quant` quantises the first result, and `quant2` the second.
    """
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    eps2 = eps if eps2 is None else eps2
    arguments: tuple[object, ...] = ()
    # fmt: off
    if quant is None and quant2 is None:
        if type(x2) is Tensor and not needs_operator(x1, x2, weight1, out1, out2, weight2):
            y1 = new_like(x1) if out1 is None else out1
            y2 = new_like(x2) if out2 is None else out2
            written: Any = y1, y2
            arguments = (
                x1, None, weight1, None if y1 is x1 else y1, None, None, None, None,
                eps, 1.0, weight_offset, 1.0, flags | OUT_IS_X if y1 is x1 else flags,
                x2, None, weight2, None if y2 is x2 else y2, None, None, None, None,
                eps2, 1.0, weight_offset, 1.0, flags | OUT_IS_X if y2 is x2 else flags,
            )
    elif (
        one := spell(x1, None, weight1, quant, out1, False, None,
                     eps, 1.0, weight_offset, flags, None, None, "1")
    ) and (
        two := spell(x2, None, weight2, quant2, out2, False, None,
                     eps2, 1.0, weight_offset, flags, None, None, "2")
    ):
        arguments, written = (x1, *one[0], x2, *two[0], *one[3], *two[3]), one[1] + two[1]
        y1, y2 = one[2][0], two[2][0]
    # fmt: on
    if not arguments:
        first = Request(weight=weight1, eps=eps, weight_offset=weight_offset, flags=flags)
        second = first._replace(weight=weight2, eps=eps2)
        asked = Asked(x1, first, quant, out1), Asked(x2, second, quant2, out2)
        made = general.run(*asked, memory_efficient=memory_efficient, prefetch=prefetch)
        return made[0][0], made[1][0]

    if prefetch is not None:
        arguments += hint_tail(prefetch, x1)
    try:
        BACKENDS[x1.device].dual_norm(*arguments)
    except Exception as error:
        raise explain(error, arguments, 2) from error.__cause__
    mark_written(written)
    return y1, y2
