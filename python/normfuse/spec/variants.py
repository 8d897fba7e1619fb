"""The Triton kernels that the recipes expand to, and which of them a call takes."""

from functools import cache
from typing import NamedTuple

from normfuse.spec.kernels import RECIPES, Tile
from normfuse.spec.stages import FUSIONS


class Variant(NamedTuple):
    """One compiled kernel. `residual` is the saved tensor's dtype in a backward variant."""

    kernel: str
    dtype: str
    residual: str | None
    tile: Tile
    stages: tuple[str, ...] = ()
    any_weight: bool = True
    is_general: bool = False
    any_format: bool = False

    @property
    def name(self) -> str:
        tile = self.tile
        marks = {
            "loop": tile.loops,
            "unaligned": not tile.aligned,
            "anyweight": self.any_weight,
            "fp8": "quantize" in self.stages,
            "anyformat": self.any_format and not self.is_general,
        }
        # A general kernel keeps its name as stages that belong to every family are added.
        others = [s for s in self.stages if s not in ("add", "quantize")]
        others = [s for s in others if s in FUSIONS or not self.is_general]
        types = self.dtype, self.residual or "none"
        parts = ["normfuse", self.kernel, *types, f"{tile.rows}x{tile.columns}"]
        return "_".join(parts + [mark for mark, on in marks.items() if on] + others)


def _cost(variant: Variant) -> tuple[int, ...]:
    """A fusion's kernels come last, so that only the calls that need it take them."""
    tile, stages = variant.tile, variant.stages
    fuses = any(stage in FUSIONS for stage in stages)
    slower = variant.any_weight, variant.any_format, len(stages)
    return fuses, not tile.aligned, tile.loops, tile.columns, *slower


# Best first: a launcher takes the first variant that fits.
VARIANTS = tuple(
    sorted(
        (
            Variant(
                r.kernel, dtype, residual, tile, r.stages, r.any_weight, r.is_general,
                r.any_format or (r.is_general and "quantize" in r.stages),
            )
            for r in RECIPES
            for dtype, residual in r.dtypes
            for tile in r.tiles
        ),
        key=_cost,
    )
)  # fmt: skip


@cache
def choose(
    kernel: str,
    dtype: str,
    residual: str | None,
    width: int,
    aligned: bool,
    fp32_weight: bool = False,
    stages: frozenset[str] = frozenset(),
    any_format: bool = False,
) -> Variant:
    """The best variant that has the call's optional stages. csrc/launch/kernels.cc is its twin."""
    return next(
        variant
        for variant in VARIANTS
        if (variant.kernel, variant.dtype) == (kernel, dtype)
        and variant.residual in ((residual,) if residual else (None, dtype))
        and stages <= set(variant.stages)
        and (variant.tile.loops or width <= variant.tile.columns)
        and (aligned or not variant.tile.aligned)
        and (variant.any_weight or not fp32_weight)
        and (variant.any_format or not any_format)
    )
