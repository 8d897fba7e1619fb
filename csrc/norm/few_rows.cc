// The thresholds here were tuned on an H100. They scale with the GPU's count of SMs.
#include "norm/few_rows.h"

#include <algorithm>
#include <optional>

#include "epilogue/compact_job.h"

namespace normfuse {
namespace {

constexpr int kLanes = 32, kMaxWarps = kMaxThreads / kLanes;
constexpr int kWarpColumns = kLanes * kVector;  // for each vector that its threads hold
constexpr int kBlockColumns = 2 * kMaxThreads * kVector;
constexpr int kMaxOuters = 65535;  // a grid's second dimension

// The forms of Native::kNormLean and kAddLean.
enum Form { kOne, kClustered, kTwo, kStreams, kTwoClustered, kWide };

int divide_up(int a, int b) { return (a + b - 1) / b; }

struct Choice {
  Native kernel;
  int threads, cluster;
  uint32_t timing;
  int rows_per_block = 1;
};

Choice spread(Native kernel, const Job& job, int vectors, int cluster, uint32_t timing) {
  return {kernel, divide_up(job.width, kWarpColumns * vectors * cluster) * kLanes, cluster, timing};
}

// The most blocks that a row gains from, if they split its warps evenly and have an SM each.
int cluster_for(const GpuFacts& facts, int rows, int warps) {
  if (!facts.hopper_launch || warps <= 8) return 1;  // the exchange would cost more than it saves
  if (warps % 4 == 0 && rows * 4 <= (warps > kMaxWarps ? facts.sms : facts.sms * 7 / 10)) return 4;
  return warps > kMaxWarps || rows * 2 <= facts.sms * 6 / 10 ? 2 : 1;
}

uint32_t release_for(const GpuFacts& facts, int rows, int warps, int cluster) {
  if (cluster == 1) return 0;
  return warps <= kMaxWarps && rows * cluster * 3 <= facts.sms ? kReleaseOnceLoaded
                                                               : kReleaseOnceShuffled;
}

// A warp, or half of one, to a row.
std::optional<Choice> choose_narrow(const GpuFacts& facts, const Job& job) {
  if (job.rows > 32 * facts.sms) return {};
  const uint32_t timing = job.rows > 4 * facts.sms ? kStreaming : kReleaseOnceLoaded;
  if (job.width == 512) return Choice{Native::kNorm512, 128, 1, timing, 4};
  return Choice{Native::kNorm128, 256, 1, job.rows <= 16 ? 0 : timing, 16};
}

// Rows that one block cannot hold, at any count.
std::optional<Choice> choose_wide(const GpuFacts& facts, const Job& job, Native lean) {
  const int fewest = divide_up(job.width, kBlockColumns);
  if (!facts.hopper_launch || fewest > kMaxCluster) return {};
  const bool streams = job.rows > facts.sms;
  const int cluster = std::max(fewest, streams ? 4 : std::min(kMaxCluster, facts.sms / job.rows));
  return spread(after(lean, kWide), job, 2, cluster, streams ? kStreaming : kReleaseAtStart);
}

std::optional<Choice> choose_lean(const GpuFacts& facts, const Job& job, Native lean) {
  if (job.width > kBlockColumns) return choose_wide(facts, job, lean);
  if (job.width <= 512 && job.rows > facts.sms / 2) return {};  // Triton has tiles of several rows
  if (job.rows > 16 * facts.sms) return {};
  if (job.rows > facts.sms * 3 / 2) return spread(after(lean, kStreams), job, 2, 1, 0);

  const int warps = divide_up(job.width, kWarpColumns),
            cluster = cluster_for(facts, job.rows, warps);
  const bool has_sms = job.rows * cluster <= facts.sms;
  const bool fits_exactly = job.width % (cluster * kWarpColumns) == 0 && job.heads == job.rows;
  if (cluster > 1 && has_sms && fits_exactly) {
    return spread(after(lean, kClustered), job, 1, cluster,
                  warps > kMaxWarps && cluster == 2 ? kReleaseOnceLoaded : kReleaseOnceShuffled);
  }
  if (cluster > 1 && has_sms && warps > kMaxWarps)
    return spread(after(lean, kTwoClustered), job, 2, cluster, kReleaseAtStart);
  // Once SMs are scarce, half the threads with two vectors each are faster.
  const bool two = warps > kMaxWarps || job.rows > facts.sms;
  return spread(after(lean, two ? kTwo : kOne), job, 1 + two, 1, 0);
}

std::optional<Choice> choose(const GpuFacts& facts, const Job& job) {
  const uint32_t flags = job.flags & ~kSchedulingFlags;
  if (flags == kLeanNorm && (job.width <= 128 || job.width == 512))
    return choose_narrow(facts, job);
  if (flags == kLeanNorm) return choose_lean(facts, job, Native::kNormLean);
  if (flags == kLeanAdd) return choose_lean(facts, job, Native::kAddLean);

  const int warps = divide_up(job.width, kWarpColumns),
            cluster = cluster_for(facts, job.rows, warps);
  if (job.rows > (job.width <= 512 ? facts.sms / 2 : facts.sms * 3 / 2) ||
      warps > std::min(2, cluster) * kMaxWarps)
    return {};
  if ((flags & ~kLeanFp8Options) == kLeanFp8)
    return spread(Native::kAddFp8, job, 1, cluster, kReleaseOnceLoaded);
  if ((flags & ~kLeanOptions) != kLeanNorm) return {};
  return spread(Native::kNormOptions, job, 1, cluster,
                release_for(facts, job.rows, warps, cluster));
}

Launch shape_of(const Choice& choice, int heads, int outers, unsigned jobs, uint32_t flags) {
  const unsigned blocks = divide_up(heads, choice.rows_per_block) * choice.cluster;
  return {{blocks, static_cast<unsigned>(outers), jobs},
          static_cast<unsigned>(choice.threads),
          static_cast<unsigned>(choice.cluster),
          bool(flags & kPdl)};
}

}  // namespace

bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job& job) {
  if (!gpu.has_native(NativeModule::kFewRows, dtype)) return false;
  const std::optional<Choice> choice = choose(gpu.facts, job);
  CompactJob parameters;
  if (!choice || !compact(job, parameters) || parameters.outers > kMaxOuters) return false;
  parameters.flags |= choice->timing;
  const Launch launch = shape_of(*choice, parameters.heads, parameters.outers, 1, job.flags);
  gpu.launch(gpu.kernel(choice->kernel, dtype), launch, &parameters, sizeof parameters);
  return true;
}

bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job (&jobs)[2]) {
  CompactJob parameters[2];
  for (int i = 0; i < 2; ++i) {
    if ((jobs[i].flags & ~kSchedulingFlags) != kLeanNorm || !compact(jobs[i], parameters[i]))
      return false;
  }
  const auto& [first, second] = parameters;
  const int heads = std::max(first.heads, second.heads),
            outers = std::max(first.outers, second.outers);
  const Job& wider = jobs[second.width > first.width];
  const Choice choice = wider.width <= 128 ? Choice{Native::kDual128, 128, 1, 0, 8}
                                           : spread(Native::kDual, wider, 1, 1, 0);
  const int64_t blocks = int64_t{divide_up(heads, choice.rows_per_block)} * outers;
  if (choice.threads > kMaxThreads || blocks > gpu.facts.sms * (wider.width <= 128 ? 2 : 1) ||
      !gpu.has_native(NativeModule::kFewRows, dtype))
    return false;
  gpu.launch(gpu.kernel(choice.kernel, dtype), shape_of(choice, heads, outers, 2, first.flags),
             parameters, sizeof parameters);
  return true;
}

}  // namespace normfuse
