"""C++ hosts, built against the installed package with no Python in reach of CMake."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm_ffi

import normfuse
from normfuse.runtime import objects
from simulator import build

HERE = Path(__file__).parent
TVM_FFI = Path(tvm_ffi.__file__).parent


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def configure(tool, library):
    cmake = tool("cmake")

    def configure(source, folder, *options, package=None):
        prefix = library.parent.parent
        found_alone = (prefix / "lib/libtvm_ffi.so").exists() or prefix.parent == TVM_FFI.parent
        if package is None and not found_alone:
            options = *options, f"-DNORMFUSE_TVM_FFI_DIR={TVM_FFI}"
        no_python = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Python", "Python3")]
        generator = ["-GNinja"] if shutil.which("ninja") else []
        where = f"-Dnormfuse_DIR={package or objects.cmake_dir()}"
        return run(cmake, "-S", source, "-B", folder, where, *generator, *no_python, *options)

    return configure


@pytest.fixture(scope="module")
def compile_project(configure, tmp_path_factory):
    def compile_project(source, *options):
        folder = tmp_path_factory.mktemp("project")
        for result in configure(source, folder, *options), run("cmake", "--build", folder):
            assert result.returncode == 0, result.stdout + result.stderr
        return folder

    return compile_project


@pytest.fixture(scope="module")
def example(compile_project, need):
    roots = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    roots += [Path(nvcc).resolve().parent.parent for nvcc in [shutil.which("nvcc")] if nvcc]
    roots += [Path(folder, "nvidia/cu13") for folder in sys.path]
    whole = (
        r for r in roots if [*r.glob("lib*/libcudart_static.a")] and (r / "include/crt").exists()
    )
    options = [f"-DCUDAToolkit_ROOT={need(next(whole, None), 'the CUDA runtime and its headers')}"]
    # In a container, the driver may be on LD_LIBRARY_PATH alone.
    if driver := re.search(r"(/\S+)/libcuda\.so", Path("/proc/self/maps").read_text()):
        options.append(f"-DCMAKE_BUILD_RPATH={driver[1]}")
    source = HERE.parent.parent / "examples/cpp"
    return compile_project(source, "-DCMAKE_BUILD_TYPE=Release", *options) / "example"


def test_the_example_links_no_python(example, tool):
    listing = run(tool("ldd"), example, env={}).stdout
    names = {line.split()[0] for line in listing.splitlines()}
    assert {"libnormfuse.so", "libtvm_ffi.so"} <= names
    assert "not found" not in listing
    assert not [name for name in names if re.match("lib(python|torch|c10|cuda)", name)]


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="the example uses the CUDA runtime")
def test_the_example_runs_with_an_empty_environment(example):
    result = run(example, env={}, timeout=120)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("correct in") == 2
    assert "no libpython or libtorch is mapped" in result.stdout


@pytest.fixture(scope="module")
def mock_host(compile_project, hopper_library):
    return compile_project(HERE / "mock_host", f"-DMOCK_DRIVER={build.mock_driver()}") / "host"


@pytest.fixture(scope="module")
def steps(mock_host):
    """What each of the mock host's steps launched or threw."""
    result = run(mock_host, env={})
    assert result.returncode == 0, result.stderr
    lines = [line.split(" | ") for line in result.stdout.splitlines()]
    return {name: events for name, *events in lines}


@pytest.mark.parametrize(
    ("step", "launches"),
    [
        ("add", ["x residual weight out residual_out"]),
        ("fp8", ["x weight values scales rstd"]),
        ("dual", ["x weight out x2 weight2 out2"]),
        (
            "backward",
            ["x weight rstd d_out d_residual_out d_x d_residual partials", "partials d_weight"],
        ),
        ("all_reduce", ["x residual weight out residual_out"]),
        ("reduce_scatter", ["x weight half add_in"]),
        ("all_gather", ["x five"]),
        ("all_to_all", ["x out"]),
        ("gather_dual", ["gathered own weight out weight2 out2"]),
        ("tagged", ["x residual weight out residual_out ahead"]),
        ("healthy", []),
    ],
)
def test_each_call_launches_its_tensors_on_the_hosts_stream(steps, step, launches):
    tensors = [event.partition(" on 77: ")[2] for event in steps[step]]
    assert [" ".join(names.replace("w0 w1", "").split()) for names in tensors] == launches
    assert all(
        ("w0 w1" in names) == bool(re.match("all|reduce|gather|tag", step)) for names in tensors
    )


@pytest.mark.parametrize(
    ("step", "tensors"),
    [
        ("sandwich", "x residual post_weight residual_scale weight out residual_out"),
        ("gate", "x gate weight out"),
        ("gate_backward", "x gate weight d_out d_x d_gate"),
        ("rope", "q k q_weight k_weight cos_sin positions axes"),
        ("hinted", "x residual weight out residual_out next"),
        ("hinted rope", "q k q_weight k_weight cos_sin positions axes next"),
        ("nvfp4", "x weight fp4 tiles global_scale"),
        ("experts", "rows index gates shared residual weight out residual_out"),
    ],
)
def test_each_fusion_is_one_launch_with_all_its_tensors(steps, step, tensors):
    launches = [set(event.partition(" on 77: ")[2].split()) for event in steps[step]]
    assert launches == [set(tensors.split())], steps[step]


def test_a_fusions_numbers_reach_the_library(steps):
    assert steps["bad mxfp4"] == ["ValueError: MXFP4 scales take no global_scale"]
    assert steps["bad post_eps"] == [
        "ValueError: post_eps is -1, but must be finite and not negative"
    ]
    assert steps["bad group_size"] == [
        "ValueError: group_size is 100, but must divide the width, which is 256"
    ]


def test_the_host_can_ask_which_gpus_have_kernels(steps):
    assert steps["has_kernels"] == ["1 0"]


def test_errors_have_pythons_kind_and_message(steps):
    with pytest.raises(ValueError) as python:
        normfuse.rms_norm(torch.ones(4, 128), torch.ones(256))
    assert steps["bad shape"] == [f"ValueError: {python.value}"]
    assert steps["bad device"] == ["ValueError: x is on cuda:-5, but must be on a GPU"]
    assert steps["too many counts"] == ["ValueError: there may be at most 16 ranks"]
    assert steps["aborted"] == [
        "RuntimeError: a collective failed: rank 1 aborted; make a new communicator"
    ]
    assert steps["broken"] == [
        "RuntimeError: a collective failed: rank 1 did not arrive in time; make a new communicator"
    ]


def test_an_object_with_another_abi_is_refused(mock_host, tmp_path):
    source, other = tmp_path / "other.cc", tmp_path / "other.so"
    source.write_text(
        'extern "C" int normfuse_abi_version(void*, void*, int, long* result) '
        "{ result[1] = 99; return 0; }"
    )
    build.compile_cxx("-shared", source, "-o", other)
    output = run(mock_host, env={"LD_PRELOAD": str(other)}).stderr
    assert "has ABI 99, but this program was compiled for ABI 1; rebuild the program" in output


def test_the_package_finds_tvm_ffi_beside_it_or_names_the_cure(configure, library, tmp_path):
    prefix = tmp_path / "site-packages/normfuse"
    package = shutil.copytree(objects.cmake_dir(), prefix / "lib/cmake/normfuse")
    (prefix / "include").symlink_to(library.parent.parent / "include")
    (prefix / "lib" / library.name).symlink_to(library)
    alone = configure(HERE / "mock_host", tmp_path / "alone", package=package)
    assert alone.returncode != 0
    assert "NORMFUSE_TVM_FFI_DIR" in alone.stderr

    (prefix.parent / "tvm_ffi").symlink_to(TVM_FFI)
    beside = configure(HERE / "mock_host", tmp_path / "beside", package=package)
    assert beside.returncode == 0, beside.stderr
