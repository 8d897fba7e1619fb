"""Find the GPUs to build for, and their compilers. It runs before anything has been installed."""

import os
import re
import shutil
import subprocess
import sys

SUPPORTED = re.compile(r"sm_([89]\d|1\d\d)|gfx942|gfx950")


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def local_gpus() -> list[str]:
    capabilities = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    names = [f"sm_{line.replace('.', '')}" for line in capabilities.split()]
    names += _output_of("rocm_agent_enumerator").split()
    return [name for name in dict.fromkeys(names) if SUPPORTED.fullmatch(name)]


def architectures(listed: str) -> list[str]:
    """Those listed, else this machine's, else sm_90."""
    names = re.findall(r"[^\s,;]+", listed) or local_gpus() or ["sm_90"]
    for name in names:
        if not SUPPORTED.fullmatch(name):
            sys.exit(f"NORMFUSE_ARCHS names {name}, but takes sm_80 and later, gfx942 and gfx950")
    return list(dict.fromkeys(names))


def _serves(compiler: str, arch: str) -> bool:
    if arch.startswith("gfx"):
        return bool(re.search(r"version [2-9]\d", _output_of(compiler, "--version")))
    recent = re.search(r"release (12\.[4-9]|1[3-9])", _output_of(compiler, "--version"))
    return bool(recent) and arch in _output_of(compiler, "--list-gpu-code").split()


def _variable(arch: str) -> str:
    return "NORMFUSE_HIP_CLANG" if arch.startswith("gfx") else "NORMFUSE_NVCC"


def find_compiler(arch: str) -> str | None:
    """An explicit choice, else the system's compiler, else (for nvcc) the one from PyPI."""
    if chosen := os.environ.get(_variable(arch)):
        return shutil.which(chosen)
    if arch.startswith("gfx"):
        candidates = ["/opt/rocm/llvm/bin/clang++", "clang++"]
    else:
        candidates = ["nvcc", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"]
        candidates += [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path]
    return next((candidate for candidate in candidates if _serves(candidate, arch)), None)


def require_compiler(arch: str) -> str:
    compiler = find_compiler(arch)
    if compiler is None:
        needed = "clang 20" if arch.startswith("gfx") else "nvcc 12.4"
        sys.exit(
            f"{arch} needs {needed} or later. Set {_variable(arch)} to its path, or set "
            "NORMFUSE_NATIVE=OFF to build without the native collectives."
        )
    return compiler


if __name__ == "__main__":
    print(",".join(local_gpus()))
