"""Other libraries' bare kernels take tensors that require grad, and tell autograd nothing."""

from typing import TypeVar, cast

from torch import Tensor, is_grad_enabled

T = TypeVar("T")


def detached(value: T) -> T:
    """The value, cut off from autograd. What is no tensor is left for the call's own checks.

    Unlike torch.no_grad(), this costs little, and a result that is a view can still be changed in
    place.
    """
    if is_grad_enabled() and getattr(value, "requires_grad", False) and isinstance(value, Tensor):
        return cast(T, value.detach())
    return value
