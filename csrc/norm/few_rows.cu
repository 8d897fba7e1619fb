// The local norm for few rows, where latency is all, and for very wide ones. Unlike the Triton
// kernels, these fit their threads to the width and can spread a row over a cluster. Compiled once
// for each 16-bit dtype.
#include "epilogue/epilogue.h"

namespace normfuse {

struct TwoJobs {
  CompactJob job[2];
};

// How the grid, (heads x cluster, outers, job), covers the rows. A linear one has one dimension,
// which runs through the rows of one job and then those of the other.
enum class Grid { kFlat, kFits, kOverruns, kLinear };

// `skipped` counts the places in a linear grid that the job before has.
template <class R, Grid kGrid>
NORMFUSE_DEVICE void norm_one_row(const CompactJob& compact_job, int skipped = 0) {
  Job job = expand(compact_job);
  typename R::Cluster cluster;
  int outer = kGrid == Grid::kFlat || kGrid == Grid::kLinear ? 0 : gpu::block_y();
  int inner = cluster.index() - skipped;
  if (kGrid == Grid::kLinear && compact_job.outers > 1) {
    outer = static_cast<unsigned>(inner) / static_cast<unsigned>(compact_job.heads);
    inner -= outer * compact_job.heads;
  }
  if (kGrid >= Grid::kOverruns && (inner >= compact_job.heads || outer >= compact_job.outers)) {
    if (R::kFit == Fit::kExact) return;
    job.width = 0;  // part of a warp must stay for the rest's shuffles
  }
  Source<R> source(job, outer, inner, job.width);
  source.materialize();
  Epilogue<R> epilogue(job, cluster, outer, inner);
  auto fill = [&](int chunk, Packed(&vectors)[R::kVectors]) {
    NORMFUSE_UNROLL
    for (int v = 0; v < R::kVectors; ++v) vectors[v] = source.read(cluster.column(chunk, v));
    cluster.await_open();
  };
  cluster.open(R::kReducesAgain);
  if (R::has(job, kPrefetch)) epilogue.prefetch(source);
  gpu::wait_for_producers();
  epilogue.run(fill, [](int, const Packed&) {}, true);
}

template <class R, Grid kGrid>
NORMFUSE_DEVICE void dual_norm(const TwoJobs& p) {
  bool is_first = gpu::block_z() == 0;
  int skipped = 0;
  if constexpr (kGrid == Grid::kLinear) {
    const int in_cta = R::Cluster::in_cta();  // a power of two
    skipped = (p.job[0].outers * p.job[0].heads + in_cta - 1) & -in_cta;
    is_first = gpu::block_x() * in_cta < skipped;
  }
  // Two copies, since indexing the parameters would slow every read of them.
  if (is_first) {
    norm_one_row<R, kGrid>(p.job[0]);
  } else {
    norm_one_row<R, kGrid>(p.job[1], skipped);
  }
}

}  // namespace normfuse

#include "spec/few_rows.h"
