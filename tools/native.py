"""Find the GPUs to build for and their compilers, and compile the CUDA/HIP kernels to images."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from embed import Image

from normfuse.catalog import Target

CSRC = Path(__file__).resolve().parent.parent / "csrc"
MODULES = {"few_rows": "norm/few_rows.cu", "collectives": "collective/kernels.cu"}
SUPPORTED = re.compile(r"sm_([89]\d|1\d\d)|gfx942|gfx950")


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _local_gpus() -> list[str]:
    capabilities = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    names = [f"sm_{line.replace('.', '')}" for line in capabilities.split()]
    names += _output_of("rocm_agent_enumerator").split()
    return [name for name in names if SUPPORTED.fullmatch(name)]


def parse_targets(archs: str) -> list[Target]:
    names = re.findall(r"[^\s,;]+", archs) or _local_gpus() or ["sm_90"]
    for name in names:
        if not SUPPORTED.fullmatch(name):
            sys.exit(f"NORMFUSE_ARCHS names {name}, but takes sm_80 and later, gfx942 and gfx950")
    return [Target(name) for name in dict.fromkeys(names)]


def find_compiler(target: Target) -> str:
    """An explicit choice, else the system's compiler, else (for nvcc) the one from PyPI."""
    if target.amd:
        variable = "NORMFUSE_HIP_CLANG"
        candidates = ["/opt/rocm/llvm/bin/clang++", "clang++"]
        version = _output_of
        usable = [c for c in candidates if re.search(r"version [2-9]\d", version(c, "--version"))]
    else:
        variable = "NORMFUSE_NVCC"
        candidates = ["nvcc", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"]
        candidates += [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path]
        usable = [
            candidate
            for candidate in candidates
            if target.name in _output_of(candidate, "--list-gpu-code").split()
            and re.search(r"release (12\.[4-9]|1[3-9])", _output_of(candidate, "--version"))
        ]
    chosen = os.environ.get(variable) or next(iter(usable), "")
    if not shutil.which(chosen):
        needed = "clang 20" if target.amd else "nvcc 12.4"
        sys.exit(
            f"{target.name} needs {needed} or later. Set {variable} to its path, or set "
            "NORMFUSE_NATIVE=OFF to build without the native collectives."
        )
    return chosen


def command(module: str, dtype: str, target: Target) -> list[str]:
    """The compiler's command line, less the kind of output and its name."""
    if target.amd:
        flags = ["-x", "hip", f"--offload-arch={target.name}", "--offload-device-only"]
        flags += ["--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-ffp-contract=off"]
    else:
        flags = [f"-arch={target.name}", "-fmad=false"]
    flags += ["-std=c++17", "-O3", f"-I{CSRC}", f"-I{CSRC}/include"]
    flags += [f"-DNORMFUSE_FORMAT={dtype.capitalize()}"]
    return [find_compiler(target), *flags, str(CSRC / MODULES[module])]


def image(module: str, dtype: str, target: Target) -> Image | None:
    # The few-row kernels were measured to win only on NVIDIA, in 16 bits.
    if module == "few_rows" and (target.amd or dtype == "fp32"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "image")
        kind = [] if target.amd else ["-cubin"]
        subprocess.run([*command(module, dtype, target), *kind, "-o", output], check=True)
        return Image(f"{module}_{dtype}", output.read_bytes(), 0)
