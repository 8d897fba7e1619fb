// The arguments of one collective call, read and checked.
// python/normfuse/comm/checks.py raises the same errors, word for word.
#pragma once

#include "collective/workspace.h"
#include "norm/request.h"
#include "prefetch/planner.h"

namespace normfuse {

constexpr int kCollectiveArguments = 5 + 2 * kRequestArguments;

struct CollectiveRequest {
  CollectiveRequest(Arguments& arguments, const Limits& limits, int rank, DLDevice device);

  bool is_dual() const { return bool(gathered); }
  bool is_sharded() const { return first.flags & kShardedResidual; }

  Collective op;
  Tensor x, add_in, gathered;
  Prefetch prefetch;
  int max_sms;
  int64_t tag = 0;
  Request first, second;    // only a gather with a dual norm uses the second
  int64_t rows = 0;         // of the whole tensor
  int64_t result_rows = 0;  // on this rank
  int32_t first_row[kMaxRanks + 1] = {};

 private:
  void split_rows(Arguments& counts, const Limits& limits, int rank, int64_t x_rows);
  void check_dual(OverlapCheck& overlaps);
};

}  // namespace normfuse
