"""The local norms. All arithmetic is fp32, over the last dimension:

    u = multiplier * x + residual         residual_out = round(u)
    u = residual_out                      only with round_sum
    n = u * rsqrt(mean(u * u) + eps)
    n = round(n)                          only with round_before_weight
    y = round(n * (weight + weight_offset))

Host time matters here as much as the kernel's, so plain eager calls spell out the FFI's arguments.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from torch import Tensor, is_grad_enabled

from normfuse._torch import mark_written, needs_operator
from normfuse.ops import general
from normfuse.ops.experts import Source, with_source
from normfuse.ops.general import Asked
from normfuse.ops.options import (
    AddRmsNormOptions,
    DualOptions,
    RmsNormOptions,
    option_flags,
    read_group_size,
)
from normfuse.ops.outputs import Fp8, Output, Quantized
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import explain, new_like
from normfuse.runtime.expect import expect_tensor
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
    quant: Fp8, out: Quantized | None = ..., **options: Unpack[RmsNormOptions],
) -> Quantized: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Fp8 | None = ..., out: Output | Quantized = ..., **options: Unpack[RmsNormOptions],
) -> Any: ...  # fmt: skip
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Fp8 | None = None,
    out: Output | Quantized = None,
    rstd_out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
    group_size: int | None = None,
) -> Any:
    """u * rsqrt(mean(u * u) + eps) * (weight + weight_offset), where u = multiplier * x.

    `out=x` works in place. With `quant`, the result and `out` are each a Quantized. `rstd_out`,
    fp32 and of x's shape less the width, takes each row's rsqrt. With `group_size`, each run of
    that many columns has its own norm, and the weight has the full width or one group's.
    """
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    group = 0 if group_size is None else read_group_size(group_size)
    if quant is not None or rstd_out is not None or needs_operator(x, weight, out):
        request = Request(
            weight=weight, rstd=rstd_out, eps=eps, multiplier=multiplier,
            weight_offset=weight_offset, flags=flags, group_size=group,
        )  # fmt: skip
        return general.run(Asked(x, request, quant, out), memory_efficient=memory_efficient)[0][0]

    y = new_like(x) if out is None else out
    # A flag is cheaper than handing the same tensor over twice.
    target, flags = (None, flags | OUT_IS_X) if y is x else (y, flags)
    arguments: tuple[object, ...] = (x, None, weight, target, None, None, None, None,
                                     eps, multiplier, weight_offset, 1.0, flags)  # fmt: skip
    if group:
        arguments += "group_size", group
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
    quant: Fp8, out: Quantized | None = ..., residual_out: Tensor | None = ...,
    **options: Unpack[AddRmsNormOptions],
) -> tuple[Quantized, Tensor]: ...  # fmt: skip
@overload
def add_rms_norm(
    x: Source, residual: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Fp8 | None = ..., out: Output | Quantized = ..., residual_out: Output = ...,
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
    quant: Fp8 | None = None,
    out: Output | Quantized = None,
    residual_out: Output = None,
    rstd_out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
) -> tuple[Any, Any]:
    """The norm of `multiplier * x + residual`, and that sum.

    `out=x, residual_out=residual` works in place. False for either leaves that result out, and
    returns None for it. `quant` and `rstd_out` are as in `rms_norm`. x may be an `Experts`.
    """
    flags = PDL
    if round_sum or round_before_weight or not pdl:
        flags = option_flags(round_sum, round_before_weight, pdl)
    # fmt: off
    if (quant is not None or rstd_out is not None or out is False or type(residual) is not Tensor
            or needs_operator(x, residual, weight, out, residual_out)):
        request = Request(expect_tensor("residual", residual), weight, rstd=rstd_out, eps=eps,
                          multiplier=multiplier, weight_offset=weight_offset, flags=flags)
        asked = Asked(*with_source(x, request), quant, out, residual_out)
        return general.run(asked, memory_efficient=memory_efficient)[0]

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
    quant: Fp8 | None = ..., quant2: Fp8 | None = ..., out1: Tensor | Quantized | None = ...,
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
    quant: Fp8 | None = None,
    quant2: Fp8 | None = None,
    out1: Tensor | Quantized | None = None,
    out2: Tensor | Quantized | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
) -> tuple[Any, Any]:
    """Two norms in one launch. The inputs share a dtype, and may differ in every dimension.

    `quant` quantises the first result, and `quant2` the second.
    """
    flags = option_flags(False, round_before_weight, pdl)
    eps2 = eps if eps2 is None else eps2
    is_plain = quant is None and quant2 is None and type(x2) is Tensor
    if (
        not is_plain
        or needs_operator(x1, weight1, out1, weight2, out2)
        or x2.is_neg()
        or (x2.requires_grad and is_grad_enabled())
    ):
        first = Request(weight=weight1, eps=eps, weight_offset=weight_offset, flags=flags)
        second = first._replace(weight=weight2, eps=eps2)
        asked = Asked(x1, first, quant, out1), Asked(x2, second, quant2, out2)
        (y1, _), (y2, _) = general.run(*asked, memory_efficient=memory_efficient)
        return y1, y2

    y1 = new_like(x1) if out1 is None else out1
    y2 = new_like(x2) if out2 is None else out2
    arguments = (
        x1, None, weight1, y1, None, None, None, None, eps, 1.0, weight_offset, 1.0, flags,
        x2, None, weight2, y2, None, None, None, None, eps2, 1.0, weight_offset, 1.0, flags,
    )  # fmt: skip
    try:
        BACKENDS[x1.device].dual_norm(*arguments)
    except Exception as error:
        raise explain(error, arguments, 2) from error.__cause__
    mark_written((y1, y2))
    return y1, y2
