// The all-gather for few rows, with one cluster to each part of a row and no loop. It is a
// Router's Route::kGather on the push channel, and ranks may mix the two.
#pragma once

#include "collective/push.h"
#include "collective/role.h"
#include "epilogue/epilogue.h"
#include "prefetch/fetch.h"

namespace normfuse {

template <class R, int kRanks>
NORMFUSE_DEVICE void direct_gather(const GatherPlan& plan) {
  using T = typename R::T;
  static_assert(R::kVectors == 1);
  if (gpu::block_y() > 0) return serve_hint(plan.hint);
  const Group& group = plan.group;
  Handshake handshake(group, gpu::block_z() * plan.row_ctas + gpu::block_x());
  const GatherPart& part = plan.parts[gpu::block_z()];
  const Job job = expand(part.job);

  typename R::Cluster cluster;
  const int row = cluster.index(), column = cluster.column(0, 0);
  const int owner = owner_of_row(plan.first_row, row);
  const bool sends = column < part.columns && owner == group.rank;
  const bool receives = column < part.columns && owner != group.rank;
  const uint32_t receivers = sends ? (1u << group.ranks) - 1 - (1u << group.rank) : 0;
  Row<R::kFit> x(job.x, 0, row - plan.first_row[owner], part.columns, T::kBytes);
  Row<R::kFit> copy(part.copy, 0, row, part.copy.data ? part.columns : 0, T::kBytes);
  Epilogue<R> epilogue(job, cluster, 0, row);
  PushChannel<T> channel(handshake, plan.inbox);
  const auto place = channel.result(row * plan.row_vectors + part.first_vector + column / kVector);
  gpu::pin(x.materialize(column) & copy.materialize(column) & epilogue.materialize() &
           handshake.touch_fields<kRanks>() & receivers & place.first & plan.inbox.escapes &
           plan.hint.lines);
  cluster.open(R::kReducesAgain);

  gpu::wait_for_producers();
  auto fill = [&](int, Packed(&vectors)[1]) {
    const Pair state = handshake.read_state();
    Packed& data = vectors[0] = x.load_if(sends, column);
    handshake.learn_number();
    if (job.flags & kReleaseOnceNumbered) gpu::release_dependents();
    auto headers = handshake.headers();
    Pair *targets[kRanks], *awaited = channel.at(group.rank, owner, place);
    uint32_t bits = job.width & materialized(headers.outgoing) & materialized(headers.incoming) &
                    materialized(awaited);
    for_ranks<kRanks>(~0u, [&](int rank) {
      bits &= materialized(targets[rank] = channel.at(rank, owner, place));
    });
    gpu::pin(bits);

    handshake.check(state);
    auto message = channel.wrap(data);
    const uint32_t sent_to = handshake.failed ? 0 : receivers;
    for_ranks<kRanks>(sent_to, [&](int rank) { channel.store(targets[rank], message); });
    handshake.announce(state, headers);
    if (channel.has_escape(message)) channel.put_escapes(sent_to, place, data);
    if (plan.hint.lines) fetch_share(plan.hint);
    cluster.await_open();

    handshake.poll_as_warp(
        headers,
        [&] {
          if (receives) message = channel.load(awaited);
        },
        [&] { return channel.arrived(message); },
        [&] { return channel.arrived(message) ? 0 : 1u << owner; });
    if (receives && channel.has_escape(message)) {
      data = channel.await(owner, place, message);
      channel.empty(owner, place);
    } else if (receives) {
      data = channel.contents(message);
      channel.store(awaited, {});
    }
    if (handshake.failed) data = filled(kNanInEveryDtype);
    copy.store(column, data);
    if (column >= job.width) data = {};
  };
  epilogue.run(fill, [](int, const Packed&) {}, !(job.flags & kHoldDependents));
  if (R::has(job, kPassThrough)) gpu::sync_block();  // else the sum of squares has been a barrier
  handshake.end();
}

}  // namespace normfuse
