"""The FP8 end of the epilogue."""

import triton
import triton.language as tl

from normfuse.kernels.access import address, has, row_start
from normfuse.spec import constants, flags, operands


@triton.jit
def magnitude_bits(y: tl.tensor) -> tl.tensor:
    """|y| as integers, whose maximum keeps a NaN where a float maximum would drop it."""
    return y.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(job: tl.tuple, amax_bits: tl.tensor) -> tl.tensor:
    amax = amax_bits.to(tl.float32, bitcast=True)
    amax = tl.where(amax < constants.SMALLEST_AMAX, constants.SMALLEST_AMAX, amax)
    scale = tl.div_rn(amax, tl.zeros_like(amax) + job.largest)
    scale = tl.where(scale < job.least_scale, job.least_scale, scale)
    raised = (scale.to(tl.uint32, bitcast=True) + 0x007FFFFF) & 0x7F800000
    raise_it = has(job, flags.POWER_OF_TWO) & (scale == scale)
    return tl.where(raise_it, raised.to(tl.float32, bitcast=True), scale)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


@triton.jit
def row_scale(job: tl.tuple, amax_bits: tl.tensor, place: tl.tuple, live: tl.tensor) -> tl.tensor:
    scale = scale_for(job, amax_bits)
    tl.store(row_start(job.scales, place), scale, live)
    return scale


@triton.jit
def static_scale(job: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The given scale, as a column. Per-block jobs get one too, and never use it."""
    dynamic = has(job, flags.SCALE_PER_ROW | flags.SCALE_PER_BLOCK)
    scale = tl.load(job.scales.data, has(job, operands.HAS.scales) & ~dynamic, job.static_scale)
    return tl.full((S.rows, 1), 0.0, tl.float32) + scale


@triton.jit
def fp8_bits(values: tl.tensor, E5M2: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.amd:
        # Triton's cast makes fp16 saturate throughout the kernel, and is software on gfx950.
        code: tl.constexpr = (
            "v_cvt_pk_bf8_f32 $0, $1, $1" if E5M2 else "v_cvt_pk_fp8_f32 $0, $1, $1"
        )
        return tl.inline_asm_elementwise(code, "=v,v", [values], tl.int32, True, 1).to(tl.uint8)
    elif S.casts_fp8_twice:
        # The instruction puts its first source in the upper byte.
        convert: tl.constexpr = "cvt.rn.satfinite." + ("e5m2x2.f32" if E5M2 else "e4m3x2.f32")
        four: tl.constexpr = (
            f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; "
            "mov.b32 $0, {low, high}; }"
        )
        return tl.inline_asm_elementwise(four, "=r,f,f,f,f", [values], tl.uint8, True, 4)
    else:
        return values.to(tl.float8e5 if E5M2 else tl.float8e4nv).to(tl.uint8, bitcast=True)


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
    """Quantise the columns from `start` on, by `scale` or by scales of their own blocks."""
    if has(job, flags.SCALE_PER_BLOCK):
        blocks = tl.reshape(y, (S.rows, S.columns // constants.SCALE_BLOCK, constants.SCALE_BLOCK))
        scales = scale_for(job, tl.max(magnitude_bits(blocks), 2))
        index = (
            start // constants.SCALE_BLOCK
            + tl.arange(0, S.columns // constants.SCALE_BLOCK)[None, :]
        )
        pointers = row_start(job.scales, place) + index.to(tl.int64) * job.scales.column
        tl.store(pointers, scales, live & (index * constants.SCALE_BLOCK < job.width))
        scaled = tl.reshape(blocks * reciprocal(scales)[:, :, None], (S.rows, S.columns))
    else:
        scaled = y * reciprocal(scale)

    if S.amd:  # NVIDIA's conversion saturates by itself
        scaled = tl.where(scaled > job.largest, job.largest, scaled)
        scaled = tl.where(scaled < -job.largest, -job.largest, scaled)
    columns = start + tl.arange(0, S.columns)[None, :]
    target = address(job.quantized, place, columns, S)
    mask = live & (columns < job.width)
    if has(job, flags.FP8_E5M2):
        tl.store(target, fp8_bits(scaled, True, S), mask)
    else:
        tl.store(target, fp8_bits(scaled, False, S), mask)
