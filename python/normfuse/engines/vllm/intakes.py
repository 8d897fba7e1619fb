"""The formats in which a vLLM projection takes an input that is quantised already."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    get_input_quant_key,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic, kNvfp4Dynamic

from normfuse import Mx, Nvfp4, Quantized
from normfuse.engines.intakes import Intake, as_tiles


def _activation(key: Any, y: Quantized, x: Tensor) -> Any:
    assert y.scales is not None
    if key == kNvfp4Dynamic:
        values, scales = y.values.view(torch.uint8), as_tiles(y.scales, x.shape[-1] // 16)
    else:
        values, scales = y.values, y.scales.view(torch.uint8)
    return QuantizedActivation(values.flatten(0, -2), scales, x.dtype, x.shape, key)


def intake_of(projection: Any) -> Intake | None:
    key = get_input_quant_key(projection)
    if key == kNvfp4Dynamic:
        return Intake("NVFP4", Nvfp4(projection.input_global_scale_inv), partial(_activation, key))
    if key == kMxfp8Dynamic:  # ROCm's GEMMs read the same key's scales row by row
        quant = Mx("fp8", swizzled=torch.version.hip is None)
        return Intake("MXFP8", quant, partial(_activation, key))
    return None
