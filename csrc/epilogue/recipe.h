// What a native kernel fixes at compile time. python/normfuse/spec/natives.py lists each kernel's.
#pragma once

#include "epilogue/cluster.h"
#include "epilogue/vector.h"
#include "spec/expand.h"

namespace normfuse {

// Flags in kAlways are taken as set, and flags in neither mask as clear, so a specialised kernel
// is the general one's source with its branches folded away.
template <class Element, class Cluster_, Flags kAlways, Flags kMaybe, bool kLoops_, Fit kFit_,
          bool kDefersWeight_>
struct Recipe {
  using T = Element;
  using Cluster = Cluster_;
  static constexpr int kVectors = Cluster::kVectors;
  static constexpr Fit kFit = kFit_;
  static constexpr bool kLoops = kLoops_;
  static constexpr bool kDefersWeight = kDefersWeight_;
  // Cluster::open must know whether a row can need more than its one sum of squares.
  static constexpr bool kReducesAgain = kLoops || ((kAlways | kMaybe) & kReducingFlags);

  NORMFUSE_DEVICE static constexpr bool always_has(Flags flag) { return kAlways & flag; }
  NORMFUSE_DEVICE static constexpr bool may_have(Flags flag) { return (kAlways | kMaybe) & flag; }

  NORMFUSE_DEVICE static bool has(const Job& job, Flags flag) {
    return (kAlways & flag) || (kMaybe & flag & all_flags(job));
  }

  static constexpr bool kHasAnyFormat =
      (kAlways & kHasQuantized) && ((kAlways | kMaybe) & kAnyFormatFlags);
  static constexpr bool kHasFarFields =
      kHasAnyFormat || (kAlways & (kHasPostWeight | kHasCosSin | kHasExpertIndex));

  // Bits for gpu::pin. A fusion's or a format's fields lie in cache lines of their own, and a
  // kernel that pins these takes those misses while the kernel before it is still running.
  NORMFUSE_DEVICE static uint32_t touch_fields(const Job& job) {
    uint32_t all = ~0u;
    if (kAlways & kHasPostWeight) all &= bits_of(job.post_weight.data) & gpu::as_bits(job.post_eps);
    if (kAlways & kHasCosSin) all &= bits_of(job.cos_sin.data) & job.table_rows;
    if (kAlways & kHasExpertIndex) all &= job.top_k & gpu::as_bits(job.expert_factor);
    if (kHasAnyFormat) {
      all &= bits_of(job.quantized.data) & gpu::as_bits(job.largest) & job.high_flags;
      all &= uint32_t(job.all_rows) & job.row_scales & bits_of(job.global_scale.data);
    }
    return all;
  }
};

}  // namespace normfuse
