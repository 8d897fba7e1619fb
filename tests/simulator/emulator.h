// Device primitives for a CPU, so that the tests run the CUDA/HIP kernels' own source.
// A cluster's threads are fibers that yield wherever a GPU thread could be held up.
#pragma once

#include <sched.h>

#include <chrono>
#include <cmath>
#include <cstring>

#define NORMFUSE_DEVICE inline
#define NORMFUSE_UNROLL
#define NORMFUSE_ROLLED
#define NORMFUSE_KERNEL(name, Parameters)                \
  static void name(const Parameters& p);                 \
  extern "C" void NORMFUSE_SYMBOL(name)(const void* p) { \
    name(*static_cast<const Parameters*>(p));            \
  }                                                      \
  static void name(const Parameters& p)

namespace emulator {

struct Barrier {
  int arrived = 0, votes = 0, generation = 0;
  bool any = false;
};

struct Block {
  int x, y, z, rank;
  Barrier barrier, warp_barriers[16];
  uint32_t shuffled[512];
  alignas(16) char shared[2][4096];
};

struct Thread {
  int index, threads, cluster;
  Block *block, *blocks;
  Barrier* cluster_barrier;
};

Thread& self();
void yield();
void note_fetched(const void* line);
bool meet(Barrier& barrier, int count, bool vote = false);

}  // namespace emulator

namespace normfuse::gpu {

using emulator::self;

constexpr int kLanes = 32;
constexpr bool kConvertsFp8 = true, kConvertsFp4 = false, kFnuz = false;

inline int thread() { return self().index; }
inline int threads() { return self().threads; }
inline int block_x() { return self().block->x; }
inline int block_y() { return self().block->y; }
inline int block_z() { return self().block->z; }
inline int cluster_blocks() { return self().cluster; }
inline int cluster_rank() { return self().block->rank; }
inline int cluster_x() { return block_x() / cluster_blocks(); }

// A kernel has two shared objects at most: its ticket, and its cluster's.
template <class T>
T& shared() {
  static_assert(sizeof(T) <= 4096);
  return *reinterpret_cast<T*>(self().block->shared[sizeof(T) > 8]);
}

inline bool sync_block_any(bool vote) {
  return emulator::meet(self().block->barrier, threads(), vote);
}
inline void sync_block() { sync_block_any(false); }
inline bool warp_any(bool vote) {
  return emulator::meet(self().block->warp_barriers[thread() / kLanes], kLanes, vote);
}
inline void cluster_arrive() { ++self().cluster_barrier->arrived; }

inline void cluster_wait() {
  while (self().cluster_barrier->arrived < threads() * cluster_blocks()) emulator::yield();
}

inline uint32_t shuffle_xor(uint32_t value, int lanes) {
  emulator::Block& block = *self().block;
  block.shuffled[thread()] = value;
  emulator::meet(block.warp_barriers[thread() / kLanes], kLanes);
  value = block.shuffled[thread() ^ lanes];
  emulator::meet(block.warp_barriers[thread() / kLanes], kLanes);
  return value;
}

inline uint32_t shuffle(uint32_t value, int lane) {
  return shuffle_xor(value, (thread() % kLanes) ^ lane);
}

inline uint32_t warp_max(uint32_t v) {
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    const uint32_t other = shuffle_xor(v, lanes);
    v = other > v ? other : v;
  }
  return v;
}

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float fma(float a, float b, float c) { return std::fma(a, b, c); }
inline float divide(float a, float b) { return a / b; }
inline float rsqrt(float value) { return 1.0f / std::sqrt(value); }
inline float exp2(float value) { return static_cast<float>(std::exp2(double{value})); }
inline float reciprocal(float value) { return 1.0f / value; }

inline float abs(float value) { return std::fabs(value); }
inline float min(float a, float b) { return std::fmin(a, b); }
inline float max(float a, float b) { return std::fmax(a, b); }
inline float larger_magnitude(float a, float b) {
  return as_bits(abs(a)) > as_bits(abs(b)) ? abs(a) : abs(b);
}

// Rounds to nearest even in a small format, and saturates at `largest` if that is finite.
inline uint32_t narrow(float value, int exponent_bits, int fraction_bits,
                       float largest = INFINITY) {
  const int bits = exponent_bits + fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const uint32_t sign = uint32_t{std::signbit(value)} << bits,
                 infinity = ((1u << exponent_bits) - 1) << fraction_bits;
  if (std::isnan(value)) return (1u << bits) - 1;
  const double magnitude = std::fmin(std::fabs(value), largest);
  if (std::isinf(magnitude)) return sign | infinity;
  const int exponent = magnitude < std::ldexp(1.0, 1 - bias) ? 1 - bias : std::ilogb(magnitude);
  const uint32_t code = ((exponent + bias - 1) << fraction_bits) +
                        uint32_t(std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
  return sign | (std::isinf(largest) && code > infinity ? infinity : code);
}

inline uint32_t pack_bf16(float low, float high) {
  return narrow(low, 8, 7) | narrow(high, 8, 7) << 16;
}
inline uint32_t pack_fp16(float low, float high) {
  return narrow(low, 5, 10) | narrow(high, 5, 10) << 16;
}

inline float unpack_fp16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                                         : std::ldexp(float(fraction + (exponent ? 1024 : 0)),
                                                      (exponent ? exponent : 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

template <bool kE5m2>
uint32_t pack_fp8(float low, float high, float largest) {
  return narrow(low, 4 + kE5m2, 3 - kE5m2, largest) | narrow(high, 4 + kE5m2, 3 - kE5m2, largest)
                                                          << 8;
}

uint32_t pack_fp4(float, float);

inline uint32_t pack_int8(float a, float b, float c, float d) {
  auto byte = [](float v) {
    return v == v ? int(std::nearbyint(min(max(v, -128), 127))) & 255u : 0;
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

// A GPU faults on a misaligned vector access.
template <class T>
T* aligned(const void* at) {
  if (reinterpret_cast<uintptr_t>(at) % sizeof(T)) __builtin_trap();
  return static_cast<T*>(const_cast<void*>(at));
}

inline Quad load(const void* at) { return *aligned<Quad>(at); }
inline void prefetch(const void*) {}
inline void prefetch_span(const void*, int) {}
inline void prefetch_line(const void* at) { emulator::note_fetched(at); }
inline void pin(uint32_t bits) {
  if (bits >> 31) __builtin_trap();
}
template <class T>
void materialize(T&) {}
template <class T>
uint32_t materialize_shared(T*&) {
  return 0;
}

inline void store_if(bool wanted, void* at, Quad q) {
  if (wanted) *aligned<Quad>(at) = q;
}

inline void store_and_keep_if(bool wanted, void* at, Quad q) { store_if(wanted, at, q); }

inline Pair load_relaxed_system(const Pair* at) {
  emulator::yield();
  return {__atomic_load_n(&aligned<Pair>(at)->first, __ATOMIC_RELAXED),
          __atomic_load_n(&at->second, __ATOMIC_RELAXED)};
}

inline void store_relaxed_system(Pair* at, Pair v) {
  __atomic_store_n(&aligned<Pair>(at)->first, v.first, __ATOMIC_RELAXED);
  __atomic_store_n(&at->second, v.second, __ATOMIC_RELAXED);
}

inline uint32_t load_relaxed_system(const uint32_t* at) {
  return __atomic_load_n(at, __ATOMIC_RELAXED);
}

inline uint64_t load_acquire_system(const uint64_t* at) {
  emulator::yield();
  return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

inline void store_relaxed_system(uint32_t* at, uint32_t v) {
  __atomic_store_n(at, v, __ATOMIC_RELAXED);
}
inline void store_release_system(uint64_t* at, uint64_t v) {
  __atomic_store_n(at, v, __ATOMIC_RELEASE);
}
inline uint64_t add_relaxed_device(uint64_t* at, uint64_t v) {
  return __atomic_fetch_add(at, v, __ATOMIC_RELAXED);
}

// Only a thread that has waited long looks at the clock, so let another rank have the core.
inline uint64_t nanoseconds() {
  sched_yield();
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

inline void wait_for_producers() {}
inline void release_dependents() {}

struct Mbarrier {
  int32_t outstanding;
  uint16_t armed, phase;

  void count(int words) {
    if ((outstanding += words) == 0 && armed) armed = 0, phase ^= 1;
  }
};

template <class T>
T* in_block(int block, T* at) {
  return reinterpret_cast<T*>(self().blocks[block].shared[0] +
                              (reinterpret_cast<char*>(at) - self().block->shared[0]));
}

inline void mbarrier_init(uint64_t* barrier) { *reinterpret_cast<Mbarrier*>(barrier) = {}; }

inline void mbarrier_expect(uint64_t* barrier, int words) {
  reinterpret_cast<Mbarrier*>(barrier)->armed = 1;
  reinterpret_cast<Mbarrier*>(barrier)->count(words);
}

inline void store_async(uint64_t* barrier, int block, uint32_t* at, uint32_t word) {
  *in_block(block, at) = word;
  reinterpret_cast<Mbarrier*>(in_block(block, barrier))->count(-1);
}

inline void mbarrier_wait(uint64_t* barrier, int parity) {
  while (reinterpret_cast<volatile Mbarrier*>(barrier)->phase == parity) emulator::yield();
}

}  // namespace normfuse::gpu
