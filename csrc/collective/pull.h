// The channel for many rows. A sender stages rows in its own workspace and raises a signal on each
// peer, which then reads them: no wasted bytes, at the price of a fence and a round trip.
#pragma once

#include "collective/handshake.h"
#include "epilogue/vector.h"

namespace normfuse {

template <class T>
class PullChannel {
  static constexpr int kQuads = T::kBytes / 2;  // to a vector

 public:
  static constexpr bool kPolls = false;
  static constexpr int kMessageWords = 4 * kQuads;
  using Message = Packed;

  using Place = int64_t;  // the vector, among the whole tensor's

  NORMFUSE_DEVICE PullChannel(Handshake& handshake, const InboxLayout&) : handshake_(handshake) {}

  NORMFUSE_DEVICE static Place term(int64_t vector, uint32_t /*index*/) { return vector; }
  NORMFUSE_DEVICE static Place result(int64_t vector) { return vector; }

  // One staged copy serves every receiver. A two-shot owner's result replaces its own
  // contribution, which no other rank reads.
  NORMFUSE_DEVICE void put(int, int, int64_t vector, const Packed& data) const {
    NORMFUSE_UNROLL
    for (int i = 0; i < kQuads; ++i)
      gpu::store_if(true, place(handshake_.group.rank, vector) + i, data.quad[i]);
  }

  NORMFUSE_DEVICE Message fetch(int sender, int64_t vector) const {
    Packed data = {};
    NORMFUSE_UNROLL
    for (int i = 0; i < kQuads; ++i) data.quad[i] = gpu::load(place(sender, vector) + i);
    return data;
  }

  NORMFUSE_DEVICE static bool arrived(const Message&) { return true; }
  NORMFUSE_DEVICE static bool is_whole(const Message&) { return true; }
  NORMFUSE_DEVICE static Packed contents(const Message& message) { return message; }
  NORMFUSE_DEVICE static Packed await(int, Place, const Message& message) { return message; }
  NORMFUSE_DEVICE static void empty(int, Place) {}

 private:
  NORMFUSE_DEVICE Quad* place(int rank, int64_t vector) const {
    return reinterpret_cast<Quad*>(handshake_.staging(rank)) + vector * kQuads;
  }

  Handshake& handshake_;
};

}  // namespace normfuse
