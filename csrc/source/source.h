// Where a kernel's own rows come from, before they are normalised or sent to another rank. Every
// kernel reads them through this class. python/normfuse/kernels/source.py is its twin.
#pragma once

#include "epilogue/recipe.h"

namespace normfuse {

template <class R>
class Source {
  using T = typename R::T;
  // Experts whose rows are in flight together. A looping kernel has few registers to spare.
  static constexpr int kBatch = R::kLoops ? 2 : 8;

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

  // Returns bits for gpu::pin.
  NORMFUSE_DEVICE uint32_t materialize(int column) {
    if (R::always_has(kHasExpertIndex)) return index_.materialize(0) & gates_.materialize(0);
    return R::may_have(kHasExpertIndex) ? ~0u : x_.materialize(column);
  }

  NORMFUSE_DEVICE void prefetch(int column) const {
    if (!sums_experts()) x_.prefetch(column);
  }

  // The experts' rows have to wait for these loads, so they are best started before any other.
  NORMFUSE_DEVICE Choice choose(int first = 0) const {
    return sums_experts() ? Choice{index_.element(first), gates_.element(first)} : Choice{};
  }

  // Every lane of the warp must call it. `meanwhile` runs once the loads have started.
  template <class Meanwhile>
  NORMFUSE_DEVICE Packed read(int column, const Choice& first, Meanwhile meanwhile) const {
    if (sums_experts()) return stage_experts(column, first, meanwhile);
    const Packed x = x_.load(column);
    meanwhile();
    return x;
  }

  NORMFUSE_DEVICE Packed read(int column) const {
    return read(column, choose(), [] {});
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool sums_experts() const { return has(kHasExpertIndex); }

  // Each lane loads one of a batch's choices, and shuffles share them out.
  NORMFUSE_DEVICE Row<Fit::kAny> choices(const View& view, int outer, int inner, int bytes) const {
    return Row<Fit::kAny>(view, outer, inner, job_.top_k, bytes).from(gpu::thread() & (kBatch - 1));
  }

  template <class Meanwhile>
  NORMFUSE_DEVICE Packed stage_experts(int column, Choice choice, Meanwhile meanwhile) const {
    const Packed shared = shared_.load_if(has(kHasExpertShared), column);
    Floats sum = {};
    NORMFUSE_ROLLED
    for (int first = 0;; choice = choose(first)) {
      const int own = index_.holds(first) ? static_cast<int>(choice.index.low) : kNoExpert;
      Packed rows[kBatch];
      load_experts(own, column, rows);
      if (first == 0) meanwhile();
      // A skipped expert adds 0 * 0, which changes no sum that began at +0.
      const float absent = own == kNoExpert ? 0.0f : not_a_number();
      const uint32_t gate = gpu::as_bits(exists(own) ? choice.gate.template number<T>() : absent);
      NORMFUSE_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        Floats term = unpack<T>(rows[j]);
        term *= gpu::as_float(gpu::shuffle(gate, j));
        sum += term;
      }
      if ((first += kBatch) >= job_.top_k) break;
    }
    sum *= job_.expert_factor;
    if (has(kHasExpertShared)) sum += unpack<T>(shared);
    return x_.holds(column) ? pack<T>(sum) : Packed{};
  }

  NORMFUSE_DEVICE bool exists(uint32_t index) const { return index < uint32_t(job_.expert_rows); }

  // An expert that does not exist is read from zeros, and a column past the end from the first.
  // Vector loads with conditions of their own would be compiled to wait for one another.
  NORMFUSE_DEVICE void load_experts(int own, int column, Packed (&rows)[kBatch]) const {
    static const Packed kZeros = {};
    const void* row = Row<R::kFit>(job_.x, 0, own, 0, T::kBytes).start;
    const uint32_t is_real = exists(own) && x_.width;
    const auto start = reinterpret_cast<uint64_t>(is_real ? row : &kZeros);
    const uint32_t first = x_.holds(column) ? column : 0;
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const uint64_t high = gpu::shuffle(start >> 32, j), at = high << 32 | gpu::shuffle(start, j);
      const View view = {reinterpret_cast<void*>(at), 0, 0, job_.x.column};
      const uint32_t keeps = gpu::shuffle(is_real, j);
      constexpr Fit kFit = R::kFit == Fit::kAny ? Fit::kAny : Fit::kExact;
      rows[j] = Row<kFit>(view, 0, 0, keeps * x_.width, T::kBytes).load(keeps * first);
    }
  }

  const Job& job_;
  Row<R::kFit> x_, shared_;
  Row<Fit::kAny> index_, gates_;
};

}  // namespace normfuse
