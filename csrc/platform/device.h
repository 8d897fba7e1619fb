// The primitives that device code may use. Each vendor's header defines the same set.
#pragma once

#include <stdint.h>

// A kernel's symbol ends in the dtype that it was compiled for: normfuse_push_Bf16.
#define NORMFUSE_JOIN(name, dtype) normfuse_##name##_##dtype
#define NORMFUSE_EXPAND(name, dtype) NORMFUSE_JOIN(name, dtype)
#define NORMFUSE_SYMBOL(name) NORMFUSE_EXPAND(name, NORMFUSE_DTYPE)

namespace normfuse {

// Two 64-bit words, moved by one access where the hardware can. Each word is atomic by itself.
struct alignas(16) Pair {
  uint64_t first, second;
};

struct alignas(16) Quad {
  uint32_t word[4];
};

}  // namespace normfuse

#if defined(NORMFUSE_DEVICE_HEADER)  // the tests run the kernels on a CPU this way
#include NORMFUSE_DEVICE_HEADER
#elif defined(__HIP__)
#include "platform/device_hip.h"
#else
#include "platform/device_cuda.h"
#endif

namespace normfuse {

// For gpu::pin: these depend on all of the address.
NORMFUSE_DEVICE uint32_t bits_of(const void* address) {
  const auto bits = reinterpret_cast<uint64_t>(address);
  return uint32_t(bits) & uint32_t(bits >> 32);
}

template <class T>
NORMFUSE_DEVICE uint32_t materialized(T*& address) {
  gpu::materialize(address);
  return bits_of(address);
}

}  // namespace normfuse
