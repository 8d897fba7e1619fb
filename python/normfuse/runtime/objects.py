"""Find the compiled object, make sure that it is whole and ours, and load it.

Importing TVM-FFI starts CUDA, which a forked process could then not use. So only a GPU call does.
"""

from __future__ import annotations

import json
import os
import struct
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import normfuse
from normfuse._version import __version__
from normfuse.spec import constants
from normfuse.spec.digest import source_digest

if TYPE_CHECKING:
    import tvm_ffi

LIBRARY = "libnormfuse.so"
CURE = "Reinstall normfuse (pip install --force-reinstall), or set NORMFUSE_BACKEND=jit."


class ObjectError(RuntimeError):
    """The compiled object is damaged, or was built from other sources."""


def find() -> Path | None:
    if chosen := os.environ.get("NORMFUSE_LIBRARY"):  # for work on normfuse itself
        return Path(chosen)
    # An editable install spreads the package over two folders.
    candidates = (Path(folder, "lib", LIBRARY) for folder in normfuse.__path__)
    return next((path for path in candidates if path.exists()), None)


def manifest() -> dict[str, dict[str, Any]]:
    """For each architecture in the object: its images, their bytes, and if it has collectives."""
    path = find()
    if path is None:
        return {}
    try:
        return dict(json.loads(path.with_name("normfuse.json").read_text()))
    except (OSError, ValueError) as error:
        raise ObjectError(f"The manifest beside {path} is unreadable ({error}). {CURE}") from error


def cmake_dir() -> Path:
    """The folder to give CMake as normfuse_DIR."""
    path = find()
    if path is None:
        raise ObjectError(
            "This install of normfuse has no compiled object, and so no CMake package. "
            "Reinstall it without NORMFUSE_OBJECTS=OFF."
        )
    return path.parent / "cmake" / "normfuse"


def _expect_whole(path: Path) -> None:
    """The loader maps a truncated file without complaint, and then dies of SIGBUS."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        raise ObjectError(f"{path} is truncated, or is no shared object. {CURE}")
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", header, 40)
    size, needed = path.stat().st_size, table + entry_bytes * entries
    if size < needed:
        raise ObjectError(f"{path} is truncated: it has {size} of {needed} bytes. {CURE}")


@cache
def load() -> tvm_ffi.Module | None:
    """The object, or None if this install has none."""
    path = find()
    if path is None:
        return None
    _expect_whole(path)
    import tvm_ffi

    try:
        module = tvm_ffi.load_module(str(path))
        built = module.version(), module.abi_version(), module.source_digest()
    except (RuntimeError, AttributeError) as error:
        raise ObjectError(f"{path} cannot be loaded ({error}). {CURE}") from error
    wanted = __version__, constants.ABI_VERSION, source_digest()
    if built != wanted:
        describe = "version {}, ABI {}, sources {}".format
        raise ObjectError(
            f"{path} was built from other sources ({describe(*built)}) than this package "
            f"({describe(*wanted)}). {CURE}"
        )
    return module


def require() -> tvm_ffi.Module:
    module = load()
    if module is None:
        raise ObjectError(f"This install of normfuse has no compiled object. {CURE}")
    return module


def ffi_device(device: torch.device) -> tvm_ffi.Device:
    """The device as torch's DLPack export names it."""
    import tvm_ffi

    return tvm_ffi.device("rocm" if torch.version.hip else "cuda", device.index)


def ffi_dtype(dtype: torch.dtype) -> tvm_ffi.dtype:
    import tvm_ffi

    return tvm_ffi.dtype(str(dtype).removeprefix("torch."))


def driver_problem(device: torch.device) -> str | None:
    """Why the GPU's driver cannot load the object's native kernels, or None if it can."""
    return str(require().driver_problem(ffi_device(device))) or None
