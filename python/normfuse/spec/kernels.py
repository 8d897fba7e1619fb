"""Which Triton kernels exist. A recipe is a named set of stages, and each of its kernels a tiling.

variants.py expands the recipes.
"""

from typing import Literal, NamedTuple

from normfuse.spec.formats import FLOATS, HALVES
from normfuse.spec.operands import FORWARD
from normfuse.spec.stages import FAMILIES, FUSIONS, OPTIONAL


class Tile(NamedTuple):
    """What one Triton program holds at a time. A looping tile serves any width."""

    rows: int
    columns: int
    threads: int
    loops: bool = False
    aligned: bool = True
    programs_per_sm: int = 1  # backward only: its grid is persistent
    # Backward only. A thread holds a part of each chunk of a row, and so works out fewer addresses.
    chunks: int = 1
    rereads: bool = False  # backward only: d_weight alone stays in registers
    registers: int | None = None  # the most for a thread on NVIDIA, so that an SM's programs fit


class Recipe(NamedTuple):
    name: str
    kernel: Literal["forward", "dual", "backward", "weight_gradient"]
    stages: tuple[str, ...]  # the optional ones that it is compiled with
    dtypes: tuple[tuple[str, str | None], ...]  # of x, and of the residual or the saved tensor
    tiles: tuple[Tile, ...]
    any_weight: bool = True  # else the weights must have x's dtype, which saves a test of it
    is_general: bool = False  # it has all of a family's stages, so that every call has a kernel
    # Else it quantises only to FP8 with fp32 scales, in half the code. A general one has them all.
    any_format: bool = False


# No tile has fewer elements than threads x VECTOR: threads would then share elements, and one
# could overwrite in place what another has yet to read.
_RESIDENT = (
    Tile(8, 128, 128),
    Tile(4, 256, 128),
    Tile(2, 512, 128),
    Tile(1, 1024, 128),
    Tile(1, 2048, 128),
    Tile(1, 4096, 256),
    Tile(1, 8192, 256),
    Tile(1, 16384, 512),
)
# With no residual a row is half the bytes. Tiles must then be larger, or a GPU could not start
# programs fast enough at the widths that half fill them.
_PLAIN = (
    Tile(16, 64, 128),
    *(Tile(2048 // columns, columns, 128) for columns in (128, 256, 512, 1024)),
    *(tile for tile in _RESIDENT if tile.columns > 1024),
)
_LOOPS = Tile(1, 8192, 512, loops=True), Tile(1, 2048, 256, loops=True, aligned=False)
_ODD = *_LOOPS, Tile(4, 256, 128, aligned=False)


def _narrow_backward(columns: int) -> Tile:
    return Tile(4096 // columns, columns, 256, programs_per_sm=2, chunks=2, registers=128)


BACKWARD_TILES = (
    *map(_narrow_backward, (128, 512, 1024, 2048)),
    Tile(2, 4096, 512, chunks=2),
    Tile(1, 8192, 512),
    Tile(1, 4096, 256, loops=True, programs_per_sm=4),
    Tile(4, 256, 128, aligned=False, programs_per_sm=4),
    Tile(1, 1024, 128, loops=True, aligned=False, programs_per_sm=4),
)
# Between and above those, for 16-bit rows alone.
HALF_BACKWARD_TILES = (
    _narrow_backward(256),
    Tile(1, 3072, 128, programs_per_sm=2, chunks=3),
    Tile(1, 6144, 256, chunks=3),
    Tile(1, 14336, 256, programs_per_sm=2, chunks=7, rereads=True, registers=128),
    Tile(1, 32768, 512, chunks=8, rereads=True),
)
WEIGHT_GRADIENT_TILE = Tile(256, 16, 256, loops=True, aligned=False)
MAX_PROGRAMS_PER_SM = max(tile.programs_per_sm for tile in BACKWARD_TILES + HALF_BACKWARD_TILES)


def _tiles(*columns: int, among: tuple[Tile, ...] = _RESIDENT) -> tuple[Tile, ...]:
    return tuple(tile for tile in among if tile.columns in columns)


_HALVES = tuple((dtype, None) for dtype in HALVES)
_HALF_PAIRS = tuple((dtype, dtype) for dtype in HALVES)
_FLOATS = tuple((dtype, None) for dtype in FLOATS)
_PAIRS = *((dtype, dtype) for dtype in FLOATS), *((dtype, "fp32") for dtype in HALVES)
_SERVING_FP8 = _tiles(128, 512, 2048, 4096, 8192, 16384)
_USUAL = 128, 512, 1024, 2048, 4096, 8192
_PLAIN_STAGES = tuple(stage for stage in OPTIONAL if stage not in FUSIONS)
_NOT_IN_A_DUAL = {row.stage for row in FORWARD.rows if "dual" in row.refused_by}
_DUAL_STAGES = tuple(stage for stage in _PLAIN_STAGES if stage not in _NOT_IN_A_DUAL)

_SAME_PAIRS = _PAIRS[: len(FLOATS)]
_HIDDEN = _tiles(1024, 2048, 4096, 8192)
_GATE_BACKWARD = (
    Tile(16, 128, 256, programs_per_sm=4),
    Tile(8, 512, 256, programs_per_sm=2),
    Tile(4, 1024, 256, programs_per_sm=2),
    Tile(2, 2048, 256),
    Tile(1, 4096, 512),  # any more would spill
    *(tile for tile in BACKWARD_TILES if tile.loops),
)
_SANDWICH, _EXPERTS, _GATE = ("post_norm", "add", "scale"), ("experts", "add"), ("group", "gate")

RECIPES = (
    Recipe("serving_norm", "forward", (), _HALVES, _PLAIN, any_weight=False),
    Recipe("serving_add", "forward", ("add",), _HALF_PAIRS, _RESIDENT, any_weight=False),
    Recipe("serving_norm_fp8", "forward", ("quantize",), _HALVES, _SERVING_FP8, any_weight=False),
    Recipe("serving_add_fp8", "forward", ("add", "quantize"), _HALF_PAIRS, _SERVING_FP8, False),
    Recipe("serving_norm_formats", "forward", ("quantize",), _HALVES, _HIDDEN[1:], False,
           any_format=True),
    Recipe("serving_add_formats", "forward", ("add", "quantize"), _HALF_PAIRS, _HIDDEN[1:], False,
           any_format=True),
    Recipe("norm", "forward", (), _FLOATS, _tiles(*_USUAL, among=_PLAIN) + _ODD),
    Recipe("add", "forward", ("add",), _PAIRS, _tiles(*_USUAL) + _ODD),
    Recipe("norm_fp8", "forward", ("quantize",), _FLOATS, _tiles(2048, 8192) + _LOOPS),
    Recipe("add_fp8", "forward", ("add", "quantize"), _PAIRS, _tiles(2048, 8192)),
    Recipe("general", "forward", _PLAIN_STAGES, _PAIRS, _LOOPS, is_general=True),
    Recipe("dual", "dual", (), _FLOATS, _tiles(128, 512, 2048, 8192) + _ODD),
    Recipe("dual_fp8", "dual", ("quantize",), _FLOATS, _tiles(2048)),
    Recipe("dual_general", "dual", _DUAL_STAGES, _FLOATS, _LOOPS, is_general=True),
    Recipe("backward", "backward", (), _PAIRS, BACKWARD_TILES),
    Recipe("half_backward", "backward", (), _HALF_PAIRS, HALF_BACKWARD_TILES),
    Recipe("weight_gradient", "weight_gradient", (), _FLOATS, (WEIGHT_GRADIENT_TILE,)),
    Recipe("serving_sandwich", "forward", _SANDWICH, _HALF_PAIRS, _HIDDEN, any_weight=False),
    Recipe("serving_sandwich_fp8", "forward", (*_SANDWICH, "quantize"), _HALF_PAIRS,
           _tiles(4096), any_weight=False),
    Recipe("serving_experts", "forward", _EXPERTS, _HALF_PAIRS, _HIDDEN[1:], any_weight=False),
    Recipe("residual_general", "forward", FAMILIES["residual"], _PAIRS,
           _tiles(8192) + _LOOPS[1:], is_general=True),
    Recipe("serving_gate", "forward", _GATE, _HALVES, _RESIDENT[:-1], any_weight=False),
    Recipe("gate_general", "forward", FAMILIES["gate"], _FLOATS,
           _tiles(128, 1024, 8192) + _LOOPS[1:], is_general=True),
    Recipe("gate_backward", "backward", _GATE, _SAME_PAIRS, _GATE_BACKWARD),
    Recipe("rope", "forward", ("rotate",), _HALVES, _tiles(256)),
    Recipe("rope_general", "forward", FAMILIES["rotate"], _FLOATS, _LOOPS[1:], is_general=True),
    Recipe("dual_rope", "dual", ("rotate",), _HALVES, _tiles(128, 256, 512)),
    Recipe("dual_rope_odd", "dual", ("rotate",), _FLOATS, _ODD[2:]),
    # The two requests of a dual norm may be of different families.
    Recipe("dual_rope_general", "dual", (*_DUAL_STAGES, "rotate"), _FLOATS, _LOOPS[1:],
           is_general=True),
)  # fmt: skip
