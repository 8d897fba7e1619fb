import os
import shutil

import pytest
import torch

from normfuse.runtime import objects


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
