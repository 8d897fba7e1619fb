// Plans a call by its parts, route, kernel, hint and PDL, and launches it.
#pragma once

#include "collective/request.h"

namespace normfuse {

// Equal on every rank, but for `rank` and the addresses.
struct Settings {
  Limits limits;
  Group group;
  int sms;             // that a call's grid is sized for
  int max_ctas;        // in any call's grid
  int64_t push_limit;  // the most bytes of a whole tensor that is pushed
};

void launch_call(const Settings& settings, Gpu& gpu, const CollectiveRequest& request);

}  // namespace normfuse
