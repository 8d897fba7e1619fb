"""The keyword options that the norms share, as flags and as types."""

from typing import Literal, TypedDict

from torch import Tensor

from normfuse.runtime.expect import expect_integer
from normfuse.spec import constants, flags


def option_flags(round_sum: bool, round_before_weight: bool, pdl: bool) -> int:
    return (
        (flags.ROUND_SUM if round_sum else 0)
        | (flags.ROUND_BEFORE_WEIGHT if round_before_weight else 0)
        | (flags.PDL if pdl else 0)
    )


def read_group_size(group_size: int) -> int:
    """To the FFI, 0 means no groups. From a caller it is more likely a slip."""
    expect_integer("group_size", group_size, 1, constants.MAX_WIDTH)
    return group_size


# These serve type checkers' overloads alone. The functions spell their keywords out, for help().
class NormOptions(TypedDict, total=False):
    weight_offset: float
    round_before_weight: bool
    pdl: bool
    prefetch: Tensor | None


class AddOptions(NormOptions, total=False):
    multiplier: float
    round_sum: bool


class LocalOptions(NormOptions, total=False):
    multiplier: float
    rstd_out: Tensor | None
    memory_efficient: bool


class RmsNormOptions(LocalOptions, total=False):
    group_size: int | None


class AddRmsNormOptions(LocalOptions, total=False):
    round_sum: bool


class SandwichOptions(NormOptions, total=False):
    post_eps: float | None
    residual_scale: float | Tensor | None
    unrounded_sum: bool


class GateOptions(NormOptions, total=False):
    activation: Literal["silu", "sigmoid"]
    gate_first: bool
    group_size: int | None


class DualOptions(NormOptions, total=False):
    eps2: float | None
    memory_efficient: bool
