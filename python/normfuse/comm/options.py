"""The collectives' keyword options, for type checkers' overloads."""

from collections.abc import Sequence
from typing import TypedDict

from torch import Tensor

from normfuse.ops.options import AddOptions, NormOptions
from normfuse.ops.outputs import Output

Counts = Sequence[int] | None


class LaunchOptions(TypedDict, total=False):
    max_sms: int | None
    hold_dependents: bool
    tag: int


class FusedOptions(AddOptions, LaunchOptions, total=False):
    counts: Counts
    residual_out: Output
    post_weight: Tensor | None
    post_eps: float | None
    residual_scale: float | Tensor | None
    unrounded_sum: bool


class AllReduceOptions(FusedOptions, total=False):
    sharded_residual: bool


class ReduceScatterOptions(FusedOptions, total=False):
    add_in: Tensor | None


class GatherOptions(NormOptions, LaunchOptions, total=False):
    eps2: float | None
    counts: Counts
    out: Tensor | None
