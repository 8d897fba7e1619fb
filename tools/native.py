"""Compile the CUDA/HIP kernels to images."""

import re
import subprocess
import tempfile
from pathlib import Path

import spec_only
from embed import Image
from toolchains import require_compiler

from normfuse.spec.natives import NATIVE_KERNELS, NATIVE_MODULES
from normfuse.spec.targets import Target

CSRC = spec_only.ROOT / "csrc"


def dtypes_of(module: str) -> set[str]:
    return {
        dtype for kernel in NATIVE_KERNELS if kernel.module == module for dtype in kernel.dtypes
    }


def source_flags(module: str, dtype: str, generated: Path) -> list[str]:
    """What any compiler needs for a module. `generated` is where tools/generate.py has written."""
    folders = CSRC, CSRC / "include", generated, generated / "include"
    defines = f"-DNORMFUSE_DTYPE={dtype.capitalize()}", f"-DNORMFUSE_{dtype.upper()}"
    return [
        "-std=c++17",
        *(f"-I{f}" for f in folders),
        *defines,
        str(CSRC / NATIVE_MODULES[module]),
    ]


def command(module: str, dtype: str, target: Target, generated: Path) -> list[str]:
    """The compiler's command line, less the kind of output and its name."""
    if target.amd:
        flags = ["-x", "hip", f"--offload-arch={target.name}", "--offload-device-only"]
        flags += ["--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-ffp-contract=off"]
        flags += ["-mcode-object-version=5"]  # Triton's, so that one runtime can load both
    else:
        flags = [f"-arch={target.native_arch}", "-fmad=false"]
    return [require_compiler(target.name), *flags, "-O3", *source_flags(module, dtype, generated)]


def image(module: str, dtype: str, target: Target, generated: Path) -> Image | None:
    # The few-row kernels were measured to win only on NVIDIA.
    if dtype not in dtypes_of(module) or (module == "few_rows" and target.amd):
        return None
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "image")
        kind = [] if target.amd else ["-cubin"]
        compiler, *flags = command(module, dtype, target, generated)
        subprocess.run([compiler, *flags, *kind, "-o", output], check=True)
        banner = subprocess.check_output([compiler, "--version"], text=True)
        cuda = None if target.amd else re.search(r"release (\d+)", banner)
        return Image(f"{module}_{dtype}", output.read_bytes(), 0, int(cuda[1]) if cuda else 0)
