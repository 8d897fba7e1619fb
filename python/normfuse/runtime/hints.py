"""Which tensors a `prefetch` hint can name. Any other is dropped, as no result depends on it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from normfuse._torch import has_own_dispatch

# DLPack has no quantised dtypes, and no sub-byte ones but FP4's pairs. A complex tensor may be a
# lazy conjugate.
_DTYPES = frozenset({
    torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bool,
    torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu, torch.float4_e2m1fn_x2,
})  # fmt: skip
_PLAIN = Tensor, torch.nn.Parameter
_UNINITIALIZED = UninitializedBuffer, UninitializedParameter


def expect_hint(prefetch: object) -> None:
    if not isinstance(prefetch, Tensor):
        raise TypeError(f"prefetch must be a tensor, not {type(prefetch).__name__}")


def _address(tensor: Tensor) -> int | None:
    """None if DLPack could not take it."""
    try:
        return tensor.data_ptr() if tensor.dtype in _DTYPES and not tensor.is_nested else None
    except Exception:  # sparse tensors have no storage, and a subclass may raise what it likes
        return None


def crosses(tensor: Tensor) -> bool:
    """Is it sure to get through DLPack?"""
    return _address(tensor) is not None and not tensor.is_meta


def hint_tail(prefetch: Any, x: Tensor) -> tuple[Any, ...]:
    """The hint's part of the FFI's named tail, in a call on x."""
    if type(prefetch) not in _PLAIN:
        expect_hint(prefetch)
        if has_own_dispatch(prefetch):
            return ()
    if _address(prefetch) and prefetch.get_device() == x.get_device() and not prefetch.is_neg():
        return "prefetch", prefetch
    return ()


def for_operator(prefetch: Tensor | None, x: Tensor) -> Tensor | None:
    """The hint, as an operator's argument that sways neither the dispatcher nor autograd."""
    if prefetch is None:
        return None
    expect_hint(prefetch)
    # A tracer's stand-ins have a dispatch of their own too, but then so has x.
    is_foreign = type(prefetch) is not type(x) and has_own_dispatch(prefetch)
    if is_foreign or isinstance(prefetch, _UNINITIALIZED) or prefetch.is_nested:
        return None
    is_dense = prefetch.layout == torch.strided and prefetch.dtype in _DTYPES
    return prefetch.detach() if is_dense and prefetch.device == x.device else None
