"""xma's `fused_residual_add_rmsnorm` and `rmsnorm`.

xma's backends differ, and each is followed here. Its kernels round before the weight, and take
`eps=None` for the epsilon of x's dtype. Its torch backend rounds the product and the sum instead,
and takes fp32's epsilon, as `F.rms_norm` does.
"""

from enum import Enum

import torch
from torch import Tensor

from normfuse import add_rms_norm, rms_norm, rms_norm_backward
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_absent, expect_number, expect_rows, expect_tensor
from normfuse.testing import reference_norm

__all__ = [
    "KernelBackend",
    "fused_residual_add_rmsnorm",
    "fused_residual_add_rmsnorm_backward",
    "fused_residual_add_rmsnorm_forward",
    "rmsnorm",
]


class KernelBackend(Enum):
    """`torch` is the plain PyTorch reference. The others all mean normfuse's kernels."""

    cuda = "cuda"
    rocm = "rocm"
    triton = "triton"
    torch = "torch"


_BACKENDS = tuple(KernelBackend.__members__)


def _is_reference(kernel_backend: Enum | None) -> bool:
    """xma's own enum serves too, so this goes by names."""
    if kernel_backend is None:
        return False
    kind = type(kernel_backend).__name__
    if not isinstance(kernel_backend, Enum) or kind != "KernelBackend":
        raise TypeError(f"kernel_backend must be a KernelBackend or None, not {kind}")
    if kernel_backend.name not in _BACKENDS:
        raise ValueError(f"kernel_backend is {kernel_backend.name}, but must be one of {_BACKENDS}")
    return kernel_backend.name == "torch"


def _eps(eps: float | None, x: Tensor) -> float:
    return torch.finfo(x.dtype).eps if eps is None else eps


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    multiplier: float | None,
    output_std: bool,
    kernel_backend: Enum | None,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if output_std or eps is None or kernel_backend is not None or type(x) is not Tensor:
        expect_rows("x", x)  # otherwise the norm is the first to use it
    s = x.new_empty(x.shape[:-1], dtype=torch.float32) if output_std else None
    if _is_reference(kernel_backend):
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        x = x if multiplier is None else x * expect_number("multiplier", multiplier)
        return *reference_norm(x, residual, weight, eps, round_sum=True, rstd_out=s), s
    eps, multiplier = _eps(eps, x), 1.0 if multiplier is None else multiplier
    # fmt: off
    if residual is None:
        return rms_norm(x, weight, eps, multiplier=multiplier, round_before_weight=True,
                        rstd_out=s, memory_efficient=memory_efficient), None, s
    y, xr = add_rms_norm(x, residual, weight, eps, multiplier=multiplier, round_before_weight=True,
                         rstd_out=s, memory_efficient=memory_efficient)
    # fmt: on
    return y, xr, s


def fused_residual_add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    multiplier: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: Enum | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The norm of `multiplier * x + residual`, and that sum if there is a residual."""
    made = _forward(x, residual, weight, eps, multiplier, False, kernel_backend, memory_efficient)
    return made[:2]


def rmsnorm(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: Enum | None = None,
) -> Tensor:
    """The norm of x."""
    return _forward(x, None, weight, eps, None, False, kernel_backend, memory_efficient)[0]


def fused_residual_add_rmsnorm_forward(
    x: Tensor,
    r: Tensor | None,
    W: Tensor | None,
    eps: float | None,
    multiplier: float | None,
    output_std: bool,
    kernel_backend: Enum | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(y, the sum, each row's fp32 rsqrt), for an autograd.Function of the caller's own."""
    if not _is_reference(kernel_backend):
        x, r, W = detached(x), detached(r), detached(W)
    return _forward(x, r, W, eps, multiplier, output_std, kernel_backend)


def fused_residual_add_rmsnorm_backward(
    xr: Tensor,
    W: Tensor | None,
    s: Tensor | None,
    dy: Tensor,
    dxr: Tensor | None,
    has_residual: bool,
    multiplier: float | None,
    eps: float | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(dx, dr, dW). With no residual, `xr` is the forward pass's x, before the multiplier."""
    expect_rows("dy", dy)
    expect_tensor("xr", xr)
    if not has_residual:
        expect_absent("dxr", dxr, "when there is no residual")
    return rms_norm_backward(
        dy, xr, W, _eps(eps, dy), rstd=s, has_residual=has_residual, d_residual_out=dxr,
        multiplier=1.0 if multiplier is None else multiplier,
    )  # fmt: skip
