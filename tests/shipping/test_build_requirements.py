"""Which compilers the build asks pip for, and which it picks."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.spec.targets import BUILDABLE, RELEASED

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def backend(need, monkeypatch, tmp_path):
    """The build backend, on a machine with no GPU and no compilers."""
    need(importlib.util.find_spec("scikit_build_core"), "scikit-build-core")
    module = importlib.import_module("build_backend")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("ARCHS", "NATIVE", "OBJECTS", "NVCC", "HIP_CLANG"):
        monkeypatch.delenv(f"NORMFUSE_{name}", raising=False)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    return module


def put_nvcc(path, release):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho release {release} sm_80 sm_90\n")
    path.chmod(0o755)


def wanted(backend, **defines):
    settings = {f"cmake.define.NORMFUSE_{name}": value for name, value in defines.items()}
    return [requirement[:6] for requirement in backend.compilers_to_install(settings)]


def test_nvcc_is_fetched_only_if_no_usable_one_is_here(backend, tmp_path):
    assert wanted(backend) == ["triton", "apache", "cuda-t"]
    put_nvcc(tmp_path / "nvcc", "11.8")
    assert "cuda-t" in wanted(backend)
    put_nvcc(tmp_path / "nvcc", "12.4")
    assert "cuda-t" not in wanted(backend)
    assert "cuda-t" in wanted(backend, ARCHS="sm_90,sm_120")


def test_a_build_fetches_no_compiler_that_it_will_not_run(backend, monkeypatch):
    assert wanted(backend, ARCHS="gfx942") == wanted(backend, NATIVE="OFF") == ["triton", "apache"]
    monkeypatch.setenv("NORMFUSE_OBJECTS", "off")
    assert wanted(backend) == []


def test_the_systems_nvcc_comes_before_pips(backend, tmp_path):
    put_nvcc(tmp_path / "nvidia/cu13/bin/nvcc", "13.0")
    assert backend.toolchains.find_compiler("sm_90") == str(tmp_path / "nvidia/cu13/bin/nvcc")
    put_nvcc(tmp_path / "nvcc", "12.8")
    assert backend.toolchains.find_compiler("sm_90") == "nvcc"


@pytest.mark.parametrize("native", ["ON", "OFF"])
@pytest.mark.parametrize("arch", ["sm_75", "sm_88", "sm_95", "sm_110", "sm_100a", "gfx90a"])
def test_what_cannot_be_built_is_refused_before_anything_is_fetched(backend, arch, native):
    with pytest.raises(SystemExit, match=f"names {arch}, but takes only sm_80, sm_86, .*, gfx950"):
        wanted(backend, ARCHS=f"sm_90,{arch}", NATIVE=native)


def test_a_build_by_cmake_refuses_it_before_compiling_any_kernel(tmp_path):
    options = "--version=0", "--archs=sm_90,sm_110", "--no-native"
    command = [sys.executable, TOOLS / "compile_kernels.py", tmp_path, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "names sm_110, but takes only" in result.stderr
    assert not result.stdout and not list(tmp_path.iterdir())


def test_what_is_not_released_can_still_be_built():
    """test_rounding.py compiles for the others."""
    script = """
import sys, triton_images
from normfuse.spec import targets, variants
variant = variants.choose("forward", "bf16", None, 128, True)
for name in sys.argv[1:]:
    sys.stdout.buffer.write(triton_images.image(variant, targets.target(name)).binary)
"""
    import cubins

    others = [name for name in BUILDABLE if name not in RELEASED]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", script, *others]
    images = subprocess.check_output(command, cwd=TOOLS, env=environment)
    assert [cubin.arch for cubin in cubins.cubins_in(images)] == others


def test_a_chosen_nvcc_that_does_not_know_the_gpu_is_refused(backend, monkeypatch, tmp_path):
    put_nvcc(tmp_path / "old/nvcc", "12.4")
    monkeypatch.setenv("NORMFUSE_NVCC", str(tmp_path / "old/nvcc"))
    assert wanted(backend, ARCHS="sm_90") == ["triton", "apache"]
    with pytest.raises(SystemExit, match=r"sm_103 needs nvcc .* which .*old/nvcc is not"):
        wanted(backend, ARCHS="sm_90,sm_103")


def test_a_missing_compiler_is_named(backend):
    with pytest.raises(SystemExit, match=r"sm_90 needs nvcc .* NORMFUSE_NVCC"):
        backend.toolchains.require_compiler("sm_90")
