// The local norm for few rows, where latency is all, and for very wide or quantised ones. Unlike
// the Triton kernels, these fit their threads to the width and can spread a row over a cluster.
// Compiled once for each 16-bit dtype.
#include "epilogue/many_rows.h"
#include "norm/parameters.h"
#include "prefetch/fetch.h"

namespace normfuse {

constexpr int kLookAhead = 1 << 21;  // elements; half or twice as many lose 3 to 10%

// How the grid, (heads x cluster, outers, job), covers the rows. A linear one has one dimension.
enum class Grid { kFlat, kFits, kOverruns, kLinear };

// The places that an outer index has in the grid, if each takes kHeads rows.
template <int kHeads>
NORMFUSE_DEVICE unsigned places_of(const CompactJob& job) {
  return (job.heads + kHeads - 1u) / kHeads;
}

// `skipped` counts the places before this one, in a linear grid, that the other job has. kHeads
// neighbouring heads of a token share the loads of their weights and angles.
template <class R, Grid kGrid, int kHeads = 1>
NORMFUSE_DEVICE void norm_one_row(const CompactJob& compact_job, int skipped = 0) {
  Job job = expand(compact_job);
  typename R::Cluster cluster;
  int outer = kGrid == Grid::kFlat || kGrid == Grid::kLinear ? 0 : gpu::block_y();
  int inner = cluster.index() - skipped;
  if (kGrid == Grid::kLinear && compact_job.outers > 1) {
    outer = inner / places_of<kHeads>(compact_job);
    inner -= outer * places_of<kHeads>(compact_job);
  }
  inner *= kHeads;
  if (kGrid >= Grid::kOverruns && (inner >= compact_job.heads || outer >= compact_job.outers)) {
    if (R::kFit == Fit::kExact) return;
    job.width = 0;  // part of a warp must stay for the rest's shuffles
  }
  auto source_of = [&](int head) -> Source<R> {
    return {job, outer, inner + head, head && inner + head >= job.heads ? 0 : job.width};
  };
  Source<R> source = source_of(0);
  Epilogue<R> epilogue(job, cluster, outer, inner, !R::has(job, kPrefetch));
  // In a hot loop a kernel arrives early, and has time to spare. After a GEMM it does not.
  constexpr bool kIsEarly = kGrid == Grid::kFlat;
  const uint32_t bits =
      source.materialize(kIsEarly ? cluster.column(0, 0) : 0) & epilogue.materialize(kIsEarly);
  if (kIsEarly || R::kHasFarFields)
    gpu::pin((kIsEarly || R::kHasAnyFormat ? bits : job.width & bits_of(job.out.data)) &
             R::touch_fields(job));
  cluster.open(R::kReducesAgain);
  if (R::has(job, kPrefetch)) {
    NORMFUSE_UNROLL
    for (int head = 0; head < kHeads; ++head) epilogue.prefetch(head ? source_of(head) : source);
    // Without a residual, the clusters that fit on the GPU hold too few bytes to keep the memory
    // busy. So each asks for a row that is further on.
    if (R::Cluster::kIsWide && !R::has(job, kHasResidual)) {
      const Source<R> later = source_of(kLookAhead / job.width);
      NORMFUSE_UNROLL
      for (int v = 0; v < R::kVectors; ++v) later.prefetch(cluster.column(0, v));
    }
  }
  gpu::wait_for_producers();

  const auto choice = source.choose();
  Packed others[kHeads][R::kVectors];
  auto fill = [&](int chunk, Packed(&vectors)[R::kVectors]) {
    NORMFUSE_UNROLL
    for (int v = 0; v < R::kVectors; ++v) {
      const int column = cluster.column(chunk, v);
      vectors[v] = source.read(column, choice, [] {});
      NORMFUSE_UNROLL
      for (int head = 1; head < kHeads; ++head) others[head][v] = source_of(head).read(column);
    }
    cluster.await_open();
  };
  epilogue.run(fill, [](int, const Packed&) {}, true);
  if (!kIsEarly && !R::has(job, kPrefetch)) epilogue.keep_constants();
  if constexpr (kHeads > 1) {
    NORMFUSE_UNROLL
    for (int head = 1; head < kHeads; ++head) epilogue.run_next_head(others[head]);
  }
}

// Quantised rows are so few bytes that instructions would bound the speed of one row to a CTA.
template <class R>
NORMFUSE_DEVICE void persistent_norm(const Jobs<1>& p) {
  const Job job = expand(p.job[0]);
  typename R::Cluster cluster;
  cluster.open(/*reduces_again=*/true);
  ManyRows<R>(job, cluster).run(gpu::block_x(), p.job[0].ctas);
}

// CTAs that lie past the jobs' in the grid's last dimension serve the hint. Telling them by a
// parameter would hold up every call.
template <class R, Grid kGrid, bool kTakesHint>
NORMFUSE_DEVICE void norm(const Jobs<1>& p) {
  if (kTakesHint && gpu::block_z() > 0) return serve_hint(p.hint);
  norm_one_row<R, kGrid>(p.job[0]);
}

template <class R, Grid kGrid, int kHeads>
NORMFUSE_DEVICE void dual_norm(const Jobs<2>& p) {
  if (gpu::block_z() > (kGrid == Grid::kLinear ? 0 : 1)) return serve_hint(p.hint);
  bool is_first = gpu::block_z() == 0;
  int skipped = 0;
  if constexpr (kGrid == Grid::kLinear) {
    // The jobs' CTAs are mingled, so that a token's q and k meet its angles in the cache.
    auto seconds_before = [&](uint64_t cta) -> unsigned {
      return cta * p.job[0].others_share >> 32;
    };
    const unsigned cta = gpu::block_x(), seconds = seconds_before(cta);
    is_first = seconds_before(cta + 1) == seconds;
    skipped = (is_first ? seconds : cta - seconds) * R::Cluster::in_cta();
  }
  // Two copies, since indexing the parameters would slow every read of them.
  if (is_first) {
    norm_one_row<R, kGrid, kHeads>(p.job[0], skipped);
  } else {
    norm_one_row<R, kGrid, kHeads>(p.job[1], skipped);
  }
}

}  // namespace normfuse

#include "spec/few_rows.h"
