// The exported backward pass. python/normfuse/kernels/backward.py has the formulas.
#include "norm/request.h"
#include "norm/rows.h"

namespace normfuse {
namespace {

struct Backward {
  Tensor d_out, d_residual_out, saved, weight, rstd, d_x, d_residual, d_weight, partials;
  float eps, multiplier, weight_offset, saved_scale;
  bool pdl;
};

void check(const Backward& b) {
  check_rows(b.d_out);
  const DLDevice device = b.d_out.raw->device;
  const Dtype dtype = b.d_out.dtype;
  const Sizes shape = b.d_out.shape(), width = {shape.at + shape.count - 1, 1};
  b.saved.expect(device, {dtype, Dtype::kFp32}, shape);
  b.d_residual_out.expect(device, {b.saved.dtype}, shape);
  b.weight.expect(device, {dtype, Dtype::kFp32}, width);
  b.rstd.expect(device, {Dtype::kFp32}, {shape.at, shape.count - 1});
  b.d_x.expect(device, {dtype}, shape);
  b.d_residual.expect(device, {b.saved.dtype}, shape);
  if (!b.weight) b.d_weight.expect_absent("when there is no weight");
  b.d_weight.expect(device, {b.weight.dtype}, width);
  if (b.d_weight) {
    b.partials.expect_given();
    const int64_t wanted[] = {b.partials.dims() == 2 ? std::max<int64_t>(b.partials.size(0), 1) : 1,
                              *width.at};
    b.partials.expect(device, {Dtype::kFp32}, {wanted, 2});
    if (b.partials.elements && ((wanted[0] > 1 && b.partials.stride(0) != wanted[1]) ||
                                (wanted[1] > 1 && b.partials.stride(1) != 1))) {
      raise(kValueError, "partials must be contiguous");
    }
  } else {
    b.partials.expect_absent("when there is no d_weight");
  }
  OverlapCheck overlaps;
  for (const Tensor* input : {&b.d_out, &b.d_residual_out, &b.saved, &b.weight, &b.rstd})
    overlaps.reads(*input);
  for (const Tensor* output : {&b.d_x, &b.d_residual, &b.d_weight, &b.partials})
    overlaps.writes(*output);
  overlaps.run();
}

void launch_weight_gradient(Gpu& gpu, const Backward& b, int64_t shares) {
  const int64_t width = b.d_weight.width();
  const Variant& variant = choose_variant(
      {Family::kWeightGradient, b.d_weight.dtype, Dtype::kOther, width, false, false, false});
  const WeightGradientJob job = {b.partials.data, b.d_weight.data,
                                 width > 1 ? b.d_weight.stride(0) : 0, static_cast<int32_t>(shares),
                                 static_cast<int32_t>(width)};
  gpu.launch(variant, (width + variant.columns - 1) / variant.columns, b.pdl, job);
}

// Returns how many rows of `partials` the launches filled.
int64_t launch_rows(Gpu& gpu, const Backward& b) {
  const Follower followers[] = {{&b.saved},
                                {&b.weight, Follower::kNotAtAll},
                                {&b.rstd, Follower::kOnePerRow},
                                {&b.d_out},
                                {&b.d_residual_out},
                                {&b.d_x},
                                {&b.d_residual}};
  const RowSpace<7> space(b.d_out.shape(), followers);
  bool aligned = is_aligned(b.partials);
  for (const Follower& follower : followers)
    aligned &= follower.kind == Follower::kOnePerRow || is_aligned(*follower.tensor);
  const int64_t width = b.d_out.width();
  const Variant& variant = choose_variant(
      {Family::kBackward, b.d_out.dtype, b.saved.dtype, width, aligned, true, false});

  int64_t programs = int64_t{gpu.facts.sms} * variant.programs_per_sm;
  if (b.partials) {
    int64_t launches = 0;
    space.for_each_launch([&](auto&&...) { ++launches; });
    programs = std::min(programs, b.partials.size(0) / launches);
    if (programs == 0)
      raise(kValueError, "partials has ", b.partials.size(0), " rows, but these strides need ",
            launches);
  }
  const uint32_t flags = (b.weight ? kHasWeight : 0u) |
                         (b.weight.dtype == Dtype::kFp32 ? kWeightFp32 : 0u) |
                         (b.rstd ? kHasRstd : 0u) | (b.d_residual_out ? kHasResidualOut : 0u);
  const uint32_t wanted =
      (b.d_x ? kWantX : 0u) | (b.d_residual ? kWantResidual : 0u) | (b.d_weight ? kWantWeight : 0u);
  int64_t shares = 0;
  space.for_each_launch([&](int32_t rows, int32_t heads, const Operand(&o)[7]) {
    const BackwardJob job = {rows,
                             heads,
                             static_cast<int32_t>(width),
                             flags,
                             b.eps,
                             1.0f / static_cast<float>(width),
                             b.multiplier,
                             b.weight ? b.weight_offset : 1.0f,
                             o[0],
                             o[1],
                             o[2],
                             o[3],
                             o[4],
                             o[5],
                             o[6],
                             b.partials ? b.partials.data + shares * width * 4 : nullptr,
                             b.saved_scale,
                             wanted};
    const int64_t grid = std::min<int64_t>(programs, (rows + variant.rows - 1) / variant.rows);
    gpu.launch(variant, grid, b.pdl, job);
    shares += grid;
  });
  return shares;
}

}  // namespace

NORMFUSE_EXPORT(norm_backward, 14, 14) {
  const Backward b = {
      arguments.tensor({"d_out"}),
      arguments.optional_tensor({"d_residual_out"}),
      arguments.tensor({"saved"}),
      arguments.optional_tensor({"weight"}),
      arguments.optional_tensor({"rstd"}),
      arguments.optional_tensor({"d_x"}),
      arguments.optional_tensor({"d_residual"}),
      arguments.optional_tensor({"d_weight"}),
      arguments.optional_tensor({"partials"}),
      checked_eps({"eps"}, arguments.number({"eps"})),
      checked_finite({"multiplier"}, arguments.number({"multiplier"})),
      checked_finite({"weight_offset"}, arguments.number({"weight_offset"})),
      checked_finite({"saved_scale"}, arguments.number({"saved_scale"})),
      arguments.integer({"pdl"}, 0, 1) != 0,
  };
  check(b);
  Gpu& gpu = Gpu::of(b.d_out.raw->device, b.d_out.name);
  const bool has_work = b.d_out.elements && (b.d_x || b.d_residual || b.d_weight);
  const int64_t shares = has_work ? launch_rows(gpu, b) : 0;
  if (b.d_weight.elements) launch_weight_gradient(gpu, b, shares);
}

}  // namespace normfuse
