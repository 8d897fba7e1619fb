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
  // Only works out addresses, so it can overlap the kernel before.
  NORMFUSE_DEVICE Source(const Job& job, int outer, int inner, int width)
      : job_(job),
        x_(job.x, outer, inner, width, T::kBytes),
        shared_(job.expert_shared, outer, inner, width, T::kBytes),
        index_(job.expert_index, outer, inner, job.top_k, 4),
        gates_(job.expert_gates, outer, inner, job.top_k, has(kExpertGatesFp32) ? 4 : T::kBytes) {}

  NORMFUSE_DEVICE void materialize() {
    if (!sums_experts()) return gpu::materialize(x_.start);
    gpu::materialize(index_.start);
    gpu::materialize(gates_.start);
  }

  NORMFUSE_DEVICE void prefetch(int column) const {
    if (!sums_experts()) x_.prefetch(column);
  }

  NORMFUSE_DEVICE Packed read(int column) const {
    return sums_experts() ? stage_experts(column) : x_.load(column);
  }

 private:
  NORMFUSE_DEVICE bool has(Flags flag) const { return R::has(job_, flag); }
  NORMFUSE_DEVICE bool sums_experts() const { return has(kHasExpertIndex); }

  NORMFUSE_DEVICE Packed stage_experts(int column) const {
    if (!x_.holds(column)) return {};
    const Packed shared = has(kHasExpertShared) ? shared_.load(column) : negative_zeros(T::kBytes);
    Floats sum = {};
    NORMFUSE_ROLLED
    for (int first = 0; first < job_.top_k; first += kBatch) add_experts(first, column, sum);
    sum *= job_.expert_factor;
    sum += unpack<T>(shared);
    return pack<T>(sum);
  }

  // A skipped expert adds 0 * 0, which changes no sum that began at +0.
  NORMFUSE_DEVICE void add_experts(int first, int column, Floats& sum) const {
    int index[kBatch];
    float gate[kBatch];
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j)
      index[j] = index_.holds(first + j) ? static_cast<int>(index_.integer(first + j)) : kNoExpert;
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j)
      gate[j] = gates_.holds(first + j) ? gates_.template number<T>(first + j) : 0.0f;

    Packed rows[kBatch];
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const bool exists = static_cast<uint32_t>(index[j]) < static_cast<uint32_t>(job_.expert_rows);
      rows[j] = Row<R::kFit>(job_.x, 0, index[j], x_.width, T::kBytes).load_if(exists, column);
      gate[j] = exists ? gate[j] : index[j] == kNoExpert ? 0.0f : not_a_number();
    }
    NORMFUSE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      Floats term = unpack<T>(rows[j]);
      term *= gate[j];
      sum += term;
    }
  }

  const Job& job_;
  Row<R::kFit> x_, shared_;
  Row<Fit::kAny> index_, gates_;
};

}  // namespace normfuse
