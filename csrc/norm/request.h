// The arguments that say what to do with a source of rows: read, checked, and made a Job.
// python/normfuse/runtime/checks.py raises the same errors, word for word.
#pragma once

#include "launch/gpu.h"
#include "launch/operands.h"

namespace normfuse {

constexpr int kRequestArguments = ForwardTable::kArguments;

class Request : public Operands<ForwardTable> {
 public:
  // Its names end in `suffix` in errors, and in `tail_suffix` in the named tail.
  void read(Arguments& arguments, const Tensor& x, const char* suffix, const char* tail_suffix,
            Flags allowed);

  // The shape of the rows that x stands for: its own, or with experts a row for each token.
  Sizes source_shape(const Tensor& x);

  // `shape` is that of the rows that the epilogue sees. A sharded residual has its own.
  void check(const Tensor& x, Sizes shape, Sizes owner_shape, Function function) const;

  // `x` is null if no output may replace the source. Any token may read any row of the experts, so
  // there `out` may replace only the shared expert.
  void add_to(OverlapCheck& overlaps, const Tensor* x, bool with_out = true) const {
    if (x && expert_index) x = expert_shared ? &expert_shared : nullptr;
    Operands::add_to(overlaps, x, flags & kComputedScaleFlags, with_out ? nullptr : &out);
  }

  Needs needs(Family family, const Tensor& x) const;

  // All but rows, heads and the views, for results of that many rows and columns.
  Job job(const Tensor& x, int64_t rows, int64_t width) const;

  // Then no kernel can both normalise and quantise: `out` is written first, and quantised after.
  bool scale_spans_groups(int64_t width) const;
  Request without_quantizer() const;
  Request quantizer_alone() const;

  Flags flags = 0;

 private:
  Flags job_flags() const;
  const Format& format() const;
  int scale_columns() const;  // that share a computed scale, or 0 for the whole row
  void check_format(const Tensor& x, Sizes shape) const;
  void check_format_options() const;
  void check_scales(DLDevice device, Sizes shape) const;
  void describe_format(Job& job, int64_t rows, int64_t width) const;
  void check_experts() const;
  void check_rotation(const Tensor& x) const;

  int64_t token_sizes_[kMaxDims];
};

}  // namespace normfuse
