"""Takes over a loaded model's norms, and joins each to its neighbours.

An uncompiled model shows no dataflow. A wrong hint costs only time, so hints go by modules' names.
Work moves from one module into the next only in classes whose `forward` is known.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.nn import Module

from normfuse.engines.attach import Report, kernel_obstacle
from normfuse.engines.norms import Layer, are_alike, ours

_ATTENTION = (
    "self_attn.qkv_proj", "self_attn.fused_qkv_a_proj", "self_attn.fused_qkv_a_proj_with_mqa",
    "linear_attn.in_proj_qkvz", "qkv_proj",
)  # fmt: skip
# By a norm's name, the siblings that may read its result. The first that exists counts.
NEXT_GEMMS = {
    "input_layernorm": _ATTENTION,
    "post_attention_layernorm": ("mlp.gate_up_proj",),
    "pre_feedforward_layernorm": ("mlp.gate_up_proj",),
    "q_a_layernorm": ("q_b_proj",),
    "norm": ("out_proj",),
}


def class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def child(module: object, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def unchanged(x: Tensor) -> Tensor:
    """The forward of a norm that the next module applies."""
    return x


def take_norms(
    modules: Iterable[Module], layer_for: Callable[[Any], Layer | str], report: Report
) -> list[Layer]:
    """`layer_for` gives a norm's replacement, or the reason that it has none."""
    layers = []
    for module in modules:
        if not any("RMSNorm" in kind.__name__ for kind in type(module).__mro__):
            continue
        layer = layer_for(module)
        if isinstance(layer, Layer) and not (obstacle := kernel_obstacle(layer.module.weight)):
            layer.module._forward_method = layer
            layers.append(layer)
        else:
            reason = layer if isinstance(layer, str) else obstacle
            report.left[f"{type(module).__name__}: {reason}"] += 1
    return layers


def add_hints(modules: Iterable[Module]) -> None:
    for parent in modules:
        for name, paths in NEXT_GEMMS.items():
            layer = child(parent, f"{name}._forward_method")
            ends_attention = name == "post_attention_layernorm" and hasattr(
                parent, "post_feedforward_layernorm"
            )
            if isinstance(layer, Layer) and not ends_attention:
                gemms = (child(parent, path) for path in paths)
                layer.next_gemm = next((gemm for gemm in gemms if gemm is not None), None)


def layer_pairs(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each decoder layer, and the norm that reads its result. Another stage's layers have none."""
    for layer, following in pairwise([*model.layers, None]):
        yield layer, model.norm if following is None else child(following, "input_layernorm")


def join_sandwich(first: Any, second: Any) -> None:
    """The caller knows that `second` alone reads the first norm's result."""
    post, norm = ours(first), ours(second)
    if are_alike(post, norm):
        norm.post_norm, norm.reducer, post.reducer = post, post.reducer, None
        first._forward_method = unchanged


def count(layers: Iterable[Layer], report: Report) -> None:
    """A norm that another launch applies is counted with that."""
    report.taken.update(str(layer) for layer in layers if layer.module._forward_method is layer)
