// When the CUDA kernels for few rows take a call from the Triton ones. The bits are the same.
#pragma once

#include "epilogue/job.h"
#include "launch/gpu.h"

namespace normfuse {

// Each launches the aligned job or jobs and returns true, or returns false.
bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job& job);
bool launch_few_rows(Gpu& gpu, Dtype dtype, const Job (&jobs)[2]);

}  // namespace normfuse
