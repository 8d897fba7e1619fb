// Which kernel takes a collective call, and on what grid. On the push channel, ranks may differ.
#pragma once

#include "collective/planner.h"

namespace normfuse {

inline bool is_router(const NativeKernel& kernel) {
  return kernel.entry == Entry::kPush || kernel.entry == Entry::kPull;
}

// It has a cluster for each row.
inline bool is_direct(const NativeKernel& kernel) {
  return kernel.entry == Entry::kDirectSum || kernel.entry == Entry::kDirectGather;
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

// What a call launches. All but a Router take their jobs in the compact form.
struct Chosen {
  const NativeKernel* kernel;
  Grid grid;
  CompactJob jobs[kMaxParts];
};

// Takes the first kernel in the table that can serve the call.
void choose_kernel(Chosen& chosen, const Gpu& gpu, const Limits& limits, const Work& work);

}  // namespace normfuse
