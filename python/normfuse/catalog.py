"""Which Triton variants exist, and their tiles. Plain data that feeds the build and the JIT."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

from normfuse import abi

HALVES = ("bf16", "fp16")
DTYPES = (*HALVES, "fp32")
BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}

# Elements that a thread moves at once. An aligned variant needs its width and strides to be
# multiples of this, unit column strides, and 16-byte pointers.
VECTOR = 8


@dataclass(frozen=True)
class Target:
    """A GPU architecture, such as sm_90 or gfx942."""

    name: str

    @property
    def amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        return 0 if self.amd else int(self.name.removeprefix("sm_"))

    @property
    def is_prebuilt(self) -> bool:
        """Can the build make images for it?"""
        return self.capability >= 80 or self.name in ("gfx942", "gfx950")

    @property
    def lanes(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def pdl(self) -> bool:
        return self.capability >= 90

    @property
    def fp8(self) -> bool:
        return self.capability >= 89 or self.name in ("gfx942", "gfx950")


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. A looping tile serves any width."""

    rows: int
    columns: int
    threads: int
    loops: bool = False
    aligned: bool = True
    programs_per_sm: int = 1  # backward only: its grid is persistent


@dataclass(frozen=True)
class Variant:
    """One compiled kernel. `residual` is the saved tensor's dtype in a backward variant."""

    kernel: str
    dtype: str
    residual: str | None
    tile: Tile
    any_weight: bool = True
    quantize: bool = False

    @property
    def name(self) -> str:
        tile = self.tile
        parts = [
            "normfuse",
            self.kernel,
            self.dtype,
            self.residual or "none",
            f"{tile.rows}x{tile.columns}",
        ]
        marks = {
            "loop": tile.loops,
            "unaligned": not tile.aligned,
            "anyweight": self.any_weight,
            "fp8": self.quantize,
        }
        return "_".join(parts + [mark for mark, on in marks.items() if on])


# No tile has fewer elements than threads x VECTOR: threads would then share elements, and one
# could overwrite in place what another has yet to read.
FORWARD_TILES = {
    128: Tile(8, 128, 128),
    256: Tile(4, 256, 128),
    512: Tile(2, 512, 128),
    1024: Tile(1, 1024, 128),
    2048: Tile(1, 2048, 128),
    4096: Tile(1, 4096, 256),
    8192: Tile(1, 8192, 256),
    16384: Tile(1, 16384, 512),
}
FORWARD_LOOP = Tile(1, 8192, 512, loops=True)
FORWARD_NARROW_UNALIGNED = Tile(4, 256, 128, aligned=False)
FORWARD_CATCH_ALL = Tile(1, 2048, 256, loops=True, aligned=False)

BACKWARD_TILES = (
    Tile(16, 128, 256, programs_per_sm=4),
    Tile(8, 512, 256, programs_per_sm=2),
    Tile(4, 1024, 256, programs_per_sm=2),
    Tile(2, 2048, 256),
    Tile(2, 4096, 512),
    Tile(1, 8192, 512),
    Tile(1, 4096, 256, loops=True, programs_per_sm=4),
    Tile(4, 256, 128, aligned=False, programs_per_sm=4),
    Tile(1, 1024, 128, loops=True, aligned=False, programs_per_sm=4),
)
WEIGHT_GRADIENT_TILE = Tile(64, 32, 256, loops=True, aligned=False)
MAX_PROGRAMS_PER_SM = max(tile.programs_per_sm for tile in BACKWARD_TILES)


def _forward_tiles(*columns: int) -> list[Tile]:
    return [FORWARD_TILES[count] for count in columns]


def _all_variants() -> Iterator[Variant]:
    pairs = [(dtype, dtype) for dtype in DTYPES] + [(dtype, "fp32") for dtype in HALVES]
    inputs: list[tuple[str, str | None]] = [*pairs, *((dtype, None) for dtype in DTYPES)]
    rest = [FORWARD_LOOP, FORWARD_NARROW_UNALIGNED, FORWARD_CATCH_ALL]

    for dtype, residual in inputs:
        # What serving runs gets a variant of its own that need not test the weight's dtype.
        if dtype in HALVES and residual != "fp32":
            for tile in FORWARD_TILES.values():
                yield Variant("forward", dtype, residual, tile, any_weight=False)
            for tile in _forward_tiles(128, 512, 2048, 4096, 8192, 16384):
                yield Variant("forward", dtype, residual, tile, any_weight=False, quantize=True)
        for tile in _forward_tiles(128, 512, 1024, 2048, 4096, 8192) + rest:
            yield Variant("forward", dtype, residual, tile)
        for tile in [*_forward_tiles(2048, 8192), FORWARD_LOOP, FORWARD_CATCH_ALL]:
            yield Variant("forward", dtype, residual, tile, quantize=True)

    for dtype in DTYPES:
        for tile in _forward_tiles(128, 512, 2048, 8192) + rest:
            yield Variant("dual", dtype, None, tile)
        for tile in [*_forward_tiles(2048), FORWARD_LOOP, FORWARD_CATCH_ALL]:
            yield Variant("dual", dtype, None, tile, quantize=True)
        yield Variant("weight_gradient", dtype, None, WEIGHT_GRADIENT_TILE)

    for (dtype, saved), tile in product(pairs, BACKWARD_TILES):
        yield Variant("backward", dtype, saved, tile)


def _cost(variant: Variant) -> tuple[bool, bool, int, bool]:
    tile = variant.tile
    return not tile.aligned, tile.loops, tile.columns, variant.any_weight


# Best first: a launcher takes the first variant that fits.
VARIANTS = tuple(sorted(_all_variants(), key=_cost))


@cache
def choose(
    kernel: str,
    dtype: str,
    residual: str | None,
    width: int,
    aligned: bool,
    fp32_weight: bool = False,
    quantize: bool = False,
) -> Variant:
    """The best variant for a call. The catch-all tiles make sure that there is one."""
    wanted = (kernel, dtype, residual, quantize)
    return next(
        variant
        for variant in VARIANTS
        if (variant.kernel, variant.dtype, variant.residual, variant.quantize) == wanted
        and (variant.tile.loops or width <= variant.tile.columns)
        and (aligned or not variant.tile.aligned)
        and (variant.any_weight or not fp32_weight)
    )


@dataclass(frozen=True)
class Setup:
    """A variant on a target, flattened into the one constant that a kernel is compiled for."""

    name: str
    rows: int
    columns: int
    loops: bool
    aligned: bool
    residual: bool
    any_weight: bool
    quantize: bool
    max_chunks: int
    warp_columns: int
    stages: int
    pdl: bool
    amd: bool


def _pipeline_stages(variant: Variant, target: Target) -> int:
    """Row tiles that a backward program keeps in flight, in the 99 KB that every NVIDIA GPU has."""
    tile = variant.tile
    if variant.kernel != "backward" or target.amd or tile.loops or not tile.aligned:
        return 1
    element = BYTES[variant.dtype] + 2 * BYTES[variant.residual or variant.dtype]
    scratch = 0 if variant.residual in HALVES else 32 << 10
    return 1 + min(2, ((96 << 10) - scratch) // (tile.rows * tile.columns * element))


def setup(variant: Variant, target: Target) -> Setup:
    tile = variant.tile
    return Setup(
        name=variant.name,
        rows=tile.rows,
        columns=tile.columns,
        loops=tile.loops,
        aligned=tile.aligned,
        residual=variant.residual is not None,
        any_weight=variant.any_weight and variant.dtype != "fp32",
        quantize=variant.quantize,
        max_chunks=abi.MAX_WIDTH // tile.columns,
        warp_columns=target.lanes * (VECTOR if tile.aligned else 1),
        stages=_pipeline_stages(variant, target),
        pdl=target.pdl,
        amd=target.amd,
    )
