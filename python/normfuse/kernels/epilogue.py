"""The epilogue: the stages that spec/stages.py lists, applied to a tile of rows.

csrc/epilogue/ is its twin, and gives the same bits. Both sum squares as one balanced tree over
adjacent columns, and both are compiled with no implicit fused multiply-add.
"""

import triton
import triton.language as tl

from normfuse.kernels.access import (
    STREAMED,
    address,
    fetch_weight,
    has,
    load_weight,
    release_dependents,
    row_start,
    weight_factor,
)
from normfuse.kernels.quantize import magnitude_bits, row_scale, stage_quantize, static_scale
from normfuse.kernels.source import read_source
from normfuse.spec import flags, operands


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """a * b, for a product that is then added to something."""
    if S.fuses_pairs:
        return tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1
        )
    else:
        return a * b


@triton.jit
def tree_sum(terms: tl.tensor, WARP_COLUMNS: tl.constexpr) -> tl.tensor:
    """Sum each row by adding neighbours, level by level: no tile or padding alters that order."""
    for level in tl.static_range(20):
        if terms.shape[1] > 1:
            pairs = tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2))
            if (1 << level) < WARP_COLUMNS or terms.shape[1] > 32:
                terms = tl.sum(pairs, 2)
            else:
                # Splitting gathers the warps' sums at one barrier; tl.sum takes two a level.
                left, right = tl.split(pairs)
                terms = left + right
    # Summing the one term left frees its layout, which saves a trip through shared memory.
    if terms.shape[0] == 1:
        return tl.sum(tl.sum(terms, 1), 0)
    else:
        return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.amd and dtype == tl.float16:
        # Without this barrier, the multiplication before would fuse with the conversion.
        values = tl.inline_asm_elementwise("", "=v,0", [values], tl.float32, True, 1)
    return values.to(dtype)


@triton.jit
def round_if(
    wanted: tl.tensor, values: tl.tensor, dtype: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if dtype != tl.float32:
        if wanted:
            # The barrier keeps this a branch. As a select, the conversions cost 0.14 us a call.
            tl.debug_barrier()
            values = round_to(values, dtype, S).to(tl.float32)
    return values


@triton.jit
def load_inputs(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    x = read_source(job, place, columns, mask, S)
    residual = x
    if S.stages.add:
        given = mask & has(job, operands.HAS.residual)
        # Adding -0 keeps the sign of a zero. Triton would make the literal a +0.
        nothing = tl.full((1, 1), -(2**31), tl.int32).to(tl.float32, bitcast=True)
        residual = tl.load(
            address(job.residual, place, columns, S), given, nothing, eviction_policy=STREAMED
        )
    return x, residual


@triton.jit
def stage_add(
    job: tl.tuple,
    inputs: tl.tuple,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    x, residual = inputs
    if S.stages.add:
        u = tl.fma(x.to(tl.float32), job.multiplier, residual.to(tl.float32))
        if STORE:
            target = address(job.residual_out, place, columns, S)
            rounded = round_to(u, residual.dtype, S)
            tl.store(target, rounded, mask & has(job, operands.HAS.residual_out))
    else:
        u = x.to(tl.float32) * job.multiplier
    return round_if(has(job, flags.ROUND_SUM), u, residual.dtype, S)


@triton.jit
def inverse_rms(job: tl.tuple, squares: tl.tensor) -> tl.tensor:
    rstd = tl.rsqrt(tl.fma(squares, job.inverse_width, job.eps))
    return tl.where(has(job, flags.PASS_THROUGH), 1.0, rstd)


@triton.jit
def stage_norm(u: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    return u * rstd


@triton.jit
def stage_weight(job: tl.tuple, n: tl.tensor, weight: tl.tensor, S: tl.constexpr) -> tl.tensor:
    wanted = has(job, flags.ROUND_BEFORE_WEIGHT)
    return round_if(wanted, n, job.x.data.dtype.element_ty, S) * weight


@triton.jit
def stage_round(job: tl.tuple, y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return round_to(y, job.x.data.dtype.element_ty, S)


@triton.jit
def result(
    job: tl.tuple,
    u: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The stages between the sum of squares and the quantiser."""
    y = stage_weight(job, stage_norm(u, rstd), weight, S)
    return stage_round(job, y, S)


@triton.jit
def amax_of(y: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(mask, magnitude_bits(y.to(tl.float32)), 0), 1, keep_dims=True)


@triton.jit
def finish_resident(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rows that fit the tile: read once, and held in registers."""
    columns = tl.arange(0, S.columns)[None, :]
    mask = live & (columns < job.width)
    inputs = load_inputs(job, place, columns, mask, S)
    weight = fetch_weight(job, columns, S)
    # Without this, ptxas starts the weight's load only once x is in: a second trip to the L2.
    tl.debug_barrier()
    u = stage_add(job, inputs, place, columns, mask, True, S)
    rstd = inverse_rms(job, tree_sum(rounded_product(u, u, S), S.warp_columns))
    y = result(job, u, rstd, weight_factor(job, weight, S), place, columns, mask, S)
    release_dependents(S)
    tl.store(address(job.out, place, columns, S), y, mask & has(job, operands.HAS.out))
    if S.stages.quantize:
        if has(job, operands.HAS.quantized):
            if has(job, flags.SCALE_PER_ROW):
                scale = row_scale(job, amax_of(y, mask), place, live)
            else:
                scale = static_scale(job, S)
            stage_quantize(job, y.to(tl.float32), scale, place, 0, live, S)
    return rstd


@triton.jit
def chunk_sum(
    job: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    live: tl.tensor,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    columns = start + tl.arange(0, S.columns)[None, :]
    mask = live & (columns < job.width)
    inputs = load_inputs(job, place, columns, mask, S)
    return stage_add(job, inputs, place, columns, mask, STORE, S), columns, mask


@triton.jit
def finish_looping(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rows of any width. Only the last pass writes, so a call in place rereads its true inputs."""
    chunks = tl.arange(0, S.max_chunks)[None, :]
    sums = tl.full((S.rows, S.max_chunks), 0, tl.float32)
    for start in range(0, job.width, S.columns):
        u, columns, mask = chunk_sum(job, place, start, live, False, S)
        squares = rounded_product(u, u, S)
        sums = tl.where(chunks == start // S.columns, tree_sum(squares, S.warp_columns), sums)
    rstd = inverse_rms(job, tree_sum(sums, 32))

    if S.stages.quantize:
        if has(job, flags.SCALE_PER_ROW):
            amax = tl.full((S.rows, 1), 0, tl.int32)
            for start in range(0, job.width, S.columns):
                u, columns, mask = chunk_sum(job, place, start, live, False, S)
                y = result(job, u, rstd, load_weight(job, columns, S), place, columns, mask, S)
                amax = tl.maximum(amax, amax_of(y, mask))
            scale = row_scale(job, amax, place, live)
        else:
            scale = static_scale(job, S)

    for start in range(0, job.width, S.columns):
        weight = load_weight(job, start + tl.arange(0, S.columns)[None, :], S)
        u, columns, mask = chunk_sum(job, place, start, live, True, S)
        y = result(job, u, rstd, weight, place, columns, mask, S)
        tl.store(address(job.out, place, columns, S), y, mask & has(job, operands.HAS.out))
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
    if has(job, operands.HAS.rstd):
        tl.store(row_start(job.rstd, place), rstd, live)
