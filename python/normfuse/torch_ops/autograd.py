"""Gradients of the norm operators, and the calls that need them.

A norm saves one activation (its input, or with a residual the sum that it returns) and one fp32
for each row, which `memory_efficient` recomputes instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.runtime.request import Norm
from normfuse.spec import constants, flags
from normfuse.torch_ops import library
from normfuse.torch_ops.registry import register_gradients


class Forward(NamedTuple):
    """What the backward pass needs to know of a forward call, tensors aside."""

    dtype: torch.dtype
    has_residual: bool
    eps: float
    multiplier: float
    weight_offset: float
    pdl: bool


def gradients(
    forward: Forward,
    saved: Tensor,
    weight: Tensor | None,
    rstd: Tensor | None,
    d_out: Tensor | None,
    d_residual_out: Tensor | None,
    needs: tuple[bool, bool, bool],
    may_share: bool = True,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, the residual and the weight, each None unless `needs` asks for it."""
    needs_x, needs_residual, needs_weight = needs
    if d_out is None:
        if d_residual_out is None:
            return None, None, None
        d_x = (d_residual_out * forward.multiplier).to(forward.dtype) if needs_x else None
        return d_x, d_residual_out if needs_residual else None, None

    # Equal gradients are written once.
    equal = forward.multiplier == 1 and saved.dtype == forward.dtype
    shared = may_share and equal and needs_x and needs_residual
    wanted = (
        (constants.WANT_X if needs_x else 0)
        | (constants.WANT_RESIDUAL if needs_residual and not shared else 0)
        | (constants.WANT_WEIGHT if needs_weight else 0)
    )
    saved_scale = 1.0 if forward.has_residual else forward.multiplier
    scalars = forward.eps, forward.multiplier, forward.weight_offset, saved_scale, forward.pdl
    d_x, d_residual, d_weight = library.norm_backward(
        d_out, d_residual_out, saved, weight, rstd, *scalars, wanted
    )
    return (
        d_x if needs_x else None,
        d_x if shared else d_residual if needs_residual else None,
        d_weight if needs_weight else None,
    )


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, weight, eps, multiplier, weight_offset, options, save_rstd = inputs[:8]
    _, residual_out, rstd = output
    has_residual = residual is not None
    ctx.forward_call = Forward(
        x.dtype, has_residual, eps, multiplier, weight_offset, bool(options & flags.PDL)
    )
    ctx.save_for_backward(residual_out if has_residual else x, weight, rstd if save_rstd else None)
    sum_needs_gradient = has_residual and (x.requires_grad or residual.requires_grad)
    ctx.mark_non_differentiable(*([rstd] if sum_needs_gradient else [rstd, residual_out]))
    ctx.set_materialize_grads(False)


def _norm_gradients(
    ctx: Any, d_out: Tensor | None, d_residual_out: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved, weight, rstd = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    results = gradients(ctx.forward_call, saved, weight, rstd, d_out, d_residual_out, needs)
    return *results, *[None] * 6


def _save_dual(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    weight_offset, options = inputs[6:8]
    saved, frozen, ctx.forward_calls = [], list(output[2:]), []
    for half in range(2):
        x, weight = inputs[2 * half : 2 * half + 2]
        eps, save_rstd = inputs[4 + half], inputs[8 + half]
        ctx.forward_calls.append(
            Forward(x.dtype, False, eps, 1.0, weight_offset, bool(options & flags.PDL))
        )
        if x.requires_grad or (weight is not None and weight.requires_grad):
            saved += [x, weight, output[2 + half] if save_rstd else None]
        else:
            saved += [None, None, None]
            frozen.append(output[half])
    ctx.save_for_backward(*saved)
    ctx.mark_non_differentiable(*frozen)
    ctx.set_materialize_grads(False)


def _dual_gradients(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, results = ctx.saved_tensors, []
    for half, forward in enumerate(ctx.forward_calls):
        x, weight, rstd = saved[3 * half : 3 * half + 3]
        needs = ctx.needs_input_grad[2 * half], False, ctx.needs_input_grad[2 * half + 1]
        d_out = None if x is None else incoming[half]
        d_x, _, d_weight = gradients(forward, x, weight, rstd, d_out, None, needs)
        results += [d_x, d_weight]
    return *results, *[None] * 7


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("normfuse has no second derivatives")


register_gradients(library.norm, _norm_gradients, _save_norm)
register_gradients(library.dual_norm, _dual_gradients, _save_dual)
register_gradients(library.norm_backward, refuse_second_derivative)


def differentiable(
    norms: list[Norm], memory_efficient: bool, prefetch: Tensor | None
) -> list[tuple[Any, Any]]:
    """Each norm's (y, residual_out), new, from the operators that have gradients."""
    saves = [
        library.needs_gradient(x, r.residual, r.weight) and not memory_efficient for x, r in norms
    ]
    (x, r), (x2, r2) = norms[0], norms[-1]
    if len(norms) == 1:
        scalars = r.eps, r.multiplier, r.weight_offset, r.flags
        y, residual_out, _ = library.norm(x, r.residual, r.weight, *scalars, *saves, prefetch)
        return [(y, None if r.residual is None else residual_out)]
    y, y2, _, _ = library.dual_norm(
        x, r.weight, x2, r2.weight, r.eps, r2.eps, r.weight_offset, r.flags, *saves, prefetch
    )
    return [(y, None), (y2, None)]
