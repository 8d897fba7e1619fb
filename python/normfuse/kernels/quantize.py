"""The last stage of the epilogue: each format's scales. csrc/epilogue/quantize.h is its twin."""

import triton
import triton.language as tl

from normfuse.kernels.access import address, has, row_start
from normfuse.kernels.convert import (
    bits_of,
    e4m3_code,
    float_of,
    to_e2m1_pairs,
    to_e4m3,
    to_fp8,
    to_int8,
)
from normfuse.kernels.layouts import byte_at, first_scale, word_at
from normfuse.spec import constants, flags, formats, operands

INFINITY = tl.constexpr(0x7F800000)
MANTISSA = tl.constexpr(0x007FFFFF)


@triton.jit
def magnitude_bits(y: tl.tensor) -> tl.tensor:
    """|y| as integers, whose maximum keeps a NaN where a float maximum would drop it."""
    return bits_of(y) & 0x7FFFFFFF


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    dividend, divisor = tl.broadcast(dividend, divisor)
    return tl.div_rn(dividend, divisor)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1.0, tl.float32), scale)


@triton.jit
def float_scale(job: tl.tuple, amax_bits: tl.tensor, S: tl.constexpr) -> tl.tensor:
    amax = float_of(amax_bits)
    if S.any_format:
        is_capped = has(job, operands.HAS.amax_limit) & (amax > job.amax_limit)
        amax = tl.where(is_capped, job.amax_limit, amax)
    amax = tl.where(amax < constants.SMALLEST_AMAX, constants.SMALLEST_AMAX, amax)
    scale = divide(amax, job.largest)
    scale = tl.where(scale < job.least_scale, job.least_scale, scale)
    raise_it = has(job, flags.POWER_OF_TWO | flags.PACKED_SCALES) & (scale == scale)
    return tl.where(raise_it, float_of((bits_of(scale) + MANTISSA) & INFINITY), scale)


@triton.jit
def mx_scale(job: tl.tuple, amax: tl.tensor) -> tl.tuple:
    """(the exponent of amax / largest, rounded up; the inverse of that power of two)

    It needs no division: the quotient's mantissa is zero only if the two have the same one.
    """
    exponent = (amax - bits_of(job.largest) + (MANTISSA + (127 << 23))) >> 23
    underflows = amax <= (0.5 * job.largest).to(tl.int32)
    exponent = tl.where(underflows, 0, tl.maximum(exponent, 1))
    is_finite, is_infinite = amax < INFINITY, amax == INFINITY
    inverse = tl.where(is_finite, (254 - exponent) << 23, tl.where(is_infinite, 1 << 22, amax))
    return tl.where(is_finite, exponent, tl.where(is_infinite, 254, 255)), float_of(inverse)


@triton.jit
def nvfp4_scale(job: tl.tuple, amax: tl.tensor, factor: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """(its e4m3 byte; what multiplies y, or 0 if the scale is 0 or NaN)"""
    code = e4m3_code(factor * divide(float_of(amax), job.largest), S)
    is_usable = (code != 0) & (code < 0x7F)
    scale = tl.where(is_usable, float_of(code << 20) * 2.0**120, 1.0)
    return tl.where(amax > INFINITY, 0x7F, code), tl.where(is_usable, divide(factor, scale), 0.0)


@triton.jit
def row_scale(
    job: tl.tuple, amax_bits: tl.tensor, place: tl.tuple, live: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    scale = float_scale(job, amax_bits, S)
    tl.store(word_at(job, first_scale(job, place)[0], 0), scale, live)
    return scale


@triton.jit
def given_scale(job: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The static scale or NVFP4's global one, as a column. Other jobs get one, and never use it."""
    is_given = has(job, operands.HAS.scales) & ~has(job, formats.COMPUTED_SCALE_FLAGS)
    source = job.scales.data
    if S.any_format:
        is_given |= has(job, operands.HAS.global_scale)
        source = tl.where(has(job, operands.HAS.global_scale), job.global_scale.data, source)
    return tl.full((S.rows, 1), 0.0, tl.float32) + tl.load(source, is_given, job.static_scale)


@triton.jit
def shared_among(amax: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    runs = tl.reshape(amax, amax.shape[0], amax.shape[1] // BLOCKS, BLOCKS)
    return tl.reshape(tl.maximum(runs, tl.max(runs, 2, keep_dims=True)), amax.shape)


@triton.jit
def block_inverses(
    job: tl.tuple,
    blocks: tl.tensor,
    factor: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Store the scales. Returns what multiplies each block, given the first of its columns.

    With any format a block is the smallest group, and several may share a scale.
    """
    amax = tl.max(magnitude_bits(blocks), 2)
    row, first = first_scale(job, place)
    index, stores = first + (columns >> job.scale_shift), live & (columns < job.width)
    if S.any_format:
        for level in tl.static_range(3):
            wider = shared_among(amax, 2 << level)
            amax = tl.where(job.scale_shift > 4 + level, wider, amax)
        stores &= (columns & ((1 << job.scale_shift) - 1)) == 0
        if has(job, flags.MX_SCALES):
            code, inverse = mx_scale(job, amax)
        elif has(job, flags.FP4):
            code, inverse = nvfp4_scale(job, amax, factor, S)
        else:
            scale = float_scale(job, amax, S)
            tl.store(word_at(job, row, index), scale, stores & ~has(job, flags.PACKED_SCALES))
            code, inverse = bits_of(scale) >> 23, reciprocal(scale)
        stores &= has(job, flags.MX_SCALES | flags.FP4 | flags.PACKED_SCALES)
        tl.store(byte_at(job, row, index), code.to(tl.uint8), stores)
    else:
        scale = float_scale(job, amax, S)
        tl.store(word_at(job, row, index), scale, stores)
        inverse = reciprocal(scale)
    return inverse


@triton.jit
def store_fp4(
    job: tl.tuple,
    scaled: tl.tensor,
    place: tl.tuple,
    start: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    pairs, row = to_e2m1_pairs(scaled, S), row_start(job.quantized, place)
    if S.aligned:
        shifts = 8 * tl.arange(0, 4)[None, None, :]
        words = tl.sum(tl.reshape(pairs, S.rows, S.columns // 8, 4) << shifts, 2)
        at = start // 8 + tl.arange(0, S.columns // 8)[None, :]
        tl.store(row.to(tl.pointer_type(tl.int32)) + at, words, live & (8 * at < job.width))
    else:
        at = start // 2 + tl.arange(0, S.columns // 2)[None, :]
        tl.store(row + at * job.quantized.column, pairs.to(tl.uint8), live & (2 * at < job.width))


@triton.jit
def quotients(y: tl.tensor, near: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """y / scale as a division rounds it, within INT8's range: there ties are common."""
    near = tl.minimum(tl.maximum(near, -256.0), 256.0)
    return tl.fma(tl.fma(near, 0.0 - scale, y), reciprocal(scale), near)


@triton.jit
def stage_quantize(
    job: tl.tuple,
    y: tl.tensor,
    scale: tl.tensor,
    place: tl.tuple,
    start: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Quantise the columns from `start` on, by each row's `scale` or by those of their groups."""
    BLOCK: tl.constexpr = constants.NVFP4_BLOCK if S.any_format else constants.SCALE_BLOCK
    blocks = tl.reshape(y, S.rows, S.columns // BLOCK, BLOCK)
    if has(job, flags.SCALE_PER_BLOCK):
        firsts = start + tl.arange(0, S.columns // BLOCK)[None, :] * BLOCK
        inverse = block_inverses(job, blocks, scale, place, firsts, live, S)[:, :, None]
        blocks *= inverse
        if S.any_format:  # FP4 has no NaN
            blocks = tl.where(has(job, flags.FP4) & ~(inverse > 0), 0.0, blocks)
    else:
        blocks *= reciprocal(scale)[:, :, None]
    # For AMD, Triton 3.6 fails to compile this reshape inside a branch.
    scaled = tl.reshape(blocks, S.rows, S.columns)

    columns = start + tl.arange(0, S.columns)[None, :]
    target, mask = address(job.quantized, place, columns, S), live & (columns < job.width)
    if S.any_format and has(job, flags.FP4):
        store_fp4(job, scaled, place, start, live, S)
    elif S.any_format and has(job, flags.INT8):
        tl.store(target, to_int8(quotients(y, scaled, scale), S), mask)
    elif S.any_format and S.fnuz and has(job, flags.MX_SCALES):
        tl.store(target, to_e4m3(scaled, S), mask)
    elif has(job, flags.FP8_E5M2):
        tl.store(target, to_fp8(scaled, job.largest, True, S), mask)
    else:
        tl.store(target, to_fp8(scaled, job.largest, False, S), mask)
