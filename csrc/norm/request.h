// The twelve arguments that say what to do with a source of rows: read, checked, and made a Job.
// python/normfuse/checks.py raises the same errors, word for word.
#pragma once

#include "epilogue/job.h"
#include "launch/arguments.h"
#include "launch/gpu.h"
#include "launch/overlap.h"

namespace normfuse {

constexpr int kRequestArguments = 12;
constexpr uint32_t kLocalFlags = kRoundSum | kRoundBeforeWeight | kPdl | kScalePerRow |
                                 kScalePerBlock | kPowerOfTwo | kOutIsX | kResidualOutIsResidual |
                                 kPassThrough;

// Checks the tensor whose rows a call normalises.
void check_rows(const Tensor& x);
float checked_eps(Name name, double eps);
float checked_finite(Name name, double value);

struct Request {
  Request() = default;
  Request(Arguments& arguments, const Tensor& x, const char* suffix, uint32_t allowed_flags);

  // `shape` is that of the rows that the epilogue sees. A sharded residual has its own.
  void check(const Tensor& x, Sizes shape, Sizes residual_shape) const;
  void add_to(OverlapCheck& overlaps, const Tensor* out_replaces, bool with_out = true) const;

  bool is_aligned() const;
  Needs needs(Family family, const Tensor& x) const;

  // All but rows, heads and the operands.
  Job job(int64_t width) const;

  Tensor residual, weight, out, residual_out, rstd, values, scales;
  double eps = 0, multiplier = 1, weight_offset = 0, static_scale = 1;
  uint32_t flags = 0;
  const char* suffix = "";

 private:
  void check_fp8(const Tensor& x, Sizes shape) const;
};

}  // namespace normfuse
