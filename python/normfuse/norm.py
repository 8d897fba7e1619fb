"""The local norms. All arithmetic is fp32, over the last dimension:

    u = multiplier * x + residual         residual_out = round(u)
    u = residual_out                      only with round_sum
    n = u * rsqrt(mean(u * u) + eps)
    n = round(n)                          only with round_before_weight
    y = round(n * (weight + weight_offset))

Host time matters here as much as the kernel's, so eager calls spell out the FFI's arguments.
"""

from torch import Tensor

from normfuse import autograd
from normfuse.abi import OUT_IS_X, PDL, RESIDUAL_OUT_IS_RESIDUAL
from normfuse.checks import expect_tensor
from normfuse.library import needs_operator
from normfuse.request import Request, option_flags
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import explain, mark_written, new_like, new_pair

BOTH_IN_PLACE = OUT_IS_X | RESIDUAL_OUT_IS_RESIDUAL


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
) -> Tensor:
    """x * rsqrt(mean(x * x) + eps) * (weight + weight_offset). `out=x` works in place."""
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    if needs_operator(x, weight, out):
        request = Request(None, weight, out, eps=eps, weight_offset=weight_offset, flags=flags)
        y: Tensor = autograd.norm(x, request, memory_efficient)[0]
        return y

    y = new_like(x) if out is None else out
    # A flag is cheaper than handing the same tensor over twice.
    target, flags = (None, flags | OUT_IS_X) if y is x else (y, flags)
    arguments = x, None, weight, target, None, None, None, None, eps, 1.0, weight_offset, 1.0, flags
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    if out is not None:
        mark_written((out,))
    return y


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_sum: bool = False,
    round_before_weight: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """The norm of `multiplier * x + residual`, and that sum.

    `out=x, residual_out=residual` works in place.
    """
    flags = PDL
    if round_sum or round_before_weight or not pdl:
        flags = option_flags(round_sum, round_before_weight, pdl)
    if type(residual) is not Tensor or needs_operator(x, residual, weight, out, residual_out):
        tensors = expect_tensor("residual", residual), weight, out, residual_out, None, None, None
        request = Request(*tensors, eps, multiplier, weight_offset, 1.0, flags)
        return autograd.norm(x, request, memory_efficient)

    # fmt: off
    arguments: tuple[object, ...]
    if out is x and residual_out is residual:
        results = x, residual
        arguments = (x, residual, weight, None, None, None, None, None,
                     eps, multiplier, weight_offset, 1.0, flags | BOTH_IN_PLACE)
    else:
        results = new_pair(x, residual) if out is None and residual_out is None else (
            new_like(x) if out is None else out,
            new_like(residual) if residual_out is None else residual_out,
        )
        arguments = (x, residual, weight, results[0], results[1], None, None, None,
                     eps, multiplier, weight_offset, 1.0, flags)
    # fmt: on
    try:
        BACKENDS[x.device].norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    if out is not None or residual_out is not None:
        mark_written(results)
    return results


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
    out1: Tensor | None = None,
    out2: Tensor | None = None,
    pdl: bool = True,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Two norms in one launch. The inputs share a dtype, and may differ in every dimension."""
    flags = option_flags(False, round_before_weight, pdl)
    eps2 = eps if eps2 is None else eps2
    if type(x2) is not Tensor or needs_operator(x1, weight1, out1, x2, weight2, out2):
        first = Request(None, weight1, out1, eps=eps, weight_offset=weight_offset, flags=flags)
        second = first._replace(weight=weight2, out=out2, eps=eps2)
        return autograd.dual_norm(x1, first, x2, second, memory_efficient)

    y1 = new_like(x1) if out1 is None else out1
    y2 = new_like(x2) if out2 is None else out2
    arguments = (
        x1, None, weight1, y1, None, None, None, None, eps, 1.0, weight_offset, 1.0, flags,
        x2, None, weight2, y2, None, None, None, None, eps2, 1.0, weight_offset, 1.0, flags,
    )  # fmt: skip
    try:
        BACKENDS[x1.device].dual_norm(*arguments)
    except Exception as error:
        raise explain(error, arguments) from error.__cause__
    mark_written((y1, y2))
    return y1, y2
