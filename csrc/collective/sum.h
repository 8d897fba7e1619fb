// The sum over ranks, for kernels that do not know at compile time how many there are.
#pragma once

#include "collective/handshake.h"
#include "epilogue/vector.h"

namespace normfuse {

// For each live place, the ranks' vectors summed in fp32 in rank order and rounded once.
template <class T, int kCount, class Channel>
NORMFUSE_DEVICE void sum_over_ranks(Channel& channel, Handshake& handshake,
                                    const typename Channel::Place (&places)[kCount],
                                    const bool (&live)[kCount], Packed (&result)[kCount]) {
  using Message = typename Channel::Message;
  // Senders whose loads are in flight together, within a budget of registers.
  constexpr int kBatch = 32 / (kCount * Channel::kMessageWords);
  const int ranks = handshake.group.ranks;

  Floats total[kCount];
  NORMFUSE_UNROLL
  for (int v = 0; v < kCount; ++v) total[v] = unpack<Fp32>(negative_zeros(4));
  NORMFUSE_ROLLED
  for (int first = 0; first < ranks && !handshake.failed; first += kBatch) {
    Message messages[kBatch][kCount];
    auto for_each = [&](auto visit) {
      NORMFUSE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        NORMFUSE_UNROLL
        for (int v = 0; v < kCount; ++v) {
          if (first + i < ranks && live[v]) visit(first + i, v, messages[i][v]);
        }
      }
    };
    SpinTimer timer;
    uint32_t missing;
    do {
      missing = 0;
      for_each([&](int sender, int v, Message& m) { m = channel.fetch(sender, places[v]); });
      for_each(
          [&](int sender, int, Message& m) { missing |= channel.arrived(m) ? 0 : 1u << sender; });
    } while (missing && handshake.keep_waiting(timer, missing));
    for_each([&](int, int v, Message& m) { total[v] += unpack<T>(channel.contents(m)); });
  }
  NORMFUSE_UNROLL
  for (int v = 0; v < kCount; ++v)
    result[v] = handshake.failed ? filled(kNanInEveryDtype)
                : live[v]        ? pack<T>(total[v])
                                 : Packed{};
}

}  // namespace normfuse
