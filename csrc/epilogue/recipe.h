// What a native kernel fixes at compile time. python/normfuse/spec/kernels.py lists each kernel's.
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
};

}  // namespace normfuse
