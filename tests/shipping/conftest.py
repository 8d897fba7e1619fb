import os
import re
import subprocess

import pytest

from normfuse.runtime import objects
from shipping import amd_images
from shipping.probe import Probe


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
