// The device's half of `prefetch=`.
#pragma once

#include "platform/device.h"
#include "prefetch/hint.h"

namespace normfuse {

// A CTA's lines lie together, so that its SM has few pages to look up.
NORMFUSE_DEVICE void fetch_share(const Hint& hint) {
  const int cta = gpu::block_z() * hint.plane + gpu::block_y() * hint.row + gpu::block_x();
  const int first = (cta - hint.first_cta) * hint.share;
  const int end = first < 0                         ? first
                  : first + hint.share < hint.lines ? first + hint.share
                                                    : hint.lines;
  NORMFUSE_ROLLED
  for (int line = first + gpu::thread(); line < end; line += gpu::threads()) {
    const uint32_t piece = uint32_t(line) / kPieceLines, within = uint32_t(line) % kPieceLines;
    gpu::prefetch_line(hint.start + piece * hint.pitch + within * kLineBytes);
  }
}

// All that a CTA with no row does. Until the kernel before has ended, the bus is not idle.
NORMFUSE_DEVICE void serve_hint(const Hint& hint) {
  gpu::release_dependents();
  gpu::wait_for_producers();
  fetch_share(hint);
}

}  // namespace normfuse
