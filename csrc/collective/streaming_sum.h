// The all-reduce and the reduce-scatter for more rows than clusters, on the push channel and with
// no barrier. A cluster has three rows in flight: in each turn it sends one, sums the one before,
// and finishes the one before that. So a turn waits only for what peers sent a turn ago.
#pragma once

#include "collective/terms.h"
#include "epilogue/epilogue.h"
#include "prefetch/fetch.h"

namespace normfuse {

template <class R, int kRanks>
NORMFUSE_DEVICE void streaming_sum(const SumPlan& plan) {
  using T = typename R::T;
  using Message = typename PushChannel<T>::Message;
  static_assert(R::kVectors == 1);
  const Group& group = plan.group;
  Handshake handshake(group, gpu::block_x());
  const Job job = expand(plan.job);
  typename R::Cluster cluster;
  const PushChannel<T> channel(handshake, plan.inbox);
  const int column = cluster.column(0, 0), step = plan.clusters;
  auto source_of = [&](int row) -> Source<R> { return {job, 0, row, job.width}; };
  // In a reduce-scatter its own rows come last, so that no peer waits while it finishes them.
  const int turns = (job.rows - 1 - cluster.index()) / step + 1;
  const int own_end = plan.route == Route::kScatter ? plan.first_row[group.rank + 1] : 0;
  const int skipped = (own_end + step - 1 - cluster.index()) / step;
  auto row_of = [&](int turn) {
    return cluster.index() + (turn + skipped - (turn + skipped < turns ? 0 : turns)) * step;
  };
  cluster.open(/*reduces_again=*/true);

  gpu::wait_for_producers();
  const Pair state = handshake.read_state();
  Packed x = source_of(row_of(0)).read(column);
  handshake.learn_number();
  cluster.await_open();
  Handshake::Headers headers = handshake.headers();
  handshake.check(state);
  handshake.announce(state, headers);

  Role summing, finishing;
  Message own_term = {};
  Packed own_sum = {};
  NORMFUSE_ROLLED
  for (int turn = 0; turn < turns + 2; ++turn) {
    const Role sending = turn < turns ? Role(plan, row_of(turn), column) : Role();
    const Message sent = channel.wrap(x);
    for_ranks<kRanks>(handshake.failed ? 0 : sending.receivers(plan.route), [&](int rank) {
      channel.send(rank, channel.term(sending.vector, sending.index), sent);
    });
    if (turn + 1 < turns) x = source_of(row_of(turn + 1)).read(column);
    if (turn + 2 < turns) source_of(row_of(turn + 2)).prefetch(column);
    if (R::has(job, kHasResidual) && summing.keeps_row) {
      const int bytes = R::has(job, kResidualFp32) ? 4 : T::kBytes;
      Row<R::kFit>(job.residual, 0, summing.own_row, job.width, bytes).prefetch(column);
    }

    // Sums and relays the row that is `summing`, and returns the sum of the one that is
    // `finishing`.
    auto exchange = [&] {
      const uint32_t senders = summing.senders_of_terms(), owner = finishing.sender_of_result();
      Pair* places[kRanks];
      for_ranks<kRanks>(~0u, [&](int rank) {
        places[rank] = channel.at(group.rank, rank, channel.term(summing.vector, summing.index));
      });
      Pair* relayed = channel.at(group.rank, 0, channel.result(finishing.vector));
      Terms<T, kRanks> terms(group.rank, own_term);
      Message result = channel.wrap(own_sum);
      handshake.poll_as_warp(
          headers,
          [&] {
            if (owner) result = channel.load(relayed);
            terms.poll(senders, places);
          },
          [&] { return terms.arrived() & channel.arrived(result); },
          [&] { return (terms.missing() & senders) | (channel.arrived(result) ? 0 : owner); });
      headers.hears = false;
      if (senders) {
        own_sum = terms.sum();
        for_ranks<kRanks>(handshake.failed ? 0 : summing.relayed_to(plan.route), [&](int rank) {
          channel.send(rank, channel.result(summing.vector), channel.wrap(own_sum));
        });
        for_ranks<kRanks>(senders, [&](int rank) { channel.store(places[rank], {}); });
      }
      if (owner) channel.store(relayed, {});
      return channel.contents(result);
    };
    if (finishing.keeps_row) {
      auto fill = [&](int, Packed(&sum)[1]) {
        const Row<R::kFit> add_in(plan.add_in, 0, finishing.own_row, job.width, T::kBytes);
        const Packed addend = add_in.load_if(plan.add_in.data, column);
        sum[0] = exchange();
        if (plan.add_in.data) sum[0] = add_rounded<T>(sum[0], addend);
        if (handshake.failed) sum[0] = filled(kNanInEveryDtype);
      };
      const bool last = turn > turns && !(job.flags & kHoldDependents);
      Epilogue<R>(job, cluster, 0, finishing.own_row, /*keeps_rows=*/true)
          .run(fill, [](int, const Packed&) {}, last);
    } else if (turn > 0) {
      exchange();
    }
    // The last row is on its way, and from here on the bus has less to do.
    if (turn + 1 == turns) fetch_share(plan.hint);
    finishing = summing, summing = sending, own_term = sent;
  }
  gpu::sync_block();
  handshake.end();
}

}  // namespace normfuse
