// Which rank sums, or sends, each piece of a tensor.
#pragma once

#include "platform/device.h"

namespace normfuse {

NORMFUSE_DEVICE int owner_of_row(const int32_t* first_row, int row) {
  int rank = 0;
  while (row >= first_row[rank + 1]) ++rank;
  return rank;
}

// On Route::kSpread, the ranks own segments in turn: each is one vector for every lane of a warp.
struct Segment {
  NORMFUSE_DEVICE Segment(uint32_t vector, uint32_t ranks)
      : owner(vector / gpu::kLanes % ranks),
        index(vector / gpu::kLanes / ranks * gpu::kLanes + vector % gpu::kLanes) {}

  int owner;
  uint32_t index;  // of the vector, among its owner's
};

}  // namespace normfuse
