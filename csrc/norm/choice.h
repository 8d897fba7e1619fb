// Which native kernel takes a local call, if any. Whether one can is decided here, and whether it
// should by the rules in python/normfuse/spec/rules. All give the same bits as Triton's.
#pragma once

#include "launch/arguments.h"
#include "launch/gpu.h"
#include "prefetch/planner.h"

namespace normfuse {

// The choice that the named tail forces, if it does.
std::optional<Choice> forced_choice(const Arguments& arguments);

// Launches one job, or the two of a dual norm, and returns true; or leaves them to Triton. A
// forced kernel that cannot serve them is an error.
bool launch_native(Gpu& gpu, const Needs& needs, const Job* jobs, int count,
                   const std::optional<Choice>& forced, const Prefetch& prefetch);

[[noreturn]] void refuse(const NativeKernel& kernel, const char* obstacle);

}  // namespace normfuse
