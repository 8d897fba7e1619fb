// The local norm for few rows, where latency is all. Unlike the Triton kernels, these fit their
// threads to the width and can spread a row over a cluster. Compiled once for each 16-bit format.
#include "epilogue/row.h"

namespace normfuse {

struct TwoJobs {
  CompactJob job[2];
};

// The grid is (heads x cluster, outers, job).
template <class S>
NORMFUSE_DEVICE void norm_one_row(const CompactJob& compact_job) {
  const Job job = expand(compact_job);
  typename S::Team team;
  const int outer = gpu::block_y(), inner = team.index();
  Row<true> x(job.x, outer, inner, job.width, S::T::kBytes);
  gpu::settle(x.start);
  Epilogue<S> epilogue(job, team, outer, inner);
  auto source = [&](int chunk, Packed(&vectors)[S::kVectors]) {
    NORMFUSE_UNROLL
    for (int v = 0; v < S::kVectors; ++v) vectors[v] = x.load(team.column(chunk, v));
    team.await_open();
  };
  team.open(S::kMayFindPeak);
  gpu::wait_for_producers();
  epilogue.run(source, [](int, const Packed&) {}, true);
}

template <int kVectors, uint32_t kFlags, Blocks kBlocks, uint32_t kMaybe = 0>
using Lean =
    Shape<NORMFUSE_FORMAT, kVectors, kFlags, kMaybe | (kBlocks == Blocks::kOne ? 0 : kReleaseFlags),
          kBlocks, kBlocks == Blocks::kOne ? 16 * kVectors : 32>;

// A number in a name is the vectors that a thread holds.
#define NORMFUSE_LEAN(name, flags)                                                         \
  NORMFUSE_KERNEL(name##_1, CompactJob) { norm_one_row<Lean<1, flags, Blocks::kOne>>(p); } \
  NORMFUSE_KERNEL(name##_1_clustered, CompactJob) {                                        \
    norm_one_row<Lean<1, flags, Blocks::kMany>>(p);                                        \
  }                                                                                        \
  NORMFUSE_KERNEL(name##_2, CompactJob) { norm_one_row<Lean<2, flags, Blocks::kOne>>(p); } \
  NORMFUSE_KERNEL(name##_2_clustered, CompactJob) {                                        \
    norm_one_row<Lean<2, flags, Blocks::kMany>>(p);                                        \
  }

NORMFUSE_LEAN(norm, kLeanNorm)
NORMFUSE_LEAN(add, kLeanAdd)
NORMFUSE_KERNEL(norm_options, CompactJob) {
  norm_one_row<Lean<1, kLeanNorm, Blocks::kEither, kLeanOptions>>(p);
}
NORMFUSE_KERNEL(add_fp8, CompactJob) {
  norm_one_row<Lean<1, kLeanFp8, Blocks::kEither, kLeanFp8Options>>(p);
}
NORMFUSE_KERNEL(norm_any, CompactJob) {
  norm_one_row<Shape<NORMFUSE_FORMAT, 2, 0, kAnyFlags, Blocks::kEither, 256>>(p);
}

NORMFUSE_KERNEL(dual_lean, TwoJobs) {
  const CompactJob& job = p.job[gpu::block_z()];
  if (gpu::block_x() >= job.heads || gpu::block_y() >= job.outers) return;
  norm_one_row<Lean<1, kLeanNorm, Blocks::kOne>>(job);
}

}  // namespace normfuse
