"""The norms of `flashinfer.norm`, whose names sgl-kernel shares. `enable_pdl=None` means on.

As in FlashInfer, autograd does not see a call that writes to the caller's tensors.
"""

from math import prod

import torch
from torch import Tensor

from normfuse import Fp8, Quantized, add_rms_norm, add_rms_norm_fp8, rms_norm, rms_norm_fp8
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_number, expect_rows, expect_tensor

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rmsnorm_quant",
]

_BACKENDS = ("auto", "specialized", "cuda", "cute-dsl")
_BLOCK_SCALES = Fp8("block")


def _pdl(enable_pdl: bool | None) -> bool:
    return enable_pdl is None or enable_pdl


def _static(scale: float | Tensor, input: Tensor) -> Fp8:
    if not isinstance(scale, Tensor):
        return Fp8(expect_number("scale", scale))
    device = expect_tensor("input", input).device
    is_ready = scale.dtype == torch.float32 and scale.device == device  # quicker than an idle to()
    return Fp8(detached(scale if is_ready else scale.to(device, torch.float32)))


def _norm(
    x: Tensor, weight: Tensor, eps: float, out: Tensor | None, pdl: bool, offset: float
) -> Tensor:
    if out is None:
        return rms_norm(x, weight, eps, weight_offset=offset, pdl=pdl)
    rms_norm(detached(x), detached(weight), eps, weight_offset=offset, out=detached(out), pdl=pdl)
    return out


def _add_norm(x: Tensor, r: Tensor, weight: Tensor, eps: float, pdl: bool, offset: float) -> None:
    x, r = detached(x), detached(r)
    add_rms_norm(x, r, detached(weight), eps, weight_offset=offset, out=x, residual_out=r, pdl=pdl)


def _add_norm_fp8(
    out: Quantized, x: Tensor, r: Tensor, weight: Tensor, eps: float, quant: Fp8, pdl: bool
) -> None:
    x, r, weight = detached(x), detached(r), detached(weight)
    add_rms_norm_fp8(x, r, weight, eps, quant=quant, out=out, residual_out=r, pdl=pdl)


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """input / rms(input) * weight. Each of FlashInfer's backends means normfuse's own choice."""
    if backend not in _BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be one of {_BACKENDS}")
    return _norm(input, weight, eps, out, _pdl(enable_pdl), 0.0)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """input / rms(input) * (1 + weight)"""
    return _norm(input, weight, eps, out, _pdl(enable_pdl), 1.0)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and overwrite `input` with the norm of that sum."""
    _add_norm(input, residual, weight, eps, _pdl(enable_pdl), 0.0)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    _add_norm(input, residual, weight, eps, _pdl(enable_pdl), 1.0)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Write rmsnorm(input) / scale to `out`, which is e4m3 or e5m2."""
    result, quant = Quantized(detached(expect_tensor("out", out))), _static(scale, input)
    x, weight = detached(input), detached(weight)
    rms_norm_fp8(x, weight, eps, quant=quant, out=result, pdl=_pdl(enable_pdl))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and write the norm of that sum, divided by `scale`, to `out`."""
    result, quant = Quantized(detached(expect_tensor("out", out))), _static(scale, input)
    _add_norm_fp8(result, input, residual, weight, eps, quant, _pdl(enable_pdl))


def fused_add_rmsnorm_fp8_block_quant(
    out: Tensor,
    block_scale: Tensor,
    normed_out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and write the norm of that sum in 16 bits and in FP8.

    `block_scale` is fp32 [width / 128, rows rounded up to 4]. Its padding is not written.
    """
    expect_rows("input", input)
    rows = prod(input.shape[:-1])
    wanted = [input.shape[-1] // 128, (rows + 3) // 4 * 4]
    given = list(expect_tensor("block_scale", block_scale).shape)
    if given != wanted:
        raise ValueError(f"block_scale has shape {given}, but must have shape {wanted}")
    values, scales = detached(expect_tensor("out", out)), detached(block_scale).t()[:rows]
    result = Quantized(values, scales, detached(normed_out))
    _add_norm_fp8(result, input, residual, weight, eps, _BLOCK_SCALES, _pdl(enable_pdl))
