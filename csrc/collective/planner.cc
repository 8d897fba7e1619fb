#include "collective/planner.h"

#include "collective/parts.h"

namespace normfuse {
namespace {

struct Planned {
  Plan plan;
  OneShotPlan one_shot;  // in place of `plan`, for the one-shot kernels
  const NativeKernel* kernel;
};

bool pushes(const Settings& settings, const CollectiveRequest& r, const Plan& plan) {
  const Limits& limits = settings.limits;
  const int64_t bytes = r.rows * plan.row_vectors * limits.vector_bytes();
  // A one-shot all-reduce sends each row to every peer. The other routes send it once.
  const int64_t allowance =
      r.op == kAllReduce && !r.is_sharded() ? 1 : std::max(limits.ranks - 1, 1);
  return bytes <= settings.push_limit * allowance &&
         limits.inbox_bytes_for(bytes) <= limits.inbox_bytes();
}

Route route_of(const CollectiveRequest& r, bool push) {
  const Route all_reduce = push && !r.is_sharded() ? Route::kToAll : Route::kTwoShot;
  const Route routes[] = {all_reduce, Route::kScatter, Route::kGather, Route::kExchange};
  return routes[r.op];
}

// What a kernel and its grid are chosen for.
struct Work {
  Work(const Settings& settings, const CollectiveRequest& r, const Plan& plan, int parts, bool push)
      : plan(plan),
        parts(parts),
        sms(r.max_sms ? std::min(r.max_sms, settings.sms) : settings.sms),
        // CTAs spread out over the SMs, so a limit on SMs has to limit the CTAs.
        max_ctas(r.max_sms ? sms : settings.max_ctas),
        flags(plan.owner_job.get_flags()),
        push(push),
        aligned(is_aligned(r.x) && is_aligned(r.add_in) && is_aligned(r.gathered) &&
                r.first.is_aligned() && r.second.is_aligned()) {
    for (const Part& part : plan.parts) {
      width = std::max(width, part.job.width);
      flags |= part.job.get_flags();
    }
  }

  bool is_capped() const { return max_ctas <= sms; }

  const Plan& plan;
  int parts, sms, max_ctas, max_cluster = kMaxCluster, width = 0;
  Flags flags;  // of all its jobs
  bool push, aligned;
  bool is_one_part = false;  // of a call whose parts are launched in turn
};

struct Grid {
  int cluster, threads, clusters;  // CTAs to a row, threads in each, and rows at a time
};

Grid grid_for(const Gpu& gpu, const Work& work, const NativeKernel& kernel) {
  // CTAs never pack perfectly, and on a shared GPU one left out would keep a Router's waiting.
  const int sms = kernel.entry == Entry::kOneShot ? work.sms : work.sms - work.sms / 8;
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
  const int most = work.push ? std::min(max_cluster, warps * kernel.vectors / 4) : 0;
  for (int cluster = most; cluster > fewest; --cluster) {
    const bool even = warps % cluster == 0 || cluster == 2;
    if (even && rows * cluster * work.parts <= sms) return with_cluster(cluster);
  }
  return with_cluster(fewest);
}

bool serves(const NativeKernel& kernel, const Limits& limits, const Work& work) {
  if (!(kernel.dtypes & bit(limits.dtype)) || (kernel.aligned && !work.aligned)) return false;
  if (kernel.entry != Entry::kOneShot)
    return kernel.entry == (work.push ? Entry::kPush : Entry::kPull) && kernel.serves(work.flags);
  // One rank would copy, not sum, and so keep a NaN's payload.
  return work.plan.route == Route::kToAll && limits.ranks > kernel.senders / 2 &&
         limits.ranks <= kernel.senders && kernel.serves(work.plan.parts[0].job.get_flags());
}

// Takes the first kernel in the table that can serve the call, and returns its grid.
Grid choose_kernel(Planned& planned, const Gpu& gpu, const Limits& limits, const Work& work) {
  const int lanes = gpu.facts.lanes;
  for (const NativeKernel& kernel : kNativeKernels) {
    if (!serves(kernel, limits, work)) continue;
    const Grid grid = grid_for(gpu, work, kernel);
    if (!kernel.holds(work.width, grid.cluster * grid.threads / lanes, lanes)) continue;
    if (kernel.entry == Entry::kOneShot) {
      Job job = work.plan.parts[0].job;
      job.rows = job.heads = work.plan.rows;
      if (grid.clusters != job.rows || !compact(job, planned.one_shot.job)) continue;
    }
    planned.kernel = &kernel;
    return grid;
  }
  raise(kRuntimeError, "no general recipe has every stage that this call needs");
}

// Says in the jobs when dependents may start, and returns whether the call may itself start early.
bool plan_pdl(Planned& planned, const Settings& settings, const Gpu& gpu, const Work& work,
              const Grid& grid) {
  const bool one_shot = planned.kernel->entry == Entry::kOneShot;
  // Dependents may come while this call still waits only if its share of the GPU is ample.
  const bool is_small =
      one_shot && 3 * work.plan.rows * grid.cluster * grid.threads <= work.sms * kMaxThreads;
  if (one_shot) {
    CompactJob& job = planned.one_shot.job;
    job.flags |= is_small && !(job.flags & kHoldDependents) ? kReleaseOnceSent : kReleaseAtStart;
  }
  // Ranks may be sharing this GPU. Overlapping kernels whose CTAs fill an SM can then starve a
  // rank, so only one-shot kernels keep PDL, and in a capped call only the small ones.
  const bool overlaps =
      is_small || (one_shot && !work.is_capped()) || 2 * settings.sms > gpu.facts.sms;
  for (Part& part : planned.plan.parts) part.job.flags |= overlaps ? 0u : kHoldDependents;
  return overlaps;
}

// FNV-1a, over whole words.
uint64_t signature_of(const CollectiveRequest& r, const Work& work, const Grid& grid) {
  uint64_t hash = 0xCBF29CE484222325;
  auto mix = [&](std::initializer_list<int64_t> words) {
    for (const int64_t word : words) hash = (hash ^ static_cast<uint64_t>(word)) * 0x100000001B3;
  };
  const int64_t kind = r.first.flags & (kPassThrough | kShardedResidual);
  mix({r.op, kind, r.is_dual(), work.push, r.x.width()});
  mix({work.plan.parts[0].job.width, work.plan.parts[1].job.width});
  for (const int32_t row : r.first_row) mix({row});
  if (r.tag) mix({r.tag});
  if (work.is_one_part) mix({work.plan.parts[0].first_vector});
  // A pull pairs CTAs across ranks. A push does not, so its kernel may follow local alignment.
  if (!work.push) mix({grid.clusters, grid.cluster, grid.threads});
  return hash;
}

void launch(Planned& planned, const Settings& settings, Gpu& gpu, const CollectiveRequest& r,
            Work& work) {
  const Dtype dtype = settings.limits.dtype;
  Grid grid = choose_kernel(planned, gpu, settings.limits, work);
  if (grid.cluster > 1) {
    work.max_cluster = gpu.max_cluster(gpu.kernel(*planned.kernel, dtype));
    if (grid.cluster > work.max_cluster) grid = choose_kernel(planned, gpu, settings.limits, work);
  }
  const bool overlaps = plan_pdl(planned, settings, gpu, work, grid);
  const Launch shape = {
      {static_cast<unsigned>(grid.clusters * grid.cluster), 1, static_cast<unsigned>(work.parts)},
      static_cast<unsigned>(grid.threads),
      static_cast<unsigned>(grid.cluster),
      overlaps && (r.first.flags & kPdl)};

  Plan& plan = planned.plan;
  plan.clusters = grid.clusters;
  plan.group = settings.group;
  plan.group.blocks = grid.clusters * grid.cluster * work.parts;
  plan.group.signature = signature_of(r, work, grid);
  planned.one_shot.group = plan.group;

  const Kernel& kernel = gpu.kernel(*planned.kernel, dtype);
  const Note note = {r.rows, r.x.width()};
  if (planned.kernel->entry == Entry::kOneShot) {
    gpu.launch(kernel, shape, &planned.one_shot, sizeof planned.one_shot, note);
  } else {
    gpu.launch(kernel, shape, &plan, sizeof plan, note);
  }
}

}  // namespace

void launch_call(const Settings& settings, Gpu& gpu, const CollectiveRequest& r) {
  Planned planned = {};
  Plan& plan = planned.plan;
  const int parts = plan_parts(plan, r);
  const bool push = pushes(settings, r, plan);
  plan.route = route_of(r, push);
  Work work(settings, r, plan, parts, push);
  if (parts <= work.max_ctas) return launch(planned, settings, gpu, r, work);

  // Each part needs a CTA, so with fewer than that the parts go in turn, each as a call of its own.
  work.parts = 1;
  work.is_one_part = true;
  for (int part = 0; part < parts; ++part) {
    plan.parts[0] = plan.parts[part];
    launch(planned, settings, gpu, r, work);
  }
}

}  // namespace normfuse
