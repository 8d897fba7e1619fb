"""The parts of a vLLM model that run without torch.compile."""

import sys
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from logging import Logger
from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm import envs, ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from normfuse.engines import wiring
from normfuse.engines.attach import Report
from normfuse.engines.collectives import Reducer
from normfuse.engines.norms import GatedNorm, Layer, Norm, can_rotate, norm_and_rotate, ours
from normfuse.engines.vllm.intakes import intake_of
from normfuse.engines.wiring import child, class_name, unchanged


def _models(*names: str) -> set[str]:
    return {f"vllm.model_executor.models.{name}" for name in names}


# Their q_norm and k_norm feed only their rotary_emb.
ROTATE = _models("qwen3.Qwen3Attention", "qwen3_moe.Qwen3MoeAttention", "gemma3.Gemma3Attention")
# Their o_proj feeds only their post_attention_layernorm, and in a sandwich that the next norm.
# The norms before the attention and a dense MLP feed only one projection each.
SANDWICHES = _models("gemma2.Gemma2DecoderLayer", "gemma3.Gemma3DecoderLayer")
LAYERS = SANDWICHES | _models(
    "qwen3.Qwen3DecoderLayer", "qwen3_moe.Qwen3MoeDecoderLayer", "llama.LlamaDecoderLayer"
)
# They hand one layer's result straight to the next.
STACKS = _models("qwen3.Qwen3Model", "gemma2.Gemma2Model", "gemma3.Gemma3Model")

# Models that are never compiled call these for an all-reduce, an add and a norm.
FUSED_ALL_REDUCES = (
    "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm",
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm",
)


def _is_stock(module: Any, kind: type) -> bool:
    methods = "forward_native", "forward_cuda"
    return isinstance(module, kind) and all(
        getattr(type(module), name) is getattr(kind, name) for name in methods
    )


def _provider(module: Any) -> str:
    """Of the kernel that the engine would run."""
    if envs.VLLM_BATCH_INVARIANT and module._forward_method == module.forward_cuda:
        return "vllm_c"
    return str(next(iter(ir.ops.fused_add_rms_norm.get_priority()), "native"))


def _layer_for(log: Logger, module: Any) -> Layer | str:
    original = getattr(module, "_forward_method", unchanged)
    if _is_stock(module, RMSNormGated):
        return GatedNorm(module, original, log, module.eps)
    if not (_is_stock(module, RMSNorm) or _is_stock(module, GemmaRMSNorm)):
        return "its arithmetic is not known to match"
    provider = _provider(module)
    if provider not in ("native", "vllm_c"):
        return f"the engine is set to use {provider}"
    norm = Norm(module, original, log, module.variance_epsilon)
    if isinstance(module, GemmaRMSNorm):  # its weight is made fp32, which only `native` takes
        norm.weight_offset = 1.0
        return norm
    if module.variance_size_override is not None:
        return "its mean is over a part of the row"
    norm.has_weight, norm.in_place = module.has_weight, True
    if not module.has_weight or module.weight.dtype.itemsize == 2:
        norm.round_sum = provider == "vllm_c"
        norm.round_before_weight = provider == "native" and module.has_weight
    return norm


@dataclass(eq=False)
class Rotary:
    """The forward of a rotary embedding that is given q and k before their norms."""

    q_norm: Norm
    k_norm: Norm
    shared: Any

    def __call__(self, positions: Tensor, query: Tensor, key: Tensor) -> Any:
        if norm_and_rotate(self.q_norm, self.k_norm, self.shared, positions, query, key):
            return query, key
        pairs, heads = ((self.q_norm, query), (self.k_norm, key)), (-1, self.shared.head_size)
        return self.shared(positions, *(n(x.unflatten(-1, heads)).flatten(-2) for n, x in pairs))


def _join_rotation(attention: Any) -> bool:
    q_norm, k_norm = ours(child(attention, "q_norm")), ours(child(attention, "k_norm"))
    shared = attention.rotary_emb
    if not _is_stock(shared, RotaryEmbedding) or not can_rotate(q_norm, k_norm, shared):
        return False
    # Layers share one module. A shallow copy still shares its table.
    attention.rotary_emb = copy(shared)
    attention.rotary_emb._forward_method = Rotary(q_norm, k_norm, shared)
    attention.q_norm._forward_method = attention.k_norm._forward_method = unchanged
    return True


def _join_all_reduce(projection: Any, module: Any, reducer: Reducer | None) -> None:
    is_stock = type(projection) is RowParallelLinear and projection.reduce_results
    if reducer and is_stock and projection.tp_size > 1 and (norm := ours(module)):
        projection.reduce_results, norm.reducer = False, reducer


def _join_neighbours(module: Any, reducer: Reducer | None, joins_layers: bool) -> None:
    name = class_name(module)
    if name in LAYERS:
        first = module.post_attention_layernorm
        _join_all_reduce(child(module, "self_attn.o_proj"), first, reducer)
        last = module.pre_feedforward_layernorm if name in SANDWICHES else first
        for norm in filter(None, map(ours, (module.input_layernorm, last))):
            norm.intake_of = intake_of
        if name in SANDWICHES:
            wiring.join_sandwich(first, module.pre_feedforward_layernorm)
    if name not in STACKS:
        return
    for layer, following in wiring.layer_pairs(module):
        projection = child(layer, "mlp.down_proj")
        if class_name(layer) in SANDWICHES:
            _join_all_reduce(projection, layer.post_feedforward_layernorm, reducer)
            if joins_layers:
                wiring.join_sandwich(layer.post_feedforward_layernorm, following)
        elif class_name(layer) in LAYERS and joins_layers:
            _join_all_reduce(projection, following, reducer)


def take_layers(
    modules: list[Module], reducer: Reducer | None, joins_layers: bool, log: Logger, report: Report
) -> None:
    """With `joins_layers`, a decoder layer may leave work to the next."""
    layers = wiring.take_norms(modules, partial(_layer_for, log), report)
    wiring.add_hints(modules)
    for module in modules:
        _join_neighbours(module, reducer, joins_layers)
        if class_name(module) in ROTATE and _join_rotation(module):
            report.taken["q/k norm + RoPE"] += 1
    wiring.count(layers, report)
    reason = "RowParallelLinear: without torch.compile, what reads its all-reduce is not known"
    for module in modules if reducer else []:
        if isinstance(module, RowParallelLinear) and module.reduce_results:
            report.left[reason] += 1


def _fused_all_reduce(
    original: Callable[..., Any], reducer: Reducer, hidden_states: Tensor, residual: Tensor | None,
    norm: Any,
) -> Any:  # fmt: skip
    layer = ours(norm)
    if layer is None or not (reducer.is_deterministic or reducer.fuses(hidden_states)):
        return original(hidden_states, residual, norm)
    return layer.reduced(reducer, hidden_states, residual)


def take_fused_all_reduces(reducer: Reducer) -> None:
    """Models import these by name, so each importer has a reference of its own."""
    for path, name in (target.split(":") for target in FUSED_ALL_REDUCES):
        original = getattr(import_module(path), name)
        hooked = partial(_fused_all_reduce, original, reducer)
        for key, module in list(sys.modules.items()):
            if key.startswith("vllm.") and vars(module).get(name) is original:
                setattr(module, name, hooked)
