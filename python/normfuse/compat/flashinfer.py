"""The norms of `flashinfer.norm`, whose names sgl-kernel shares. `enable_pdl=None` means on.

As in FlashInfer, autograd does not see a call that writes to the caller's tensors.
"""

from math import prod
from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from normfuse import Fp8, Quantized, add_rms_norm, rms_norm
from normfuse.compat.flashinfer_fp4 import add_rmsnorm_fp4quant, rmsnorm_fp4quant
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_number, expect_rows, expect_tensor

__all__ = [
    "add_rmsnorm_fp4quant",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_quant",
]

_BACKENDS = ("auto", "specialized", "cuda", "cute-dsl")
_BLOCK_SCALES = Fp8("block")


def _static(scale: Any, input: Tensor) -> tuple[Fp8, Tensor | None]:
    """(the format, the scale if it is a tensor)"""
    tensor: Tensor | None
    if type(scale) is float:
        tensor = None
    elif not isinstance(scale, Tensor):
        scale, tensor = expect_number("scale", scale), None
    else:
        # The test is quicker than an idle to().
        if scale.dtype is not float32 or scale.device != input.device:
            scale = scale.to(input.device, float32)
        scale = tensor = detached(scale) if scale.requires_grad else scale
    if is_dynamo_compiling():
        return Fp8(scale), tensor
    # A frozen dataclass is slow to set its fields, and the class has the others' defaults.
    quant = object.__new__(Fp8)
    object.__setattr__(quant, "scale", scale)
    return quant, tensor


def _norm(
    x: Tensor, weight: Tensor, eps: float, out: Tensor | None, pdl: bool | None, offset: float
) -> Tensor:
    pdl, target = pdl is None or pdl, out
    if out is not None and is_grad_enabled():
        x, weight, target = detached(x), detached(weight), detached(out)
    y = rms_norm(x, weight, eps, weight_offset=offset, out=target, pdl=pdl)
    return y if out is None else out


def _add_norm(x: Tensor, r: Tensor, w: Tensor, eps: float, pdl: bool | None, offset: float) -> None:
    if is_grad_enabled():
        x, r, w = detached(x), detached(r), detached(w)
    add_rms_norm(x, r, w, eps, weight_offset=offset, out=x, residual_out=r, pdl=pdl is None or pdl)


def _expect_named(out: Tensor, input: Tensor, scale: object) -> None:
    """After an error: these go by other names in the call that raised it."""
    expect_tensor("out", out)
    if isinstance(scale, Tensor):
        expect_tensor("input", input)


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
    return _norm(input, weight, eps, out, enable_pdl, 0.0)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """input / rms(input) * (1 + weight)"""
    return _norm(input, weight, eps, out, enable_pdl, 1.0)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and overwrite `input` with the norm of that sum."""
    _add_norm(input, residual, weight, eps, enable_pdl, 0.0)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    _add_norm(input, residual, weight, eps, enable_pdl, 1.0)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Write rmsnorm(input) / scale to `out`, which is e4m3 or e5m2."""
    if is_grad_enabled():
        out, input, weight = detached(out), detached(input), detached(weight)
    try:
        quant, scales = _static(scale, input)
        pdl = enable_pdl is None or enable_pdl
        rms_norm(input, weight, eps, quant=quant, out=Quantized(out, scales), pdl=pdl)
    except Exception:
        _expect_named(out, input, scale)
        raise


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
    if is_grad_enabled():
        out, input, residual, weight = map(detached, (out, input, residual, weight))
    try:
        quant, scales = _static(scale, input)
        add_rms_norm(
            input, residual, weight, eps, quant=quant, out=Quantized(out, scales),
            residual_out=residual, pdl=enable_pdl is None or enable_pdl,
        )  # fmt: skip
    except Exception:
        _expect_named(out, input, scale)
        raise


def _scales_by_row(block_scale: Tensor, input: Tensor) -> Tensor:
    *leading, width = input.shape
    rows = prod(leading)
    wanted = width // 128, (rows + 3) // 4 * 4
    if type(block_scale) is not Tensor or block_scale.shape != wanted or is_compiling():
        given = list(expect_tensor("block_scale", block_scale).shape)
        if given != list(wanted):
            raise ValueError(f"block_scale has shape {given}, but must have shape {list(wanted)}")
        return block_scale.t()[:rows]
    return block_scale.as_strided(
        (rows, wanted[0]), block_scale.stride()[::-1]
    )  # one view, not two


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
    if is_grad_enabled():
        out, block_scale, normed_out, input, residual, weight = map(
            detached, (out, block_scale, normed_out, input, residual, weight)
        )
    try:
        result = Quantized(out, _scales_by_row(block_scale, input), normed_out)
        add_rms_norm(
            input, residual, weight, eps, quant=_BLOCK_SCALES, out=result, residual_out=residual,
            pdl=enable_pdl is None or enable_pdl,
        )  # fmt: skip
    except Exception:
        expect_rows("input", input)
        expect_tensor("block_scale", block_scale)
        expect_tensor("out", out)
        raise
