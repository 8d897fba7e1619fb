"""The class that a swapped norm takes on. It derives from the norm's own class and from RMSNorm."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from normfuse._torch import has_own_dispatch, is_compiling
from normfuse.nn.module import DEFAULT_EPS, RMSNorm, as_rows, beside, placed_like
from normfuse.nn.recognize import MOST_LEADING, Form
from normfuse.ops.gated import gated_rms_norm
from normfuse.ops.norm import add_rms_norm, rms_norm
from normfuse.runtime.expect import FLOATS, expect_tensor
from normfuse.runtime.log import warn_once

FP32 = torch.float32
_WIDEST_HEAD = 256


def _splits_rows(x: Any, dims: int) -> bool:
    """Is it a DTensor whose ranks do not hold whole rows?"""
    whole = range(x.ndim - dims)
    return any(
        not (each.is_replicate() or any(each.is_shard(dim) for dim in whole))
        for each in getattr(x, "placements", ())
    )


def _obstacle(form: Form, x: Tensor, other: Tensor | None, weight: Tensor | None) -> str | None:
    """Why this call is not known to give the original's results on our kernels."""
    dims, dtypes = len(form.shape) or 1, {x.dtype, FP32 if weight is None else weight.dtype}
    if not dtypes.issubset(FLOATS):
        return "the kernels do not take its dtypes"
    if not form.rounds_alike and dtypes != {FP32}:
        return "it rounds 16-bit values where the kernels do not"
    if x.is_nested or min(x.ndim - dims, MOST_LEADING) not in form.leading:
        return "it was not seen to take an input of this shape"
    if type(x) is not Tensor and has_own_dispatch(x) and _splits_rows(x, dims):
        return "its input is sharded within rows, or is a partial sum"
    if form.second is None:
        return None
    if other is None:
        return None if form.second_is_optional else f"it has no {form.names[1]}"
    is_widened = x.dtype == FP32 and form.second != "residual"
    if other.shape != x.shape or not (other.dtype == x.dtype or is_widened):
        return f"its {form.names[1]} has another shape or dtype than its input"
    return None


def _own_forward(norm: "Swapped", x: Tensor, other: Tensor | None) -> Any:
    forward = norm.normfuse_class.forward
    if other is None:
        return forward(norm, x)
    if norm.normfuse_form.second is not None:
        return forward(norm, x, other)
    total = x + other
    return forward(norm, total), total


def _for_inductor(norm: "Swapped", x: Tensor, eps: float) -> Tensor:
    """The formula in the open, since Inductor fuses a head's norm with the rotation after it."""
    u = x.float()
    n = u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)
    if norm.round_before_weight:
        n = n.to(x.dtype).float()
    return (n * (norm.weight.float() + norm.weight_offset)).to(x.dtype)


class Swapped(RMSNorm):
    # The prefix keeps these apart from the original's own attributes.
    normfuse_class: Any  # the class that it had
    normfuse_weight: str | None
    normfuse_form: Form
    normfuse_added: tuple[str, ...]  # the attributes that it has gained

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """`type(norm)(...)` makes one of the original class, since other arguments need a trial."""
        return cls.normfuse_class(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _blank, (self.normfuse_class, self.normfuse_weight, self.normfuse_form), state

    def forward(
        self, x: Any = None, residual: Any = None, *, prefetch: Tensor | None = None, **named: Any
    ) -> Any:
        """The second input is the original's own, such as a gate, or else a residual to add."""
        form, other, name = self.normfuse_form, residual, self.normfuse_class.__name__
        weight: Any = self.weight if self.normfuse_weight else None
        if named:
            x, other = named.pop(form.names[0], x), named.pop(form.names[-1], other)
            if named:
                raise TypeError(f"{name} takes no argument {', '.join(named)}")
        if type(x) is not Tensor:
            if not isinstance(x, Tensor):
                expect_tensor("x", x)
            other = placed_like(other, x)
        if obstacle := _obstacle(form, x, other, weight):
            if not is_compiling():
                warn_once(f"A swapped {name} runs its own code, as {obstacle}")
            return _own_forward(self, x, other)

        rows, is_flat = as_rows("x", x, form.shape), len(form.shape) < 2
        scale = None if weight is None else beside(weight if is_flat else weight.flatten(), x)
        eps = DEFAULT_EPS if self.eps is None else self.eps
        total = None
        if other is None:
            y = rms_norm(
                rows, scale, eps, weight_offset=self.weight_offset, group_size=form.group_size,
                round_before_weight=self.round_before_weight,
                memory_efficient=self.memory_efficient, prefetch=prefetch,
            )  # fmt: skip
        elif form.second in ("silu", "sigmoid"):
            y = gated_rms_norm(
                rows, other.to(x.dtype).reshape(rows.shape), scale, eps, activation=form.second,
                gate_first=form.gate_first, group_size=form.group_size, prefetch=prefetch,
                weight_offset=self.weight_offset, round_before_weight=self.round_before_weight,
            )  # fmt: skip
        elif form.group_size:
            raise TypeError(f"{name} has groups, and so takes no residual")
        else:
            y, total = add_rms_norm(
                rows, beside(as_rows("residual", other, form.shape), x), scale, eps,
                weight_offset=self.weight_offset, round_sum=self.round_sum,
                round_before_weight=self.round_before_weight,
                memory_efficient=self.memory_efficient, prefetch=prefetch,
            )  # fmt: skip
        if form.takes_weights_dtype and weight.dtype != FP32:
            y = y.to(weight.dtype)
        if not is_flat:
            y, total = y.view(x.shape), None if total is None else total.view(x.shape)
        return y if total is None else (y, total)


def _plain_forward(self: Any, *inputs: Any, **named: Any) -> Any:
    """The usual call of the usual norm. Compiled code checks all that this reads, at every step."""
    if len(inputs) == 1 and not named and type(x := inputs[0]) is Tensor and not x.is_nested:
        weight, eps = self.weight, DEFAULT_EPS if self.eps is None else self.eps
        if weight.dtype in (x.dtype, FP32) and x.dtype in FLOATS:
            if x.ndim == 4 and is_compiling() and x.shape[-1] == len(weight) <= _WIDEST_HEAD:
                return _for_inductor(self, x, eps)
            return rms_norm(
                x, weight, eps, weight_offset=self.weight_offset,
                round_before_weight=self.round_before_weight,
                memory_efficient=self.memory_efficient,
            )  # fmt: skip
    return Swapped.forward(self, *inputs, **named)


_plain_forward.__name__ = "forward"  # a bound method is pickled by its name


@cache
def swapped_class(original: Any, weight_name: str | None, form: Form) -> type[Swapped]:
    members: dict[str, Any] = {"normfuse_class": original, "normfuse_form": form}
    members["normfuse_weight"] = weight_name
    if weight_name is not None and weight_name != "weight":
        members["weight"] = property(lambda self: getattr(self, weight_name))
    if hasattr(original, "reset_parameters"):
        members["reset_parameters"] = original.reset_parameters
    takes_any_call = form.rounds_alike and len(form.leading) > MOST_LEADING and not form.second
    if takes_any_call and weight_name == "weight" and len(form.shape) == 1 and not form.group_size:
        members["forward"] = _plain_forward
    return type(f"Normfuse{original.__name__}", (Swapped, original), members)


def _blank(original: type, weight_name: str | None, form: Form) -> Swapped:
    return object.__new__(swapped_class(original, weight_name, form))
