"""The formats in which an SGLang projection takes an input that is quantised already."""

from typing import Any

import torch
from sglang.srt.layers.layernorm import _fp8_static_input_scale
from sglang.srt.layers.quantization import fp4_utils, mxfp8_input
from torch import Tensor

from normfuse import Fp8, Mx, Nvfp4, Quantized
from normfuse.engines.intakes import Intake, as_tiles


def _static(y: Quantized, x: Tensor) -> Any:
    return y.values, y.scales, x.dtype


def _mxfp8(y: Any, x: Tensor) -> Any:
    return mxfp8_input.Mxfp8SwizzledInput(y.values, y.scales.view(torch.uint8))


def _nvfp4(y: Any, x: Tensor) -> Any:
    return y.values.view(torch.uint8), as_tiles(y.scales.view(torch.uint8), x.shape[-1] // 16)


_MXFP8 = Intake("MXFP8", Mx("fp8"), _mxfp8)
_PACKED = Intake("packed FP8", Fp8(group_size=32, packed=True), lambda y, x: (y.values, y.scales))


def _global_scale(projection: Any) -> Tensor | None:
    """None unless it quantises its input to NVFP4, with nothing done to it first."""
    method, scale = projection.quant_method, None
    if type(method).__name__ == "ModelOptFp4LinearMethod":
        if method.quant_mode == "w4a4" and not method.quant_config.is_awq:
            scale = projection.input_scale_inv
    elif type(getattr(projection, "scheme", None)).__name__ == "CompressedTensorsW4A4Fp4":
        scale = getattr(projection, "input_global_scale", None)
    return None if scale is None or fp4_utils.get_fp4_gemm_runner_backend().is_marlin() else scale


def intake_of(projection: Any, is_sole_reader: bool) -> Intake | None:
    """SGLang's own norms give static FP8, so all its code takes that. The other formats are only
    for a projection that is known to be the result's next and only reader."""
    if (scale := _fp8_static_input_scale(projection)) is not None:
        return Intake("FP8", Fp8(scale), _static)
    if not is_sole_reader or getattr(projection, "quant_method", None) is None:
        return None
    if mxfp8_input.accepts_mxfp8_swizzled_input(projection):
        return _MXFP8
    if mxfp8_input.accepts_mxfp8_deepgemm_input(projection):
        return _PACKED
    if (scale := _global_scale(projection)) is not None:
        projection._accepts_prequantized_fp4 = True
        return Intake("NVFP4", Nvfp4(scale), _nvfp4)
    return None
