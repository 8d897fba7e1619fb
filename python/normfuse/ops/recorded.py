"""The short way for an eager call that needs a gradient, and no tracer's eye.

It is the operator `norm` less the dispatcher, and saves the same tensors.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.eager import new_like, run_flat
from normfuse.runtime.hints import hint_tail
from normfuse.spec.flags import PDL
from normfuse.torch_ops.autograd import Forward, gradients
from normfuse.torch_ops.library import new_rstd
from normfuse.torch_ops.registry import bare_apply


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, options: Any
    ) -> Any:
        """Autograd looks at each argument, so all but the three tensors come as one."""
        eps, multiplier, weight_offset, flags, memory_efficient, prefetch = options
        y, total = new_like(x), None if residual is None else new_like(residual)
        rstd = None if memory_efficient else new_rstd(x)
        hint = () if prefetch is None else hint_tail(prefetch, x)
        run_flat((x, residual, weight, y, total, rstd, None, None,
                  eps, multiplier, weight_offset, 1.0, flags, *hint))  # fmt: skip
        ctx.call = Forward(
            x.dtype, total is not None, float(eps), float(multiplier), float(weight_offset),
            flags & PDL != 0,
        )  # fmt: skip
        ctx.set_materialize_grads(False)
        if total is None:
            ctx.save_for_backward(x, weight, rstd)
            return y
        ctx.save_for_backward(total, weight, rstd)
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None = None) -> Any:
        saved, weight, rstd = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        return *gradients(ctx.call, saved, weight, rstd, d_out, d_total, needs), None


norm = bare_apply(Norm)
