"""FlashInfer-Bench's `fused_add_rmsnorm_h4096`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from normfuse import add_rms_norm
from normfuse.runtime.expect import expect_dtype, expect_tensor

__all__ = ["fused_add_rmsnorm_h4096", "run"]

WIDTH = 4096
EPS = 1e-5


def _expect(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        expect_dtype(name, expect_tensor(name, tensor).dtype, [torch.bfloat16])
        if tensor.shape[-1:] != (WIDTH,):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have width {WIDTH}")


def fused_add_rmsnorm_h4096(hidden_states: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """The norm of `hidden_states + residual`. The sum is written only for a gradient."""
    try:
        # The norm holds the other dtypes and widths to these, but a compiler words its own errors.
        fits = residual.dtype is weight.dtype is torch.bfloat16 and weight.shape == (WIDTH,)
        if not fits or type(hidden_states) is not Tensor or is_compiling():
            _expect(hidden_states=hidden_states, residual=residual, weight=weight)
        y: Tensor = add_rms_norm(hidden_states, residual, weight, EPS, residual_out=False)[0]
    except Exception:
        _expect(hidden_states=hidden_states, residual=residual, weight=weight)
        raise
    return y


run = fused_add_rmsnorm_h4096
