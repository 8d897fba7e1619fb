"""A C++ host of release 0.1 runs on today's object, and compiles against today's headers.

include/ holds the headers as they were released. Never edit them.
"""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import tvm_ffi

from simulator import build

HERE = Path(__file__).parent
TVM_FFI = Path(tvm_ffi.__file__).parent
EXPORTS = (
    *("abi_version", "version", "source_digest", "has_kernels"),
    *("norm", "dual_norm", "rmsnorm_fused_parallel", "norm_backward"),
    *("workspace_bytes", "init_workspace", "make_communicator"),
)
# A launch lists its tensors as its kernel's parameters have them, and these take other kernels now.
REORDERED = {
    "x weight rstd values scales": "x weight values scales rstd",
    "w0 w1 x weight half add_in": "x weight half add_in w0 w1",
    "w0 w1 own weight out gathered weight2 out2": "w0 w1 gathered own weight out weight2 out2",
}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_takes_the_released_steps(host):
    # Which kernel runs is the launch log's concern, and an error's wording may improve.
    steps = re.sub(r"normfuse_\w+ |(?<=Error): [^|\n]*", "", run(host, env={})).splitlines()
    text = (HERE / "host/steps.txt").read_text()
    for old, new in REORDERED.items():
        assert sorted(old.split()) == sorted(new.split())
        text = text.replace(old, new)
    released = text.splitlines()
    names = {step.split(" | ")[0] for step in released}
    assert [step for step in steps if step.split(" | ")[0] in names] == released


def test_a_host_built_on_the_released_headers_runs(hopper_library, tool, tmp_path):
    tool("c++")
    sources = HERE.parent / "shipping/mock_host/host.cc", HERE / "host/declarations.cc"
    libraries = hopper_library, TVM_FFI / "lib/libtvm_ffi.so", build.mock_driver()
    flags = ["-DRELEASED_HEADERS", f"-I{HERE}/include", f"-I{TVM_FFI}/include"]
    flags += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    build.compile_cxx(*flags, *sources, *libraries, "-o", tmp_path / "host")
    assert_takes_the_released_steps(tmp_path / "host")


def test_the_same_host_builds_with_the_installed_package(hopper_library, tool, tmp_path):
    options = [f"-Dnormfuse_DIR={hopper_library.parent}/cmake/normfuse"]
    options += [f"-DNORMFUSE_TVM_FFI_DIR={TVM_FFI}", f"-DMOCK_DRIVER={build.mock_driver()}"]
    options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}"]
    run(tool("cmake"), "-S", HERE / "host", "-B", tmp_path, *options)
    run(tool("cmake"), "--build", tmp_path)
    assert_takes_the_released_steps(tmp_path / "host")


@pytest.mark.parametrize("prefix", ["__tvm_ffi_", "normfuse_"])
def test_every_function_is_still_exported(library, prefix):
    loaded = ctypes.CDLL(str(library))
    assert [name for name in EXPORTS if not hasattr(loaded, prefix + name)] == []


def test_the_abi_is_still_1(library):
    assert tvm_ffi.load_module(str(library)).abi_version() == 1
