"""What to do with a source of rows: the arguments that every backend and FFI function shares."""

from typing import NamedTuple, TypedDict

from torch import Tensor

from normfuse import abi


class Request(NamedTuple):
    """In the order of the FFI. `values` and `scales` are the FP8 outputs."""

    residual: Tensor | None = None
    weight: Tensor | None = None
    out: Tensor | None = None
    residual_out: Tensor | None = None
    rstd: Tensor | None = None
    values: Tensor | None = None
    scales: Tensor | None = None
    eps: float = 0.0
    multiplier: float = 1.0
    weight_offset: float = 0.0
    static_scale: float = 1.0
    flags: int = 0

    @property
    def has_dynamic_scales(self) -> bool:
        return bool(self.flags & (abi.SCALE_PER_ROW | abi.SCALE_PER_BLOCK))

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:7]

    def outputs(self) -> list[Tensor]:
        scales = self.scales if self.has_dynamic_scales else None
        written = self.out, self.residual_out, self.rstd, self.values, scales
        return [tensor for tensor in written if tensor is not None]

    def spelled_out(self, x: Tensor) -> "Request":
        """With the flags that stand for in-place outputs replaced by those tensors."""
        return self._replace(
            out=x if self.flags & abi.OUT_IS_X else self.out,
            residual_out=(
                self.residual if self.flags & abi.RESIDUAL_OUT_IS_RESIDUAL else self.residual_out
            ),
            flags=self.flags & ~(abi.OUT_IS_X | abi.RESIDUAL_OUT_IS_RESIDUAL),
        )

    def local(self) -> "Request":
        """Without the flags that only collectives take."""
        return self._replace(flags=self.flags & ~(abi.HOLD_DEPENDENTS | abi.SHARDED_RESIDUAL))

    def without_fp8(self) -> "Request":
        """The norm alone: what the owner of a sharded residual does."""
        return self._replace(values=None, scales=None, flags=self.local().flags & ~_FP8_FLAGS)

    def outputs_only(self) -> "Request":
        """The rest: write, or quantise, rows that have been normalised already."""
        flags = self.flags & (_FP8_FLAGS | abi.PDL) | abi.PASS_THROUGH
        return self._replace(
            residual=None, weight=None, residual_out=None, multiplier=1.0, flags=flags
        )


_FP8_FLAGS = abi.SCALE_PER_ROW | abi.SCALE_PER_BLOCK | abi.POWER_OF_TWO
REQUEST_FIELDS = len(Request._fields)


class Backward(NamedTuple):
    """The arguments of the backward pass, in the order of the FFI."""

    d_out: Tensor
    d_residual_out: Tensor | None
    saved: Tensor  # saved_scale * saved is the sum that was normalised
    weight: Tensor | None
    rstd: Tensor | None
    d_x: Tensor | None
    d_residual: Tensor | None
    d_weight: Tensor | None
    partials: Tensor | None
    eps: float
    multiplier: float
    weight_offset: float
    saved_scale: float
    pdl: bool


class NormOptions(TypedDict, total=False):
    """The keyword options of `rms_norm`, which every other norm takes too."""

    weight_offset: float
    round_before_weight: bool
    pdl: bool


class AddNormOptions(NormOptions, total=False):
    """The keyword options of `add_rms_norm`."""

    multiplier: float
    round_sum: bool


def option_flags(round_sum: bool, round_before_weight: bool, pdl: bool) -> int:
    return (
        (abi.ROUND_SUM if round_sum else 0)
        | (abi.ROUND_BEFORE_WEIGHT if round_before_weight else 0)
        | (abi.PDL if pdl else 0)
    )


def norm_request(
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    pdl: bool = True,
) -> Request:
    """A request with no outputs yet."""
    flags = option_flags(False, round_before_weight, pdl)
    return Request(weight=weight, eps=eps, weight_offset=weight_offset, flags=flags)


def add_norm_request(
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_sum: bool = False,
    round_before_weight: bool = False,
    pdl: bool = True,
) -> Request:
    """A request with no outputs yet."""
    flags = option_flags(round_sum, round_before_weight, pdl)
    return Request(
        residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset, flags=flags
    )
