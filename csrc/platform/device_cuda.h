// Device primitives for NVIDIA GPUs.
#pragma once

#define NORMFUSE_DEVICE __device__ __forceinline__
#define NORMFUSE_UNROLL _Pragma("unroll")
#define NORMFUSE_ROLLED _Pragma("unroll 1")
// Asking for one block per SM stops ptxas from delaying loads to save registers.
#define NORMFUSE_KERNEL(name, Parameters)                      \
  extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) \
      NORMFUSE_SYMBOL(name)(const __grid_constant__ Parameters p)

namespace normfuse::gpu {

constexpr int kLanes = 32;
constexpr bool kConvertsFp8 = __CUDA_ARCH__ >= 890, kConvertsFp4 = __CUDA_ARCH__ >= 1000;
constexpr bool kFnuz = false;

// Knowing the sign makes a division by the warp's size one shift.
NORMFUSE_DEVICE int not_negative(int value) {
  __builtin_assume(value >= 0);
  return value;
}

NORMFUSE_DEVICE int thread() { return not_negative(threadIdx.x); }
NORMFUSE_DEVICE int threads() { return not_negative(blockDim.x); }
NORMFUSE_DEVICE int block_x() { return blockIdx.x; }
NORMFUSE_DEVICE int block_y() { return blockIdx.y; }
NORMFUSE_DEVICE int block_z() { return blockIdx.z; }

template <class T>
NORMFUSE_DEVICE T& shared() {
  __shared__ T value;
  return value;
}

NORMFUSE_DEVICE void sync_block() { __syncthreads(); }
NORMFUSE_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
NORMFUSE_DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }
NORMFUSE_DEVICE uint32_t shuffle(uint32_t v, int lane) { return __shfl_sync(~0u, v, lane); }
NORMFUSE_DEVICE uint32_t shuffle_xor(uint32_t v, int lanes) {
  return __shfl_xor_sync(~0u, v, lanes);
}

NORMFUSE_DEVICE uint32_t warp_max(uint32_t v) { return __reduce_max_sync(~0u, v); }

NORMFUSE_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
NORMFUSE_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
NORMFUSE_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
NORMFUSE_DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
NORMFUSE_DEVICE float abs(float value) { return fabsf(value); }
NORMFUSE_DEVICE float min(float a, float b) { return fminf(a, b); }
NORMFUSE_DEVICE float max(float a, float b) { return fmaxf(a, b); }

// Unlike those two, it keeps a NaN.
NORMFUSE_DEVICE float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(abs(a)), "f"(abs(b)));
  return a;
}

// The instruction that Triton's rsqrt becomes.
NORMFUSE_DEVICE float rsqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// The Triton kernels name these same two instructions.
NORMFUSE_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

NORMFUSE_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

NORMFUSE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

NORMFUSE_DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

NORMFUSE_DEVICE float unpack_fp16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Saturates, and keeps NaN.
template <bool kE5m2>
NORMFUSE_DEVICE uint32_t pack_fp8(float low, float high, float /*largest*/) {
  uint16_t bytes = 0;
  if constexpr (kE5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  }
  return bytes;
}

NORMFUSE_DEVICE uint32_t pack_fp4(float low, float high) {
  uint32_t byte;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
      : "=r"(byte)
      : "f"(high), "f"(low));
  return byte;
}

// Saturates, and gives 0 for NaN.
NORMFUSE_DEVICE uint32_t pack_int8(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;\n"
      "cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(word)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
        "r"(__float2int_rn(d)));
  return word;
}

// Being volatile, it stays on its side of wait_for_producers.
NORMFUSE_DEVICE Quad load(const void* at) {
  Quad q;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(q.word[0]), "=r"(q.word[1]), "=r"(q.word[2]), "=r"(q.word[3])
               : "l"(at)
               : "memory");
  return q;
}

NORMFUSE_DEVICE void prefetch(const void* at) {
  asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(at));
}

NORMFUSE_DEVICE void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// Never true: ends the thread if `bits` is negative as a number. ptxas must then work out all that
// went into it by here, which it would otherwise put off until the first use.
NORMFUSE_DEVICE void pin(uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, 0; @p exit; }" ::"r"(bits) : "memory");
}

// A predicate, where the compiler would branch and move the work for the store behind the branch.
NORMFUSE_DEVICE void store_if(bool wanted, void* at, Quad q) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          at),
      "r"(q.word[0]), "r"(q.word[1]), "r"(q.word[2]), "r"(q.word[3]), "r"(uint32_t{wanted})
      : "memory");
}

// The same, and the L2 then keeps the line through a GEMM, which streams more than it can hold.
NORMFUSE_DEVICE void store_and_keep_if(bool wanted, void* at, Quad q) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 policy; setp.ne.u32 p, %5, 0;\n"
      "createpolicy.fractional.L2::evict_last.b64 policy, 1.0;\n"
      "@p st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, policy; }" ::"l"(at),
      "r"(q.word[0]), "r"(q.word[1]), "r"(q.word[2]), "r"(q.word[3]), "r"(uint32_t{wanted})
      : "memory");
}

// Has the compiler work out a value here, not where it is first used.
NORMFUSE_DEVICE void materialize(float& value) { asm volatile("" : "+f"(value)); }
template <class T>
NORMFUSE_DEVICE void materialize(T*& address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

// The same in shared memory, where an address is read from a slow special register.
template <class T>
NORMFUSE_DEVICE uint32_t materialize_shared(T*& at) {
  uint32_t address = __cvta_generic_to_shared(at);
  asm volatile("" : "+r"(address));
  at = static_cast<T*>(__cvta_shared_to_generic(address));
  return address;
}

NORMFUSE_DEVICE Pair load_relaxed_system(const Pair* at) {
  Pair v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.first), "=l"(v.second)
               : "l"(at)
               : "memory");
  return v;
}

NORMFUSE_DEVICE void store_relaxed_system(Pair* at, Pair v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(v.first), "l"(v.second)
               : "memory");
}

NORMFUSE_DEVICE void store_relaxed_system(uint32_t* at, uint32_t v) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(v) : "memory");
}

NORMFUSE_DEVICE uint32_t load_relaxed_system(const uint32_t* at) {
  uint32_t v;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(at) : "memory");
  return v;
}

NORMFUSE_DEVICE uint64_t load_acquire_system(const uint64_t* at) {
  uint64_t v;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(at) : "memory");
  return v;
}

NORMFUSE_DEVICE void store_release_system(uint64_t* at, uint64_t v) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(v) : "memory");
}

// Only this GPU's kernels touch the words that this counts in.
NORMFUSE_DEVICE uint64_t add_relaxed_device(uint64_t* at, uint64_t v) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(at), v);
}

NORMFUSE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

#if __CUDA_ARCH__ >= 900

NORMFUSE_DEVICE void wait_for_producers() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
NORMFUSE_DEVICE void release_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// One thread asks for them all. Both are multiples of 16.
NORMFUSE_DEVICE void prefetch_span(const void* at, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
}

NORMFUSE_DEVICE int cluster_blocks() { return __clusterSizeInBlocks(); }
NORMFUSE_DEVICE int cluster_rank() { return __clusterRelativeBlockRank(); }
NORMFUSE_DEVICE int cluster_x() { return __clusterIdx().x; }

NORMFUSE_DEVICE uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }

NORMFUSE_DEVICE uint32_t in_block(int block, const void* at) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(at)), "r"(block));
  return address;
}

// An mbarrier in shared memory counts the words that the cluster's blocks post to this block.
NORMFUSE_DEVICE void mbarrier_init(uint64_t* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

NORMFUSE_DEVICE void mbarrier_expect(uint64_t* barrier, int words) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(4 * words)
      : "memory");
}

NORMFUSE_DEVICE void store_async(uint64_t* barrier, int block, uint32_t* at, uint32_t word) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          in_block(block, at)),
      "r"(word), "r"(in_block(block, barrier))
      : "memory");
}

// Needs no timeout: a cluster's blocks run together, and every path through a kernel posts.
NORMFUSE_DEVICE void mbarrier_wait(uint64_t* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

NORMFUSE_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
NORMFUSE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

#endif

}  // namespace normfuse::gpu

#if __CUDA_ARCH__ < 900
#include "platform/no_clusters.h"
#endif
