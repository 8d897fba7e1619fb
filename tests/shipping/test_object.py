"""What the object depends on, and what happens when it is damaged, stale or absent."""

import re
import subprocess
import sys
import warnings
from functools import cache

import pytest
import torch
import tvm_ffi

import normfuse
from normfuse.runtime import devices, log, objects
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.request import Request, to_ffi
from normfuse.spec.digest import source_digest
from normfuse.spec.targets import target
from simulator import build
from simulator.gpu import RelabellingModule, on_gpu

LOAD = objects.load.__wrapped__
SYSTEM_LIBRARIES = r"lib(c|m|dl|pthread|gcc_s|stdc\+\+)\.so|ld-linux"


@pytest.fixture
def install(library, use_backend, monkeypatch, tmp_path):
    """install(content) makes that the object, and returns a function that runs a norm."""

    def install(content, backend="auto"):
        device, path = use_backend(backend), tmp_path / objects.LIBRARY
        if content is not None:
            path.write_bytes(content)

        @cache
        def load():
            module = LOAD()
            return RelabellingModule(module) if module and device.type == "cpu" else module

        def run_norm():
            y = normfuse.rms_norm(torch.full((2, 64), 3.0, device=device), eps=0.0)
            torch.testing.assert_close(y, torch.ones_like(y))

        monkeypatch.setattr(objects, "find", lambda: None if content is None else path)
        monkeypatch.setattr(objects, "load", load)
        return run_norm

    return install


def test_it_links_only_tvm_ffi_and_the_system(library, tool):
    dynamic = subprocess.check_output([tool("readelf"), "-d", library], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert [name for name in needed if not re.match(SYSTEM_LIBRARIES, name)] == ["libtvm_ffi.so"]


def test_loading_it_opens_no_driver_and_no_torch(library):
    script = (
        "import sys; sys.modules['torch'] = None; import tvm_ffi\n"
        "module = tvm_ffi.load_module(sys.argv[1])\n"
        "print(module.version(), open('/proc/self/maps').read())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, library], text=True)
    assert output.split()[0] == normfuse.__version__
    assert not re.findall(r"/lib(cuda|amdhip|torch)", output)


@pytest.mark.parametrize("kept", [0, 0.000001, 0.01, 0.5, 0.9999])
def test_a_truncated_object_is_an_error(install, library, kept):
    content = library.read_bytes()
    run_norm = install(content[: int(len(content) * kept)])
    with pytest.raises(objects.ObjectError, match=r"is truncated.*Reinstall normfuse"):
        run_norm()


@pytest.mark.parametrize(
    "field", [source_digest(), normfuse.__version__], ids=["sources", "version"]
)
def test_an_object_from_another_version_is_an_error(install, library, field):
    other = field[:-1] + ("1" if field[-1] == "0" else "0")
    content = library.read_bytes().replace(f"{field}\0".encode(), f"{other}\0".encode())
    with pytest.raises(objects.ObjectError, match=f"built from other .*{other}.*Reinstall"):
        install(content)()


def test_some_other_library_in_its_place_is_an_error(install):
    content = build.mock_driver("mock_cuda.cc", "libother.so").read_bytes()
    with pytest.raises(objects.ObjectError, match=r"cannot be loaded.*Reinstall normfuse"):
        install(content)()


def test_a_corrupt_image_is_an_error(install, library):
    content = bytearray(library.read_bytes())
    for image in [*re.finditer(b"\x7fELF\x02", content)][1:]:
        content[image.start() + 30] ^= 1
    with pytest.raises(RuntimeError, match=r"kernel 'normfuse_\w+' is corrupt; reinstall normfuse"):
        install(bytes(content))()


def test_the_jit_backend_gets_past_a_damaged_object(install):
    install(b"damaged", "jit")()


def expect_fallback(run_norm, problem):
    with pytest.warns(
        RuntimeWarning, match=f"JIT Triton.*{problem}.*NORMFUSE_ARCHS=.* pip install"
    ):
        run_norm()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run_norm()


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(log, "WARNED", set())


def test_with_no_object_it_warns_once_and_uses_jit(install):
    expect_fallback(install(None), "no compiled object")
    with pytest.raises(objects.ObjectError, match="no CMake package"):
        objects.cmake_dir()


def test_with_no_object_aot_does_not_fall_back(install):
    with pytest.raises(RuntimeError, match=r"aot, but .* no compiled object.*pip install"):
        install(None, "aot")()


def test_a_gpu_with_no_image_warns_once_and_uses_jit(simulator, install, library, monkeypatch):
    run_norm = install(library.read_bytes())
    monkeypatch.setattr(objects, "ffi_device", lambda device: tvm_ffi.device("cuda", 2))
    expect_fallback(run_norm, "no images for")
    monkeypatch.setenv("NORMFUSE_BACKEND", "aot")
    BACKENDS.clear()
    with pytest.raises(RuntimeError, match=r"aot, but .* no images for"):
        run_norm()


def test_a_gpu_that_cannot_be_built_for_is_not_told_to_rebuild(
    simulator, install, library, monkeypatch
):
    run_norm = install(library.read_bytes(), "aot")
    monkeypatch.setattr(objects, "ffi_device", lambda device: tvm_ffi.device("cuda", 2))
    monkeypatch.setattr(devices, "target_of", lambda device: target("sm_110"))
    with pytest.raises(RuntimeError, match=r"only for sm_80, .*sm_121.*, and not sm_110$"):
        run_norm()


def test_a_direct_call_on_a_gpu_with_no_image_is_an_error(simulator):
    x, out = (on_gpu(torch.ones(2, 64), index=2) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"no kernels for sm_75; .*NORMFUSE_ARCHS"):
        simulator.module.norm(*to_ffi((x, Request(out=out))))


def test_only_the_image_that_a_call_needs_is_loaded(simulator, install, library):
    before = simulator.driver.mock_loaded_images()
    run_norm = install(library.read_bytes(), "aot")
    assert objects.require().has_kernels(tvm_ffi.device("cuda", 0))
    assert simulator.driver.mock_loaded_images() == before
    run_norm()
    run_norm()
    assert simulator.driver.mock_loaded_images() == before + 1
