"""On each kind of released GPU, both languages must round as the formulas do, or a row's bits
would follow the kernel that its batch takes. This reads their machine code, and runs none of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.spec.targets import RELEASED, target
from shipping import machine_code
from shipping.machine_code import FUSED, MISROUNDING, TO_FP8, fused_products, matching

ROOT = Path(__file__).parents[2]
# These have the instructions of sm_80, sm_100 and sm_120, and each would cost CI a minute.
TWINS = "sm_86", "sm_103", "sm_121"
# The release's own compiler first. Triton's nvdisasm cannot read sm_103 or sm_121.
CUDA_PATH = os.pathsep.join([str(ROOT / ".toolchains/cuda/bin"), os.environ["PATH"]])


@pytest.fixture
def compile_samples(need, request, tmp_path):
    """compile_samples(language, gpu) gives each kernel's instructions, by its name."""

    def cuda_tool(name):
        path = need(shutil.which(name, path=CUDA_PATH), f"{name}, which tools/test installs")
        banner = subprocess.check_output([path, "--version"], text=True)
        release = tuple(map(int, banner.split("release ")[1].split(",")[0].split(".")))
        need(release >= (12, 9), f"{name} 12.9 or later")
        return path

    def compile_samples(language, gpu):
        import toolchains

        environment = os.environ | {"TRITON_DISABLE_LINE_INFO": "1"}
        environment.pop("TRITON_INTERPRET", None)
        reader = request.getfixturevalue("read_amd") if gpu.amd else cuda_tool("nvdisasm")
        if language == "native" and gpu.amd:
            need(toolchains.find_compiler(gpu.name), "clang 20")
        elif language == "native":
            environment["NORMFUSE_NVCC"] = cuda_tool("nvcc")
        script = Path(__file__).with_name("sample_kernels.py")
        command = [sys.executable, script, language, gpu.name, tmp_path]
        subprocess.run(command, env=environment, check=True)

        images = sorted(tmp_path.glob("*.image"))
        if gpu.amd:
            kernels = reader(image.read_bytes() for image in images)
            return {name: machine_code.amd(kernel.code) for name, kernel in kernels.items()}
        listings = (machine_code.sass_kernels(reader, image) for image in images)
        return {name: code for listing in listings for name, code in listing.items()}

    return compile_samples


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
        formats |= {format for format, pattern in TO_FP8.items() if matching(code, pattern)}
    assert not faults
    assert formats == (set(TO_FP8) if gpu.fp8 else set())
