"""Compile every kernel for the given GPUs, and write the sources that embed the images.

Needs Triton, but no GPU and no torch.
"""

import argparse
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # smaller images that hold no paths
os.environ.pop("TRITON_INTERPRET", None)

# The package's __init__ imports torch, so stand in for it.
sys.modules["normfuse"] = types.ModuleType("normfuse")
sys.modules["normfuse"].__path__ = [str(ROOT / "python" / "normfuse")]
sys.meta_path[:] = [
    finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__
]

import embed  # noqa: E402
import native  # noqa: E402
import toolchains  # noqa: E402
from triton.backends.amd.compiler import HIPOptions  # noqa: E402

from normfuse import catalog, sources  # noqa: E402
from normfuse.kernels.compiler import specialize  # noqa: E402

# Triton's cache key for AMD holds the path of its own libraries, which is new in each pip build.
HIPOptions.hash = lambda options: repr(vars(options) | {"extern_libs": None})

# The most that one block may have. Every other NVIDIA GPU from sm_80 on has at least 99.
SHARED_KIB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx942": 64, "gfx950": 160}


def shared_limit(target: catalog.Target) -> int:
    return SHARED_KIB.get(target.name, 99) << 10


def triton_image(variant: catalog.Variant, target: catalog.Target) -> embed.Image | None:
    if variant.quantize and not target.fp8:
        return None
    kernel = specialize(variant).compile(target)
    metadata = kernel.metadata
    if getattr(metadata, "global_scratch_size", 0) or metadata.profile_scratch_size:
        raise RuntimeError(f"{variant.name} needs scratch memory, and the launcher passes none")
    if metadata.num_warps * target.lanes != variant.tile.threads:
        raise RuntimeError(f"{variant.name} was not compiled for the catalog's thread count")
    if metadata.shared > shared_limit(target):
        raise RuntimeError(
            f"{variant.name} needs {metadata.shared} bytes of shared memory, "
            f"but {target.name} has {shared_limit(target)}"
        )
    return embed.Image(variant.name, kernel.kernel, metadata.shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write to")
    parser.add_argument("--archs", default="", help="such as sm_90,gfx942; default: this machine's")
    parser.add_argument("--no-native", action="store_true", help="skip the CUDA and HIP kernels")
    parser.add_argument("--version", required=True)
    arguments = parser.parse_args()
    # Triton's own cache key misses the constants that kernels read from abi.py.
    cache = arguments.output / "triton-cache" / sources.digest()
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache))

    targets = [catalog.Target(name) for name in toolchains.architectures(arguments.archs)]
    if not arguments.no_native:
        for target in targets:
            toolchains.require_compiler(target.name)  # fail now, not minutes from now
    images = {}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for target in targets:
            print(f"Compiling the kernels for {target.name}", flush=True)
            natives = [
                None if arguments.no_native else pool.submit(native.image, module, dtype, target)
                for module in native.MODULES
                for dtype in catalog.DTYPES
            ]
            tritons = [pool.submit(triton_image, variant, target) for variant in catalog.VARIANTS]
            images[target.name] = [job.result() if job else None for job in tritons + natives]
    embed.write(arguments.output, images, arguments.version)


if __name__ == "__main__":
    main()
