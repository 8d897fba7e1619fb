"""The local forward kernels: each program finishes one tile of rows."""

import triton
import triton.language as tl

from normfuse.kernels.access import entry_point, locate, wait_for_producers
from normfuse.kernels.passes import finish_rows


@triton.jit
def run_tile(job: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> None:
    rows = tile * S.rows + tl.arange(0, S.rows)[:, None]
    place = locate(job, rows)
    wait_for_producers(S)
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
