// The collective kernels. Compiled once for each dtype, as CUDA or as HIP.
// A Router's grid is (clusters x CTAs in each, 1, parts).
#include "collective/direct_gather.h"
#include "collective/direct_sum.h"
#include "collective/pull.h"
#include "collective/routes.h"
#include "collective/streaming_sum.h"
// The list comes last, as it instantiates the templates above.
#include "spec/collectives.h"
