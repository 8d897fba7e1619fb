// What the host tells a collective kernel, and the layout of a rank's workspace.
#pragma once

#include "prefetch/hint.h"
#include "spec/jobs.h"

namespace normfuse {

constexpr int kMaxBlocks = 1024;
constexpr int kMaxParts = 3;

// The blocks of a call add up to 1 << kTicketBits in `tickets`, whatever the grid. So the one
// atomic that a block starts with tells it the call's number, and no grid-wide barrier is needed.
constexpr int kTicketBits = 16;

// A peer is at most one call ahead, so calls use two inbox slots in turn.
constexpr int kInboxSlots = 2;
constexpr int64_t kMaxInboxSlotBytes = 24 << 20;

// The start of a workspace. Its inbox slots follow, and then its two staging slots.
struct Control {
  alignas(128) uint64_t tickets;
  alignas(128) uint64_t finished;  // counted like `tickets`, as blocks end
  uint32_t broken;                 // 0, or the epoch of the call that failed
  alignas(128) uint64_t headers[2][kMaxRanks][2];
  alignas(128) uint64_t signals[2][2][kMaxBlocks][kMaxRanks];  // [slot][phase][block][sender]
};

// Which rows go where.
enum class Route : int {
  kToAll,     // every row to every rank, and each sums them all
  kTwoShot,   // each row to its owner, whose sum then goes to every rank
  kSpread,    // the same on the push channel, with owners of segments of rows, to share the work
  kScatter,   // each row to its owner, who sums it
  kGather,    // own rows to every rank
  kExchange,  // each row to its owner, who keeps every sender's apart
};

struct Group {
  int32_t rank, ranks;
  int32_t blocks;        // in this call's grid
  uint32_t inbox_bytes;  // in one slot
  uint64_t signature;    // equal on ranks that make the same call
  uint64_t timeout_ns;
  int64_t staging_bytes;  // in one slot
  uint32_t* status;       // in host memory: a Failure for each rank
  char* workspace[kMaxRanks];
};

// Of one call's inbox slot, in vectors. It starts with each sender's terms.
struct InboxLayout {
  uint32_t sender_stride;
  uint32_t results;  // where the vectors start that only one rank sends
  uint32_t escapes;  // the distance from a packet to its escape, or 0 if the call sums
};

// A range of columns with an epilogue of its own. Only a gather has more than one.
struct Part {
  Job job;
  View copy;             // if given, takes the rows as they arrive
  int32_t columns;       // the job's, and any after them that are only copied
  int32_t first_vector;  // where the part starts in a row of the channel
};

struct Plan {
  Group group;
  Route route;
  int32_t rows, clusters;
  int32_t row_vectors;  // the length of a row in the channel
  InboxLayout inbox;
  Part parts[kMaxParts];
  int32_t first_row[kMaxRanks + 1];  // of each owner
  View add_in;
  Job owner_job;  // what a two-shot owner does to its sums before it sends them on
  Hint hint;
};

static_assert(sizeof(Plan) <= 4096, "a kernel's parameters have at most 4 KB");

// The same plans for the direct and streaming kernels, in few cache lines.
struct SumPlan {
  CompactJob job;
  Route route;
  int32_t row_vectors, clusters;
  InboxLayout inbox;
  View add_in;
  Group group;
  int32_t first_row[kMaxRanks + 1];
  Hint hint;
};

struct GatherPart {
  View copy;
  int32_t columns, first_vector;
  CompactJob job;
};

struct GatherPlan {
  int32_t row_vectors, row_ctas;
  InboxLayout inbox;
  int32_t first_row[kMaxRanks + 1];
  Group group;
  GatherPart parts[kMaxParts];
  Hint hint;
};

}  // namespace normfuse
