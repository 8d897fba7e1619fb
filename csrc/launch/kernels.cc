#include "launch/kernels.h"

namespace normfuse {

// python/normfuse/spec/variants.py has its twin.
const Variant& choose_variant(const Needs& needs) {
  for (const Variant& v : kVariants) {
    if (v.dtype != needs.dtype || v.family != needs.family) continue;
    const bool has_residual_dtype =
        v.residual == needs.residual || (needs.residual == Dtype::kOther && v.residual == v.dtype);
    if (has_residual_dtype && !(needs.stages & ~v.stages) &&
        (v.loops || needs.width <= v.columns) && (needs.aligned || !v.aligned) &&
        (v.any_weight || !needs.fp32_weight) && (v.any_format || !needs.any_format)) {
      return v;
    }
  }
  raise(kRuntimeError, "no general recipe has every stage that this call needs");
}

const Target& target_of(const std::string& architecture) {
  static const Target unknown = {};
  const int capability = architecture.rfind("sm_", 0) ? 0 : std::stoi(architecture.substr(3));
  const Target* found = &unknown;
  for (const Target& target : kTargets) {
    if (architecture == target.name) return target;
    if (target.capability && target.capability < capability) found = &target;
  }
  return *found;
}

}  // namespace normfuse
