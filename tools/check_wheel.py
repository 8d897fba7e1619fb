"""Check a release wheel, with no GPU: its size, contents and drivers, and that its object loads."""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import cubins
import toolchains
import tvm_ffi

MAX_BYTES = 30_000_000
OLDEST_DRIVER = 12  # its CUDA's major version
CONTENTS = (
    "normfuse/py.typed",
    "normfuse/include/normfuse/normfuse.h",
    "normfuse/lib/cmake/normfuse/normfuse-config.cmake",
    "licenses/LICENSE",
)
OBJECT = "normfuse/lib/libnormfuse.so"
SEARCH_PATH = "$ORIGIN:$ORIGIN/../../tvm_ffi/lib"


def problems(wheel: Path, archs: list[str], folder: Path) -> Iterator[str]:
    if wheel.stat().st_size > MAX_BYTES:
        yield f"it has {wheel.stat().st_size} bytes, but may have at most {MAX_BYTES}"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(folder)
    for wanted in CONTENTS:
        if not any(name.endswith(wanted) for name in names):
            yield f"it lacks {wanted}"
    if (objects := [name for name in names if ".so" in Path(name).suffixes]) != [OBJECT]:
        yield f"it has the shared objects {objects}, but should have {OBJECT} alone"
        return

    manifest = json.loads((folder / OBJECT).with_name("normfuse.json").read_text())
    for arch in archs:
        if not manifest.get(arch, {}).get("collectives"):
            yield f"it lacks kernels for {arch}"
    counts = {
        arch: row["images"] - row["borrowed"]
        for arch, row in manifest.items()
        if arch.startswith("sm_")
    }
    yield from cubins.driver_problems((folder / OBJECT).read_bytes(), counts, OLDEST_DRIVER)
    found = subprocess.check_output(["patchelf", "--print-rpath", folder / OBJECT], text=True)
    if found.strip() != SEARCH_PATH:
        yield f"its object looks for libraries in {found.strip()!r}, not {SEARCH_PATH!r}"
    version = tvm_ffi.load_module(str(folder / OBJECT)).version()
    if not wheel.name.startswith(f"normfuse-{version}-"):
        yield f"its object is of version {version}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("archs", help="the architectures that it must serve")
    arguments = parser.parse_args()
    wheel, archs = arguments.wheel, toolchains.architectures(arguments.archs)
    with tempfile.TemporaryDirectory() as folder:
        found = list(problems(wheel, archs, Path(folder)))
    if found:
        sys.exit(f"{wheel} is not fit for release: {'; '.join(found)}")
    print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB, for {', '.join(archs)}")


if __name__ == "__main__":
    main()
