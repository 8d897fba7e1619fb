"""Which compilers the build asks pip for, and which it picks."""

import importlib
import sys

import pytest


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


def test_what_cannot_be_built_is_named(backend):
    with pytest.raises(SystemExit, match="names sm_75, but takes sm_80 and later"):
        backend.toolchains.architectures("sm_90,sm_75")
    with pytest.raises(SystemExit, match=r"sm_90 needs nvcc .* NORMFUSE_NVCC"):
        backend.toolchains.require_compiler("sm_90")
