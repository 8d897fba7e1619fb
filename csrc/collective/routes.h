// Every collective, over either channel: send rows, then feed what arrives to the epilogue.
// Row t belongs to cluster t % clusters on every rank, so a cluster waits only for the clusters
// of the same index.
#pragma once

#include "collective/owners.h"
#include "collective/sum.h"
#include "epilogue/epilogue.h"
#include "prefetch/fetch.h"

namespace normfuse {

template <class R, template <class> class Channel>
class Router {
  using T = typename R::T;
  using Message = typename Channel<T>::Message;
  using Place = typename Channel<T>::Place;
  static constexpr int kVectors = R::kVectors;

  struct Range {
    int first, end;
  };

 public:
  NORMFUSE_DEVICE Router(const Plan& plan, typename R::Cluster& cluster, Handshake& handshake)
      : plan_(plan),
        part_(plan.parts[gpu::block_z()]),
        route_(plan.route),
        cluster_(cluster),
        handshake_(handshake),
        channel_(handshake, plan.inbox) {}

  NORMFUSE_DEVICE void run() {
    gpu::wait_for_producers();
    send();
    fetch_share(plan_.hint);
    if (Channel<T>::kPolls) handshake_.hear_from_all();
    if (spreads()) relay_segments();
    const int phases = route_ == Route::kTwoShot ? 2 : 1;
    for (int phase = 0; phase < phases; ++phase) {
      if (!Channel<T>::kPolls) handshake_.meet(phase);
      receive(phase + 1 < phases);
    }
    handshake_.end();
  }

 private:
  NORMFUSE_DEVICE Range all_rows() const { return {0, plan_.rows}; }
  NORMFUSE_DEVICE Range all_ranks() const { return {0, plan_.group.ranks}; }

  NORMFUSE_DEVICE Range own_rows() const {
    return {plan_.first_row[plan_.group.rank], plan_.first_row[plan_.group.rank + 1]};
  }

  NORMFUSE_DEVICE bool spreads() const { return Channel<T>::kPolls && route_ == Route::kSpread; }

  NORMFUSE_DEVICE Segment segment_at(int row, int column) const {
    return {uint32_t(vector_at(row, column)), uint32_t(plan_.group.ranks)};
  }

  template <class Visit>
  NORMFUSE_DEVICE void for_cluster_rows(Range rows, Visit visit) const {
    const int first =
        rows.first +
        (cluster_.index() + plan_.clusters - rows.first % plan_.clusters) % plan_.clusters;
    for (int row = first; row < rows.end; row += plan_.clusters) visit(row);
  }

  NORMFUSE_DEVICE int64_t vector_at(int row, int column) const {
    return int64_t{row} * plan_.row_vectors + part_.first_vector + column / kVector;
  }

  NORMFUSE_DEVICE Row<R::kFit> row_of(const View& view, int row) const {
    return {view, 0, row, part_.columns, T::kBytes};
  }

  // In the inbox of the rank whose rows start at `first_row`.
  NORMFUSE_DEVICE Place term_at(int row, int column, int first_row) const {
    return channel_.term(vector_at(row, column), uint32_t(vector_at(row - first_row, column)));
  }

  NORMFUSE_DEVICE Place result_at(int row, int column) const {
    return channel_.result(vector_at(row, column));
  }

  NORMFUSE_DEVICE void put(Range ranks, Place place, int column, const Packed& data) {
    if (column < part_.columns && !handshake_.failed)
      channel_.put(ranks.first, ranks.end, place, data);
  }

  // visit(chunk), for each time that the cluster's columns fit in the row.
  template <class Visit>
  NORMFUSE_DEVICE void for_chunks(Visit visit) const {
    for (int chunk = 0; chunk == 0 || (R::kLoops && chunk * cluster_.columns() < part_.columns);
         ++chunk)
      visit(chunk);
  }

  NORMFUSE_DEVICE Source<R> source_of(int row) const { return {part_.job, 0, row, part_.columns}; }

  // A cluster has one row in flight, too little to keep the memory busy, so it asks for its next.
  template <class Next>
  NORMFUSE_DEVICE void prefetch(const Next& next) const {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) next.prefetch(cluster_.column(0, v));
  }

  NORMFUSE_DEVICE void prefetch_next(const View& view, int row, int rows) const {
    if (view.data && row + plan_.clusters < rows) prefetch(row_of(view, row + plan_.clusters));
  }

  NORMFUSE_DEVICE void send() {
    const Pair state = handshake_.read_state();
    handshake_.check(state);
    handshake_.announce(state, handshake_.headers());
    const bool gathers = route_ == Route::kGather;
    const Range rows = gathers ? own_rows() : all_rows();
    for_cluster_rows(rows, [&](int row) {
      const Source<R> source = source_of(row - rows.first);
      if (row + plan_.clusters < rows.end) prefetch(source_of(row - rows.first + plan_.clusters));
      const bool to_all = gathers || route_ == Route::kToAll;
      const int owner = to_all || spreads() ? 0 : owner_of_row(plan_.first_row, row);
      for_chunks([&](int chunk) {
        Packed data[kVectors];
        NORMFUSE_UNROLL
        for (int v = 0; v < kVectors; ++v) data[v] = source.read(cluster_.column(chunk, v));
        NORMFUSE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int column = cluster_.column(chunk, v);
          Range ranks = to_all ? all_ranks() : Range{owner, owner + 1};
          Place place =
              gathers ? result_at(row, column) : term_at(row, column, plan_.first_row[owner]);
          if (spreads()) {
            const Segment segment = segment_at(row, column);
            ranks = {segment.owner, segment.owner + 1}, place = channel_.term(0, segment.index);
          }
          put(ranks, place, column, data[v]);
        }
      });
    });
  }

  // Sums this rank's segments of the cluster's rows, which its warps take in turn, for every rank.
  NORMFUSE_DEVICE void relay_segments() {
    const int ranks = plan_.group.ranks, segments = plan_.row_vectors / gpu::kLanes;
    const int most_in_a_row = (segments + ranks - 1) / ranks;
    for (int turn = cluster_.warp();; turn += cluster_.warps()) {
      const int row = cluster_.index() + turn / most_in_a_row * plan_.clusters;
      if (row >= plan_.rows) return;
      const int first = (plan_.group.rank + ranks - segment_at(row, 0).owner) % ranks;
      const int segment = first + turn % most_in_a_row * ranks;
      const int column = (segment * gpu::kLanes + gpu::thread() % gpu::kLanes) * kVector;
      if (column >= part_.columns) continue;
      const Place place = channel_.term(0, segment_at(row, column).index);
      Packed total[1];
      sum_over_ranks<T>(channel_, handshake_, {place}, {true}, total);
      put(all_ranks(), result_at(row, column), column, total[0]);
      NORMFUSE_ROLLED
      for (int sender = 0; sender < ranks; ++sender) channel_.empty(sender, place);
    }
  }

  NORMFUSE_DEVICE Message fetch(int sender, Place place, int column) const {
    return column < part_.columns && !handshake_.failed ? channel_.fetch(sender, place) : Message{};
  }

  // One sender's vector as it was sent, given a first fetch of it.
  NORMFUSE_DEVICE Packed await(int sender, Place place, int column, const Message& first) {
    const Packed data = column < part_.columns ? channel_.await(sender, place, first) : Packed{};
    return handshake_.failed ? filled(kNanInEveryDtype) : data;
  }

  NORMFUSE_DEVICE void add_in_and_copy(int row, int chunk, Packed (&x)[kVectors]) const {
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = cluster_.column(chunk, v);
      if (plan_.add_in.data) x[v] = add_rounded<T>(x[v], row_of(plan_.add_in, row).load(column));
      if (part_.copy.data) row_of(part_.copy, row).store(column, x[v]);
      if (column >= part_.job.width) x[v] = {};
    }
  }

  // Dependents wait until nothing is left to wait for, lest they take a spinner's place.
  template <class Fill, class Sink>
  NORMFUSE_DEVICE void finish(const Job& job, int row, Fill fill, Sink sink, bool last) {
    Epilogue<R>(job, cluster_, 0, row).run(fill, sink, last && !(job.flags & kHoldDependents));
  }

  // `relays`: this is a two-shot owner's turn, and the results go on to every rank.
  NORMFUSE_DEVICE void receive(bool relays) {
    const bool owns = relays || route_ == Route::kScatter || route_ == Route::kExchange;
    const bool has_terms = owns || route_ == Route::kToAll;
    // One rank would copy, not sum, and so keep a NaN's payload.
    const bool sums = has_terms && route_ != Route::kExchange && plan_.group.ranks > 1;
    const Range rows = owns ? own_rows() : all_rows();
    const Job& job = relays ? plan_.owner_job : part_.job;
    if (!R::kLoops && !has_terms) return copy_from_owners(job);

    const int turns = route_ == Route::kExchange ? plan_.group.ranks : 1;
    for_cluster_rows(rows, [&](int row) {
      if (!R::kLoops) prefetch_next(job.residual, row - rows.first, rows.end - rows.first);
      const bool is_result = R::kLoops && !has_terms;
      auto place_at = [&](int column) {
        return is_result ? result_at(row, column) : term_at(row, column, rows.first);
      };
      for (int turn = 0; turn < turns; ++turn) {
        const int local_row = turn * (rows.end - rows.first) + row - rows.first;
        auto fill = [&](int chunk, Packed(&x)[kVectors]) {
          Place places[kVectors];
          bool live[kVectors];
          NORMFUSE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const int column = cluster_.column(chunk, v);
            places[v] = place_at(column), live[v] = column < part_.columns;
            if (sums) continue;
            const int sender = is_result ? owner_at(row, column) : turn;
            x[v] = await(sender, places[v], column, fetch(sender, places[v], column));
          }
          if (sums) sum_over_ranks<T>(channel_, handshake_, places, live, x);
          add_in_and_copy(local_row, chunk, x);
        };
        auto sink = [&](int column, const Packed& y) {
          if (relays) put(all_ranks(), result_at(row, column), column, y);
        };
        finish(job, local_row, fill, sink,
               !relays && turn + 1 == turns && row + plan_.clusters >= rows.end);
      }
      empty_row(has_terms ? plan_.group.ranks : 1, place_at);
    });
  }

  // Only once a row is finished, since a looping cluster reads it in each pass.
  template <class PlaceAt>
  NORMFUSE_DEVICE void empty_row(int senders, PlaceAt place_at) const {
    for_chunks([&](int chunk) {
      NORMFUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int column = cluster_.column(chunk, v);
        NORMFUSE_ROLLED
        for (int sender = 0; column < part_.columns && sender < senders; ++sender)
          channel_.empty(sender, place_at(column));
      }
    });
  }

  NORMFUSE_DEVICE int owner_at(int row, int column) const {
    return spreads() ? segment_at(row, column).owner : owner_of_row(plan_.first_row, row);
  }

  // Rows that need no sum. The next is fetched while this one is finished.
  NORMFUSE_DEVICE void copy_from_owners(const Job& job) {
    Message ahead[kVectors];
    int owner = 0;  // of the row, where a pull needs it
    auto fetch_row = [&](int row) {
      while (!Channel<T>::kPolls && row >= plan_.first_row[owner + 1]) ++owner;
      NORMFUSE_UNROLL
      for (int v = 0; v < kVectors; ++v)
        ahead[v] = fetch(owner, result_at(row, cluster_.column(0, v)), cluster_.column(0, v));
    };
    if (cluster_.index() < plan_.rows) fetch_row(cluster_.index());
    for (int row = cluster_.index(); row < plan_.rows; row += plan_.clusters) {
      const bool last = row + plan_.clusters >= plan_.rows;
      prefetch_next(job.residual, row, plan_.rows);
      auto fill = [&](int chunk, Packed(&x)[kVectors]) {
        NORMFUSE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int column = cluster_.column(0, v);
          const int sender = channel_.is_whole(ahead[v]) ? 0 : owner_at(row, column);
          x[v] = await(sender, result_at(row, column), column, ahead[v]);
          if (column < part_.columns) channel_.empty(0, result_at(row, column));
        }
        if (!last) fetch_row(row + plan_.clusters);
        add_in_and_copy(row, chunk, x);
      };
      finish(job, row, fill, [](int, const Packed&) {}, last);
    }
  }

  const Plan& plan_;
  const Part& part_;
  const Route route_;
  typename R::Cluster& cluster_;
  Handshake& handshake_;
  Channel<T> channel_;
};

// Separate locals, since an object that points into itself cannot stay in registers.
template <class R, template <class> class Channel>
NORMFUSE_DEVICE void run_collective(const Plan& plan) {
  Handshake handshake(plan.group,
                      gpu::block_z() * plan.clusters * gpu::cluster_blocks() + gpu::block_x());
  typename R::Cluster cluster;
  cluster.open(/*reduces_again=*/true);
  handshake.learn_number();
  cluster.await_open();
  Router<R, Channel>(plan, cluster, handshake).run();
}

}  // namespace normfuse
