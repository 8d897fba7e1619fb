// The thresholds here were tuned on an H100. They scale with the GPU's count of SMs.
#include "norm/few_rows.h"

#include <algorithm>

#include "epilogue/compact_job.h"

namespace normfuse {
namespace {

constexpr int kLanes = 32, kMaxWarps = kMaxThreads / kLanes;
constexpr int kWarpColumns = kLanes * kVector;  // for each vector that its threads hold
constexpr int kLeanWidth = 32 * kWarpColumns;
constexpr int kTritonWidth = 16384;  // the widest row that a Triton tile holds in registers

int divide_up(int a, int b) { return (a + b - 1) / b; }

struct Choice {
  Native kernel;
  int vectors, cluster;
  uint32_t release;
};

// The most blocks that a row gains from, if they split its warps evenly and have an SM each.
int cluster_for(const GpuFacts& facts, int rows, int warps) {
  const int fewest = divide_up(warps, kMaxWarps);
  if (warps <= 8) return fewest;  // the exchange would cost more than it saves
  for (int blocks = 4; blocks > fewest; --blocks) {
    const bool even = warps % blocks == 0 || (blocks == 2 && warps < 2 * kMaxWarps);
    if (even && rows * blocks <= facts.sms * (warps > kMaxWarps ? 10 : 7) / 10) return blocks;
  }
  return fewest;
}

bool choose(const GpuFacts& facts, const Job& job, Choice& choice) {
  const int warps = divide_up(job.width, kWarpColumns);
  if (job.width > kLeanWidth) {
    const int blocks = std::min(kMaxCluster, divide_up(warps, job.rows * 4 <= facts.sms ? 16 : 32));
    choice = {Native::kNormAny, 2, blocks, 0};
    const bool wins = job.width > kTritonWidth || job.rows * 2 <= facts.sms;
    return facts.hopper_launch && wins && warps <= 2 * kMaxWarps * kMaxCluster &&
           job.rows / job.heads < 65536;
  }
  const uint32_t flags = job.flags & ~kSchedulingFlags;
  const bool is_lean = flags == kLeanNorm || flags == kLeanAdd;
  // Triton's tiles of several rows serve many narrow ones better, and it streams large batches
  // faster.
  if (job.rows > (job.width <= 512 ? facts.sms / 2 : (is_lean ? 8 : 2) * facts.sms)) return false;

  const int cluster = facts.hopper_launch ? cluster_for(facts, job.rows, warps) : 1;
  const uint32_t release = cluster == 1 ? 0
                           : warps <= kMaxWarps && job.rows * cluster * 3 <= facts.sms
                               ? kReleaseOnceLoaded
                               : kReleaseOnceShuffled;
  if (is_lean) {
    // Once SMs are scarce, half the threads with two vectors each are faster.
    const bool crowded = job.rows > facts.sms / 2 && warps > 8;
    const bool two = (cluster <= 2 && warps > kMaxWarps) || (warps > 2 && job.rows > facts.sms);
    const int blocks = crowded ? 1 : cluster;
    const Native kernel =
        after(flags == kLeanNorm ? Native::kNormLean : Native::kAddLean, 2 * two + (blocks > 1));
    choice = {kernel, 1 + two, blocks, blocks == 1 ? 0 : two ? kReleaseAtStart : release};
    return true;
  }
  const bool is_fp8 = (flags & ~kLeanFp8Options) == kLeanFp8;
  choice = {is_fp8 ? Native::kAddFp8 : Native::kNormOptions, 1, cluster,
            is_fp8 ? kReleaseOnceLoaded : release};
  return warps <= cluster * kMaxWarps && (is_fp8 || (flags & ~kLeanOptions) == kLeanNorm);
}

}  // namespace

bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job& job) {
  Choice choice;
  CompactJob parameters;
  if (!gpu.has_native(NativeModule::kFewRows, dtype) || !choose(gpu.facts, job, choice) ||
      !compact(job, parameters))
    return false;
  parameters.flags |= choice.release;
  const unsigned cluster = choice.cluster, outers = parameters.outers;
  const unsigned threads = divide_up(job.width, kWarpColumns * choice.vectors * cluster) * kLanes;
  gpu.launch(gpu.kernel(choice.kernel, dtype),
             {{job.heads * cluster, outers, 1}, threads, cluster, bool(job.flags & kPdl)},
             &parameters, sizeof parameters);
  return true;
}

bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job (&jobs)[2]) {
  CompactJob parameters[2];
  for (int i = 0; i < 2; ++i) {
    if ((jobs[i].flags & ~kSchedulingFlags) != kLeanNorm || !compact(jobs[i], parameters[i]))
      return false;
  }
  const auto& [first, second] = parameters;
  const unsigned heads = std::max(first.heads, second.heads),
                 outers = std::max(first.outers, second.outers);
  const unsigned warps = divide_up(std::max(first.width, second.width), kWarpColumns);
  const unsigned most_rows = warps <= 2 ? gpu.facts.sms / 4 : gpu.facts.sms;
  if (warps > kMaxWarps || uint64_t{heads} * outers > most_rows ||
      !gpu.has_native(NativeModule::kFewRows, dtype))
    return false;
  gpu.launch(gpu.kernel(Native::kDualLean, dtype),
             {{heads, outers, 2}, warps * kLanes, 1, bool(first.flags & kPdl)}, parameters,
             sizeof parameters);
  return true;
}

}  // namespace normfuse
