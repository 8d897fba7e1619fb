// The embedded kernel images. The build generates these tables from python/normfuse/catalog.py.
#pragma once

#include "launch/tensor.h"

namespace normfuse {

enum class Family : uint8_t { kForward, kDual, kBackward, kWeightGradient };

struct Variant {
  const char* name;
  Family family;
  Dtype dtype, residual;  // kOther for no residual
  bool quantize, any_weight, loops, aligned;
  int rows, columns, threads, programs_per_sm;
};

struct Image {
  const unsigned char* bytes;  // null if the architecture has no such image
  uint32_t size, shared_bytes;
  uint64_t checksum;
  int cuda_major;  // of the nvcc that made it, or 0
};

// The images compiled from CUDA or HIP: one for each of these and each dtype.
enum class NativeModule : uint8_t { kFewRows, kCollectives };
constexpr int kNativeImages = 2 * 3;

struct Architecture {
  const char* name;
  const Image* images;  // one for each variant, and then the native ones
};

extern const Variant kVariants[];  // best first
extern const int kVariantCount;
extern const Architecture kArchitectures[];
extern const int kArchitectureCount;
extern const char kVersion[];
extern const char kSourceDigest[];

}  // namespace normfuse
