#include "norm/request.h"

#include <cfloat>
#include <cmath>

#include "norm/rows.h"

namespace normfuse {
namespace {

// Bounds that keep a scale and its reciprocal normal in fp32.
constexpr double kLeastScale = 0x1p-126, kGreatestScale = 0x1p126;

std::string shown(double value) { return std::isnan(value) ? "nan" : text(value); }

float largest_of(Dtype fp8) {
  return fp8 == Dtype::kE4m3 ? 448 : fp8 == Dtype::kE4m3Fnuz ? 240 : 57344;
}

}  // namespace

void check_rows(const Tensor& x) {
  x.expect_dtype({Dtype::kBf16, Dtype::kFp16, Dtype::kFp32});
  if (x.dims() == 0) raise(kValueError, x.name, " has no dimensions, but must have at least one");
  if (x.width() > kMaxWidth)
    raise(kValueError, x.name, " has width ", x.width(), ", but may have at most ", kMaxWidth);
}

float checked_eps(Name name, double eps) {
  if (!(eps >= 0 && eps <= FLT_MAX))
    raise(kValueError, name, " is ", shown(eps), ", but must be finite and not negative");
  return static_cast<float>(eps);
}

float checked_finite(Name name, double value) {
  if (!(std::abs(value) <= FLT_MAX))
    raise(kValueError, name, " is ", shown(value), ", but must be finite");
  return static_cast<float>(value);
}

Request::Request(Arguments& arguments, const Tensor& x, const char* suffix, uint32_t allowed_flags)
    : residual(arguments.optional_tensor({"residual", suffix})),
      weight(arguments.optional_tensor({"weight", suffix})),
      out(arguments.optional_tensor({"out", suffix})),
      residual_out(arguments.optional_tensor({"residual_out", suffix})),
      rstd(arguments.optional_tensor({"rstd", suffix})),
      values(arguments.optional_tensor({"values", suffix})),
      scales(arguments.optional_tensor({"scales", suffix})),
      eps(arguments.number({"eps", *suffix == '2' ? suffix : ""})),
      multiplier(arguments.number({"multiplier"})),
      weight_offset(arguments.number({"weight_offset"})),
      static_scale(arguments.number({"scale", suffix})),
      flags(static_cast<uint32_t>(arguments.integer({"flags"}, 0, UINT32_MAX))),
      suffix(suffix) {
  if (flags & ~allowed_flags)
    raise(kValueError, "flags has bits ", flags & ~allowed_flags, " that this call does not take");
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

void Request::check(const Tensor& x, Sizes shape, Sizes residual_shape) const {
  const DLDevice device = x.raw->device;
  residual.expect(device, {x.dtype, Dtype::kFp32}, residual_shape);
  weight.expect(device, {x.dtype, Dtype::kFp32}, {shape.at + shape.count - 1, 1});
  if (!values) out.expect_given();
  out.expect(device, {x.dtype}, shape);
  if (!residual) residual_out.expect_absent("when there is no residual");
  residual_out.expect(device, {residual.dtype}, residual_shape);
  rstd.expect(device, {Dtype::kFp32}, {shape.at, shape.count - 1});
  checked_eps({"eps", *suffix == '2' ? suffix : ""}, eps);
  checked_finite({"multiplier"}, multiplier);
  checked_finite({"weight_offset"}, weight_offset);
  if (flags & kPassThrough) {
    for (const Tensor* unused : {&residual, &weight, &rstd})
      unused->expect_absent("when rows pass through");
  }
  check_fp8(x, shape);
}

void Request::check_fp8(const Tensor& x, Sizes shape) const {
  const bool per_row = flags & kScalePerRow, per_block = flags & kScalePerBlock;
  if (per_row && per_block) raise(kValueError, "scales can be per row or per block, but not both");
  if ((flags & kPowerOfTwo) && !per_row && !per_block)
    raise(kValueError, "a static scale cannot be rounded to a power of two");
  if (!values && !scales && !per_row && !per_block) return;
  values.expect_given();

  const DLDevice device = x.raw->device;
  const GpuFacts& facts = Gpu::of(device, x.name).facts;
  if (!facts.fp8)
    raise(kValueError, "FP8 needs sm_89, gfx942 or later, but ", spelled(device), " is ",
          facts.architecture);
  const Dtype e4m3 = facts.fnuz ? Dtype::kE4m3Fnuz : Dtype::kE4m3,
              e5m2 = facts.fnuz ? Dtype::kE5m2Fnuz : Dtype::kE5m2;
  values.expect(device, {e4m3, per_row || per_block ? e4m3 : e5m2}, shape);

  const int64_t width = shape.at[shape.count - 1];
  if (per_block && width % kScaleBlock) {
    raise(kValueError, "block scales need a width that is a multiple of ", kScaleBlock,
          ", but the width is ", width);
  }
  if (per_row && width == 0)
    raise(kValueError, "row scales need at least one column, but the width is 0");
  if (per_row || per_block) {
    int64_t wanted[2] = {1, per_row ? 1 : width / kScaleBlock};
    for (int dim = 0; dim + 1 < shape.count; ++dim) wanted[0] *= shape.at[dim];
    scales.expect_given();
    scales.expect(device, {Dtype::kFp32}, {wanted, 2});
  } else if (scales) {
    const Tensor scale = scales.renamed({"scale", suffix});
    scale.expect_device(device);
    scale.expect_dtype({Dtype::kFp32});
    if (scale.elements != 1)
      raise(kValueError, scale.name, " has ", scale.elements, " elements, but must have one");
  } else if (!(static_scale >= kLeastScale && static_scale <= kGreatestScale)) {
    raise(kValueError, Name{"scale", suffix}, " is ", shown(static_scale),
          ", but must be from 2^-126 to 2^126");
  }
}

void Request::add_to(OverlapCheck& overlaps, const Tensor* out_replaces, bool with_out) const {
  overlaps.reads(residual);
  overlaps.reads(weight);
  if (with_out) overlaps.writes(out, out_replaces);
  overlaps.writes(residual_out, &residual);
  overlaps.writes(rstd);
  overlaps.writes(values);
  if (flags & (kScalePerRow | kScalePerBlock)) {
    overlaps.writes(scales);
  } else {
    overlaps.reads(scales);
  }
}

bool Request::is_aligned() const {
  using normfuse::is_aligned;
  return is_aligned(residual) && is_aligned(weight) && is_aligned(out) &&
         is_aligned(residual_out) && is_aligned(values);
}

Needs Request::needs(Family family, const Tensor& x) const {
  const bool fp32_weight = weight && weight.dtype != x.dtype;
  return {
      family,      x.dtype,     residual.dtype, x.width(), is_aligned() && normfuse::is_aligned(x),
      fp32_weight, bool(values)};
}

Job Request::job(int64_t width) const {
  const bool passes = flags & kPassThrough;
  Job job = {};
  job.width = static_cast<int32_t>(width);
  job.flags =
      flags & ~(kOutIsX | kResidualOutIsResidual | kShardedResidual | (residual ? 0u : kRoundSum));
  auto note = [&](bool fact, Fact bit) { job.flags |= fact ? bit : 0u; };
  note(bool(residual), kHasResidual);
  note(bool(weight), kHasWeight);
  note(bool(out), kHasOut);
  note(bool(residual_out), kHasResidualOut);
  note(bool(rstd), kHasRstd);
  note(bool(values), kHasFp8);
  note(bool(scales), kHasScales);
  note(weight.dtype == Dtype::kFp32, kWeightFp32);
  note(residual.dtype == Dtype::kFp32, kResidualFp32);
  note(values.dtype == Dtype::kE5m2 || values.dtype == Dtype::kE5m2Fnuz, kFp8E5m2);
  job.eps = static_cast<float>(eps);
  job.inverse_width = 1.0f / static_cast<float>(width);
  job.multiplier = passes ? 1.0f : static_cast<float>(multiplier);
  job.weight_offset = weight ? static_cast<float>(weight_offset) : 1.0f;
  job.static_scale = values && !scales ? static_cast<float>(static_scale) : 1.0f;
  job.fp8_max = largest_of(values.dtype);
  return job;
}

}  // namespace normfuse
