"""Compile every kernel for the given GPUs, and write the source that embeds the images."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import embed
import native
import toolchains

from normfuse.spec.formats import FLOATS
from normfuse.spec.natives import NATIVE_MODULES
from normfuse.spec.targets import target
from normfuse.spec.variants import VARIANTS


def compile_all(
    archs: list[str], generated: Path, with_native: bool
) -> dict[str, list[embed.Image | None]]:
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # smaller images that hold no paths
    os.environ["MLIR_DISABLE_MULTITHREADING"] = "1"  # each core has a process already
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.setdefault("TRITON_CACHE_DIR", str(generated / "triton-cache"))
    import triton_images  # only now, as Triton reads those on import

    for arch in archs if with_native else []:
        toolchains.require_compiler(arch)  # fail now, not minutes from now
    # One copy for both GPUs keeps a wheel with many of them small.
    owners = {a: owner if (owner := target(a).runs_images_of) in archs else a for a in archs}
    images = {}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for gpu in map(target, dict.fromkeys(owners.values())):
            print(f"Compiling the kernels for {gpu.name}", flush=True)
            natives = [
                pool.submit(native.image, module, dtype, gpu, generated) if with_native else None
                for module in NATIVE_MODULES
                for dtype in FLOATS
            ]
            tritons = [pool.submit(triton_images.image, variant, gpu) for variant in VARIANTS]
            images[gpu.name] = [job.result() if job else None for job in (*tritons, *natives)]
    return {arch: images[owners[arch]] for arch in archs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="where tools/generate.py has written")
    parser.add_argument("--archs", default="", help="such as sm_90,gfx942; default: this machine's")
    parser.add_argument("--no-native", action="store_true", help="skip the CUDA and HIP kernels")
    parser.add_argument("--names-only", action="store_true", help="for the mock driver alone")
    parser.add_argument("--version", required=True)
    arguments = parser.parse_args()
    archs = toolchains.architectures(arguments.archs)
    if arguments.names_only:
        images = {arch: embed.name_only_images() for arch in archs}
    else:
        images = compile_all(archs, arguments.output, not arguments.no_native)
    embed.write(arguments.output, images, arguments.version)


if __name__ == "__main__":
    main()
