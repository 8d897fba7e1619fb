"""The local forward kernels: each program finishes one tile of rows."""

import triton
import triton.language as tl

from normfuse.kernels.access import entry_point, locate, prefetch, wait_for_producers
from normfuse.kernels.passes import finish_rows

# Bits between a program's rows and those that it prefetches: 2 MiB. On an H100, three times
# that is slower than no prefetch at all.
LEAD = tl.constexpr(1 << 24)


@triton.jit
def look_ahead(job: tl.tuple, first: tl.tensor, S: tl.constexpr) -> None:
    """Rows that leave much of the tile empty keep too few bytes in flight, so fetch later ones."""
    if job.width < S.columns - S.columns // 8:
        ELEMENTS: tl.constexpr = LEAD // job.x.data.dtype.element_ty.primitive_bitwidth
        later = first + (job.inverse_width * ELEMENTS).to(tl.int32)
        packed = (job.x.inner == job.width) & (job.heads >= job.rows)
        end = tl.where(packed & (later + S.rows <= job.rows), S.rows * job.width, 0)
        prefetch(job.x, (0, later.to(tl.int64)), 0, end, S)


@triton.jit
def run_tile(job: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> None:
    rows = tile * S.rows + tl.arange(0, S.rows)[:, None]
    place = locate(job, rows)
    wait_for_producers(S)
    if S.looks_ahead:
        look_ahead(job, tile * S.rows, S)
    finish_rows(job, place, rows < job.rows, S)


@entry_point
def forward(job: tl.tuple, S: tl.constexpr) -> None:
    run_tile(job, tl.program_id(0), S)


@entry_point
def dual(first: tl.tuple, second: tl.tuple, S: tl.constexpr) -> None:
    tile = tl.program_id(0)
    first_tiles = tl.cdiv(first.rows, S.rows)
    job = first
    if tile >= first_tiles:
        job = second
        tile -= first_tiles
    run_tile(job, tile, S)
