#include "norm/request.h"

namespace normfuse {
namespace {

// Bounds that keep a scale and its reciprocal normal in fp32.
constexpr double kLeastScale = 0x1p-126, kGreatestScale = 0x1p126;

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

bool Request::scale_spans_groups(int64_t width) const {
  if (!(flags & kComputedScaleFlags) || norm_width(width) >= width) return false;
  return !format().group || norm_width(width) % format().group;
}

Request Request::without_quantizer() const {
  Request rest = *this;
  rest.values = rest.scales = {};
  rest.flags &= ~kEveryRankFlags;
  return rest;
}

Request Request::quantizer_alone() const {
  Request quantizer;
  quantizer.values = values;
  quantizer.scales = scales;
  quantizer.least_scale = least_scale;
  quantizer.flags = (flags & (kEveryRankFlags | kPdl)) | kPassThrough;
  return quantizer;
}

const Format& Request::format() const {
  for (const Format& format : kFormats) {
    if (format.flag == (flags & kFormatFlags)) return format;
  }
  raise(kValueError, "scales can be per row or per block, but not both");
}

void Request::check_format(const Tensor& x, Sizes shape) const {
  const Format& format = this->format();
  const bool computes_scales = flags & kComputedScaleFlags;
  if ((flags & kPowerOfTwo) && !computes_scales)
    raise(kValueError, "a static scale cannot be rounded to a power of two");
  if (least_scale != 0 && !computes_scales)
    raise(kValueError, "a static scale cannot have a least_scale");
  values.expect_given();

  const DLDevice device = x.raw->device;
  const Gpu& gpu = Gpu::of(device, x.name);
  if (!gpu.target.fp8) {
    raise(kValueError, "FP8 needs sm_89, gfx942 or later, but ", spelled(device), " is ",
          gpu.facts.architecture);
  }
  values.expect(device, {gpu.target.fnuz ? format.fnuz_elements : format.elements}, shape);

  const int64_t width = shape.at[shape.count - 1];
  if (computes_scales) {
    if (format.group && width % format.group) {
      raise(kValueError, format.name, " scales need a width that is a multiple of ", format.group,
            ", but the width is ", width);
    }
    if (!format.group && width == 0)
      raise(kValueError, format.name, " scales need at least one column, but the width is 0");
    int64_t wanted[2] = {1, format.group ? width / format.group : 1};
    for (int dim = 0; dim + 1 < shape.count; ++dim) wanted[0] *= shape.at[dim];
    scales.expect_given();
    scales.expect(device, {format.scale_dtypes}, {wanted, 2});
  } else if (scales) {
    const Tensor scale = scales.renamed({"scale", suffix});
    scale.expect_device(device);
    scale.expect_dtype({format.scale_dtypes});
    scale.expect_one_element();
  } else if (!(static_scale >= kLeastScale && static_scale <= kGreatestScale)) {
    raise(kValueError, Name{"scale", suffix}, " is ", shown(static_scale),
          ", but must be from 2^-126 to 2^126");
  }
}

Needs Request::needs(Family family, const Tensor& x) const {
  return {family,
          x.dtype,
          residual.dtype,
          norm_width(x.width()),
          is_aligned() && normfuse::is_aligned(x),
          (weight && weight.dtype != x.dtype) || (post_weight && post_weight.dtype != x.dtype),
          stages_for(job_flags())};
}

Flags Request::job_flags() const {
  Flags unused = kHostOptions | (residual || residual_out ? Flags{0} : Flags{kRoundSum});
  // Groups are just rows to a kernel, unless each has its own part of the weight.
  if (weight.elements <= group_size) unused |= kHasGroupSize;
  const bool implies_rounding = post_weight && !(flags & kUnroundedSum);
  return ((flags | given_flags()) & ~unused) | (implies_rounding ? Flags{kRoundSum} : Flags{0});
}

Job Request::job(const Tensor& x, int64_t width) const {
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
  if (values && !scales) job.static_scale = static_cast<float>(static_scale);
  job.largest = static_cast<float>(row_of(values ? values.dtype : Dtype::kE5m2).largest);
  return job;
}

}  // namespace normfuse
