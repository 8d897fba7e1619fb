"""Compile the Triton variants to images. Needs Triton, but no GPU and no torch."""

import gc

import embed
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia import compiler as nvidia

from normfuse.kernels.compiler import specialize
from normfuse.spec.targets import Target, target
from normfuse.spec.variants import Variant

# Triton's cache key for AMD holds the path of its own libraries, which is new in each pip build.
HIPOptions.hash = lambda options: repr(vars(options) | {"extern_libs": None})

# Triton compiles Blackwell's code for one GPU alone. Ours needs only what the whole family has, so
# that two GPUs can share it.
_own_arch, _own_hash = nvidia.sm_arch_from_capability, nvidia.CUDABackend.hash


def _family_arch(capability: int) -> str:
    gpu = target(f"sm_{capability}")
    return gpu.native_arch if gpu.fp4 else str(_own_arch(capability))


nvidia.sm_arch_from_capability = _family_arch
nvidia.CUDABackend.hash = lambda backend: _own_hash(backend) + _family_arch(backend.target.arch)


def image(variant: Variant, gpu: Target) -> embed.Image:
    # Triton's front end makes so many objects that collecting as it goes takes a tenth of its time.
    gc.disable()
    kernel = specialize(variant).compile(gpu)
    gc.collect(0)
    metadata, limit = kernel.metadata, gpu.shared_kib << 10
    if getattr(metadata, "global_scratch_size", 0) or metadata.profile_scratch_size:
        raise RuntimeError(f"{variant.name} needs scratch memory, and the launcher passes none")
    if metadata.num_warps * gpu.lanes != variant.tile.threads:
        raise RuntimeError(f"{variant.name} was not compiled for its tile's thread count")
    if metadata.shared > limit:
        raise RuntimeError(
            f"{variant.name} needs {metadata.shared} bytes of shared memory, "
            f"but {gpu.name} has {limit}"
        )
    return embed.Image(variant.name, kernel.kernel, metadata.shared)
