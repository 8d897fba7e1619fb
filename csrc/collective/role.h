// What one thread of a direct or a streaming sum does for its vector of one row.
#pragma once

#include "collective/owners.h"
#include "collective/plan.h"

namespace normfuse {

struct Role {
  // Nothing at all, for a row that does not exist.
  Role() = default;

  NORMFUSE_DEVICE Role(const SumPlan& plan, int row, int column) : own_row(row) {
    const int rank = plan.group.rank, ranks = plan.group.ranks;
    vector = index = row * plan.row_vectors + column / kVector;
    owner = rank;
    if (plan.route == Route::kSpread) {
      const Segment segment(vector, ranks);
      owner = segment.owner, index = segment.index;
    } else if (plan.route == Route::kScatter) {
      owner = owner_of_row(plan.first_row, row);
      own_row -= plan.first_row[owner];
      index -= plan.first_row[owner] * plan.row_vectors;
    }
    sums = owner == rank;
    keeps_row = sums || plan.route != Route::kScatter;
    others = column < plan.job.width ? (1u << ranks) - 1 - (1u << rank) : 0;
  }

  // Sets of ranks, a bit for each.
  NORMFUSE_DEVICE uint32_t receivers(Route route) const {
    return route == Route::kToAll ? others : others & 1u << owner;
  }
  NORMFUSE_DEVICE uint32_t senders_of_terms() const { return sums ? others : 0; }
  NORMFUSE_DEVICE uint32_t sender_of_result() const { return keeps_row ? others & 1u << owner : 0; }
  NORMFUSE_DEVICE uint32_t relayed_to(Route route) const {
    return route == Route::kSpread ? senders_of_terms() : 0;
  }

  uint32_t vector = 0, index = 0;  // among the whole tensor's vectors, and among its owner's
  uint32_t others = 0;             // no rank, if the thread lies past the row's end
  int own_row = 0, owner = 0;
  bool sums = false, keeps_row = false;
};

template <int kRanks, class Visit>
NORMFUSE_DEVICE void for_ranks(uint32_t set, Visit visit) {
  NORMFUSE_UNROLL
  for (int rank = 0; rank < kRanks; ++rank) {
    if (set >> rank & 1) visit(rank);
  }
}

}  // namespace normfuse
