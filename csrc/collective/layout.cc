#include "collective/layout.h"

namespace normfuse {
namespace {

// The bytes that cross a link in the time that a second shot takes. docs/protocol.md derives it.
constexpr int64_t kSecondShotBytes = 512 << 10;

// Returns false, and leaves the plan as it was, if the route needs more than an inbox slot.
bool try_push(Plan& plan, Route route, const Limits& limits, int lanes) {
  const int64_t ranks = limits.ranks, row_vectors = divide_up(plan.row_vectors, lanes) * lanes;
  const int64_t vectors = plan.rows * row_vectors;
  int64_t most_rows = 0;
  for (int rank = 0; rank < ranks; ++rank)
    most_rows = std::max<int64_t>(most_rows, plan.first_row[rank + 1] - plan.first_row[rank]);

  const int64_t stride = route == Route::kToAll    ? vectors
                         : route == Route::kGather ? 0
                         : route == Route::kSpread ? (vectors / lanes + ranks - 1) / ranks * lanes
                                                   : most_rows * row_vectors;
  const bool has_results =
      route == Route::kTwoShot || route == Route::kSpread || route == Route::kGather;
  const bool copies = route == Route::kGather || route == Route::kExchange || ranks == 1;
  const int64_t used = ranks * stride + (has_results ? vectors : 0);
  if ((copies ? 2 : 1) * used * limits.vector_bytes() > limits.inbox_bytes()) return false;

  plan.route = route;
  plan.row_vectors = static_cast<int32_t>(row_vectors);
  plan.inbox = {static_cast<uint32_t>(stride), static_cast<uint32_t>(ranks * stride),
                static_cast<uint32_t>(copies ? used : 0)};
  return true;
}

}  // namespace

bool plan_route(Plan& plan, const CollectiveRequest& r, const Limits& limits, int64_t push_limit,
                int lanes) {
  const Route routes[] = {Route::kTwoShot, Route::kScatter, Route::kGather, Route::kExchange};
  plan.route = routes[r.op];
  const int64_t bytes = r.rows * plan.row_vectors * limits.vector_bytes();
  if (bytes > std::min(push_limit, limits.inbox_bytes())) return false;
  if (r.op != kAllReduce || r.is_sharded()) return try_push(plan, plan.route, limits, lanes);

  const int ranks = limits.ranks;
  const int64_t saved = bytes * (ranks - 1) * (ranks - 2) / ranks;  // by a second shot
  return (saved <= std::min(kSecondShotBytes, push_limit) &&
          try_push(plan, Route::kToAll, limits, lanes)) ||
         (ranks > 2 && try_push(plan, Route::kSpread, limits, lanes));
}

}  // namespace normfuse
