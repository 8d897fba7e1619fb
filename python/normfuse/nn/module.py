"""The norm as a module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from normfuse.ops.norm import add_rms_norm, rms_norm
from normfuse.runtime.expect import expect_tensor

# What torch takes for eps=None: that of the type it computes in, which is fp32 for 16 bits too.
DEFAULT_EPS = torch.finfo(torch.float32).eps


def beside(tensor: Tensor, x: Tensor) -> Tensor:
    """The kernels take x's dtype or fp32. Autocast makes other pairs, which fp32 holds exactly."""
    is_other_half = tensor.dtype != x.dtype and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.float() if is_other_half else tensor


def _with_the_rest(hook: Any, module: torch.nn.Module, inputs: tuple[Any, ...]) -> Any:
    result = hook(module, inputs)
    return (result, *inputs[1:]) if isinstance(result, Tensor) else result


def keep_second_input(module: torch.nn.Module) -> None:
    """The hook of SequenceParallel passes on the first input alone, and would drop a residual."""
    hooks = module._forward_pre_hooks
    for key, hook in hooks.items():
        is_dtensors = str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor")
        if is_dtensors and key not in module._forward_pre_hooks_with_kwargs:
            hooks[key] = partial(_with_the_rest, hook)


def placed_like(tensor: Tensor, x: Any) -> Tensor:
    """SequenceParallel takes a plain first input for this rank's shard. So is a plain second."""
    if type(tensor) is not Tensor or not hasattr(x, "placements"):
        return tensor
    shard: Tensor = type(x).from_local(tensor, x.device_mesh, x.placements, run_check=False)
    return shard


def as_rows(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With its last dimensions, which must be `shape`, as one. No shape stands for any width."""
    if not shape:
        return tensor
    is_plain = len(shape) == 1 and type(tensor) is Tensor and not tensor.is_nested
    if is_plain and tensor.ndim and tensor.shape[-1] == shape[0]:
        return tensor  # the norm checks the rest
    if expect_tensor(name, tensor).shape[-len(shape) :] != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must end in {list(shape)}")
    return tensor if len(shape) == 1 else tensor.flatten(-len(shape))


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

    def register_forward_pre_hook(self, *arguments: Any, **options: Any) -> RemovableHandle:
        handle = super().register_forward_pre_hook(*arguments, **options)
        keep_second_input(self)
        return handle

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, prefetch: Tensor | None = None
    ) -> Any:
        shape = self.normalized_shape
        rows, weight = as_rows("x", x, shape), self.weight
        is_flat = len(shape) == 1
        scale = None if weight is None else beside(weight if is_flat else weight.flatten(), x)
        eps = DEFAULT_EPS if self.eps is None else self.eps
        if residual is None:
            y = rms_norm(
                rows, scale, eps, weight_offset=self.weight_offset,
                round_before_weight=self.round_before_weight,
                memory_efficient=self.memory_efficient, prefetch=prefetch,
            )  # fmt: skip
            return y if is_flat else y.view(x.shape)
        if type(x) is not Tensor:
            residual = placed_like(residual, x)
        y, total = add_rms_norm(
            rows, beside(as_rows("residual", residual, shape), x), scale, eps,
            weight_offset=self.weight_offset, round_sum=self.round_sum,
            round_before_weight=self.round_before_weight, memory_efficient=self.memory_efficient,
            prefetch=prefetch,
        )  # fmt: skip
        return (y, total) if is_flat else (y.view(x.shape), total.view(x.shape))

    def extra_repr(self) -> str:
        names = "weight_offset", "round_sum", "round_before_weight", "memory_efficient"
        options = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return ", ".join([super().extra_repr(), *options])
