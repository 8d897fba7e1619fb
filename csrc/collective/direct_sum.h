// The all-reduce and the reduce-scatter for few rows, with one cluster to a row and no loop. They
// take a Router's push routes, and ranks may mix the two, but here all that can be worked out
// beforehand is.
#pragma once

#include "collective/terms.h"
#include "epilogue/epilogue.h"
#include "prefetch/fetch.h"

namespace normfuse {

template <class R, int kRanks>
NORMFUSE_DEVICE void direct_sum(const SumPlan& plan) {
  using T = typename R::T;
  static_assert(R::kVectors == 1);
  // Rows of experts need the registers that would hold addresses.
  constexpr bool kHasRegisters = !R::may_have(kHasExpertIndex);
  if (gpu::block_y() > 0) return serve_hint(plan.hint);
  const Group& group = plan.group;
  Handshake handshake(group, gpu::block_x());
  Job job = expand(plan.job);

  typename R::Cluster cluster;
  const int row = cluster.index(), column = cluster.column(0, 0);
  const Role role(plan, row, column);
  Source<R> source(job, 0, row, job.width);
  if (!role.keeps_row) job.width = 0;  // the epilogue then reads and writes nothing
  Epilogue<R> epilogue(job, cluster, 0, role.own_row, /*keeps_rows=*/true);
  const Row<R::kFit> add_in(plan.add_in, 0, role.own_row, job.width, T::kBytes);
  const PushChannel<T> channel(handshake, plan.inbox);
  const auto term = channel.term(role.vector, role.index), result = channel.result(role.vector);
  // A thread that waits for its owner's result takes that as its only term.
  const auto awaited = role.sums ? term : result;
  const uint32_t receivers = role.receivers(plan.route), relayed_to = role.relayed_to(plan.route);
  const uint32_t senders = role.senders_of_terms() | role.sender_of_result();
  gpu::pin(job.width & R::touch_fields(job) & handshake.touch_fields<kRanks>() & receivers &
           senders & awaited.first & awaited.stride & term.first & plan.hint.lines &
           source.materialize(column) & (kHasRegisters ? epilogue.materialize() : ~0u));
  cluster.open(R::kReducesAgain);

  gpu::wait_for_producers();
  const auto choice = source.choose();
  auto fill = [&](int, Packed(&sum)[1]) {
    const Pair state = handshake.read_state();
    Handshake::Headers headers;
    Pair *targets[kRanks], *places[kRanks];
    const auto own = channel.wrap(source.read(column, choice, [&] {
      handshake.learn_number();
      if (job.flags & kReleaseOnceNumbered) gpu::release_dependents();
      headers = handshake.headers();
      uint32_t bits = job.width & materialized(headers.outgoing) & materialized(headers.incoming);
      for_ranks<kRanks>(~0u, [&](int rank) {
        targets[rank] = channel.at(rank, group.rank, term);
        places[rank] = channel.at(group.rank, rank, awaited);
        if (kHasRegisters) bits &= materialized(targets[rank]) & materialized(places[rank]);
      });
      gpu::pin(bits);
    }));
    handshake.check(state);
    for_ranks<kRanks>(handshake.failed ? 0 : receivers,
                      [&](int rank) { channel.store(targets[rank], own); });
    handshake.announce(state, headers);
    if (plan.hint.lines) fetch_share(plan.hint);
    cluster.await_open();
    const Packed addend = add_in.load_if(plan.add_in.data, column);

    Terms<T, kRanks> terms(role.sums ? group.rank : -1, own);
    handshake.poll_as_warp(
        headers, [&] { terms.poll(senders, places); }, [&] { return terms.arrived(); },
        [&] { return terms.missing(); });
    sum[0] = terms.sum();
    if (kRanks > 2 && relayed_to && !handshake.failed)
      for_ranks<kRanks>(relayed_to,
                        [&](int rank) { channel.send(rank, result, channel.wrap(sum[0])); });
    for_ranks<kRanks>(senders, [&](int rank) { channel.store(places[rank], {}); });
    if (plan.add_in.data) sum[0] = add_rounded<T>(sum[0], addend);
    if (handshake.failed) sum[0] = filled(kNanInEveryDtype);
  };
  epilogue.run(fill, [](int, const Packed&) {}, !(job.flags & kHoldDependents));
  if (R::has(job, kPassThrough)) gpu::sync_block();  // else the sum of squares has been a barrier
  handshake.end();
}

}  // namespace normfuse
