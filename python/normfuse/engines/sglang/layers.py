"""The norms of an SGLang model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging import Logger
from typing import Any

from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm as RMSNormGated
from sglang.srt.layers.layernorm import (
    Gemma3RMSNorm,
    GemmaRMSNorm,
    RMSNorm,
)
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from torch import Tensor
from torch.nn import Module

from normfuse.engines import wiring
from normfuse.engines.attach import Report
from normfuse.engines.collectives import Reducer
from normfuse.engines.intakes import Intake
from normfuse.engines.norms import GatedNorm, Layer, Norm, can_rotate, norm_and_rotate, ours
from normfuse.engines.sglang.intakes import intake_of
from normfuse.engines.wiring import class_name

_MODELS = "sglang.srt.models"
# Their post_attention_layernorm feeds only the next norm.
SANDWICHES = {f"{_MODELS}.gemma2.Gemma2DecoderLayer", f"{_MODELS}.gemma3_causal.Gemma3DecoderLayer"}
# They hand one layer's result straight to the next.
STACKS = {f"{_MODELS}.gemma2.Gemma2Model", f"{_MODELS}.gemma3_causal.Gemma3TextModel"}


@dataclass(eq=False)
class SglangNorm(Norm):
    quantizes: bool = False  # for the projection that the model has named
    is_direct: bool = False  # that projection is the model's own still, with no adapter around it

    def intake(self, linear: Module | None = None, is_gathered: bool = False) -> Intake | None:
        if not self.quantizes:
            return None
        linear = self.module._quant_linear if linear is None else linear
        # SGLang may yet gather a local norm's rows for a sharded projection.
        stays = is_gathered or getattr(linear, "tp_size", 1) == 1
        return intake_of(linear, self.is_direct and stays)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None, quant_linear: Module | None = None,
    ) -> Any:  # fmt: skip
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        return self.feed(self.intake(quant_linear), None, x, residual)

    def after_all_reduce(self, reducer: Reducer, x: Tensor, residual: Tensor) -> Any:
        return self.feed(self.intake(is_gathered=True), reducer, x, residual)


def _layer_for(log: Logger, is_deterministic: bool, module: Any) -> Layer | str:
    kind = type(module)
    if kind not in (RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, RMSNormGated):
        return "its arithmetic is not known to match"
    original = module._forward_method or module._resolve_forward_method()
    on_cpu = module.weight.is_cpu and original in (module.forward_cpu, module.forward_native)
    if not on_cpu and original.__name__ not in ("forward_cuda", "forward_triton"):
        return f"the engine is set to use its {original.__name__}"
    if kind is RMSNormGated:
        return GatedNorm(module, original, log, module.eps)

    eps = module.eps if kind is Gemma3RMSNorm else module.variance_epsilon
    norm = SglangNorm(module, original, log, eps, in_place=not on_cpu)
    if kind is not RMSNorm:
        norm.weight_offset, norm.round_sum = 1.0, on_cpu
        return norm
    if module.variance_size_override is not None:
        return "its mean is over a part of the row"
    widens = module.cast_x_before_out_mul and module.weight.dtype.itemsize > 2
    if module.fp32_residual or module.override_orig_dtype or widens:
        return "its results have another dtype than its input"
    norm.round_before_weight = module.cast_x_before_out_mul
    norm.quantizes = not (module.cast_x_before_out_mul or is_deterministic)
    return norm


def take_layers(
    model: Module,
    is_deterministic: bool,
    joins_layers: bool,
    has_lora: bool,
    log: Logger,
    report: Report,
) -> None:
    modules: list[Any] = list(model.modules())
    layers = wiring.take_norms(modules, partial(_layer_for, log, is_deterministic), report)
    wiring.add_hints(modules)
    # A drafter may have replaced the projection that its norm names. LoRA will wrap it later.
    own = set() if has_lora else set(modules)
    for layer in layers:
        if isinstance(layer, SglangNorm) and layer.quantizes:
            layer.is_direct = layer.module._quant_linear in own
    for module in modules:
        if class_name(module) in SANDWICHES:
            wiring.join_sandwich(module.post_attention_layernorm, module.pre_feedforward_layernorm)
        if class_name(module) in STACKS and joins_layers:
            for layer, following in wiring.layer_pairs(module):
                if class_name(layer) in SANDWICHES:
                    wiring.join_sandwich(layer.post_feedforward_layernorm, following)
    rotated = set()
    for module in modules:
        parts = [getattr(module, name, None) for name in ("q_norm", "k_norm", "rotary_emb")]
        if hasattr(sys.modules[type(module).__module__], "apply_qk_norm_rope") and _rotates(*parts):
            report.taken["q/k norm + RoPE"] += 1
            rotated |= set(parts)
    wiring.count((layer for layer in layers if layer.module not in rotated), report)


def _rotates(q_norm: Any, k_norm: Any, rotary: Any) -> bool:
    kind = type(rotary)
    is_stock = (
        getattr(kind, "forward_cuda", None) is RotaryEmbedding.forward_cuda
        and kind.forward is RotaryEmbedding.forward
        and not rotary.position_start
    )
    return is_stock and can_rotate(ours(q_norm), ours(k_norm), rotary)


def apply_qk_norm_rope(
    original: Callable[..., Any], q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rotary_emb: Any,
    positions: Tensor, head_dim: int, *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """The hook of the function that models call when SGLang has no one kernel for both."""
    if (
        _rotates(q_norm, k_norm, rotary_emb)
        and rotary_emb.head_size == head_dim
        and norm_and_rotate(ours(q_norm), ours(k_norm), rotary_emb, positions, q, k)
    ):
        return q, k
    return original(q, k, q_norm, k_norm, rotary_emb, positions, head_dim, *args, **kwargs)
