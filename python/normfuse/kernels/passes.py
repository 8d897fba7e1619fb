"""The passes that take a tile of rows through the epilogue: one if it fits, and else several."""

import triton
import triton.language as tl

from normfuse.kernels.access import (
    address,
    fetch_weight,
    has,
    load_weight,
    release_dependents,
    row_start,
    weight_factor,
)
from normfuse.kernels.arithmetic import sum_squares, tree_sum
from normfuse.kernels.epilogue import (
    inverse_rms,
    load_inputs,
    norm_input,
    result,
    stage_group,
    stage_round,
)
from normfuse.kernels.layouts import write_padding
from normfuse.kernels.quantize import given_scale, magnitude_bits, row_scale, stage_quantize
from normfuse.kernels.rotate import pair_columns, stage_rotate, unrotated
from normfuse.kernels.source import read_source
from normfuse.spec import flags, operands


@triton.jit
def result_at(
    job: tl.tuple,
    rstd: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The rounded result, in fp32, for columns that it loads again."""
    inputs = load_inputs(job, place, columns, mask, S)
    terms = norm_input(job, inputs, rstd, place, columns, mask, False, S)
    weight = load_weight(job, 0, columns, S)
    return result(job, terms, rstd, weight, place, columns, mask, S).to(tl.float32)


@triton.jit
def rotate_pairs(
    job: tl.tuple,
    rstd: tl.tensor,
    place: tl.tuple,
    live: tl.tensor,
    GATHERS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One thread loads and stores both columns of a pair, so a call in place is safe."""
    for start in range(0, job.pairs, S.columns // 2):
        pairs = start + tl.arange(0, S.columns // 2)[None, :]
        mask = live & (pairs < job.pairs)
        left, right = pair_columns(job, pairs, GATHERS)
        a = result_at(job, rstd, place, left, mask, S)
        b = result_at(job, rstd, place, right, mask, S)
        a, b = stage_rotate(job, a, b, place, pairs, live, GATHERS, S)
        tl.debug_barrier()  # should the compiler have given the stores to other threads
        tl.store(address(job.out, place, left, S), stage_round(job, a, S), mask)
        tl.store(address(job.out, place, right, S), stage_round(job, b, S), mask)


@triton.jit
def amax_of(y: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(mask, magnitude_bits(y.to(tl.float32)), 0), 1, keep_dims=True)


@triton.jit
def store_result(
    job: tl.tuple,
    y: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    mask = unrotated(job, columns, mask, S) & has(job, operands.HAS.out)
    tl.store(address(job.out, place, columns, S), y, mask)


@triton.jit
def finish_resident(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rows that fit the tile: read once, and held in registers."""
    columns = tl.arange(0, S.columns)[None, :]
    mask = live & (columns < job.width)
    inputs = load_inputs(job, place, columns, mask, S)
    weight = fetch_weight(job, stage_group(job, place, live, S), columns, S)
    # Without this, ptxas starts the weight's load only once x is in: a second trip to the L2.
    tl.debug_barrier()
    terms = norm_input(job, inputs, 0.0, place, columns, mask, True, S)
    rstd = inverse_rms(job, sum_squares(terms[0], S), job.eps)
    y = result(job, terms, rstd, weight_factor(job, weight, S), place, columns, mask, S)
    release_dependents(S)
    store_result(job, y, place, columns, mask, S)
    if S.stages.quantize:
        if has(job, operands.HAS.quantized):
            if has(job, flags.SCALE_PER_ROW):
                scale = row_scale(job, amax_of(y, mask), place, live, S)
            else:
                scale = given_scale(job, S)
            stage_quantize(job, y.to(tl.float32), scale, place, 0, live, S)
    return rstd


@triton.jit
def load_chunk(
    job: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    live: tl.tensor,
    post_squares: tl.tensor,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    columns = start + tl.arange(0, S.columns)[None, :]
    mask = live & (columns < job.width)
    inputs = load_inputs(job, place, columns, mask, S)
    return norm_input(job, inputs, post_squares, place, columns, mask, STORE, S), columns, mask


@triton.jit
def sum_chunks(
    job: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    post_squares: tl.tensor,
    OF_SOURCE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """The sum of squares of the source's rows, or else of u."""
    chunks = tl.arange(0, S.max_chunks)[None, :]
    sums = tl.full((S.rows, S.max_chunks), 0, tl.float32)
    for start in range(0, job.width, S.columns):
        if OF_SOURCE:
            columns = start + tl.arange(0, S.columns)[None, :]
            u = read_source(job, place, columns, live & (columns < job.width), S).to(tl.float32)
        else:
            u = load_chunk(job, place, start, live, post_squares, False, S)[0][0]
        sums = tl.where(chunks == start // S.columns, sum_squares(u, S), sums)
    return tree_sum(sums, 32)


@triton.jit
def finish_looping(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rows of any width. Only the last pass writes, so a call in place rereads its true inputs."""
    post_squares = 0.0
    if S.stages.post_norm:
        if has(job, operands.HAS.post_weight):
            post_squares = sum_chunks(job, place, live, post_squares, True, S)
    rstd = inverse_rms(job, sum_chunks(job, place, live, post_squares, False, S), job.eps)
    first = stage_group(job, place, live, S)

    if S.stages.quantize:
        if has(job, flags.SCALE_PER_ROW):
            amax = tl.full((S.rows, 1), 0, tl.int32)
            for start in range(0, job.width, S.columns):
                terms, columns, mask = load_chunk(job, place, start, live, post_squares, False, S)
                weight = load_weight(job, first, columns, S)
                y = result(job, terms, rstd, weight, place, columns, mask, S)
                amax = tl.maximum(amax, amax_of(y, mask))
            scale = row_scale(job, amax, place, live, S)
        else:
            scale = given_scale(job, S)

    for start in range(0, job.width, S.columns):
        weight = load_weight(job, first, start + tl.arange(0, S.columns)[None, :], S)
        terms, columns, mask = load_chunk(job, place, start, live, post_squares, True, S)
        y = result(job, terms, rstd, weight, place, columns, mask, S)
        store_result(job, y, place, columns, mask, S)
        if S.stages.quantize:
            if has(job, operands.HAS.quantized):
                stage_quantize(job, y.to(tl.float32), scale, place, start, live, S)
    return rstd


@triton.jit
def finish_rows(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> None:
    """Run the job on a column of rows. `place` locates them, and `live` masks them."""
    if S.loops:
        rstd = finish_looping(job, place, live, S)
    else:
        rstd = finish_resident(job, place, live, S)
    if S.stages.rotate:
        rotating = live & has(job, operands.HAS.out)
        if has(job, operands.HAS.interleaved | operands.HAS.axes):
            rotate_pairs(job, rstd, place, rotating, True, S)
        else:
            rotate_pairs(job, rstd, place, rotating, False, S)
    if S.stages.quantize:
        write_padding(job, place, live, S)
    if has(job, operands.HAS.rstd):
        tl.store(row_start(job.rstd, place), rstd, live)
