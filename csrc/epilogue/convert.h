// From fp32 to each quantised element. All round to nearest even, and saturate. It is the twin of
// python/normfuse/kernels/convert.py. A GPU with no instruction for one uses arithmetic.
#pragma once

#include "epilogue/vector.h"

namespace normfuse {

// Adding it to a smaller number rounds that to an integer, which is then in the lowest bits.
constexpr float kRounder = 0x1p23f;

// OCP's dtypes. An fp32 whose last place is the result's does the rounding.
template <bool kE5m2>
NORMFUSE_DEVICE uint32_t fp8_by_arithmetic(float value) {
  constexpr uint32_t kDropped = kE5m2 ? 21 : 20, kLeastNormal = (127 - (kE5m2 ? 14 : 6)) << 23;
  const float size = gpu::min(gpu::abs(value), kE5m2 ? 57344.0f : 448.0f);
  const uint32_t exponent = gpu::as_bits(size) & 0x7F800000;
  const uint32_t binade = exponent > kLeastNormal ? exponent : kLeastNormal;
  const uint32_t rounder = binade + (kDropped << 23);
  const uint32_t code =
      gpu::as_bits(size + gpu::as_float(rounder)) - rounder + ((binade - kLeastNormal) >> kDropped);
  return value == value ? code | (gpu::as_bits(value) >> 24 & 0x80) : 0x7F;
}

// The GPU's own dtypes, which are fnuz on gfx942, unless kOcp.
template <bool kE5m2, bool kOcp>
NORMFUSE_DEVICE uint32_t to_fp8_pair(float low, float high, float largest) {
  if constexpr (gpu::kConvertsFp8 && !(kOcp && gpu::kFnuz)) {
    return gpu::pack_fp8<kE5m2>(low, high, largest);
  } else {
    return fp8_by_arithmetic<kE5m2>(low) | fp8_by_arithmetic<kE5m2>(high) << 8;
  }
}

template <bool kE5m2, bool kOcp = false>
NORMFUSE_DEVICE Packed to_fp8(const Floats& f, float largest) {
  Packed bytes = {};
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; i += 2)
    bytes.word(i / 4) |= to_fp8_pair<kE5m2, kOcp>(f.at[i], f.at[i + 1], largest) << (i % 4 * 8);
  return bytes;
}

NORMFUSE_DEVICE uint32_t e2m1_by_arithmetic(const Floats& f) {
  uint32_t codes = 0, signs = 0;
  // A code is a concave function of the magnitude, so it is the least of three lines and 7.
  NORMFUSE_UNROLL
  for (int i = kVector - 1; i >= 0; --i) {
    const float size = gpu::abs(f.at[i]);
    const float lines[] = {gpu::fma(size, 2.0f, kRounder), size + (kRounder + 2),
                           gpu::fma(size, 0.5f, kRounder + 4)};
    uint32_t least = gpu::as_bits(kRounder + 7);  // Hopper compares three integers at once
    NORMFUSE_UNROLL
    for (const float line : lines) least = gpu::as_bits(line) < least ? gpu::as_bits(line) : least;
    codes = codes * 16 + least;
    signs = signs << 4 | gpu::as_bits(f.at[i]) >> 28;
  }
  return (codes - gpu::as_bits(kRounder) * 0x11111111) | (signs & 0x88888888);
}

// A NaN gives any code.
NORMFUSE_DEVICE uint32_t to_e2m1(const Floats& f) {
  if constexpr (gpu::kConvertsFp4) {
    uint32_t codes = 0;
    NORMFUSE_UNROLL
    for (int i = 0; i < kVector; i += 2) codes |= gpu::pack_fp4(f.at[i], f.at[i + 1]) << 4 * i;
    return codes;
  } else {
    return e2m1_by_arithmetic(f);
  }
}

// A NaN gives 0.
NORMFUSE_DEVICE Packed to_int8(const Floats& f) {
  Packed bytes = {};
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; i += 4)
    bytes.word(i / 4) = gpu::pack_int8(f.at[i], f.at[i + 1], f.at[i + 2], f.at[i + 3]);
  return bytes;
}

}  // namespace normfuse
