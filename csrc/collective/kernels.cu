// The collective kernels. Compiled once for each format, as CUDA or as HIP.
#include "collective/pull.h"
#include "collective/push.h"
#include "collective/routes.h"

namespace normfuse {

template <bool kAligned>
using Any = Shape<NORMFUSE_FORMAT, 2, 0, kAnyFlags, true, true, kAligned>;
using Lean = Shape<NORMFUSE_FORMAT, 1, kLeanAdd, kRoundSum | kRoundBeforeWeight, true>;

// The grid is (teams x cluster, 1, parts).
NORMFUSE_KERNEL(push_lean, Plan) { run_collective<Lean, PushChannel>(p); }
NORMFUSE_KERNEL(push, Plan) { run_collective<Any<true>, PushChannel>(p); }
NORMFUSE_KERNEL(push_unaligned, Plan) { run_collective<Any<false>, PushChannel>(p); }
NORMFUSE_KERNEL(pull, Plan) { run_collective<Any<true>, PullChannel>(p); }
NORMFUSE_KERNEL(pull_unaligned, Plan) { run_collective<Any<false>, PullChannel>(p); }

}  // namespace normfuse
