// The same arithmetic on the host, over bf16 bit patterns.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

using Bf16s = std::vector<uint16_t>;

inline float widen(uint16_t bf16) {
  const uint32_t bits = uint32_t{bf16} << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

inline uint16_t round_to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline Bf16s random_values(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Bf16s values(count);
  for (uint16_t& value : values) value = round_to_bf16(normal(generator));
  return values;
}

inline Bf16s add(const Bf16s& a, const Bf16s& b) {
  Bf16s sum(a.size());
  for (size_t i = 0; i < a.size(); ++i) sum[i] = round_to_bf16(widen(a[i]) + widen(b[i]));
  return sum;
}

inline Bf16s add_rms_norm(const Bf16s& x, const Bf16s& residual, const Bf16s& weight, double eps) {
  const size_t width = weight.size();
  auto sum = [&](size_t i) { return double{widen(x[i])} + widen(residual[i]); };
  Bf16s y(x.size());
  for (size_t row = 0; row < x.size(); row += width) {
    double squares = 0;
    for (size_t i = row; i < row + width; ++i) squares += sum(i) * sum(i);
    const double rstd = 1 / std::sqrt(squares / width + eps);
    for (size_t i = row; i < row + width; ++i)
      y[i] = round_to_bf16(static_cast<float>(sum(i) * rstd * widen(weight[i - row])));
  }
  return y;
}

inline void expect_within(int ulps, const std::string& name, const Bf16s& got, const Bf16s& want) {
  auto ordinal = [](uint16_t bits) { return bits & 0x8000 ? -(bits & 0x7FFF) : int{bits}; };
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::abs(ordinal(got[i]) - ordinal(want[i])) <= ulps) continue;
    throw std::runtime_error(name + "[" + std::to_string(i) + "] is " +
                             std::to_string(widen(got[i])) + ", but should be " +
                             std::to_string(widen(want[i])));
  }
}
