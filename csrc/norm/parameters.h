// What the host tells a native local kernel.
#pragma once

#include "prefetch/hint.h"
#include "spec/jobs.h"

namespace normfuse {

template <int kCount>
struct Jobs {
  CompactJob job[kCount];
  Hint hint;
};

}  // namespace normfuse
