"""What an engine's norm modules call once they are ours.

Both engines' modules call their `_forward_method`, so that is what these replace. A module keeps
its class and its parameters, which are read on each call, as an engine may reload them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from typing import Any

from torch import Tensor

import normfuse
from normfuse.engines.collectives import Reducer
from normfuse.engines.intakes import Intake, Quant


@dataclass(eq=False)
class Layer:
    module: Any
    original: Callable[..., Any]
    log: Logger
    eps: float
    next_gemm: Any = None
    has_warned: bool = False

    def hint(self) -> Tensor | None:
        weight = getattr(self.next_gemm, "weight", None)
        return weight if isinstance(weight, Tensor) else None

    def refuse(self, reason: object) -> None:
        """normfuse writes nothing before it refuses a call, so the engine's own can follow."""
        if not self.has_warned:
            self.has_warned = True
            name = type(self.module).__name__
            self.log.warning("normfuse leaves some calls of a %s to the engine: %s", name, reason)


@dataclass(eq=False)
class Norm(Layer):
    has_weight: bool = True
    weight_offset: float = 0.0
    round_sum: bool = False
    round_before_weight: bool = False
    in_place: bool = False  # given a residual
    # What the layers before have left undone to its input: an all-reduce, and then another norm.
    reducer: Reducer | None = None
    post_norm: "Norm | None" = None
    # Set where `next_gemm` alone reads the result. Each call asks, as scales may be reloaded.
    intake_of: Callable[[Any], Intake | None] | None = None

    def __str__(self) -> str:
        form = "sandwich" if self.post_norm else "norm"
        hint = "" if self.next_gemm is None else " + hint"
        format = f" + {intake.name}" if (intake := self.intake()) else ""
        return ("all-reduce + " if self.reducer else "") + form + hint + format

    def intake(self) -> Intake | None:
        return self.intake_of(self.next_gemm) if self.intake_of else None

    def weight(self) -> Tensor | None:
        return self.module.weight if self.has_weight else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return self.feed(self.intake(), self.reducer, x, residual)

    def feed(
        self, intake: Intake | None, reducer: Reducer | None, x: Tensor, residual: Tensor | None
    ) -> Any:
        """y as the projection takes it, and then the new residual if there was one."""
        quant = intake.quant if intake and x.numel() else None
        if reducer is not None:
            y, total = self.reduced(reducer, x, residual, quant)
        elif residual is None:
            y = self.local(x, None, quant)
        else:
            y, total = self.local(x, residual, quant)
        if intake and isinstance(y, normfuse.Quantized):  # not so after a refusal
            y = intake.as_input(y, x)
        return y if residual is None else (y, total)

    def local(self, x: Tensor, residual: Tensor | None, quant: Quant | None = None) -> Any:
        try:
            return self._launch(x, residual, quant)
        except (TypeError, ValueError) as error:
            self.refuse(error)
        if self.post_norm is not None:
            x = self.post_norm.original(x)
        return self.original(x) if residual is None else self.original(x, residual)

    def _launch(self, x: Tensor, residual: Tensor | None, quant: Quant | None) -> Any:
        post, weight, hint = self.post_norm, self.weight(), self.hint()
        if residual is None:
            return normfuse.rms_norm(
                x if post is None else post(x), weight, self.eps, quant=quant, prefetch=hint,
                weight_offset=self.weight_offset, round_before_weight=self.round_before_weight,
            )  # fmt: skip
        if residual.dtype != x.dtype:  # the engines return such a sum in x's
            raise TypeError(f"the residual is {residual.dtype}, but x is {x.dtype}")
        out = x if self.in_place and quant is None else None
        total = residual if self.in_place else None
        if post is None:
            return normfuse.add_rms_norm(
                x, residual, weight, self.eps, quant=quant, out=out, residual_out=total,
                weight_offset=self.weight_offset, round_sum=self.round_sum,
                round_before_weight=self.round_before_weight, prefetch=hint,
            )  # fmt: skip
        return normfuse.sandwich_rms_norm(
            x, residual, post.module.weight, weight, self.eps, post_eps=post.eps, quant=quant,
            out=out, residual_out=total, weight_offset=self.weight_offset,
            unrounded_sum=not self.round_sum, round_before_weight=self.round_before_weight,
            prefetch=hint,
        )  # fmt: skip

    def reduced(
        self,
        reducer: Reducer,
        x: Tensor,
        residual: Tensor | None,
        quant: Quant | None = None,
    ) -> tuple[Any, Tensor]:
        """(y, a new residual), from this rank's term of the input."""
        post = self.post_norm
        is_whole = residual.dtype == x.dtype if residual is not None else post is None
        if is_whole and reducer.fuses(x):
            try:
                fused: Any = reducer.comm.all_reduce_rms_norm
                results: tuple[Any, Tensor] = fused(
                    x, residual, self.weight(), self.eps, weight_offset=self.weight_offset,
                    round_sum=self.round_sum, round_before_weight=self.round_before_weight,
                    post_weight=None if post is None else post.module.weight,
                    post_eps=None if post is None else post.eps,
                    unrounded_sum=not self.round_sum, quant=quant, prefetch=self.hint(),
                )  # fmt: skip
                return results
            except (TypeError, ValueError) as error:
                self.refuse(error)
        total = reducer.all_reduce(x)
        if residual is None:
            return self.local(total, None, quant), total
        y, new = self.local(total, residual.clone() if self.in_place else residual, quant)
        return y, new


@dataclass(eq=False)
class GatedNorm(Layer):
    """Both engines have flash-linear-attention's module, with its names."""

    def __str__(self) -> str:
        return "norm + gate" + (" + hint" if self.next_gemm is not None else "")

    def __call__(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        module = self.module
        try:
            if z is None:
                return normfuse.rms_norm(x, module.weight, self.eps, group_size=module.group_size)
            # The gate may be a slice of [tokens, heads, width], beside flat rows.
            rows = x.view(z.shape) if x.ndim == 2 and z.ndim == 3 and x.numel() == z.numel() else x
            return normfuse.gated_rms_norm(
                rows, z, module.weight, self.eps, group_size=module.group_size,
                activation="silu" if module.activation == "swish" else module.activation,
                gate_first=not module.norm_before_gate, prefetch=self.hint(),
            ).view(x.shape)  # fmt: skip
        except (TypeError, ValueError) as error:
            self.refuse(error)
        y: Tensor = self.original(x, z)
        return y


def ours(module: object) -> Any:
    """Its `Norm`, if it has one now. SGLang swaps that out while it compiles."""
    layer = getattr(module, "_forward_method", None)
    return layer if isinstance(layer, Norm) else None


def are_alike(a: Norm | None, b: Norm | None) -> bool:
    """One launch has one offset and one rounding for both its norms."""
    if a is None or b is None or not (a.has_weight and b.has_weight):
        return False
    return (a.weight_offset, a.round_before_weight) == (b.weight_offset, b.round_before_weight)


def norm_and_rotate(
    q_norm: Norm, k_norm: Norm, rotary: Any, positions: Tensor, q: Tensor, k: Tensor
) -> bool:
    """In place, on [tokens, heads * width], by an engine's RotaryEmbedding. False if refused."""
    q, k = (each.unflatten(-1, (-1, rotary.head_size)) for each in (q, k))
    try:
        normfuse.qk_rms_norm_rope(
            q, k, q_norm.weight(), k_norm.weight(), rotary.cos_sin_cache, positions, q_norm.eps,
            interleaved=not rotary.is_neox_style, weight_offset=q_norm.weight_offset,
            round_before_weight=q_norm.round_before_weight, q_out=q, k_out=k,
        )  # fmt: skip
    except (TypeError, ValueError) as error:
        q_norm.refuse(error)
        return False
    return True


def can_rotate(q_norm: Norm | None, k_norm: Norm | None, rotary: Any) -> bool:
    """Only heads of up to 256 columns in 16 bits have a native kernel."""
    if q_norm is None or k_norm is None or not are_alike(q_norm, k_norm):
        return False
    is_native = rotary.head_size <= 256 and q_norm.module.weight.dtype.itemsize == 2
    return is_native and q_norm.eps == k_norm.eps
