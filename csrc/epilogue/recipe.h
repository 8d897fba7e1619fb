// What a native kernel fixes at compile time. python/normfuse/spec/natives.py lists each kernel's.
#pragma once

#include "epilogue/cluster.h"
#include "epilogue/vector.h"
#include "spec/expand.h"

namespace normfuse {

// Flags in kAlways are taken as set, and flags in neither mask as clear, so a specialised kernel
// is the general one's source with its branches folded away.
template <class Element, class Cluster_, Flags kAlways, Flags kMaybe, bool kLoops_, Fit kFit_>
struct Recipe {
  using T = Element;
  using Cluster = Cluster_;
  static constexpr int kVectors = Cluster::kVectors;
  static constexpr Fit kFit = kFit_;
  static constexpr bool kLoops = kLoops_;
  // Cluster::open must know whether a row can need more than its one sum of squares.
  static constexpr bool kReducesAgain = kLoops || ((kAlways | kMaybe) & kReducingFlags);

  NORMFUSE_DEVICE static constexpr bool always_has(Flags flag) { return kAlways & flag; }
  NORMFUSE_DEVICE static constexpr bool may_have(Flags flag) { return (kAlways | kMaybe) & flag; }

  NORMFUSE_DEVICE static bool has(const Job& job, Flags flag) {
    return (kAlways & flag) || (kMaybe & flag & all_flags(job));
  }

  // Never true, as no width is negative. A fusion's fields lie in cache lines of their own, and a
  // kernel that tests this takes those misses while the kernel before it is still running.
  NORMFUSE_DEVICE static bool touches_fields(const Job& job, const void* another) {
    if (!(kAlways & (kHasPostWeight | kHasCosSin | kHasExpertIndex))) return false;
    auto bits = [](const void* field) { return uint32_t(reinterpret_cast<uint64_t>(field)); };
    uint32_t all = job.width & bits(another);
    if (kAlways & kHasPostWeight) all &= bits(job.post_weight.data) & gpu::as_bits(job.post_eps);
    if (kAlways & kHasCosSin) all &= bits(job.cos_sin.data) & job.table_rows;
    if (kAlways & kHasExpertIndex) all &= job.top_k & gpu::as_bits(job.expert_factor);
    return all >> 31;
  }
};

}  // namespace normfuse
