"""A variant on a target, flattened into the one constant that a kernel is compiled for."""

import hashlib
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace
from typing import Any

from normfuse.kernels.iris import layout
from normfuse.spec import constants, flags, formats, operands
from normfuse.spec.formats import DTYPE, HALVES
from normfuse.spec.stages import OPTIONAL
from normfuse.spec.targets import Target
from normfuse.spec.variants import Variant

Stages = make_dataclass("Stages", OPTIONAL, frozen=True)


@dataclass(frozen=True)
class Setup:
    name: str
    rows: int
    columns: int
    chunks: int
    threads: int
    loops: bool
    rereads: bool
    aligned: bool
    stages: Any  # for each optional stage, whether the kernel has it
    any_weight: bool
    any_format: bool
    max_chunks: int
    warp_columns: int
    pipeline_depth: int
    pdl: bool
    prefetches: bool
    looks_ahead: bool  # a forward program prefetches a later one's rows
    amd: bool
    fuses_pairs: bool  # ptxas fuses a packed multiply and add, even when told to fuse nothing
    converts_fp8: bool
    converts_fp4: bool
    fnuz: bool
    casts_fp8_twice: bool  # Triton's cast truncates to fp16 first
    constants_digest: str


def _constants_digest() -> str:
    """Triton's cache key covers a Setup, but not what a kernel reads from another module."""
    values = [
        (name, value)
        for module in (constants, flags, formats, operands, layout)
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int | float | SimpleNamespace)
    ]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _pipeline_depth(variant: Variant, target: Target) -> int:
    """Row tiles that a backward program keeps in flight, in the 99 KB that every NVIDIA GPU has."""
    tile = variant.tile
    if variant.kernel != "backward" or target.amd or tile.loops or tile.rereads or not tile.aligned:
        return 1
    element = (DTYPE[variant.dtype].bits + 2 * DTYPE[variant.residual or variant.dtype].bits) // 8
    scratch = 0 if variant.residual in HALVES else 32 << 10
    return 1 + min(2, ((96 << 10) - scratch) // (tile.rows * tile.columns * element))


def setup(variant: Variant, target: Target) -> Setup:
    tile = variant.tile
    is_plain = variant.kernel == "forward" and not variant.stages
    return Setup(
        name=variant.name,
        rows=tile.rows,
        columns=tile.columns,
        chunks=tile.chunks,
        threads=tile.threads,
        loops=tile.loops,
        rereads=tile.rereads,
        aligned=tile.aligned,
        stages=Stages(*(stage in variant.stages for stage in OPTIONAL)),
        any_weight=variant.any_weight and variant.dtype != "fp32",
        any_format=variant.any_format,
        max_chunks=constants.MAX_WIDTH // tile.columns,
        warp_columns=target.lanes * (constants.VECTOR if tile.aligned else 1),
        pipeline_depth=_pipeline_depth(variant, target),
        pdl=target.pdl,
        prefetches=target.capability >= 90,
        looks_ahead=is_plain and tile.aligned and not tile.loops,
        amd=target.amd,
        fuses_pairs=target.capability >= 100,
        converts_fp8=target.fp8,
        converts_fp4=target.fp4,
        fnuz=target.fnuz,
        casts_fp8_twice=target.name == "sm_89",
        constants_digest=_constants_digest(),
    )
