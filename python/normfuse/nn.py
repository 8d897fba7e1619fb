"""A norm module, and a call that puts it in the place of a model's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.norm import add_rms_norm, rms_norm
from normfuse.runtime.expect import FLOATS, expect_tensor

__all__ = ["RMSNorm", "SwapReport", "swap_norms"]

# What torch takes for eps=None: that of the type it computes in, which is fp32 for 16 bits too.
_DEFAULT_EPS = torch.finfo(torch.float32).eps


def _beside(tensor: Tensor, x: Tensor) -> Tensor:
    """The kernels take x's dtype or fp32. Autocast makes other pairs, which fp32 holds exactly."""
    is_other_half = tensor.dtype != x.dtype and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.float() if is_other_half else tensor


class RMSNorm(torch.nn.RMSNorm):
    """torch.nn.RMSNorm on normfuse's kernels. The keyword options are those of `add_rms_norm`.

    `norm(x)` gives y, and `norm(x, residual)` gives (y, x + residual). y always has x's dtype.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        round_sum: bool = False,
        round_before_weight: bool = False,
        memory_efficient: bool = False,
    ) -> None:
        self.weight_offset = weight_offset  # first, since torch's constructor resets the weight
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, device, dtype)
        if not self.normalized_shape:
            raise ValueError("normalized_shape is empty, but must have at least one dimension")
        self.round_sum, self.round_before_weight = round_sum, round_before_weight
        self.memory_efficient = memory_efficient

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def _rows(self, name: str, tensor: Tensor) -> Tensor:
        shape = self.normalized_shape
        is_plain = len(shape) == 1 and type(tensor) is Tensor and not tensor.is_nested
        if is_plain and tensor.ndim and tensor.shape[-1] == shape[0]:
            return tensor  # the norm checks the rest
        if expect_tensor(name, tensor).shape[-len(shape) :] != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but must end in {list(shape)}"
            )
        return tensor if len(shape) == 1 else tensor.flatten(-len(shape))

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, prefetch: Tensor | None = None
    ) -> Any:
        rows, weight = self._rows("x", x), self.weight
        is_flat = len(self.normalized_shape) == 1
        scale = None if weight is None else _beside(weight if is_flat else weight.flatten(), x)
        eps = _DEFAULT_EPS if self.eps is None else self.eps
        if residual is None:
            y = rms_norm(
                rows, scale, eps, weight_offset=self.weight_offset,
                round_before_weight=self.round_before_weight,
                memory_efficient=self.memory_efficient, prefetch=prefetch,
            )  # fmt: skip
            return y if is_flat else y.view(x.shape)
        y, total = add_rms_norm(
            rows, _beside(self._rows("residual", residual), x), scale, eps,
            weight_offset=self.weight_offset, round_sum=self.round_sum,
            round_before_weight=self.round_before_weight, memory_efficient=self.memory_efficient,
            prefetch=prefetch,
        )  # fmt: skip
        return (y, total) if is_flat else (y.view(x.shape), total.view(x.shape))

    def extra_repr(self) -> str:
        names = "weight_offset", "round_sum", "round_before_weight", "memory_efficient"
        options = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return ", ".join([super().extra_repr(), *options])


# Matched by name, so that transformers need not be imported. All add their residual in 16 bits.
_LLAMA_STYLE = {"round_sum": True, "round_before_weight": True}
_GEMMA_STYLE = {"round_sum": True, "weight_offset": 1.0}
_HUGGING_FACE: dict[str, dict[str, Any]] = {
    "LlamaRMSNorm": _LLAMA_STYLE,
    "MistralRMSNorm": _LLAMA_STYLE,
    "MixtralRMSNorm": _LLAMA_STYLE,
    "Qwen2RMSNorm": _LLAMA_STYLE,
    "Qwen3RMSNorm": _LLAMA_STYLE,
    "Qwen3MoeRMSNorm": _LLAMA_STYLE,
    "GemmaRMSNorm": _GEMMA_STYLE,
    "Gemma2RMSNorm": _GEMMA_STYLE,
    "Gemma3RMSNorm": _GEMMA_STYLE,
}


@dataclass(frozen=True)
class SwapReport:
    """By module name: the class that each swapped norm had, and why each other norm was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"swapped {n} {kind}" for kind, n in Counter(self.swapped.values()).items()]
        lines += [f"left {name or 'the model'}: {reason}" for name, reason in self.left.items()]
        return "\n".join(lines) or "found no norms"


def _options_of(norm: torch.nn.Module) -> dict[str, Any] | None:
    """None for any other class, subclasses included: its arithmetic could be anything."""
    kind = type(norm)
    if kind is torch.nn.RMSNorm:
        return {"round_sum": True}
    is_theirs = kind.__module__.startswith("transformers.models.")
    return _HUGGING_FACE.get(kind.__name__) if is_theirs else None


def _obstacle(name: str, norm: torch.nn.Module) -> str | None:
    """Why this norm must stay, or None."""
    if isinstance(norm, RMSNorm):
        return "it is normfuse's already"
    if _options_of(norm) is None:
        return f"the arithmetic of {type(norm).__name__} is not known to match"
    if not name:
        return "it has no parent to be swapped in"
    if "forward" in vars(norm) or any(v for k, v in vars(norm).items() if k.endswith("_hooks")):
        return "it has hooks or a patched forward, which a swap would drop"
    weight: Any = norm.weight
    if weight is not None and type(weight) is not torch.nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight is not None and weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}, which the kernels do not take"
    return None


def _replacement(norm: Any, memory_efficient: bool) -> RMSNorm:
    new = RMSNorm(
        norm.normalized_shape if norm.weight is None else norm.weight.shape,
        norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps,
        norm.weight is not None,
        device="meta",
        memory_efficient=memory_efficient,
        **_options_of(norm) or {},
    )
    new.weight = norm.weight
    return new.train(norm.training)


def swap_norms(model: torch.nn.Module, *, memory_efficient: bool = False) -> SwapReport:
    """Replace, in place, torch.nn.RMSNorm and the norms of Llama, Mistral, Qwen and Gemma models.

    Each keeps its family's rounding and offset, and its own Parameter, so optimizers, tied weights
    and checkpoints are unaffected.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    report = SwapReport()
    replacements: dict[torch.nn.Module, RMSNorm] = {}  # a norm with two parents stays one module
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if not any("Norm" in kind.__name__ for kind in type(module).__mro__):
            continue
        if obstacle := _obstacle(name, module):
            report.left[name] = obstacle
            continue
        if module not in replacements:
            replacements[module] = _replacement(module, memory_efficient)
        model.set_submodule(name, replacements[module])
        report.swapped[name] = type(module).__name__
    return report
