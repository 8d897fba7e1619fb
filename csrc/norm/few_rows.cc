#include "norm/few_rows.h"

#include <algorithm>

namespace normfuse {
namespace {

constexpr int kLanes = 32, kWarpColumns = kLanes * 2 * kVector;
constexpr int kMaxWarps = kMaxThreads / kLanes;
constexpr int kRowsPerSm = 8;

int divide_up(int a, int b) { return (a + b - 1) / b; }

bool is_lean(const Job& job, uint32_t flags) {
  return (job.flags & ~kSchedulingFlags) == flags && job.width <= kMaxWarps * kWarpColumns;
}

// The most blocks that a row gains from being spread over.
int cluster_for(const Gpu& gpu, int rows, int warps) {
  const int fewest = divide_up(warps, kMaxWarps);
  if (!gpu.facts.hopper_launch || warps <= 4) return fewest;
  for (int blocks = std::min(kMaxCluster, warps / 2); blocks > fewest; --blocks) {
    const int idle_warps = divide_up(warps, blocks) * blocks - warps;
    if (rows * blocks <= gpu.facts.sms * 19 / 10 && idle_warps <= warps % 2) return blocks;
  }
  return fewest;
}

}  // namespace

bool launch_few_rows(Gpu& gpu, Dtype dtype, Job& job) {
  if (job.rows > kRowsPerSm * gpu.facts.sms || !gpu.has_native(NativeModule::kFewRows, dtype))
    return false;
  const int warps = divide_up(job.width, kWarpColumns);
  const unsigned cluster = cluster_for(gpu, job.rows, warps);
  if (cluster > (gpu.facts.hopper_launch ? kMaxCluster : 1)) return false;

  Native kernel = Native::kNormAny;
  if (is_lean(job, kLeanNorm))
    kernel = cluster > 1 ? Native::kNormLeanClustered : Native::kNormLean;
  if (is_lean(job, kLeanAdd)) kernel = cluster > 1 ? Native::kAddLeanClustered : Native::kAddLean;
  if (cluster > 1 && job.rows * static_cast<int>(cluster) >= gpu.facts.sms * 9 / 10)
    job.flags |= kReleaseEarly;
  const unsigned threads = divide_up(warps, cluster) * kLanes, outer = job.rows / job.heads;
  gpu.launch(gpu.kernel(kernel, dtype),
             {{job.heads * cluster, outer, 1}, threads, cluster, bool(job.flags & kPdl)}, &job,
             sizeof job);
  return true;
}

bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job (&jobs)[2]) {
  const auto& [first, second] = jobs;
  const unsigned heads = std::max(first.heads, second.heads);
  const unsigned outer = std::max(first.rows / first.heads, second.rows / second.heads);
  if (uint64_t{heads} * outer > static_cast<unsigned>(kRowsPerSm / 2 * gpu.facts.sms) ||
      !is_lean(first, kLeanNorm) || !is_lean(second, kLeanNorm) ||
      !gpu.has_native(NativeModule::kFewRows, dtype)) {
    return false;
  }
  const unsigned threads = divide_up(std::max(first.width, second.width), kWarpColumns) * kLanes;
  gpu.launch(gpu.kernel(Native::kDualLean, dtype),
             {{heads, outer, 2}, threads, 1, bool(first.flags & kPdl)}, jobs, sizeof jobs);
  return true;
}

}  // namespace normfuse
