"""The local norms, with FP8 block scales as the default for `quant`."""

from torch import Tensor

from normfuse.ops.experts import Source
from normfuse.ops.norm import add_rms_norm, dual_rms_norm, rms_norm
from normfuse.ops.quant import BLOCK_SCALES, Fp8, Quantized, expect_quant


def rms_norm_fp8(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: Fp8 = BLOCK_SCALES,
    out: Quantized | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> Quantized:
    """`rms_norm`, quantised. An earlier result may be passed as `out`."""
    return rms_norm(
        x, weight, eps, quant=expect_quant(quant), out=out, weight_offset=weight_offset,
        round_before_weight=round_before_weight, pdl=pdl, prefetch=prefetch,
    )  # fmt: skip


def add_rms_norm_fp8(
    x: Source,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: Fp8 = BLOCK_SCALES,
    out: Quantized | None = None,
    residual_out: Tensor | None = None,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_sum: bool = False,
    round_before_weight: bool = False,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> tuple[Quantized, Tensor]:
    """`add_rms_norm`, quantised: (result, residual_out)."""
    return add_rms_norm(
        x, residual, weight, eps, quant=expect_quant(quant), out=out, residual_out=residual_out,
        multiplier=multiplier, weight_offset=weight_offset, round_sum=round_sum,
        round_before_weight=round_before_weight, pdl=pdl, prefetch=prefetch,
    )  # fmt: skip


def dual_rms_norm_fp8(
    x1: Tensor,
    weight1: Tensor | None,
    x2: Tensor,
    weight2: Tensor | None,
    eps: float = 1e-6,
    *,
    eps2: float | None = None,
    quant: Fp8 = BLOCK_SCALES,
    quant2: Fp8 | None = None,
    out1: Quantized | None = None,
    out2: Tensor | Quantized | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> tuple[Quantized, Tensor | Quantized]:
    """`dual_rms_norm` with the first result quantised, and the second too given a `quant2`."""
    return dual_rms_norm(
        x1, weight1, x2, weight2, eps, eps2=eps2, quant=expect_quant(quant), quant2=quant2,
        out1=out1, out2=out2, weight_offset=weight_offset,
        round_before_weight=round_before_weight, pdl=pdl, prefetch=prefetch,
    )  # fmt: skip
