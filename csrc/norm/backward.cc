// The exported backward pass. python/normfuse/kernels/backward.py has the formulas.
#include "launch/gpu.h"
#include "launch/rows.h"

namespace normfuse {
namespace {

class Backward : public Operands<BackwardTable> {
 public:
  explicit Backward(Arguments& arguments) : d_out_(arguments.tensor({"d_out"})) {
    read(arguments, "");
    pdl_ = arguments.integer({"pdl"}, 0, 1);
    check_rows(d_out_);
    check(d_out_, d_out_.shape(), d_out_.shape(), Function::kNorm);
    if (gate || group_size) saved.expect_dtype(only(d_out_.dtype));
    if (d_weight) check_partials();
    OverlapCheck overlaps;
    overlaps.reads(d_out_);
    add_to(overlaps, nullptr, false);
    overlaps.run();
  }

  void launch() const {
    Gpu& gpu = Gpu::of(d_out_.raw->device, d_out_.name);
    const bool has_work = d_out_.elements && (d_x || d_residual || d_gate || d_weight);
    const int64_t shares = has_work ? launch_rows(gpu) : 0;
    if (d_weight.elements) launch_weight_gradient(gpu, shares);
  }

 private:
  void check_partials() const {
    partials.expect_given();
    const int64_t wanted[] = {partials.dims() == 2 ? std::max<int64_t>(partials.size(0), 1) : 1,
                              d_out_.width()};
    partials.expect(d_out_.raw->device, only(Dtype::kFp32), {wanted, 2});
    if (partials.elements && ((wanted[0] > 1 && partials.stride(0) != wanted[1]) ||
                              (wanted[1] > 1 && partials.stride(1) != 1))) {
      raise(kValueError, "partials must be contiguous");
    }
  }

  // Returns how many shares of d_weight the launches wrote. A row of `partials` holds one for each
  // group, if the weight has one group's width.
  int64_t launch_rows(Gpu& gpu) const {
    const int64_t width = d_out_.width(), group = norm_width(width), groups = width / group;
    // As in the forward pass, that flag says that each group has its own part of the weight.
    BackwardJob whole = job(group, given_flags() & ~(weight.elements > group ? 0 : kHasGroupSize));
    whole.groups = static_cast<int32_t>(groups);
    whole.wanted = (d_x ? kWantX : 0) | (d_residual ? kWantResidual : 0) |
                   (d_weight ? kWantWeight : 0) | (d_gate ? kWantGate : 0);
    RowSpace<BackwardTable> rows(d_out_, &BackwardJob::d_out, d_out_.shape(), *this, whole);
    const bool aligned =
        is_aligned() && normfuse::is_aligned(d_out_) && normfuse::is_aligned(partials);
    const uint32_t stages = stages_for(given_flags() & (kHasGate | kHasGroupSize));
    const Variant& variant = choose_variant(
        {Family::kBackward, d_out_.dtype, saved.dtype, group, aligned, false, stages});

    // For each group.
    int64_t programs = std::max<int64_t>(1, gpu.facts.sms * variant.programs_per_sm / groups);
    if (partials) {
      int64_t launches = 0;
      rows.for_each_job([&](const BackwardJob&) { ++launches; });
      programs = std::min(programs, partials.size(0) / launches);
      if (programs == 0) {
        raise(kValueError, "partials has ", partials.size(0), " rows, but these strides need ",
              launches);
      }
    }
    int64_t shares = 0;
    rows.for_each_job([&](BackwardJob job) {
      job.partials = partials ? partials.data + shares * width * 4 : nullptr;
      const int64_t grid = std::min<int64_t>(programs, divide_up(job.rows, variant.rows));
      gpu.launch(variant, grid * groups, pdl_, job, {job.rows * groups, group});
      shares += grid;
    });
    return d_weight.elements == width ? shares : shares * groups;
  }

  void launch_weight_gradient(Gpu& gpu, int64_t shares) const {
    const int width = static_cast<int>(d_weight.width());
    const Variant& variant =
        choose_variant({Family::kWeightGradient, d_weight.dtype, Dtype::kOther, width, false});
    const WeightGradientJob job = {partials.data, d_weight.data, width > 1 ? d_weight.stride(0) : 0,
                                   static_cast<int32_t>(shares), width};
    gpu.launch(variant, divide_up(width, variant.columns), pdl_, job, {shares, width});
  }

  const Tensor d_out_;
  bool pdl_;
};

}  // namespace

NORMFUSE_EXPORT(norm_backward, 1 + BackwardTable::kArguments, 1 + BackwardTable::kArguments) {
  Backward(arguments).launch();
}

}  // namespace normfuse
