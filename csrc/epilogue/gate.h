// The gate's activation. python/normfuse/kernels/gate.py is its twin.
#pragma once

#include "epilogue/vector.h"

namespace normfuse {

// sigmoid(z), or SiLU: z * sigmoid(z).
NORMFUSE_DEVICE Floats activation(Floats z, bool sigmoid) {
  NORMFUSE_UNROLL
  for (int i = 0; i < kVector; ++i) {
    const float logistic = gpu::reciprocal(1.0f + gpu::exp2(z.at[i] * -kLog2E));
    z.at[i] = (sigmoid ? 1.0f : z.at[i]) * logistic;
  }
  return z;
}

}  // namespace normfuse
