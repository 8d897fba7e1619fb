// What a kernel is told of `prefetch=`: which cache lines to pull into the L2, and which CTAs do.
#pragma once

#include <stdint.h>

namespace normfuse {

constexpr int kLineBytes = 128;
constexpr int kPieceLines = 16;

struct Hint {
  const char* start;
  uint32_t pitch;      // in bytes, from one piece to the next
  int32_t lines;       // in all; 0 if there is nothing to fetch
  int32_t share;       // the lines of each CTA, from `first_cta` on
  int32_t first_cta;   // CTAs are counted along x, then y, then z
  int32_t row, plane;  // the grid's x, and its x times y
};

}  // namespace normfuse
