// The all-reduce for few rows, with one cluster to a row. It is Route::kToAll on the push channel,
// and ranks may mix the two, but here all that can be worked out beforehand is.
#pragma once

#include "collective/push.h"
#include "epilogue/epilogue.h"

namespace normfuse {

// kSenders is the least power of two that covers the ranks. All their loads are in flight at once.
template <class R, int kSenders>
NORMFUSE_DEVICE void one_shot_all_reduce(const OneShotPlan& plan) {
  using T = typename R::T;
  static_assert(R::kVectors == 1);
  const Group& group = plan.group;
  const Job job = expand(plan.job);
  if (R::touches_fields(job, group.workspace[kSenders - 1])) return;
  auto is_rank = [&](int rank) { return rank < kSenders / 2 || rank < group.ranks; };
  // A rank keeps its own term in registers, where there are enough of them.
  auto travels = [&](int rank) { return is_rank(rank) && (kSenders > 4 || rank != group.rank); };

  typename R::Cluster cluster;
  const int row = cluster.index(), column = cluster.column(0, 0), row_vectors = job.width / kVector;
  const bool live = column < job.width;
  // A thread past the row's end polls its last vector, so that the loop below needs no branch.
  const int vector = row * row_vectors + (live ? column / kVector : row_vectors - 1);
  Source<R> source(job, 0, row, job.width);
  if (R::always_has(kHasExpertIndex)) source.materialize();
  Epilogue<R> epilogue(job, cluster, 0, row);
  cluster.open(R::kReducesAgain);
  Handshake handshake(group, gpu::block_x());
  const PushChannel<T> channel(handshake, job.rows * row_vectors);
  const int lane = gpu::thread() % gpu::kLanes, peer = lane < group.ranks ? lane : group.rank;
  // Rows of experts need the registers, so there it keeps one address and steps to the others.
  constexpr bool kMaySum = R::may_have(kHasExpertIndex);
  char* targets[kSenders];
  NORMFUSE_UNROLL
  for (int rank = 0; rank < (kMaySum ? 1 : kSenders); ++rank) {
    targets[rank] = channel.target(rank, vector);
    gpu::materialize(targets[rank]);
  }

  gpu::wait_for_producers();
  const auto choice = source.choose();
  auto fill = [&](int, Packed(&sum)[1]) {
    // The experts' rows wait for their indices, and this load has that long too.
    Pair state = kMaySum ? handshake.read_state() : Pair{};
    auto begin = [&] {
      if (!kMaySum) state = handshake.read_state();
      cluster.await_open();
      handshake.begin(state);
    };
    // With more senders, doing it while the experts' rows are in flight would spill registers.
    constexpr bool kBeginsFirst = kMaySum && kSenders > 4;
    if (kBeginsFirst) begin();
    const Packed own = source.read(column, choice, [&] {
      if (!kBeginsFirst) begin();
    });
    NORMFUSE_UNROLL
    for (int rank = 0; rank < kSenders; ++rank) {
      if (kMaySum) targets[rank] = targets[0] + (group.workspace[rank] - group.workspace[0]);
      if (travels(rank) && live && !handshake.failed) channel.put_at(targets[rank], own);
    }

    if (job.flags & kReleaseOnceSent) gpu::release_dependents();

    typename PushChannel<T>::Message messages[kSenders];
    NORMFUSE_UNROLL
    for (int rank = 0; rank < kSenders; ++rank) messages[rank] = channel.wrap(own);
    SpinTimer timer;
    uint32_t missing;
    do {
      const Pair header = handshake.read_header(peer);
      NORMFUSE_UNROLL
      for (int rank = 0; rank < kSenders; ++rank) {
        if (kSenders > 4 || travels(rank))
          messages[rank] = channel.fetch(is_rank(rank) ? rank : 0, vector);
      }
      // Waiting on a header, which is sent first, spares the memory from polls of whole rows.
      handshake.hear_from(peer, header, timer);
      handshake.failed = gpu::warp_any(handshake.failed);
      missing = 0;
      NORMFUSE_UNROLL
      for (int rank = 0; rank < kSenders; ++rank)
        missing |= channel.arrived(messages[rank]) ? 0 : 1u << rank;
    } while (gpu::warp_any(missing && !handshake.failed && handshake.keep_waiting(timer, missing)));

    Floats total = unpack<T>(channel.contents(messages[0]));
    NORMFUSE_UNROLL
    for (int rank = 1; rank < kSenders; ++rank) {
      if (is_rank(rank)) total += unpack<T>(channel.contents(messages[rank]));
    }
    sum[0] = handshake.failed ? filled(kNanInEveryDtype) : live ? pack<T>(total) : Packed{};
  };
  epilogue.run(fill, [](int, const Packed&) {}, !(job.flags & kHoldDependents));
  if (R::has(job, kPassThrough)) gpu::sync_block();  // else the sum of squares has been a barrier
  handshake.end();
}

}  // namespace normfuse
