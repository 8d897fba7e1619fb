import os
import re
import shutil
import subprocess

import pytest
import torch

from normfuse.runtime import objects
from shipping import amd_images
from shipping.probe import Probe


@pytest.fixture(scope="session")
def need():
    """need(found, what) returns `found`. Without it a test skips, but in CI, where it fails."""

    def need(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
        return found

    return need


@pytest.fixture(scope="session")
def tool(need):
    return lambda name: need(shutil.which(name), f"{name} on the PATH")


@pytest.fixture(scope="session")
def library(need):
    """The installed object."""
    return need(objects.find(), "the compiled object")


@pytest.fixture(scope="session")
def hopper_library(library, need):
    """The installed object, if it has images for the mock driver's GPU."""
    if "sm_90" not in objects.manifest() and torch.cuda.is_available():
        pytest.skip("the object was built for another GPU than the mock driver's sm_90")
    need("sm_90" in objects.manifest(), "an object with images for sm_90")
    return library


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
