// The exported forward norms: check, return if empty, choose a kernel, launch.
#include "norm/few_rows.h"
#include "norm/request.h"
#include "norm/rows.h"

namespace normfuse {
namespace {

class Rows {
 public:
  Rows(const Tensor& x, const Request& r)
      : followers_{{&x},
                   {&r.residual},
                   {&r.weight, Follower::kNotAtAll},
                   {&r.out},
                   {&r.residual_out},
                   {&r.rstd, Follower::kOnePerRow},
                   {&r.values},
                   {&r.scales, r.flags & (kScalePerRow | kScalePerBlock) ? Follower::kFlatRows
                                                                         : Follower::kNotAtAll}},
        space_(x.shape(), followers_),
        job_(r.job(x.width())) {}

  bool is_one_launch() const { return space_.is_one_launch(); }

  template <class Visit>
  void for_each_job(Visit visit) const {
    space_.for_each_launch([&](int32_t rows, int32_t heads, const Operand(&operands)[8]) {
      Job job = job_;
      job.rows = rows;
      job.heads = heads;
      Operand* fields[] = {&job.x,    &job.residual, &job.weight, &job.out, &job.residual_out,
                           &job.rstd, &job.fp8,      &job.scales};
      for (int i = 0; i < 8; ++i) *fields[i] = operands[i];
      visit(job);
    });
  }

 private:
  const Follower followers_[8];
  const RowSpace<8> space_;
  const Job job_;
};

int64_t tiles(const Job& job, const Variant& variant) {
  return (job.rows + variant.rows - 1) / variant.rows;
}

void launch_norm(const Tensor& x, const Request& request) {
  Gpu& gpu = Gpu::of(x.raw->device, x.name);
  if (x.elements == 0) return;
  const Needs needs = request.needs(Family::kForward, x);
  Rows(x, request).for_each_job([&](const Job& job) {
    if (needs.aligned && launch_few_rows(gpu, x.dtype, job)) return;
    const Variant& variant = choose_variant(needs);
    gpu.launch(variant, tiles(job, variant), job.flags & kPdl, job);
  });
}

bool launch_together(const Tensor (&x)[2], const Request (&requests)[2]) {
  if (x[0].elements == 0 || x[1].elements == 0) return false;
  Gpu& gpu = Gpu::of(x[0].raw->device, x[0].name);
  struct {
    Job job[2];
  } both;
  for (int i = 0; i < 2; ++i) {
    const Rows rows(x[i], requests[i]);
    if (!rows.is_one_launch()) return false;
    rows.for_each_job([&](const Job& job) { both.job[i] = job; });
  }
  const Needs a = requests[0].needs(Family::kDual, x[0]),
              b = requests[1].needs(Family::kDual, x[1]);
  const Needs needs = {a.family,
                       a.dtype,
                       a.residual,
                       std::max(a.width, b.width),
                       a.aligned && b.aligned,
                       a.fp32_weight || b.fp32_weight,
                       a.quantize || b.quantize};
  if (needs.aligned && launch_few_rows(gpu, needs.dtype, both.job)) return true;
  const Variant& variant = choose_variant(needs);
  gpu.launch(variant, tiles(both.job[0], variant) + tiles(both.job[1], variant),
             both.job[0].flags & kPdl, both);
  return true;
}

void dual_norm(const Tensor (&x)[2], const Request (&requests)[2]) {
  OverlapCheck overlaps;
  for (int i = 0; i < 2; ++i) {
    check_rows(x[i]);
    x[i].expect_device(x[0].raw->device);
    x[i].expect_dtype({x[0].dtype});
    requests[i].residual.expect_absent("in a dual norm");
    requests[i].check(x[i], x[i].shape(), x[i].shape());
    overlaps.reads(x[i]);
    requests[i].add_to(overlaps, &x[i]);
  }
  overlaps.run();
  if (launch_together(x, requests)) return;
  for (int i = 0; i < 2; ++i) launch_norm(x[i], requests[i]);
}

}  // namespace

NORMFUSE_EXPORT(norm, 1 + kRequestArguments, 1 + kRequestArguments) {
  const Tensor x = arguments.tensor({"x"});
  const Request request(arguments, x, "", kLocalFlags);
  check_rows(x);
  request.check(x, x.shape(), x.shape());
  OverlapCheck overlaps;
  overlaps.reads(x);
  request.add_to(overlaps, &x);
  overlaps.run();
  launch_norm(x, request);
}

NORMFUSE_EXPORT(dual_norm, 2 + 2 * kRequestArguments, 2 + 2 * kRequestArguments) {
  Tensor x[2];
  Request requests[2];
  for (int i = 0; i < 2; ++i) {
    const char* suffix = i ? "2" : "1";
    x[i] = arguments.tensor({"x", suffix});
    requests[i] = Request(arguments, x[i], suffix, kLocalFlags);
  }
  dual_norm(x, requests);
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
      arguments.integer({"enable_pdl"}, 0, 1) ? uint32_t{kPdl} : 0u;
  dual_norm(x, requests);
}

}  // namespace normfuse
