// The generated tables of kernels, rules and targets. python/normfuse/spec explains their columns.
#pragma once

#include <string>

#include "launch/tensor.h"
#include "spec/kernels.h"

namespace normfuse {

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

enum class Family : uint8_t { kForward, kDual, kBackward, kWeightGradient };

// A Triton kernel.
struct Variant {
  const char* name;
  Family family;
  Dtype dtype, residual;  // kOther for no residual
  uint32_t stages;        // the set of optional ones that it has
  bool any_weight, any_format, loops, aligned;
  int rows, columns, threads, programs_per_sm;
};

// What a call needs of one.
struct Needs {
  Family family;
  Dtype dtype, residual;
  int64_t width;
  bool aligned, fp32_weight = false;
  uint32_t stages = 0;
  bool any_format = false;
};

const Variant& choose_variant(const Needs& needs);

enum class Entry : uint8_t { kNorm, kDual, kPush, kPull, kDirectSum, kStreamingSum, kDirectGather };

// A CUDA or HIP kernel.
struct NativeKernel {
  const char* name;
  Entry entry;
  int module, local_recipe;
  Flags always, maybe, fixed_release;
  uint32_t releases, dtypes;  // sets
  int vectors, terms, lanes, threads, heads, senders;
  bool takes_one_cta, takes_many_ctas, aligned, exact, flat, loops, linear, takes_hint, persistent;

  bool serves(Flags flags) const { return (flags & ~kSchedulingFlags & ~maybe) == always; }

  // Can these warps, over all the CTAs of a cluster, finish a row?
  bool holds(int width, int warps, int warp_lanes) const {
    return loops || (warps * vectors <= terms && width <= warps * vectors * warp_lanes * kVector);
  }
};

struct Release {
  const char* name;
  Flags flags;
};

struct Choice {
  const NativeKernel* kernel;  // null for Triton
  int cluster, release;
};

struct RowsPerSm {
  int64_t rows, sms;
};

struct Rule {
  int least_width, most_width;
  RowsPerSm above, most;
  int most_rows;
  Choice choice;
};

struct Target {
  const char* name;
  int capability;  // 0 for AMD
  bool fnuz, clusters, pdl, prefetches;
  const Rule* rules[kLocalRecipeCount];  // each list ends with a rule that gives any call to Triton
};

// An NVIDIA GPU with no row gets the last one before it. Any other gets a row that can do nothing.
const Target& target_of(const std::string& architecture);

extern const Variant kVariants[kVariantCount];  // best first
extern const NativeKernel kNativeKernels[kNativeKernelCount];
extern const Release kReleases[kReleaseCount];
extern const Target kTargets[kTargetCount];
extern const char* const kSymbolSuffixes[kFloatCount];

}  // namespace normfuse
