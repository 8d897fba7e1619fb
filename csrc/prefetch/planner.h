// The host's half of `prefetch=`: whether to fetch, how much, and on which CTAs.
// docs/architecture.md gives the reasons for its numbers.
#pragma once

#include "launch/arguments.h"
#include "launch/gpu.h"
#include "prefetch/hint.h"

namespace normfuse {

class Prefetch {
 public:
  Prefetch() = default;
  explicit Prefetch(const Arguments& arguments);

  // Is it worth fetching beside a call on such rows?
  bool helps(const Gpu& gpu, int64_t rows, int64_t width) const;

  // Grows that dimension of the grid, 1 or 2, to give the hint CTAs of its own. It returns an empty
  // hint, and changes nothing, if the grid would then have more than `most_ctas`.
  Hint on_more_ctas(Launch& launch, int dimension, int most_ctas) const;

  // The grid's own CTAs share the work.
  Hint on_own_ctas(const Launch& launch) const;

  // Together they ask for lines about as fast as the memory gives them. More would only put the
  // call's own loads at the back of a queue.
  static constexpr int kCtas = 20;

 private:
  Hint plan(const Launch& launch, int first_cta, int ctas) const;

  Tensor tensor_;
};

}  // namespace normfuse
