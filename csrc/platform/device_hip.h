// Device primitives for gfx942 and gfx950. They use clang's builtins alone, so the build needs
// neither HIP's headers nor its device libraries.
#pragma once

#define NORMFUSE_DEVICE __attribute__((device, always_inline)) inline
#define NORMFUSE_UNROLL _Pragma("unroll")
#define NORMFUSE_ROLLED _Pragma("unroll 1")
// The body reads its parameters where the runtime put them. Given the by-value argument, clang
// copies all of it to scratch memory as soon as one index into it is not a constant.
#define NORMFUSE_KERNEL(name, Parameters)                                               \
  NORMFUSE_DEVICE void name##_body(const Parameters& p);                                \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(64, kMaxThreads))) void \
  NORMFUSE_SYMBOL(name)(const Parameters) {                                             \
    name##_body(*(const Parameters*)__builtin_amdgcn_kernarg_segment_ptr());            \
  }                                                                                     \
  NORMFUSE_DEVICE void name##_body(const Parameters& p)

namespace normfuse::gpu {

constexpr int kLanes = 64;
constexpr bool kConvertsFp8 = true;
#if defined(__gfx942__)
constexpr bool kConvertsFp4 = false, kFnuz = true;
#else
constexpr bool kConvertsFp4 = true, kFnuz = false;
#endif

// Naming the address space gives global_ instructions, where a plain pointer gives flat_ ones.
template <class T>
NORMFUSE_DEVICE auto global(const void* at) {
  return (__attribute__((address_space(1))) T*)at;
}

using Lanes4 = uint32_t __attribute__((ext_vector_type(4)));

NORMFUSE_DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
NORMFUSE_DEVICE int threads() { return __builtin_amdgcn_workgroup_size_x(); }
NORMFUSE_DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
NORMFUSE_DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
NORMFUSE_DEVICE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }

template <class T>
NORMFUSE_DEVICE T& shared() {
  static __attribute__((shared)) T value;
  return value;
}

NORMFUSE_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

NORMFUSE_DEVICE bool warp_any(bool vote) { return __builtin_amdgcn_ballot_w64(vote) != 0; }

NORMFUSE_DEVICE bool sync_block_any(bool vote) {
  struct Ballots {
    bool of_wave[16];
  };
  Ballots& ballots = shared<Ballots>();
  ballots.of_wave[thread() / kLanes] = warp_any(vote);
  sync_block();
  bool any = false;
  for (int wave = 0; wave < threads() / kLanes; ++wave) any |= ballots.of_wave[wave];
  sync_block();
  return any;
}

NORMFUSE_DEVICE uint32_t shuffle(uint32_t v, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, v);
}

NORMFUSE_DEVICE uint32_t shuffle_xor(uint32_t v, int lanes) {
  return shuffle(v, (thread() % kLanes) ^ lanes);
}

NORMFUSE_DEVICE uint32_t warp_max(uint32_t v) {
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    const uint32_t other = shuffle_xor(v, lanes);
    v = other > v ? other : v;
  }
  return v;
}

NORMFUSE_DEVICE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
NORMFUSE_DEVICE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
NORMFUSE_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
NORMFUSE_DEVICE float divide(float a, float b) { return a / b; }
NORMFUSE_DEVICE float abs(float value) { return __builtin_fabsf(value); }
NORMFUSE_DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
NORMFUSE_DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }

// Unlike those two, it keeps a NaN.
NORMFUSE_DEVICE float larger_magnitude(float a, float b) {
  return as_bits(abs(a)) > as_bits(abs(b)) ? abs(a) : abs(b);
}

// The bare instruction, which is what Triton's rsqrt becomes.
NORMFUSE_DEVICE float rsqrt(float value) { return __builtin_amdgcn_rsqf(value); }

// What Triton's exp2 and division become.
NORMFUSE_DEVICE float exp2(float value) { return __builtin_exp2f(value); }
NORMFUSE_DEVICE float reciprocal(float value) { return 1.0f / value; }

template <class Half>
NORMFUSE_DEVICE uint32_t pack_halves(float low, float high) {
  // The barrier keeps a multiplication from fusing with the conversion, which would round once.
  asm("" : "+v"(low), "+v"(high));
  return __builtin_bit_cast(uint16_t, Half(low)) |
         uint32_t{__builtin_bit_cast(uint16_t, Half(high))} << 16;
}

NORMFUSE_DEVICE uint32_t pack_bf16(float low, float high) { return pack_halves<__bf16>(low, high); }
NORMFUSE_DEVICE uint32_t pack_fp16(float low, float high) {
  return pack_halves<_Float16>(low, high);
}
NORMFUSE_DEVICE float unpack_fp16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

// The instruction gives the fnuz formats on gfx942 and the OCP ones on gfx950. It does not
// saturate.
template <bool kE5m2>
NORMFUSE_DEVICE uint32_t pack_fp8(float low, float high, float largest) {
  auto clamp = [&](float v) { return v > largest ? largest : v < -largest ? -largest : v; };
  if constexpr (kE5m2) return __builtin_amdgcn_cvt_pk_bf8_f32(clamp(low), clamp(high), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamp(low), clamp(high), 0, false);
}

NORMFUSE_DEVICE uint32_t pack_fp4([[maybe_unused]] float low, [[maybe_unused]] float high) {
#if defined(__gfx942__)
  __builtin_unreachable();
#else
  auto clamp = [](float v) { return min(max(v, -6.0f), 6.0f); };
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, clamp(low), clamp(high), 1.0f, 0);
#endif
}

// Saturates, and gives 0 for NaN.
NORMFUSE_DEVICE uint32_t pack_int8(float a, float b, float c, float d) {
  auto byte = [](float v) {
    return v == v ? as_bits(min(max(v, -128), 127) + 0x1.8p23f) & 0xFF : 0;
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

NORMFUSE_DEVICE Quad load(const void* at) {
  const Lanes4 v = *global<Lanes4>(at);
  return {{v.x, v.y, v.z, v.w}};
}

NORMFUSE_DEVICE void prefetch(const void*) {}
NORMFUSE_DEVICE void prefetch_line(const void*) {}

NORMFUSE_DEVICE void store_if(bool wanted, void* at, Quad q) {
  if (wanted) *global<Lanes4>(at) = Lanes4{q.word[0], q.word[1], q.word[2], q.word[3]};
}

NORMFUSE_DEVICE void store_and_keep_if(bool wanted, void* at, Quad q) { store_if(wanted, at, q); }

template <class T>
NORMFUSE_DEVICE void materialize(T&) {}
template <class T>
NORMFUSE_DEVICE uint32_t materialize_shared(T*&) {
  return 0;
}
NORMFUSE_DEVICE void pin(uint32_t) {}

NORMFUSE_DEVICE Pair load_relaxed_system(const Pair* at) {
  auto words = global<uint64_t>(at);
  return {__scoped_atomic_load_n(words, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM),
          __scoped_atomic_load_n(words + 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM)};
}

NORMFUSE_DEVICE void store_relaxed_system(Pair* at, Pair v) {
  auto words = global<uint64_t>(at);
  __scoped_atomic_store_n(words, v.first, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
  __scoped_atomic_store_n(words + 1, v.second, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

NORMFUSE_DEVICE void store_relaxed_system(uint32_t* at, uint32_t v) {
  __scoped_atomic_store_n(global<uint32_t>(at), v, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

NORMFUSE_DEVICE uint32_t load_relaxed_system(const uint32_t* at) {
  return __scoped_atomic_load_n(global<uint32_t>(at), __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

NORMFUSE_DEVICE uint64_t load_acquire_system(const uint64_t* at) {
  return __scoped_atomic_load_n(global<uint64_t>(at), __ATOMIC_ACQUIRE, __MEMORY_SCOPE_SYSTEM);
}

NORMFUSE_DEVICE void store_release_system(uint64_t* at, uint64_t v) {
  __scoped_atomic_store_n(global<uint64_t>(at), v, __ATOMIC_RELEASE, __MEMORY_SCOPE_SYSTEM);
}

NORMFUSE_DEVICE uint64_t add_relaxed_device(uint64_t* at, uint64_t v) {
  return __scoped_atomic_fetch_add(global<uint64_t>(at), v, __ATOMIC_RELAXED,
                                   __MEMORY_SCOPE_DEVICE);
}

// The counter runs at 100 MHz.
NORMFUSE_DEVICE uint64_t nanoseconds() { return __builtin_amdgcn_s_memrealtime() * 10; }

}  // namespace normfuse::gpu

#include "platform/no_clusters.h"
