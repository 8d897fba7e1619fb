// The FP8 end of the epilogue: the twin of python/normfuse/kernels/quantize.py.
#pragma once

#include "epilogue/cluster.h"
#include "epilogue/vector.h"

namespace normfuse {

NORMFUSE_DEVICE uint32_t amax_bits(const Floats& y) {
  uint32_t magnitudes[kVector];
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; ++i) magnitudes[i] = gpu::as_bits(y.at[i]) & 0x7FFFFFFF;
  return tree<kVector>(magnitudes, Larger{});
}

NORMFUSE_DEVICE float scale_for(const Job& job, uint32_t amax) {
  float scale =
      gpu::divide(gpu::as_float(Larger{}(amax, gpu::as_bits(kSmallestAmax))), job.largest);
  if (scale < job.least_scale) scale = job.least_scale;
  if (!(job.flags & kPowerOfTwo) || scale != scale) return scale;
  return gpu::as_float((gpu::as_bits(scale) + 0x007FFFFF) & 0x7F800000);
}

// The scale of the block that this vector lies in. Every lane of the warp must call it.
NORMFUSE_DEVICE float block_scale(const Job& job, const Floats& y) {
  uint32_t amax[1] = {amax_bits(y)};
  tree_over_lanes<kScaleBlock / kVector>(amax, Larger{});
  return scale_for(job, amax[0]);
}

template <bool kE5m2>
NORMFUSE_DEVICE Packed quantize_as(const Floats& y, float inverse, float largest) {
  Packed bytes = {};
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; i += 2) {
    bytes.word(i / 4) |= gpu::pack_fp8<kE5m2>(y.at[i] * inverse, y.at[i + 1] * inverse, largest)
                         << (i % 4 * 8);
  }
  return bytes;
}

NORMFUSE_DEVICE Packed quantize(const Job& job, const Floats& y, float inverse, bool e5m2) {
  return e5m2 ? quantize_as<true>(y, inverse, job.largest)
              : quantize_as<false>(y, inverse, job.largest);
}

}  // namespace normfuse
