"""FlashInfer-Bench's `fused_add_rmsnorm_h4096`."""

import torch
from torch import Tensor

from normfuse import abi, checks, library
from normfuse.norm import add_rms_norm
from normfuse.request import Request
from normfuse.runtime.eager import new_like

__all__ = ["fused_add_rmsnorm_h4096", "run"]

WIDTH = 4096
EPS = 1e-5


def _expect(name: str, tensor: Tensor) -> None:
    checks.expect_dtype(name, checks.expect_tensor(name, tensor).dtype, [torch.bfloat16])
    if tensor.shape[-1:] != (WIDTH,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have width {WIDTH}")


def fused_add_rmsnorm_h4096(hidden_states: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """The norm of `hidden_states + residual`. The sum is written only for a gradient."""
    _expect("hidden_states", hidden_states)
    _expect("residual", residual)
    _expect("weight", weight)
    if library.needs_gradient(hidden_states, residual, weight):
        return add_rms_norm(hidden_states, residual, weight, EPS)[0]
    output = new_like(hidden_states)
    request = Request(residual, weight, output, eps=EPS, flags=abi.PDL)
    library.run_into("norms that write no sum", (hidden_states, request))
    return output


run = fused_add_rmsnorm_h4096
