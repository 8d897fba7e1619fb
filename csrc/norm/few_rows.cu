// The local norm for few rows, where latency is all. Unlike the Triton kernels, these fit their
// threads to the width and can spread a row over a cluster. Compiled once for each 16-bit format.
#include "epilogue/row.h"

namespace normfuse {

struct TwoJobs {
  Job job[2];
};

// The grid is (heads x cluster, outer, job).
template <class S>
NORMFUSE_DEVICE void norm_one_row(const Job& job) {
  typename S::Team team;
  const int outer = gpu::block_y(), inner = team.index();
  Row<true> x(job.x, outer, inner, job.width, S::T::kBytes);
  gpu::settle(x.start);
  Epilogue<S> epilogue(job, team, outer, inner);
  auto source = [&](int chunk, Packed(&vectors)[S::kVectors]) {
    NORMFUSE_UNROLL
    for (int v = 0; v < S::kVectors; ++v) vectors[v] = x.load(team.column(chunk, v));
  };
  team.open(!S::kLean);
  gpu::wait_for_producers();
  epilogue.run(source, [](int, const Packed&) {}, true);
}

template <uint32_t kFlags, bool kClustered>
using Lean = Shape<NORMFUSE_FORMAT, 2, kFlags, kReleaseEarly, kClustered>;

NORMFUSE_KERNEL(norm_lean, Job) { norm_one_row<Lean<kLeanNorm, false>>(p); }
NORMFUSE_KERNEL(norm_lean_clustered, Job) { norm_one_row<Lean<kLeanNorm, true>>(p); }
NORMFUSE_KERNEL(add_lean, Job) { norm_one_row<Lean<kLeanAdd, false>>(p); }
NORMFUSE_KERNEL(add_lean_clustered, Job) { norm_one_row<Lean<kLeanAdd, true>>(p); }
NORMFUSE_KERNEL(norm_any, Job) { norm_one_row<Shape<NORMFUSE_FORMAT, 2, 0, kAnyFlags, true>>(p); }

NORMFUSE_KERNEL(dual_lean, TwoJobs) {
  const Job& job = p.job[gpu::block_z()];
  if (gpu::block_x() >= job.heads || gpu::block_y() * job.heads >= job.rows) return;
  norm_one_row<Lean<kLeanNorm, false>>(job);
}

}  // namespace normfuse
