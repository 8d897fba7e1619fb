"""The local norms with FP8 results. Each takes the keyword options of its 16-bit form."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from normfuse import library
from normfuse.checks import check_rows
from normfuse.outputs import BLOCK_SCALES, Fp8, Quantized, with_either, with_fp8, with_residual_out
from normfuse.request import AddNormOptions, NormOptions, add_norm_request, norm_request

if TYPE_CHECKING:
    from typing_extensions import Unpack

FP8_OUTPUTS = "FP8 outputs"


def rms_norm_fp8(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: Fp8 = BLOCK_SCALES,
    out: Quantized | None = None,
    **options: Unpack[NormOptions],
) -> Quantized:
    """`rms_norm`, quantised. An earlier result may be passed as `out`."""
    check_rows("x", x)
    request, result = with_fp8(norm_request(weight, eps, **options), x, x.shape, quant, out)
    library.run_into(FP8_OUTPUTS, (x, request))
    return result


def add_rms_norm_fp8(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: Fp8 = BLOCK_SCALES,
    out: Quantized | None = None,
    residual_out: Tensor | None = None,
    **options: Unpack[AddNormOptions],
) -> tuple[Quantized, Tensor]:
    """`add_rms_norm`, quantised: (result, residual_out)."""
    check_rows("x", x)
    request = add_norm_request(residual, weight, eps, **options)
    request, total = with_residual_out(request, residual_out)
    request, result = with_fp8(request, x, x.shape, quant, out)
    library.run_into(FP8_OUTPUTS, (x, request))
    return result, total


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
    **options: Unpack[NormOptions],
) -> tuple[Quantized, Tensor | Quantized]:
    """`dual_rms_norm` with the first result quantised, and the second too given a `quant2`."""
    check_rows("x1", x1)
    check_rows("x2", x2)
    first, y1 = with_fp8(norm_request(weight1, eps, **options), x1, x1.shape, quant, out1)
    second = norm_request(weight2, eps if eps2 is None else eps2, **options)
    second, y2 = with_either(second, x2, x2.shape, quant2, out2)
    library.run_into(FP8_OUTPUTS, (x1, first), (x2, second))
    return y1, y2
