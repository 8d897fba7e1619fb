// The exported forward norms: check, return if empty, choose a kernel, launch.
#include <array>

#include "launch/rows.h"
#include "norm/choice.h"
#include "norm/request.h"

namespace normfuse {
namespace {

// What a call says of its launches, which changes no result.
struct Tuning {
  static Tuning of(const Arguments& arguments) {
    return {forced_choice(arguments), Prefetch(arguments)};
  }

  // A hint serves one launch at most.
  Tuning unhinted() const { return {forced, {}}; }

  std::optional<Choice> forced;
  Prefetch prefetch;
};

RowSpace<ForwardTable> rows_of(const Tensor& x, Sizes shape, const Request& request) {
  const int64_t groups = request.group_size ? x.width() / request.norm_width(x.width()) : 1;
  return {x, &Job::x, shape, request, request.job(x, shape.rows(), x.width()), groups};
}

// Or a refusal could come after something had been written.
void expect_one_launch(const Tuning& tuning, bool is_one_launch) {
  if (tuning.forced && tuning.forced->kernel && !is_one_launch)
    refuse(*tuning.forced->kernel, "the rows do not make exactly one launch");
}

// `parameters` is one job, or an array of two.
template <class Parameters>
void launch(Gpu& gpu, const Needs& needs, const Parameters& parameters, const Job* jobs,
            const Tuning& tuning) {
  constexpr int kCount = sizeof(Parameters) / sizeof(Job);
  if (launch_native(gpu, needs, jobs, kCount, tuning.forced, tuning.prefetch)) return;
  const Variant& variant = choose_variant(needs);
  int64_t programs = 0, rows = 0;
  for (int i = 0; i < kCount; ++i) {
    programs += divide_up(jobs[i].rows, variant.rows);
    rows += jobs[i].rows;
  }
  gpu.launch(variant, programs, jobs[0].flags & kPdl, parameters, {rows, needs.width});
}

void launch_norm(const Tensor& x, Sizes shape, const Request& request, const Tuning& tuning) {
  Gpu& gpu = Gpu::of(x.raw->device, x.name);
  if (std::count(shape.at, shape.at + shape.count, 0)) return;
  if (request.scale_spans_groups(x.width())) {
    expect_one_launch(tuning, false);
    launch_norm(x, shape, request.without_quantizer(), tuning.unhinted());
    return launch_norm(request.out, shape, request.quantizer_alone(), tuning);
  }
  const Needs needs = request.needs(Family::kForward, x);
  auto rows = rows_of(x, shape, request);
  expect_one_launch(tuning, rows.is_one_launch());
  auto launch_each = [&](const Tuning& each) {
    rows.for_each_job([&](const Job& job) { launch(gpu, needs, job, &job, each); });
  };
  rows.is_one_launch() ? launch_each(tuning) : launch_each(tuning.unhinted());
}

bool launch_together(const Tensor (&x)[2], const Request (&requests)[2], const Tuning& tuning) {
  if (x[0].elements == 0 || x[1].elements == 0) return false;
  Gpu& gpu = Gpu::of(x[0].raw->device, x[0].name);
  std::array<Job, 2> jobs;
  for (int i = 0; i < 2; ++i) {
    auto rows = rows_of(x[i], x[i].shape(), requests[i]);
    if (!rows.is_one_launch()) return false;
    rows.for_each_job([&](const Job& job) { jobs[i] = job; });
  }
  Needs needs = requests[0].needs(Family::kDual, x[0]);
  const Needs second = requests[1].needs(Family::kDual, x[1]);
  needs.width = std::max(needs.width, second.width);
  needs.aligned &= second.aligned;
  needs.fp32_weight |= second.fp32_weight;
  needs.stages |= second.stages;
  needs.any_format |= second.any_format;
  launch(gpu, needs, jobs, jobs.data(), tuning);
  return true;
}

void dual_norm(const Tensor (&x)[2], const Request (&requests)[2], const Tuning& tuning) {
  OverlapCheck overlaps;
  for (int i = 0; i < 2; ++i) {
    check_rows(x[i]);
    x[i].expect_device(x[0].raw->device);
    x[i].expect_dtype(only(x[0].dtype));
    requests[i].check(x[i], x[i].shape(), x[i].shape(), Function::kDual);
    overlaps.reads(x[i]);
    requests[i].add_to(overlaps, &x[i]);
  }
  overlaps.run();
  if (launch_together(x, requests, tuning)) return;
  expect_one_launch(tuning, false);
  for (int i = 0; i < 2; ++i)
    launch_norm(x[i], x[i].shape(), requests[i], i ? tuning : tuning.unhinted());
}

}  // namespace

NORMFUSE_EXPORT(norm, 1 + kRequestArguments, 1 + kRequestArguments) {
  const Tensor x = arguments.tensor({"x"});
  Request request;
  request.read(arguments, x, "", "", kLocalOptions);
  check_rows(x);
  const Sizes shape = request.source_shape(x);
  request.check(x, shape, shape, Function::kNorm);
  OverlapCheck overlaps;
  overlaps.reads(x);
  request.add_to(overlaps, &x);
  overlaps.run();
  launch_norm(x, shape, request, Tuning::of(arguments));
}

NORMFUSE_EXPORT(dual_norm, 2 + 2 * kRequestArguments, 2 + 2 * kRequestArguments) {
  Tensor x[2];
  Request requests[2];
  for (int i = 0; i < 2; ++i) {
    const char* suffix = i ? "2" : "1";
    x[i] = arguments.tensor({"x", suffix});
    requests[i].read(arguments, x[i], suffix, suffix, kLocalOptions);
  }
  dual_norm(x, requests, Tuning::of(arguments));
}

// TokenSpeed's signature.
NORMFUSE_EXPORT(rmsnorm_fused_parallel, 8, 8) {
  Tensor x[2];
  Request requests[2];
  for (int i = 0; i < 2; ++i) {
    const char* suffix = i ? "2" : "1";
    x[i] = arguments.tensor({"input", suffix});
    requests[i].weight = arguments.tensor({"weight", suffix});
    requests[i].out = arguments.tensor({"output", suffix});
  }
  requests[0].eps = requests[1].eps = arguments.number({"eps"});
  requests[0].flags = requests[1].flags =
      arguments.integer({"enable_pdl"}, 0, 1) ? Flags{kPdl} : Flags{0};
  dual_norm(x, requests, Tuning::of(arguments));
}

}  // namespace normfuse
