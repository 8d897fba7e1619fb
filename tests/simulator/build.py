"""Compile the simulator's C++, once for each state of the sources."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CSRC = ROOT / "csrc"


def cached(name, sources, make, text=b""):
    """The file that make(path) writes, rebuilt only when `sources` or `text` change."""
    digest = hashlib.sha256(text + b"".join(map(Path.read_bytes, sorted(sources)))).hexdigest()
    path = ROOT / "build" / "simulator" / digest[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            make(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def compile_cxx(*arguments):
    subprocess.run(["c++", "-std=c++17", "-fPIC", *map(str, arguments)], check=True)


@cache
def generated():
    """The folder of the C++ that the build generates from the spec."""
    folder = ROOT / "build" / "simulator" / "generated"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        subprocess.run([sys.executable, ROOT / "tools/generate.py", folder], check=True)
    return folder


def vendor_headers():
    """The flags that find CUDA's and HIP's own headers, which Triton carries."""
    backends = Path(find_spec("triton").origin).parent / "backends"
    return [f"-isystem{backends / vendor / 'include'}" for vendor in ("nvidia", "amd")]


def mock_driver(source="mock_cuda.cc", name="libcuda.so.1", flags=()):
    def make(path):
        options = f"-Wl,-soname,{name}", *vendor_headers(), *flags
        compile_cxx("-shared", *options, HERE / source, "-o", path)

    return cached(name, [HERE / source, HERE / "mock_launch.h"], make)


def mock_hip():
    return mock_driver("mock_hip.cc", "libamdhip64.so.6", ["-D__HIP_PLATFORM_AMD__"])


def _unit(name, flags):
    """One object file, compiled again only if the preprocessor gives it another text."""
    flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{HERE}", "-xc++", *flags]
    flags += ['-DNORMFUSE_DEVICE_HEADER="emulator.h"']
    text = subprocess.check_output(["c++", "-std=c++17", "-E", "-P", *flags])
    return cached(f"{name}.o", [], lambda path: compile_cxx(*flags, "-c", "-o", path), text)


def emulator():
    import native

    from normfuse.spec.natives import NATIVE_MODULES

    units = {"emulator": [f"-I{CSRC}", HERE / "emulator.cc"]}
    for module in NATIVE_MODULES:
        for dtype in sorted(native.dtypes_of(module)):
            units[f"{module}_{dtype}"] = native.source_flags(module, dtype, generated())
    with ThreadPoolExecutor(2) as pool:
        parts = list(pool.map(_unit, units, units.values()))
    return cached("emulator.so", parts, lambda path: compile_cxx("-shared", *parts, "-o", path))
