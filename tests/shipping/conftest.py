import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from normfuse.runtime import objects
from shipping import amd_images, machine_code
from shipping.probe import Probe

ROOT = Path(__file__).parents[2]
# The release's own compiler first. Triton's nvdisasm cannot read sm_103 or sm_121.
CUDA_PATH = os.pathsep.join([str(ROOT / ".toolchains/cuda/bin"), os.environ["PATH"]])
AS_IN_THE_BUILD = "TRITON_DISABLE_LINE_INFO", "MLIR_DISABLE_MULTITHREADING"


@pytest.fixture(scope="session")
def compile_samples(need, request, tmp_path_factory):
    """compile_samples(language, gpu) gives each kernel's instructions, by its name."""

    def cuda_tool(name):
        path = need(shutil.which(name, path=CUDA_PATH), f"{name}, which tools/test installs")
        banner = subprocess.check_output([path, "--version"], text=True)
        release = tuple(map(int, banner.split("release ")[1].split(",")[0].split(".")))
        need(release >= (12, 9), f"{name} 12.9 or later")
        return path

    @cache  # three tests read Hopper's native kernels
    def compile_samples(language, gpu):
        import toolchains

        environment = os.environ | dict.fromkeys(AS_IN_THE_BUILD, "1")
        environment.pop("TRITON_INTERPRET", None)
        reader = request.getfixturevalue("read_amd") if gpu.amd else cuda_tool("nvdisasm")
        if language == "native" and gpu.amd:
            need(toolchains.find_compiler(gpu.name), "clang 20")
        elif language == "native":
            environment["NORMFUSE_NVCC"] = cuda_tool("nvcc")
        script = Path(__file__).with_name("sample_kernels.py")
        folder = tmp_path_factory.mktemp("samples")
        command = [sys.executable, script, language, gpu.name, folder]
        subprocess.run(command, env=environment, check=True)

        images = sorted(folder.glob("*.image"))
        if gpu.amd:
            kernels = reader(image.read_bytes() for image in images)
            return {name: machine_code.amd(kernel.code) for name, kernel in kernels.items()}
        listings = (machine_code.sass_kernels(reader, image) for image in images)
        return {name: code for listing in listings for name, code in listing.items()}

    return compile_samples


@pytest.fixture
def probe(tool, need):
    """The host code under sanitizers, on the mock driver, in a process of its own."""

    runtime = subprocess.check_output([tool("c++"), "-print-file-name=libasan.so"], text=True)
    need(os.path.isabs(runtime), "the C++ compiler's AddressSanitizer library")
    probe = Probe()
    yield probe
    probe.close()


@pytest.fixture(scope="session", params=list(amd_images.MACHINES))
def amd_arch(request):
    if request.param == "gfx950" and request.param not in objects.manifest():
        pytest.skip("needs gfx950 in NORMFUSE_ARCHS")
    return request.param


@pytest.fixture(scope="session")
def read_amd(tool, need, tmp_path_factory):
    version = subprocess.check_output([tool("llvm-objdump"), "--version"], text=True)
    need(re.search(r"LLVM version [2-9]\d", version), "llvm-objdump 20 or later first on the PATH")
    tool("llvm-readelf")
    return lambda images: amd_images.read_kernels(images, tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def amd_kernels(amd_arch, library, need, read_amd):
    """The installed object's kernels for one AMD architecture."""
    need(objects.manifest().get(amd_arch, {}).get("collectives"), f"a build for {amd_arch}")
    return read_amd(amd_images.embedded_images(library, amd_arch))
