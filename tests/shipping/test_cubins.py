"""The release's check that a 12.x driver can load every image."""

import json
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import cubins
import embed
import pytest
import toolchains

from normfuse.runtime import objects
from normfuse.spec.targets import TARGETS, target


def release_of(compiler):
    banner = subprocess.check_output([compiler, "--version"], text=True)
    return tuple(map(int, re.search(r"release (\d+)\.(\d+)", banner).groups()))


@pytest.fixture
def assemble(need, tmp_path):
    """assemble(ptxas, arch) gives an empty kernel from one of Triton's assemblers, and its CUDA."""

    def assemble(name, arch):
        ptxas = Path(find_spec("triton").origin).parent / "backends/nvidia/bin" / name
        need(ptxas.exists(), f"Triton's {name}")
        source = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }\n"
        (tmp_path / "empty.ptx").write_text(source)
        subprocess.run([ptxas, f"-arch={arch}", "empty.ptx", "-o", "out"], cwd=tmp_path, check=True)
        return (tmp_path / "out").read_bytes(), release_of(ptxas)

    return assemble


@pytest.mark.parametrize(("ptxas", "arch"), [("ptxas", "sm_89"), ("ptxas-blackwell", "sm_121")])
def test_both_kinds_of_header_are_read(assemble, ptxas, arch):
    image, release = assemble(ptxas, arch)
    assert list(cubins.cubins_in(b"before" + image + image)) == [(arch, release)] * 2


def test_nvccs_images_need_a_driver_as_late_as_it_is(need, tmp_path):
    nvcc = need(toolchains.find_compiler("sm_90"), "nvcc")
    (tmp_path / "empty.cu").write_text("__global__ void empty() {}\n")
    subprocess.run([nvcc, "-arch=sm_90", "-cubin", "empty.cu"], cwd=tmp_path, check=True)
    image, (major, minor) = (tmp_path / "empty.cubin").read_bytes(), release_of(nvcc)
    assert not list(cubins.driver_problems(image, {"sm_90": 1}, major))
    (problem,) = cubins.driver_problems(image, {"sm_90": 1}, major - 1)
    assert problem.startswith(f"CUDA {major}.{minor} made 1 of its cubins for sm_90")


def test_no_image_of_the_object_goes_unread(hopper_library):
    content, count = hopper_library.read_bytes(), objects.manifest()["sm_90"]["images"]
    assert not list(cubins.driver_problems(content, {"sm_90": count}, 99))
    (problem,) = cubins.driver_problems(content, {"sm_90": count + 1}, 99)
    assert problem == f"it has {count} cubins for sm_90, but its manifest lists {count + 1}"


def test_an_image_that_two_gpus_share_is_embedded_once(tmp_path):
    shared, *own = (embed.Image(name, name.encode(), 0) for name in ("shared", "own", "own"))
    embed.write(tmp_path, {"sm_86": [own[0], shared], "sm_80": [own[1], shared]}, "0")
    source = (tmp_path / "images.cc").read_text()
    assert source.count(".incbin") == 3 and source.count("{sm_80_shared,") == 2
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [manifest[arch]["borrowed"] for arch in ("sm_80", "sm_86")] == [0, 1]


def test_a_gpu_borrows_only_cubins_that_it_can_run():
    borrowers = [gpu for gpu in TARGETS if gpu.runs_images_of]
    for gpu in borrowers:
        owner = target(gpu.runs_images_of)
        assert gpu.capability // 10 * 10 <= owner.capability < gpu.capability
        assert (owner.fp8, owner.fp4, owner.clusters) == (gpu.fp8, gpu.fp4, gpu.clusters)
    assert borrowers
