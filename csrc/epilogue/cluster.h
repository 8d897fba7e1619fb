// The threads that share one row: a cluster of CTAs, which may be just one, or a tile of a warp.
#pragma once

#include "platform/device.h"
#include "spec/jobs.h"

namespace normfuse {

// Reductions work on bits, so that one exchange serves both.
struct Add {
  NORMFUSE_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const {
    return gpu::as_bits(gpu::as_float(a) + gpu::as_float(b));
  }
};

// On the bits of a magnitude, this keeps a NaN where a float maximum would drop it.
struct Larger {
  NORMFUSE_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

// Combines neighbours, level by level. Every sum of squares in normfuse is this one tree over the
// columns, so its bits depend on no tile, cluster or transport.
template <int kCount, class Op>
NORMFUSE_DEVICE uint32_t tree(const uint32_t* terms, Op op) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    return op(tree<kCount / 2>(terms, op), tree<kCount / 2>(terms + kCount / 2, op));
  }
}

// One term's three shuffles for two levels are in flight together, which is sooner than two in
// turn.
template <int kLanes, int kCount, class Op>
NORMFUSE_DEVICE void tree_over_lanes(uint32_t (&terms)[kCount], Op op) {
  int distance = 1;
  NORMFUSE_UNROLL
  for (; kCount == 1 && 2 * distance < kLanes; distance *= 4) {
    uint32_t four[4] = {terms[0]};
    NORMFUSE_UNROLL
    for (int i = 1; i < 4; ++i) four[i] = gpu::shuffle_xor(terms[0], i * distance);
    terms[0] = tree<4>(four, op);
  }
  NORMFUSE_UNROLL
  for (; distance < kLanes; distance *= 2) {
    NORMFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) terms[i] = op(terms[i], gpu::shuffle_xor(terms[i], distance));
  }
}

template <int kCount>
NORMFUSE_DEVICE void tree_over_warp(uint32_t (&terms)[kCount], Add add) {
  tree_over_lanes<gpu::kLanes>(terms, add);
}

template <int kCount>
NORMFUSE_DEVICE void tree_over_warp(uint32_t (&terms)[kCount], Larger) {
  NORMFUSE_UNROLL
  for (int i = 0; i < kCount; ++i) terms[i] = gpu::warp_max(terms[i]);
}

// How many CTAs a kernel is compiled to spread a row over.
enum class Ctas { kOne, kMany, kEither };

// kTerms bounds the cluster's warps x kVectors, and a looping cluster's chunks.
template <int kVectors_, Ctas kCtas, int kTerms = 32>
class Cluster {
 public:
  static constexpr int kVectors = kVectors_;
  static constexpr int kRun = 1;  // of a thread's vectors that are neighbours
  static constexpr bool kIsWide = kTerms > 32;

 private:
  static constexpr bool kClustered = kCtas != Ctas::kOne;
  static constexpr int kWarpColumns = gpu::kLanes * kVector;

  struct Shared {
    alignas(16) uint32_t terms[2][kTerms];  // two in turn, as a warp may be one exchange ahead
    alignas(16) uint32_t chunk_sums[kTerms];
    uint64_t mbarrier[2];
  };

 public:
  NORMFUSE_DEVICE Cluster() : shared_(&gpu::shared<Shared>()) {
    const int warps = gpu::threads() / gpu::kLanes;
    blocks_ = kClustered ? gpu::cluster_blocks() : 1;
    first_term_ =
        ((kClustered ? gpu::cluster_rank() : 0) * warps + gpu::thread() / gpu::kLanes) * kVectors;
    terms_ = blocks_ * warps * kVectors;
  }

  // Returns bits for gpu::pin.
  NORMFUSE_DEVICE uint32_t materialize() { return gpu::materialize_shared(shared_); }

  // Touches no global memory, so it can overlap the kernel before. `reduces_again` is false when
  // the kernel will make one exchange at most.
  NORMFUSE_DEVICE void open(bool reduces_again) {
    for (int i = gpu::thread(); i < kTerms; i += gpu::threads()) {
      if (i >= terms_) shared_->terms[0][i] = 0;
      if (reduces_again && i >= terms_) shared_->terms[1][i] = 0;
      if (reduces_again) shared_->chunk_sums[i] = 0;
      if (kTerms <= gpu::kLanes) break;
    }
    if (!has_many_ctas()) return;
    if (gpu::thread() == 0) {
      gpu::mbarrier_init(&shared_->mbarrier[0]);
      if (reduces_again) gpu::mbarrier_init(&shared_->mbarrier[1]);
    }
    gpu::sync_block();
    gpu::cluster_arrive();
  }

  // Once, after open() and before any exchange. Best called while loads are in flight.
  NORMFUSE_DEVICE void await_open() const {
    if (has_many_ctas()) gpu::cluster_wait();
  }

  NORMFUSE_DEVICE static int index() { return kClustered ? gpu::cluster_x() : gpu::block_x(); }
  NORMFUSE_DEVICE bool leads() const { return first_term_ == 0 && gpu::thread() == 0; }
  NORMFUSE_DEVICE int warp() const { return first_term_ / kVectors; }
  NORMFUSE_DEVICE int warps() const { return terms_ / kVectors; }
  NORMFUSE_DEVICE int thread() const { return warp() * gpu::kLanes + gpu::thread() % gpu::kLanes; }
  NORMFUSE_DEVICE int threads() const { return warps() * gpu::kLanes; }
  NORMFUSE_DEVICE int columns() const { return terms_ * kWarpColumns; }

  // The first of this thread's eight columns, for one of its vectors.
  NORMFUSE_DEVICE int column(int chunk, int vector) const {
    return (chunk * terms_ + first_term_ + vector) * kWarpColumns +
           gpu::thread() % gpu::kLanes * kVector;
  }

  // The first half of a reduction: hand this thread's terms to the cluster.
  template <class Op>
  NORMFUSE_DEVICE void contribute(uint32_t (&terms)[kVectors], Op op) {
    const int lane = gpu::thread() % gpu::kLanes, turn = exchanges_ % 2;
    if (has_many_ctas() && gpu::thread() == 0)
      gpu::mbarrier_expect(&shared_->mbarrier[turn], terms_);
    tree_over_warp(terms, op);
    if (lane >= blocks_) return;
    NORMFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      uint32_t* slot = &shared_->terms[turn][first_term_ + v];
      if (has_many_ctas()) {
        gpu::store_async(&shared_->mbarrier[turn], lane, slot, terms[v]);
      } else {
        *slot = terms[v];
      }
    }
  }

  // The second half: every thread gets the whole cluster's result.
  template <class Op>
  NORMFUSE_DEVICE uint32_t collect(Op op) {
    const int turn = exchanges_ % 2;
    if (has_many_ctas()) {
      gpu::mbarrier_wait(&shared_->mbarrier[turn], exchanges_ / 2 % 2);
    } else {
      gpu::sync_block();
    }
    ++exchanges_;
    return combine(shared_->terms[turn], op);
  }

  // The tree continues over chunks, so a looping cluster's columns() must be a power of two.
  NORMFUSE_DEVICE void keep_chunk_sum(int chunk, uint32_t sum) {
    if (gpu::thread() == 0) shared_->chunk_sums[chunk] = sum;
  }

  NORMFUSE_DEVICE uint32_t sum_of_chunks() {
    gpu::sync_block();
    const uint32_t sum = combine(shared_->chunk_sums, Add{});
    gpu::sync_block();
    return sum;
  }

 private:
  NORMFUSE_DEVICE bool has_many_ctas() const {
    return kCtas == Ctas::kMany || (kCtas == Ctas::kEither && blocks_ > 1);
  }

  template <class Op>
  NORMFUSE_DEVICE static uint32_t combine(const uint32_t* terms, Op op) {
    if constexpr (kTerms <= 32) {
      return tree<kTerms>(terms, op);
    } else {
      constexpr int kEach = kTerms / 32;
      uint32_t own[1] = {tree<kEach>(terms + gpu::thread() % 32 * kEach, op)};
      tree_over_lanes<32>(own, op);
      return own[0];
    }
  }

  Shared* shared_;
  int blocks_, first_term_, terms_;
  uint32_t exchanges_ = 0;
};

// One CTA, whose threads each hold neighbouring vectors. A group of a format is then one thread's,
// and a reduction takes the shuffles of one vector.
template <int kVectors_, int kTerms>
class ContiguousCta : public Cluster<1, Ctas::kOne, kTerms / kVectors_> {
 public:
  static constexpr int kVectors = kVectors_, kRun = kVectors_;

  NORMFUSE_DEVICE int column(int, int vector) const {
    return (gpu::thread() * kVectors + vector) * kVector;
  }

  template <class Op>
  NORMFUSE_DEVICE void contribute(uint32_t (&terms)[kVectors], Op op) {
    uint32_t own[1] = {tree<kVectors>(terms, op)};
    ContiguousCta::Cluster::contribute(own, op);
  }
};

// A warp or a part of one, in a Cluster's place for narrow rows. It needs no shared memory and no
// barrier.
template <int kVectors_, int kLanes>
class WarpTile {
 public:
  static constexpr int kVectors = kVectors_;
  static constexpr int kRun = 1;
  static constexpr bool kIsWide = false;

  NORMFUSE_DEVICE static uint32_t materialize() { return ~0u; }
  NORMFUSE_DEVICE void open(bool) {}
  NORMFUSE_DEVICE void await_open() const {}
  NORMFUSE_DEVICE static int in_cta() { return gpu::threads() / kLanes; }
  NORMFUSE_DEVICE static int index() {
    return (gpu::block_x() * gpu::threads() + gpu::thread()) / kLanes;
  }
  NORMFUSE_DEVICE bool leads() const { return gpu::thread() % kLanes == 0; }
  NORMFUSE_DEVICE int column(int, int vector) const {
    return (vector * kLanes + gpu::thread() % kLanes) * kVector;
  }

  template <class Op>
  NORMFUSE_DEVICE void contribute(uint32_t (&terms)[kVectors], Op op) {
    tree_over_lanes<kLanes>(terms, op);
    result_ = tree<kVectors>(terms, op);
  }

  template <class Op>
  NORMFUSE_DEVICE uint32_t collect(Op) const {
    return result_;
  }

 private:
  uint32_t result_;
};

}  // namespace normfuse
