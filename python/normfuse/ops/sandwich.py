"""The sandwich: a norm of a sublayer's output, the residual add, and the next sublayer's norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from torch import Tensor

from normfuse._torch import needs_operator
from normfuse.ops import direct, general
from normfuse.ops.direct import spell
from normfuse.ops.experts import Source, with_source
from normfuse.ops.general import Asked
from normfuse.ops.options import SandwichOptions, option_flags
from normfuse.ops.outputs import Output
from normfuse.ops.quant import Quant, Quantized
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.request import Request
from normfuse.spec.flags import PDL, UNROUNDED_SUM

if TYPE_CHECKING:
    from typing_extensions import Unpack

POST_NORM_NAMES = "post_weight", "post_eps", "residual_scale", "residual_multiplier"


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


def is_plain_scale(x: Tensor, scale: object) -> bool:
    """May a call with this `residual_scale` take the short way?"""
    return not isinstance(scale, Tensor) or not needs_operator(x, scale, None)


def post_norm_tail(
    names: Sequence[str], post_weight: Tensor, eps: float, post_eps: float | None, scale: object
) -> direct.Flat:
    """The same operands for the FFI's named tail, where a collective's `names` have a suffix."""
    tail = names[0], post_weight, names[1], eps if post_eps is None else post_eps
    if scale is None:
        return tail
    return *tail, names[2] if isinstance(scale, Tensor) else names[3], scale


@overload
def sandwich_rms_norm(
    x: Source, residual: Tensor, post_weight: Tensor, weight: Tensor | None, eps: float = ..., *,
    quant: None = ..., out: Tensor | None = ..., residual_out: Tensor | None = ...,
    **options: Unpack[SandwichOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def sandwich_rms_norm(
    x: Source, residual: Tensor, post_weight: Tensor, weight: Tensor | None, eps: float = ..., *,
    quant: Quant | None = ..., out: Output | Quantized = ..., residual_out: Output = ...,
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
    unrounded_sum: bool = False,
    quant: Quant | None = None,
    out: Output | Quantized = None,
    residual_out: Output = None,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> tuple[Any, Any]:
    """`rms_norm(x, post_weight, post_eps)`, then `add_rms_norm(..., round_sum=True)`: (y, sum).

    `residual_scale`, a number or a one-element tensor, multiplies the rounded sum, which is then
    rounded again. With `unrounded_sum` the second norm reads the sum before it is rounded, as with
    `round_sum=False`. `out=False` stops at the sum. The other options apply to both norms.
    """
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    if unrounded_sum:
        flags |= UNROUNDED_SUM
    if (
        type(residual) is Tensor
        and post_weight is not None
        and (residual_scale is None or is_plain_scale(x, residual_scale))
        and (spelled := spell(x, residual, weight, quant, out, residual_out, None,
                              eps, 1.0, weight_offset, flags, post_weight))
    ):  # fmt: skip
        tail = post_norm_tail(POST_NORM_NAMES, post_weight, eps, post_eps, residual_scale)
        return direct.run(x, spelled, tail, prefetch)

    request = Request(
        expect_tensor("residual", residual), weight, eps=eps, weight_offset=weight_offset,
        flags=flags,
    )  # fmt: skip
    post_weight = expect_tensor("post_weight", post_weight)
    x, request = with_source(x, with_post_norm(request, post_weight, post_eps, residual_scale))
    return general.run(Asked(x, request, quant, out, residual_out), prefetch=prefetch)[0]
