"""Find the GPUs to build for, and their compilers. It runs before anything has been installed."""

import argparse
import os
import re
import shutil
import subprocess
import sys

import spec_only  # noqa: F401

from normfuse.spec.targets import BUILDABLE, RELEASED, target


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def local_gpus() -> list[str]:
    capabilities = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    names = [f"sm_{line.replace('.', '')}" for line in capabilities.split()]
    names += _output_of("rocm_agent_enumerator").split()
    return [name for name in dict.fromkeys(names) if name in BUILDABLE]


def architectures(listed: str) -> list[str]:
    """Those listed, else this machine's, else sm_90."""
    names = re.findall(r"[^\s,;]+", listed) or local_gpus() or ["sm_90"]
    for name in names:
        if name not in BUILDABLE:
            sys.exit(f"NORMFUSE_ARCHS names {name}, but takes only {', '.join(BUILDABLE)}")
    return list(dict.fromkeys(names))


def _least_nvcc(arch: str) -> tuple[int, int]:
    """12.9 is the first that compiles for a family of GPUs."""
    return (12, 4) if target(arch).native_arch == arch else (12, 9)


def _serves(compiler: str, arch: str) -> bool:
    if arch.startswith("gfx"):
        return bool(re.search(r"version [2-9]\d", _output_of(compiler, "--version")))
    release = re.search(r"release (\d+)\.(\d+)", _output_of(compiler, "--version"))
    is_recent = release is not None and (int(release[1]), int(release[2])) >= _least_nvcc(arch)
    return is_recent and arch in _output_of(compiler, "--list-gpu-code").split()


def _variable(arch: str) -> str:
    return "NORMFUSE_HIP_CLANG" if arch.startswith("gfx") else "NORMFUSE_NVCC"


def chosen_compiler(arch: str) -> str | None:
    return os.environ.get(_variable(arch))


def find_compiler(arch: str) -> str | None:
    """An explicit choice, else the system's compiler, else (for nvcc) the one from PyPI."""
    if chosen := chosen_compiler(arch):
        return shutil.which(chosen) if _serves(chosen, arch) else None
    if arch.startswith("gfx"):
        candidates = ["/opt/rocm/llvm/bin/clang++", "clang++"]
    else:
        candidates = ["nvcc", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"]
        candidates += [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path]
    return next((candidate for candidate in candidates if _serves(candidate, arch)), None)


def require_compiler(arch: str) -> str:
    compiler = find_compiler(arch)
    if compiler is None:
        nvcc = "nvcc {}.{} or later, with it in `nvcc --list-gpu-code`".format(*_least_nvcc(arch))
        needed = "clang 20 or later" if arch.startswith("gfx") else nvcc
        if chosen := chosen_compiler(arch):
            needed += f", which {chosen} is not"
        sys.exit(
            f"{arch} needs {needed}. Set {_variable(arch)} to its path, or set "
            "NORMFUSE_NATIVE=OFF to build without the native collectives."
        )
    return compiler


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print this machine's GPU architectures.")
    parser.add_argument("--released", action="store_true", help="the release wheel's instead")
    print(",".join(RELEASED if parser.parse_args().released else local_gpus()))
