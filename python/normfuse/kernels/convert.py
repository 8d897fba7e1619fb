"""From fp32 to each quantised element. All round to nearest even, and saturate.

csrc/epilogue/convert.h is its twin. A GPU with no instruction for one uses arithmetic.
"""

import triton
import triton.language as tl

# Adding it to a smaller number rounds that to an integer, which is then in the lowest bits.
ROUNDER = tl.constexpr(2.0**23)

_CVT_E4M3 = tl.constexpr(
    "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, $1; cvt.u32.u16 $0, pair; }"
)
_CVT_E2M1 = tl.constexpr(
    "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $2, $1; cvt.u32.u8 $0, pair; }"
)
# The compiler cannot see that the next instruction must wait for a write to one byte.
_AMD_E2M1 = tl.constexpr("v_cvt_scalef32_pk_fp4_f32 $0, $1, $2, 1.0\ns_nop 0")


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def saturated(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """It keeps a NaN."""
    return tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))


@triton.jit
def fp8_by_arithmetic(values: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """OCP's dtypes. An fp32 whose last place is the result's does the rounding."""
    DROPPED: tl.constexpr = 21 if E5M2 else 20
    LEAST_NORMAL: tl.constexpr = (127 - (14 if E5M2 else 6)) << 23
    size = tl.minimum(tl.abs(values), 57344.0 if E5M2 else 448.0)
    binade = tl.maximum(bits_of(size) & 0x7F800000, LEAST_NORMAL)
    rounder = binade + (DROPPED << 23)
    code = bits_of(size + float_of(rounder)) - rounder + ((binade - LEAST_NORMAL) >> DROPPED)
    return tl.where(values == values, code | bits_of(values) >> 24 & 0x80, 0x7F).to(tl.uint8)


@triton.jit
def to_fp8(values: tl.tensor, largest: tl.tensor, E5M2: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The GPU's own dtypes: fnuz on gfx942."""
    if not S.converts_fp8:
        return fp8_by_arithmetic(values, E5M2)
    elif S.amd:
        # Triton's cast makes fp16 saturate throughout the kernel, and is software on gfx950.
        code: tl.constexpr = (
            "v_cvt_pk_bf8_f32 $0, $1, $1" if E5M2 else "v_cvt_pk_fp8_f32 $0, $1, $1"
        )
        values = saturated(values, largest)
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
def to_e4m3(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """OCP's, on any GPU."""
    if S.fnuz:
        return fp8_by_arithmetic(values, False)
    else:
        return to_fp8(values, 448.0, False, S)


@triton.jit
def e4m3_code(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """For more arithmetic. ptxas 12.8 miscompiles that, given the pairs of Triton's own cast."""
    if S.converts_fp8 and not S.amd:
        return tl.inline_asm_elementwise(_CVT_E4M3, "=r,f", [values], tl.int32, True, 1)
    else:
        return to_e4m3(values, S).to(tl.int32)


@triton.jit
def e2m1_by_arithmetic(values: tl.tensor) -> tl.tensor:
    """A code is a concave function of the magnitude, so it is the least of three lines and 7."""
    size = tl.abs(values)
    low = tl.minimum(tl.fma(size, 2.0, ROUNDER), size + (ROUNDER + 2))
    high = tl.minimum(tl.fma(size, 0.5, ROUNDER + 4), ROUNDER + 7)
    return bits_of(tl.minimum(low, high)) & 7 | bits_of(values) >> 28 & 8


@triton.jit
def to_e2m1_pairs(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One byte for each two neighbours in a row, in an int32. A NaN gives any code."""
    low, high = tl.split(tl.reshape(values, values.shape[0], values.shape[1] // 2, 2))
    if not S.converts_fp4:
        return e2m1_by_arithmetic(low) + e2m1_by_arithmetic(high) * 16
    elif S.amd:
        pair = [saturated(low, 6.0), saturated(high, 6.0)]
        return tl.inline_asm_elementwise(_AMD_E2M1, "=v,v,v", pair, tl.int32, True, 1) & 0xFF
    else:
        return tl.inline_asm_elementwise(_CVT_E2M1, "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def to_int8(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A NaN gives 0."""
    if S.amd:
        inside = tl.minimum(tl.maximum(values, -128.0), 127.0)
        return tl.where(values == values, bits_of(inside + 1.5 * ROUNDER), 0).to(tl.uint8)
    else:
        code: tl.constexpr = "cvt.rni.sat.s8.f32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=r,f", [values], tl.int32, True, 1).to(tl.uint8)
