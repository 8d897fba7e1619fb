// The collective kernels. Compiled once for each format, as CUDA or as HIP.
#include "collective/one_shot.h"
#include "collective/pull.h"
#include "collective/routes.h"

namespace normfuse {

template <bool kAligned>
using Any = Shape<NORMFUSE_FORMAT, 2, 0, kAnyFlags, Blocks::kEither, 256, true, kAligned>;

// The grid is (teams x cluster, 1, parts).
NORMFUSE_KERNEL(push, Plan) { run_collective<Any<true>, PushChannel>(p); }
NORMFUSE_KERNEL(push_unaligned, Plan) { run_collective<Any<false>, PushChannel>(p); }
NORMFUSE_KERNEL(pull, Plan) { run_collective<Any<true>, PullChannel>(p); }
NORMFUSE_KERNEL(pull_unaligned, Plan) { run_collective<Any<false>, PullChannel>(p); }

#if NORMFUSE_16_BITS
using Common = Shape<NORMFUSE_FORMAT, 2, 0, kCommonFlags, Blocks::kEither>;

NORMFUSE_KERNEL(push_common, Plan) { run_collective<Common, PushChannel>(p); }
NORMFUSE_KERNEL(pull_common, Plan) { run_collective<Common, PullChannel>(p); }

template <uint32_t kAlways, uint32_t kMaybe>
using OneRow = Shape<NORMFUSE_FORMAT, 1, kAlways, kMaybe, Blocks::kEither>;

#define NORMFUSE_ONE_SHOT(name, ...)                                                         \
  NORMFUSE_KERNEL(name##_2, OneShotPlan) { one_shot_all_reduce<OneRow<__VA_ARGS__>, 2>(p); } \
  NORMFUSE_KERNEL(name##_4, OneShotPlan) { one_shot_all_reduce<OneRow<__VA_ARGS__>, 4>(p); } \
  NORMFUSE_KERNEL(name##_8, OneShotPlan) { one_shot_all_reduce<OneRow<__VA_ARGS__>, 8>(p); }

NORMFUSE_ONE_SHOT(one_shot_plain, kPassThrough | kHasOut, 0)
NORMFUSE_ONE_SHOT(one_shot_add, kLeanAdd, kRoundingFlags | kReleaseAtStart)
NORMFUSE_ONE_SHOT(one_shot_any, 0, kAnyFlags)
#endif

}  // namespace normfuse
