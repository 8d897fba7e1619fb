"""The sandwich: a norm of a sublayer's output, the residual add, and the next sublayer's norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from torch import Tensor

from normfuse._torch import mark_written, needs_operator
from normfuse.ops import general
from normfuse.ops.experts import Source, with_source
from normfuse.ops.general import Asked
from normfuse.ops.options import SandwichOptions, option_flags
from normfuse.ops.outputs import Fp8, Output, Quantized
from normfuse.runtime.eager import new_like, run_flat
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack


def with_post_norm(
    request: Request, post_weight: Tensor | None, post_eps: float | None, scale: object
) -> Request:
    if post_weight is None and post_eps is None and scale is None:
        return request
    request = request._replace(
        post_weight=expect_tensor("post_weight", post_weight),
        post_eps=request.eps if post_eps is None else post_eps,
    )
    if scale is None or isinstance(scale, Tensor):
        return request._replace(residual_scale=scale)
    return request._replace(residual_multiplier=scale)


@overload
def sandwich_rms_norm(
    x: Source, residual: Tensor, post_weight: Tensor, weight: Tensor | None, eps: float = ..., *,
    quant: None = ..., out: Tensor | None = ..., residual_out: Tensor | None = ...,
    **options: Unpack[SandwichOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def sandwich_rms_norm(
    x: Source, residual: Tensor, post_weight: Tensor, weight: Tensor | None, eps: float = ..., *,
    quant: Fp8 | None = ..., out: Output | Quantized = ..., residual_out: Output = ...,
    **options: Unpack[SandwichOptions],
) -> tuple[Any, Any]: ...  # fmt: skip
def sandwich_rms_norm(
    x: Any,
    residual: Tensor,
    post_weight: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    post_eps: float | None = None,
    residual_scale: float | Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Fp8 | None = None,
    out: Output | Quantized = None,
    residual_out: Output = None,
    pdl: bool = True,
) -> tuple[Any, Any]:
    """`rms_norm(x, post_weight, post_eps)`, then `add_rms_norm(..., round_sum=True)`: (y, sum).

    `residual_scale`, a number or a one-element tensor, multiplies the rounded sum, which is then
    rounded again. `out=False` stops at the sum. The other options apply to both norms.
    """
    flags = option_flags(False, round_before_weight, pdl)
    scale = residual_scale if isinstance(residual_scale, Tensor) else None
    # fmt: off
    if (quant is not None or post_weight is None or type(residual) is not Tensor or out is False
            or residual_out is False
            or needs_operator(x, residual, weight, out, residual_out, post_weight, scale)):
        request = Request(expect_tensor("residual", residual), weight, eps=eps,
                          weight_offset=weight_offset, flags=flags)
        post_weight = expect_tensor("post_weight", post_weight)
        x, request = with_source(x, with_post_norm(request, post_weight, post_eps, residual_scale))
        return general.run(Asked(x, request, quant, out, residual_out))[0]

    y = new_like(x) if out is None else out
    total = new_like(residual) if residual_out is None else residual_out
    arguments: tuple[object, ...] = (
        x, residual, weight, y, total, None, None, None, eps, 1.0, weight_offset, 1.0, flags,
        "post_weight", post_weight, "post_eps", eps if post_eps is None else post_eps)
    # fmt: on
    if residual_scale is not None:
        arguments += "residual_multiplier" if scale is None else "residual_scale", residual_scale
    run_flat(arguments)
    mark_written((y, total))
    return y, total
