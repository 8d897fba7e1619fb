// Where a kernel's own rows come from, before they are normalised or sent to another rank. Every
// kernel reads them through this class. python/normfuse/kernels/source.py is its twin.
#pragma once

#include "epilogue/recipe.h"

namespace normfuse {

template <class R>
class Source {
  using T = typename R::T;
  // Experts whose rows are in flight together. A kernel that only may have them spares registers.
  static constexpr int kBatch = R::always_has(kHasExpertIndex) ? 8 : 2;

 public:
  // A lane's share of a batch of experts.
  struct Choice {
    Element index, gate;
  };

  // Only works out addresses, so it can overlap the kernel before.
  NORMFUSE_DEVICE Source(const Job& job, int outer, int inner, int width)
      : job_(job),
        x_(job.x, outer, inner, width, T::kBytes),
        shared_(job.expert_shared, outer, inner, width, T::kBytes),
        index_(choices(job.expert_index, outer, inner, 4)),
        gates_(choices(job.expert_gates, outer, inner, has(kExpertGatesFp32) ? 4 : T::kBytes)) {}

  NORMFUSE_DEVICE void materialize() {
    if (!sums_experts()) return gpu::materialize(x_.start);
    gpu::materialize(index_.start);
    gpu::materialize(gates_.start);
  }

  NORMFUSE_DEVICE void prefetch(int column) const {
    if (!sums_experts()) x_.prefetch(column);
  }

  // The experts' rows have to wait for these loads, so they are best started before any other.
  NORMFUSE_DEVICE Choice choose(int first = 0) const {
    return sums_experts() ? Choice{index_.element(first), gates_.element(first)} : Choice{};
  }

  // Every lane of the warp must call it.
  NORMFUSE_DEVICE Packed read(int column, const Choice& first) const {
    return sums_experts() ? stage_experts(column, first) : x_.load(column);
  }

  NORMFUSE_DEVICE Packed read(int column) const { return read(column, choose()); }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool sums_experts() const { return has(kHasExpertIndex); }

  // Each lane loads one of a batch's choices, and shuffles share them out.
  NORMFUSE_DEVICE static int own_choice() { return static_cast<unsigned>(gpu::thread()) % kBatch; }

  NORMFUSE_DEVICE Row<Fit::kAny> choices(const View& view, int outer, int inner, int bytes) const {
    return Row<Fit::kAny>(view, outer, inner, job_.top_k, bytes).from(own_choice());
  }

  NORMFUSE_DEVICE Packed stage_experts(int column, const Choice& first) const {
    const Packed shared = has(kHasExpertShared) ? shared_.load(column) : negative_zeros(T::kBytes);
    Floats sum = job_.expert_rows && x_.width ? sum_experts<true>(column, first)
                                              : sum_experts<false>(column, first);
    sum *= job_.expert_factor;
    sum += unpack<T>(shared);
    return x_.holds(column) ? pack<T>(sum) : Packed{};
  }

  template <bool kHasRows>
  NORMFUSE_DEVICE Floats sum_experts(int column, Choice choice) const {
    Floats sum = {};
    NORMFUSE_ROLLED
    for (int first = 0;; choice = choose(first)) {
      const int own = index_.holds(first) ? static_cast<int>(choice.index.low) : kNoExpert;
      const bool exists = static_cast<uint32_t>(own) < static_cast<uint32_t>(job_.expert_rows);
      Packed rows[kBatch] = {};
      if (kHasRows) load_experts(exists ? own : kNoExpert, column, rows);
      // A skipped expert adds 0 * 0, which changes no sum that began at +0.
      const float absent = own == kNoExpert ? 0.0f : not_a_number();
      const uint32_t gate = gpu::as_bits(exists ? choice.gate.template number<T>() : absent);
      NORMFUSE_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        Floats term = unpack<T>(rows[j]);
        term *= gpu::as_float(from_lane(gate, j));
        sum += term;
      }
      if ((first += kBatch) >= job_.top_k) return sum;
    }
  }

  // Where there is no row or column to read, it reads the first and drops that. Loads with
  // conditions of their own would be compiled to wait for one another.
  NORMFUSE_DEVICE void load_experts(int own, int column, Packed (&rows)[kBatch]) const {
    View from_column = job_.x;
    from_column.data = Row<R::kFit>(job_.x, 0, 0, 0, T::kBytes).at(x_.holds(column) ? column : 0);
    int index[kBatch];
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) index[j] = from_lane(own, j);
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      constexpr Fit kFit = R::kFit == Fit::kAny ? Fit::kAny : Fit::kExact;
      const int row = index[j] < 0 ? 0 : index[j];
      rows[j] = Row<kFit>(from_column, 0, row, x_.width - column, T::kBytes).load(0);
    }
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      NORMFUSE_UNROLL
      for (int i = 0; i < 2 * T::kBytes; ++i) rows[j].word(i) &= ~(index[j] >> 31);
    }
  }

  NORMFUSE_DEVICE static uint32_t from_lane(uint32_t value, int choice) {
    return gpu::shuffle_xor(value, own_choice() ^ choice);
  }

  const Job& job_;
  Row<R::kFit> x_, shared_;
  Row<Fit::kAny> index_, gates_;
};

}  // namespace normfuse
