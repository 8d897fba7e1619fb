// A Job for the kernels where latency is all. Each 64 bytes of parameters that a kernel reads
// cost it a cache miss, so what every call needs comes first, and strides have 32 bits.
#pragma once

#include "epilogue/job.h"

namespace normfuse {

struct CompactJob {
  struct Strides {
    int32_t outer, inner;
  };

  void *x, *residual, *weight, *out, *residual_out;
  int32_t width;
  uint32_t flags;
  float eps, inverse_width, multiplier, weight_offset;
  Strides x_strides, residual_strides, out_strides, residual_out_strides;
  int32_t outers, heads;

  void *fp8, *scales, *rstd;
  Strides fp8_strides, scales_strides, rstd_strides;
  int32_t scales_column;
  float static_scale, fp8_max;
};

// For an aligned job; row.h has the way back. Returns false if a stride is too large.
inline bool compact(const Job& j, CompactJob& result) {
  bool fits = true;
  auto narrow = [&](int64_t stride) {
    fits &= stride == static_cast<int32_t>(stride);
    return static_cast<int32_t>(stride);
  };
  auto strides = [&](const Operand& o) {
    return CompactJob::Strides{narrow(o.outer), narrow(o.inner)};
  };
  // clang-format off
  result = {j.x.data, j.residual.data, j.weight.data, j.out.data, j.residual_out.data,
            j.width, j.flags, j.eps, j.inverse_width, j.multiplier, j.weight_offset,
            strides(j.x), strides(j.residual), strides(j.out), strides(j.residual_out),
            j.rows / j.heads, j.heads,
            j.fp8.data, j.scales.data, j.rstd.data,
            strides(j.fp8), strides(j.scales), strides(j.rstd),
            narrow(j.scales.column), j.static_scale, j.fp8_max};
  // clang-format on
  return fits;
}

}  // namespace normfuse
