"""The short ways for a plain norm that autograd or Dynamo records.

An eager call is the operator `norm` less the dispatcher, and saves the same tensors.
"""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled

from normfuse._torch import is_compiling, needs_only_autograd, needs_operator
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.eager import new_like, partials_shape, run_flat
from normfuse.runtime.hints import hint_tail
from normfuse.spec.flags import PDL
from normfuse.torch_ops import library
from normfuse.torch_ops.autograd import Forward, gradients
from normfuse.torch_ops.registry import bare_apply


@cache
def _one_float(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.float32, device=device)


@lru_cache(1024)
def _likes(device: torch.device, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Stand-ins for rstd and the partial sums, so that `empty_like` can make those too.

    Autograd leaves the CPU's caches cold, and each other way to allocate is more code to fetch.
    """
    one = _one_float(device)
    return one.expand(shape[:-1]), one.expand(partials_shape(device, shape))


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, options: Any
    ) -> Any:
        """Autograd looks at each argument, so all but the three tensors come as one."""
        eps, multiplier, weight_offset, flags, memory_efficient, prefetch = options
        device = x.device
        like_rstd, like_partials = _likes(device, x.shape)
        y, total = new_like(x), None if residual is None else new_like(residual)
        rstd = None if memory_efficient else empty_like(like_rstd)
        arguments = (x, residual, weight, y, total, rstd, None, None,
                     eps, multiplier, weight_offset, 1.0, flags)  # fmt: skip
        run_flat(arguments if prefetch is None else arguments + hint_tail(prefetch, x))
        ctx.call = device, x.dtype, like_partials, eps, multiplier, weight_offset, flags & PDL != 0
        if total is None:
            ctx.save_for_backward(x, weight, rstd)
            return y
        ctx.save_for_backward(total, weight, rstd)
        ctx.set_materialize_grads(False)
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, d_out: Any, *d_totals: Tensor | None) -> Any:
        saved, weight, rstd = ctx.saved_tensors
        device, dtype, like_partials, eps, multiplier, weight_offset, pdl = ctx.call
        d_total, needs = d_totals[0] if d_totals else None, ctx.needs_input_grad
        # The usual call is spelled out. Its one gradient serves both x and the residual.
        if (
            needs[0]
            and needs[2]
            and multiplier == 1
            and not is_grad_enabled()
            and (not d_totals or saved.dtype is dtype)
            and not needs_operator(d_out, d_total, None)
            and (
                d_out.ndim < 4
                or (d_total is None and d_out.is_contiguous() and saved.is_contiguous())
            )
        ):
            d_x, d_weight = new_like(d_out), empty_like(weight)
            partials = empty_like(like_partials)
            try:
                BACKENDS[device].backward(d_out, d_total, saved, weight, rstd, d_x, None, d_weight,
                                          partials, eps, 1.0, weight_offset, 1.0, pdl)  # fmt: skip
            except Exception:  # the operator serves `is_grads_batched`, and has words for the rest
                pass
            else:
                return d_x, d_x if needs[1] else None, d_weight, None
        scalars = float(eps), float(multiplier), float(weight_offset)
        call = Forward(dtype, bool(d_totals), *scalars, pdl)
        return *gradients(call, saved, weight, rstd, d_out, d_total, needs[:3]), None


_apply = bare_apply(Norm)


def norm(x: Any, residual: Any, weight: Any, options: tuple[Any, ...]) -> Any:
    """y, or (y, residual_out), or None if the call must take the general way."""
    if needs_only_autograd(x, residual, weight):
        return _apply(x, residual, weight, options)
    # Compiled code checks every name that Dynamo read, and the general way reads hundreds.
    memory_efficient, prefetch = options[4:]
    tensors = [x, *(each for each in (residual, weight) if each is not None)]
    if not (
        is_compiling()
        and prefetch is None
        and all([isinstance(each, Tensor) for each in tensors])
        and all([type(each) is float for each in options[:3]])
    ):
        return None
    needs_gradient = torch.is_grad_enabled() and any([each.requires_grad for each in tensors])
    saves_rstd = needs_gradient and not memory_efficient
    y, total, _ = library.norm(x, residual, weight, *options[:4], saves_rstd)
    return y if residual is None else (y, total)
