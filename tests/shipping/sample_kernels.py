"""Compile some kernels of every family for one GPU, as the build does, into a folder.

It is run as a script, since the tests' own Triton may be the interpreter.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
import spec_only  # noqa: F401

from normfuse.spec import targets, variants

# Between them: every dtype, one row and many to a tile, loops, unaligned rows, and each stage
# that has arithmetic of its own.
TRITON = (
    "forward_fp16_none_16x128",
    "forward_fp16_fp16_1x2048",
    "forward_bf16_bf16_1x4096_fp8",
    "forward_fp32_none_4x256_unaligned_anyweight",
    "forward_fp16_fp32_1x8192_loop_anyweight_fp8",
    "forward_bf16_bf16_1x2048_loop_unaligned_anyweight_fp8",
    "dual_fp16_none_2x512_anyweight",
    "forward_fp16_fp16_1x2048_experts",
    "forward_fp16_none_8x128_group_gate",
    "forward_fp16_none_4x256_anyweight_rotate",
    "backward_bf16_bf16_4x1024_anyweight",
)
NATIVE = {
    ("few_rows", "bf16"): "norm_128|norm_1_deferred|add_1|add_2_clustered|add_fp8|dual|gate_128"
    "|rope_128|experts|quantized",
    ("collectives", "fp16"): "direct_fused_2|streaming_any_2|gather_any|pull",
}


def compile_triton(target):
    import triton_images  # noqa: F401 (it sets what the build compiles for)

    from normfuse.kernels import compiler
    from normfuse.kernels.iris import collectives

    by_name = {variant.name: variant for variant in variants.VARIANTS}
    kernels = [compiler.specialize(by_name[f"normfuse_{name}"]) for name in TRITON]
    stages = frozenset({"add", "quantize"})
    kernels.append(collectives.specialize("fp16", "fp16", 2048, False, True, stages, True))
    return [kernel.compile(target).kernel for kernel in kernels]


def native_images(target, generated):
    import generate
    import native

    generate.generate(generated)
    for (module, dtype), names in NATIVE.items():
        listed = generated / "spec" / f"{module}.h"
        assert all(f"NORMFUSE_KERNEL({name}," in listed.read_text() for name in names.split("|"))
        listed.write_text(re.sub(rf"NORMFUSE_KERNEL\((?!({names}),).*", "", listed.read_text()))
        if image := native.image(module, dtype, target, generated):
            yield image.binary


if __name__ == "__main__":
    language, target, folder = sys.argv[1], targets.target(sys.argv[2]), Path(sys.argv[3])
    images = compile_triton(target) if language == "triton" else native_images(target, folder)
    for index, image in enumerate(images):
        (folder / f"{index}.image").write_bytes(image)
