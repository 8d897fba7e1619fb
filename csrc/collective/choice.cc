#include "collective/choice.h"

namespace normfuse {
namespace {

Grid grid_for(const Gpu& gpu, const Work& work, const NativeKernel& kernel) {
  // CTAs never pack perfectly, and on a shared GPU one left out would keep a Router's waiting.
  const int sms = is_router(kernel) ? work.sms - work.sms / 8 : work.sms;
  const int lanes = gpu.facts.lanes, rows = work.plan.rows, max_warps = kMaxThreads / lanes;
  const int warps = std::max(1, divide_up(work.width, lanes * kernel.vectors * kVector));
  int max_cluster = !gpu.target.clusters ? 1 : work.push ? kMaxCluster : 2;
  while (max_cluster > 1 && (max_cluster * work.parts > sms || max_cluster > work.max_cluster))
    max_cluster /= 2;

  auto with_cluster = [&](int cluster) -> Grid {
    const int cta_warps = std::min(max_warps, divide_up(warps, cluster));
    const int ctas = std::min(work.max_ctas, sms * (work.is_capped() ? 1 : max_warps / cta_warps));
    return {cluster, cta_warps * lanes, std::max(1, std::min(rows, ctas / (cluster * work.parts)))};
  };
  // A row that loops takes the whole of max_cluster, whose columns are then a power of two.
  const int fewest = std::min(max_cluster, divide_up(warps, max_warps));
  // One SM cannot push a wide row to many peers quickly, so spread it while each CTA has an SM.
  // Better still if the next call's CTAs, which arrive early, have their own too.
  const int most = work.push ? std::min(max_cluster, warps * kernel.vectors / 4) : 0;
  for (const int calls : {2, 1}) {
    for (int cluster = most; cluster > fewest && cluster >= 2 * calls; --cluster) {
      const bool even = warps % cluster == 0 || cluster == 2;
      if (even && calls * rows * cluster * work.parts <= sms) return with_cluster(cluster);
    }
  }
  return with_cluster(fewest);
}

bool serves(const NativeKernel& kernel, const Limits& limits, const Work& work) {
  if (!(kernel.dtypes & bit(limits.dtype)) || (kernel.aligned && !work.aligned)) return false;
  const Route route = work.plan.route;
  if (is_router(kernel))
    return kernel.entry == (work.push ? Entry::kPush : Entry::kPull) && kernel.serves(work.flags);
  if (!work.push || limits.ranks > kernel.senders) return false;
  if (kernel.entry == Entry::kDirectGather)
    return route == Route::kGather && kernel.serves(work.flags);
  // One rank would copy, not sum, and so keep a NaN's payload.
  return (route == Route::kToAll || route == Route::kSpread || route == Route::kScatter) &&
         limits.ranks > 1 && work.plan.rows && kernel.serves(work.plan.parts[0].job.get_flags());
}

bool compact_jobs(const Work& work, CompactJob* jobs) {
  for (int part = 0; part < work.parts; ++part) {
    Job job = work.plan.parts[part].job;
    job.rows = job.heads = work.plan.rows;
    if (!compact(job, jobs[part])) return false;
  }
  return true;
}

}  // namespace

void choose_kernel(Chosen& chosen, const Gpu& gpu, const Limits& limits, const Work& work) {
  const int lanes = gpu.facts.lanes;
  for (const NativeKernel& kernel : kNativeKernels) {
    if (!serves(kernel, limits, work)) continue;
    const Grid grid = grid_for(gpu, work, kernel);
    if (!kernel.holds(work.width, grid.cluster * grid.threads / lanes, lanes)) continue;
    if (is_direct(kernel) && grid.clusters != work.plan.rows) continue;
    if (!is_router(kernel) && !compact_jobs(work, chosen.jobs)) continue;
    chosen.kernel = &kernel, chosen.grid = grid;
    return;
  }
  raise(kRuntimeError, "no general recipe has every stage that this call needs");
}

}  // namespace normfuse
