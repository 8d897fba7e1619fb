// One vector from each rank, all in flight at once. kRanks is a power of two that covers the ranks.
#pragma once

#include "collective/push.h"
#include "collective/role.h"

namespace normfuse {

template <class T, int kRanks>
class Terms {
  using Channel = PushChannel<T>;

 public:
  // `own` is rank `own_rank`'s, if that is not -1. Any that is not polled is -0, and so changes no
  // sum.
  NORMFUSE_DEVICE Terms(int own_rank, const typename Channel::Message& own) {
    for_each([&](int rank) {
      messages_[rank] = rank == own_rank ? own : Channel::wrap(negative_zeros(T::kBytes));
    });
  }

  NORMFUSE_DEVICE void poll(uint32_t senders, Pair* const (&places)[kRanks]) {
    for_ranks<kRanks>(senders, [&](int rank) { messages_[rank] = Channel::load(places[rank]); });
  }

  NORMFUSE_DEVICE bool arrived() const {
    bool all = true;
    for_each([&](int rank) { all &= Channel::arrived(messages_[rank]); });
    return all;
  }

  NORMFUSE_DEVICE uint32_t missing() const {
    uint32_t ranks = 0;
    for_each([&](int rank) { ranks |= Channel::arrived(messages_[rank]) ? 0 : 1u << rank; });
    return ranks;
  }

  // In fp32, in rank order, and rounded once.
  NORMFUSE_DEVICE Packed sum() const {
    Floats total = unpack<T>(Channel::contents(messages_[0]));
    for_ranks<kRanks>(~1u,
                      [&](int rank) { total += unpack<T>(Channel::contents(messages_[rank])); });
    return pack<T>(total);
  }

 private:
  template <class Visit>
  NORMFUSE_DEVICE static void for_each(Visit visit) {
    for_ranks<kRanks>(~0u, visit);
  }

  typename Channel::Message messages_[kRanks];
};

}  // namespace normfuse
