#include "norm/choice.h"

#include <algorithm>

#include "norm/parameters.h"

namespace normfuse {
namespace {

constexpr int kMaxOuters = 65535;  // a grid's second dimension
// A hint doubles the grid, though most of that half is idle.
constexpr int kMostHintedCtasPerSm = 8;

// The jobs as a native kernel takes them, and the rows that its grid must cover.
struct Work {
  Work(const Needs& needs, const Job* jobs, int count)
      : jobs(jobs), count(count), dtype(needs.dtype), width(static_cast<int>(needs.width)) {
    for (int i = 0; i < count; ++i) {
      fits &= compact(jobs[i], parameters[i]);
      heads = std::max(heads, parameters[i].heads);
      outers = std::max(outers, parameters[i].outers);
      rows += jobs[i].rows;
      const bool rotates = jobs[i].get_flags() & kHasCosSin;
      is_whole &= jobs[i].width == width && (!rotates || 2 * jobs[i].pairs == width);
    }
    fits &= needs.aligned;
  }

  bool is_served_by(const NativeKernel& kernel) const {
    return kernel.entry == (count == 1 ? Entry::kNorm : Entry::kDual) &&
           kernel.serves(jobs[0].get_flags()) && kernel.serves(jobs[count - 1].get_flags());
  }

  bool has_whole_runs(int columns) const {
    const View& values = jobs[0].quantized;
    return width % columns == 0 &&
           (reinterpret_cast<int64_t>(values.data) | values.inner) % 16 == 0;
  }

  const Job* jobs;
  int count;
  Dtype dtype;
  int width, heads = 0, outers = 0, rows = 0;
  bool fits = true;
  bool is_whole = true;  // every job has that width, and rotates all of it or none
  CompactJob parameters[2] = {};
};

int rows_per_cta(const NativeKernel& kernel) {
  return kernel.lanes ? kernel.threads / kernel.lanes : 1;
}

// Fills in the launch and returns null, or else says why the kernel cannot take the work.
const char* plan(Gpu& gpu, Work& work, const Choice& choice, Launch& launch) {
  const NativeKernel& kernel = *choice.kernel;
  if (!gpu.has(kernel, work.dtype)) return "there is no image of it for this GPU and dtype";
  if (!work.is_served_by(kernel)) return "it is compiled for other operands or options";
  if (!work.fits || (!kernel.linear && work.outers > kMaxOuters))
    return "it needs aligned rows, with strides below 2^31";
  if (kernel.flat && work.outers > 1) return "it needs evenly spaced rows";
  if (!(kernel.releases & 1u << choice.release)) return "it has no such release";

  const int lanes = gpu.facts.lanes, thread_columns = kernel.vectors * kVector;
  const int cluster = std::max(choice.cluster, divide_up(work.width, kMaxThreads * thread_columns));
  if (cluster == 1 ? !kernel.takes_one_cta
                   : !kernel.takes_many_ctas || !gpu.target.clusters || cluster > kMaxCluster) {
    return "it cannot spread this row over that many CTAs";
  }
  const int warps = divide_up(work.width, lanes * thread_columns * cluster);
  const int columns = (kernel.lanes ? kernel.lanes : cluster * warps * lanes) * thread_columns;
  if (work.width > columns || !kernel.holds(work.width, cluster * warps, lanes))
    return "the row is too wide";
  if (kernel.exact && (work.width != columns || !work.is_whole))
    return "its threads must fill the row exactly";
  if (kernel.persistent && !work.has_whole_runs(thread_columns))
    return "it needs a width of whole runs, and 16-byte aligned values";
  if (cluster > 1 && cluster > gpu.max_cluster(gpu.kernel(kernel, work.dtype)))
    return "this stream's share of the GPU cannot hold such a cluster";

  const unsigned ctas = divide_up(work.heads, rows_per_cta(kernel)) * cluster;
  launch = {{ctas, static_cast<unsigned>(work.outers), static_cast<unsigned>(work.count)},
            static_cast<unsigned>(kernel.lanes ? kernel.threads : warps * lanes),
            static_cast<unsigned>(cluster),
            bool(work.jobs[0].flags & kPdl)};
  if (kernel.persistent) {  // as many CTAs as their registers let an SM hold
    launch.grid[0] = std::min(ctas, gpu.facts.sms * (kMaxThreads / launch.threads));
    work.parameters[0].ctas = launch.grid[0];
  }
  if (kernel.linear) {
    launch.grid[0] = 0, launch.grid[1] = launch.grid[2] = 1;
    for (int i = 0; i < work.count; ++i) {
      const CompactJob& job = work.parameters[i];
      if (kernel.heads > 1 && job.positions_strides.inner)
        return "it needs neighbouring rows that share a position";
      const int places = job.outers * divide_up(job.heads, kernel.heads);
      const uint64_t own = divide_up(places, rows_per_cta(kernel));
      launch.grid[0] += own;
      if (i) work.parameters[0].others_share = ((own << 32) - 1) / launch.grid[0] + 1;
    }
  }
  return nullptr;
}

bool matches(const Rule& rule, const Work& work, int sms) {
  if (work.width < rule.least_width || work.width > rule.most_width) return false;
  int64_t rows = work.rows;
  if (work.count == 2 && !(work.jobs[0].get_flags() & kHasCosSin)) {
    // Those of its grid, which covers the larger of each dimension in whole CTAs.
    const int step = rule.choice.kernel ? rows_per_cta(*rule.choice.kernel) : 1;
    rows = int64_t{divide_up(work.heads, step)} * step * work.outers;
  }
  auto exceeds = [&](RowsPerSm share) { return rows * share.sms > sms * share.rows; };
  return rows <= rule.most_rows && exceeds(rule.above) && !exceeds(rule.most);
}

template <class Suits>
const Choice* first_that_suits(Gpu& gpu, Work& work, Launch& launch, Suits suits) {
  const NativeKernel* first = std::find_if(std::begin(kNativeKernels), std::end(kNativeKernels),
                                           [&](const auto& k) { return work.is_served_by(k); });
  if (!work.fits || first == std::end(kNativeKernels) || !gpu.has(*first, work.dtype))
    return nullptr;
  for (const Rule* rule = gpu.target.rules[first->local_recipe];; ++rule) {
    if (!matches(*rule, work, gpu.facts.sms)) continue;
    if (!rule->choice.kernel) return nullptr;
    if (!plan(gpu, work, rule->choice, launch) && suits(*rule->choice.kernel)) return &rule->choice;
  }
}

// The rules are for a hot loop. Before a GEMM one CTA to a row is sooner, and leaves the hint SMs.
// With under an eighth of those left to it, it costs more than it saves, and this gives null.
const Choice* choose_for_hint(Gpu& gpu, Work& work, Launch& launch) {
  auto is_alone = [&](const NativeKernel& k) { return k.takes_hint && launch.cluster == 1; };
  if (const Choice* choice = first_that_suits(gpu, work, launch, is_alone)) return choice;
  return first_that_suits(gpu, work, launch, [&](const NativeKernel& k) {
    return k.takes_hint && 8 * work.rows * int(launch.cluster) <= 7 * gpu.facts.sms;
  });
}

template <class Row, int kCount>
const Row* find_named(const Row (&rows)[kCount], std::string_view name, const char* what) {
  for (const Row& row : rows) {
    if (name == row.name) return &row;
  }
  raise(kValueError, "there is no ", what, " '", name, "'");
}

template <int kCount>
void launch_jobs(Gpu& gpu, const Kernel& kernel, const Launch& launch, const Work& work,
                 const Hint& hint, const Note& note) {
  Jobs<kCount> parameters = {{}, hint};
  std::copy_n(work.parameters, kCount, parameters.job);
  gpu.launch(kernel, launch, &parameters, sizeof parameters, note);
}

}  // namespace

void refuse(const NativeKernel& kernel, const char* obstacle) {
  raise(kValueError, "the kernel '", kernel.name, "' cannot serve this call: ", obstacle);
}

std::optional<Choice> forced_choice(const Arguments& arguments) {
  if (!arguments.has_tail()) return {};
  auto kernel = arguments.named({"kernel"}), cluster = arguments.named({"cluster"}),
       release = arguments.named({"release"});
  const std::string_view name = kernel ? kernel->string({"kernel"}) : "triton";
  if (name == "triton") {
    if (cluster || release) raise(kValueError, "cluster and release need a native kernel");
    return kernel ? std::optional(Choice{}) : std::nullopt;
  }
  Choice choice = {find_named(kNativeKernels, name, "kernel"), 1, 0};
  if (cluster) choice.cluster = static_cast<int>(cluster->integer({"cluster"}, 1, kMaxCluster));
  choice.release = __builtin_ctz(choice.kernel->releases);
  if (release)
    choice.release = find_named(kReleases, release->string({"release"}), "release") - kReleases;
  return choice;
}

bool launch_native(Gpu& gpu, const Needs& needs, const Job* jobs, int count,
                   const std::optional<Choice>& forced, const Prefetch& prefetch) {
  Work work(needs, jobs, count);
  Launch launch;
  const bool helps = prefetch.helps(gpu, work.rows, work.width);
  const Choice* choice = forced ? &*forced : helps ? choose_for_hint(gpu, work, launch) : nullptr;
  const bool is_hinted = helps && choice;
  if (!choice) choice = first_that_suits(gpu, work, launch, [](const auto&) { return true; });
  if (!choice || !choice->kernel) return false;
  const NativeKernel& kernel = *choice->kernel;
  if (const char* obstacle = forced ? plan(gpu, work, *choice, launch) : nullptr)
    refuse(kernel, obstacle);

  const Release& release = kReleases[choice->release];
  for (int i = 0; i < count; ++i) work.parameters[i].flags |= release.flags & ~kernel.fixed_release;
  const Hint hint = is_hinted && kernel.takes_hint
                        ? prefetch.on_more_ctas(launch, 2, kMostHintedCtasPerSm * gpu.facts.sms)
                        : Hint{};
  const auto launch_them = count == 1 ? launch_jobs<1> : launch_jobs<2>;
  launch_them(gpu, gpu.kernel(kernel, work.dtype), launch, work, hint,
              {work.rows, work.width, release.name});
  return true;
}

}  // namespace normfuse
