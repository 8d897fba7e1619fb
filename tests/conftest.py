"""One suite for every path. With no GPU, the `aot` and `jit` paths run on the simulator."""

import fcntl
import gc
import os
import shutil

# Ranks that are streams must not queue behind one another. CUDA reads this as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # saves a trial compile per instruction set
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's process would import torch again
    torch.set_num_threads(1)

from normfuse.runtime import objects  # noqa: E402
from normfuse.runtime.backends import BACKENDS  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Tests expect the default choice unless they force a path. Not cleared on import, since
    # a test's child process may import this file after the test has forced one.
    os.environ.pop("NORMFUSE_BACKEND", None)
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "alone: no other test may use the GPU meanwhile")
    config.addinivalue_line("markers", "quick: among those that `tools/test --quick` runs")


def pytest_collection_modifyitems(items):
    if HAS_GPU:  # at the end, where few other tests are left to wait for
        items.sort(key=lambda item: item.get_closest_marker("alone") is not None)


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the tests and their imports again


@pytest.fixture(autouse=HAS_GPU)
def turn_on_the_gpu(request, tmp_path_factory):
    """pytest-xdist's workers share the GPU in time slices, which would upset short timeouts."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "a+") as lock:
        is_alone = request.node.get_closest_marker("alone")
        fcntl.lockf(lock, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield
        torch.cuda.synchronize()  # work left queued would run into the next test's turn


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    # Tests that start processes need the memory that a large test has left in torch's pool.
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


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


@pytest.fixture(scope="module")
def group():
    """A gloo group of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def simulator(monkeypatch):
    """The simulated GPU, with CPU tensors routed to it."""
    if HAS_GPU:
        pytest.skip("the mock driver cannot share a process with a real one")
    from simulator.gpu import simulated_gpu

    gpu = simulated_gpu()
    gpu.install(monkeypatch)
    BACKENDS.clear()
    yield gpu
    BACKENDS.clear()
    if gpu.errors:
        raise gpu.errors[0]


@pytest.fixture
def use_backend(request, monkeypatch):
    """use_backend(name) forces a path, and returns the device to put tensors on."""

    def use(name):
        if name != "torch" and not HAS_GPU:
            request.getfixturevalue("simulator")
        monkeypatch.setenv("NORMFUSE_BACKEND", name)
        BACKENDS.clear()
        return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

    yield use
    BACKENDS.clear()


@pytest.fixture(params=["aot", "jit", "torch"])
def device(request, use_backend):
    """Runs the test once on each path."""
    return use_backend(request.param)


@pytest.fixture(params=["aot", "jit"])
def kernel_device(request, use_backend):
    """Runs the test once on each path that has kernels."""
    return use_backend(request.param)
