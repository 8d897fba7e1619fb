// Chooses a call's route, and lays out its inbox. It goes only by what all ranks agree on, so that
// they may still take different kernels.
#pragma once

#include "collective/request.h"

namespace normfuse {

// Sets the plan's route, and for a push its inbox and the length of its rows. True for a push.
bool plan_route(Plan& plan, const CollectiveRequest& request, const Limits& limits,
                int64_t push_limit, int lanes);

}  // namespace normfuse
