"""On each kind of released GPU, both languages must round as the formulas do, or a row's bits
would follow the kernel that its batch takes. This reads their machine code, and runs none of it."""

import pytest

from normfuse.spec.targets import RELEASED, target
from shipping.machine_code import CONVERSIONS, FUSED, MISROUNDING, fused_products, matching

# These have the instructions of sm_80, sm_100 and sm_120, and each would cost CI a minute.
TWINS = "sm_86", "sm_103", "sm_121"


@pytest.mark.parametrize("language", ["triton", "native"])
@pytest.mark.parametrize("arch", [arch for arch in RELEASED if arch not in TWINS])
def test_no_product_is_fused_and_nothing_is_converted_twice(compile_samples, arch, language):
    gpu = target(arch)
    kernels = compile_samples(language, gpu)
    assert len(kernels) >= 2
    faults, formats = {}, set()
    for name, code in kernels.items():
        assert matching(code, FUSED), f"{name} was misread: it has the fma before its rsqrt"
        found = matching(code, MISROUNDING)
        if "backward" in name:
            # It may fuse, which shows that fusing is seen in this GPU's code.
            assert fused_products(code)
        else:
            found += fused_products(code)
        if found:
            faults[name] = found[:3]
        formats |= {format for format, pattern in CONVERSIONS.items() if matching(code, pattern)}
    assert not faults
    has = {"e4m3": gpu.fp8, "e5m2": gpu.fp8, "e2m1": gpu.fp4, "int8": not gpu.amd}
    assert formats == {format for format in CONVERSIONS if has[format]}
