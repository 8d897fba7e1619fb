"""xma's `fused_residual_add_rmsnorm` and `rmsnorm`. They round before the weight."""

from enum import Enum

import torch
from torch import Tensor

from normfuse import abi, autograd, checks, library, reference
from normfuse.request import Request
from normfuse.runtime.eager import new_like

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


def _is_reference(kernel_backend: KernelBackend | None) -> bool:
    if kernel_backend is not None and not isinstance(kernel_backend, KernelBackend):
        raise TypeError(
            f"kernel_backend must be a KernelBackend or None, not {type(kernel_backend).__name__}"
        )
    return kernel_backend is KernelBackend.torch


def _request(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    multiplier: float | None,
) -> Request:
    checks.check_rows("x", x)
    request = Request(
        residual,
        weight,
        eps=torch.finfo(x.dtype).eps if eps is None else eps,
        multiplier=1.0 if multiplier is None else multiplier,
        flags=abi.ROUND_BEFORE_WEIGHT | abi.PDL,
    )
    library.expect_types(x, request)
    return request


def _forward(
    x: Tensor, request: Request, output_std: bool, is_reference: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    y = new_like(x)
    xr = None if request.residual is None else new_like(request.residual)
    s = x.new_empty(x.shape[:-1], dtype=torch.float32) if output_std else None
    request = request._replace(out=y, residual_out=xr, rstd=s)
    if is_reference:
        checks.check_norms([(x, request)], overlaps=False)
        return reference.normalize(x, request), xr, s
    library.run_into("bare forward passes", (x, request))
    return y, xr, s


def fused_residual_add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    multiplier: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: KernelBackend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The norm of `multiplier * x + residual`, and that sum if there is a residual."""
    request, is_reference = (
        _request(x, residual, weight, eps, multiplier),
        _is_reference(kernel_backend),
    )
    if is_reference or not library.needs_operator(x, residual, weight):
        return _forward(x, request, False, is_reference)[:2]
    y, xr = autograd.norm(x, request, memory_efficient)
    return y, None if residual is None else xr


def rmsnorm(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: KernelBackend | None = None,
) -> Tensor:
    """The norm of x."""
    return fused_residual_add_rmsnorm(
        x, None, weight, eps, None, memory_efficient, kernel_backend=kernel_backend
    )[0]


def fused_residual_add_rmsnorm_forward(
    x: Tensor,
    r: Tensor | None,
    W: Tensor | None,
    eps: float | None,
    multiplier: float | None,
    output_std: bool,
    kernel_backend: KernelBackend | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(y, the sum, each row's fp32 rsqrt), for an autograd.Function of the caller's own."""
    request = _request(x, r, W, eps, multiplier)
    return _forward(x, request, output_std, _is_reference(kernel_backend))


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
    checks.check_rows("dy", dy)
    checks.expect_tensor("xr", xr)
    if not has_residual:
        checks.expect_absent("dxr", dxr, "when there is no residual")
    r = _request(dy, None, W, eps, multiplier)
    forward = autograd.Forward(dy.dtype, has_residual, r.eps, r.multiplier, 0.0, True)
    # The caller may go on to change either gradient, so the two must not be one tensor.
    dx, dr, dW = autograd.gradients(
        forward, xr, W, s, dy, dxr, (True, has_residual, W is not None), may_share=False
    )
    return checks.expect_tensor("dx", dx), dr, dW
