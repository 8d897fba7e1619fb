// How large the parts of a rank's workspace are, for a communicator's limits.
#pragma once

#include <algorithm>

#include "collective/plan.h"
#include "launch/arguments.h"

namespace normfuse {

struct Limits {
  explicit Limits(Arguments& arguments)
      : ranks(static_cast<int>(arguments.integer({"ranks"}, 1, kMaxRanks))),
        max_tokens(arguments.integer({"max_tokens"}, 1, 1 << 30)),
        hidden(arguments.integer({"hidden"}, 1, kMaxWidth)),
        dtype(dtype_of(arguments.dtype({"dtype"}))) {
    if (!(kFloatDtypes & bit(dtype)))
      raise(kTypeError, "dtype must be bfloat16, float16 or float32");
  }

  int64_t vector_bytes() const { return kVector * row_of(dtype).bytes; }

  // Each part of a row starts on a vector.
  int64_t row_vectors() const { return (hidden + kVector - 1) / kVector + kMaxParts - 1; }
  int64_t staging_bytes() const { return max_tokens * row_vectors() * vector_bytes(); }

  // Enough for any route, up to a limit. A pushed row fills whole warps, of up to 64 lanes. Each
  // sender has a stretch of its own, and results and escapes take as much again.
  int64_t inbox_bytes() const {
    const int64_t vectors = max_tokens * ((row_vectors() + 63) / 64 * 64);
    return std::min(kMaxInboxSlotBytes, (ranks + 3) * vectors * vector_bytes());
  }

  int64_t bytes_to_zero() const { return sizeof(Control) + kInboxSlots * inbox_bytes(); }
  int64_t bytes() const { return bytes_to_zero() + 2 * staging_bytes(); }

  int ranks;
  int64_t max_tokens, hidden;
  Dtype dtype;
};

}  // namespace normfuse
