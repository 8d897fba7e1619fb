#include "norm/request.h"

namespace normfuse {
namespace {

// An index has 32 bits, so it can reach no further.
int32_t reachable_rows(const Tensor& table) { return std::min<int64_t>(table.size(0), INT32_MAX); }

}  // namespace

void Request::read(Arguments& arguments, const Tensor& x, const char* error_suffix,
                   const char* tail_suffix, Flags allowed) {
  suffix = error_suffix;
  Operands::read(arguments, tail_suffix);
  flags = arguments.integer({"flags"}, 0, UINT32_MAX);
  if (flags & ~allowed)
    raise(kValueError, "flags has bits ", flags & ~allowed, " that this call does not take");
  if (flags & kOutIsX) {
    out.expect_absent("when the flags put it in place");
    out = x.renamed(out.name);
  }
  if (flags & kResidualOutIsResidual) {
    residual_out.expect_absent("when the flags put it in place");
    residual.expect_given();
    residual_out = residual.renamed(residual_out.name);
  }
}

Sizes Request::source_shape(const Tensor& x) {
  if (!expert_index) return x.shape();
  if (x.dims() != 2)
    raise(kValueError, x.name, " has shape ", x.shape(), ", but must have two dimensions");
  check_width(expert_index);
  const int dims = expert_index.dims();
  std::copy_n(expert_index.shape().at, dims - 1, token_sizes_);
  token_sizes_[dims - 1] = x.width();
  return {token_sizes_, dims};
}

void Request::check(const Tensor& x, Sizes shape, Sizes owner_shape, Function function) const {
  const bool may_stop_early = (residual_out || rstd) && !(flags & kShardedResidual);
  if (!values && !may_stop_early) out.expect_given();
  Operands::check(x, shape, owner_shape, function);
  if (flags & kPassThrough) {
    for_each([](const Row& row, const Tensor& tensor) {
      if (row.by_owner) tensor.expect_absent("when rows pass through");
    });
  }
  if (expert_index) check_experts();
  if (cos_sin) check_rotation(x);
  if (values || scales || (flags & (kFormatFlags | kPowerOfTwo))) check_format(x, shape);
  if (!out && scale_spans_groups(x.width()))
    raise(kTypeError, out.name, " must be a tensor when a scale covers more than one group");
}

void Request::check_experts() const {
  expert_gates.expect_shape(expert_index.shape());
  if (expert_shared) expert_shared.expect_shape({token_sizes_, expert_index.dims()});
}

void Request::check_rotation(const Tensor& x) const {
  if (x.dims() < 2)
    raise(kValueError, x.name, " has shape ", x.shape(), ", but must end in [heads, width]");
  if (cos_sin.dims() != 2 || cos_sin.width() % 2 || cos_sin.width() > x.width()) {
    raise(kValueError, cos_sin.name, " has shape ", cos_sin.shape(),
          ", but must be [positions, R] for an even R up to ", x.width());
  }
  int64_t sizes[kMaxDims] = {kPositionAxes};
  const int first = bool(axes), count = x.dims() - 2;
  std::copy_n(x.shape().at, count, sizes + first);
  positions.expect_shape({sizes, first + count});
  const int64_t pairs = cos_sin.width() / 2;
  if (axes) axes.expect_shape({&pairs, 1});
}

Needs Request::needs(Family family, const Tensor& x) const {
  const Flags asked = job_flags();
  return {family,
          x.dtype,
          residual.dtype,
          norm_width(x.width()),
          is_aligned() && normfuse::is_aligned(x),
          (weight && weight.dtype != x.dtype) || (post_weight && post_weight.dtype != x.dtype),
          stages_for(asked),
          bool(asked & kAnyFormatFlags)};
}

Flags Request::job_flags() const {
  Flags unused = kHostOptions | (residual || residual_out ? Flags{0} : Flags{kRoundSum});
  // Groups are just rows to a kernel, unless each has its own part of the weight.
  if (weight.elements <= group_size) unused |= kHasGroupSize;
  const bool implies_rounding = post_weight && !(flags & kUnroundedSum);
  return ((flags | given_flags()) & ~unused) | (implies_rounding ? Flags{kRoundSum} : Flags{0});
}

Job Request::job(const Tensor& x, int64_t rows, int64_t width) const {
  Job job = Operands::job(norm_width(width), job_flags() | row_of(values.dtype).flag);
  if (post_weight) job.post_offset = static_cast<float>(weight_offset);
  if (cos_sin) {
    job.table_rows = reachable_rows(cos_sin);
    job.pairs = static_cast<int32_t>(cos_sin.width() / 2);
  }
  if (expert_index) {
    job.expert_rows = reachable_rows(x);
    job.top_k = static_cast<int32_t>(expert_index.width());
  }
  if (flags & kPassThrough) job.multiplier = 1;
  if (values) describe_format(job, rows, width);
  job.largest = static_cast<float>(row_of(values ? values.dtype : Dtype::kE5m2).largest);
  return job;
}

}  // namespace normfuse
