"""The Triton kernels that the recipes expand to, and which of them a call takes."""

from functools import cache
from typing import NamedTuple

from normfuse.spec.kernels import RECIPES, Tile
from normfuse.spec.stages import FUSIONS
from normfuse.spec.targets import Target


class Variant(NamedTuple):
    """One compiled kernel. `residual` is the saved tensor's dtype in a backward variant."""

    kernel: str
    dtype: str
    residual: str | None
    tile: Tile
    stages: tuple[str, ...] = ()
    any_weight: bool = True
    is_general: bool = False

    @property
    def name(self) -> str:
        tile = self.tile
        marks = {
            "loop": tile.loops,
            "unaligned": not tile.aligned,
            "anyweight": self.any_weight,
            "fp8": "quantize" in self.stages,
        }
        # A general kernel keeps its name as stages that belong to every family are added.
        others = [s for s in self.stages if s not in ("add", "quantize")]
        others = [s for s in others if s in FUSIONS or not self.is_general]
        types = self.dtype, self.residual or "none"
        parts = ["normfuse", self.kernel, *types, f"{tile.rows}x{tile.columns}"]
        return "_".join(parts + [mark for mark, on in marks.items() if on] + others)

    def stages_on(self, target: Target) -> tuple[str, ...]:
        return tuple(stage for stage in self.stages if target.fp8 or stage != "quantize")

    def exists_on(self, target: Target) -> bool:
        return self.is_general or self.stages_on(target) == self.stages


def _cost(variant: Variant) -> tuple[int, ...]:
    """A fusion's kernels come last, so that only the calls that need it take them."""
    tile, stages = variant.tile, variant.stages
    fuses = any(stage in FUSIONS for stage in stages)
    return fuses, not tile.aligned, tile.loops, tile.columns, variant.any_weight, len(stages)


# Best first: a launcher takes the first variant that fits.
VARIANTS = tuple(
    sorted(
        (
            Variant(r.kernel, dtype, residual, tile, r.stages, r.any_weight, r.is_general)
            for r in RECIPES
            for dtype, residual in r.dtypes
            for tile in r.tiles
        ),
        key=_cost,
    )
)


@cache
def choose(
    kernel: str,
    dtype: str,
    residual: str | None,
    width: int,
    aligned: bool,
    fp32_weight: bool = False,
    stages: frozenset[str] = frozenset(),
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
    )
