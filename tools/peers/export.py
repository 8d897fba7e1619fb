"""Compile FlashInfer's, Quack's and SGLang's bf16 norms for Hopper into one TVM-FFI object.

All three otherwise compile on first use. This needs no GPU, and the machine that has one then needs
only the small result. SGLang's Triton kernels go into a zip beside it.
"""

import argparse
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from peers import cute
from tvm_ffi import libinfo

from normfuse.cli.bench import triton_peers

MODEL_WIDTHS = (2048, 4096, 7168)
# The widths of each family of kernels: those that the suites of `normfuse bench` time.
WIDTHS = {
    "norm": (128, 512, 1536, *MODEL_WIDTHS),
    "add": (*MODEL_WIDTHS, 16384, 32768),
    "variants": MODEL_WIDTHS,
}
CUTE_KERNELS = {"norm": cute.norm, "add": cute.add, "variants": cute.variants}
SGLANG_KERNELS = {
    "norm": ("norm", "PLAIN"),
    "add": ("add", "FUSED_ADD"),
    "variants": ("add_static_fp8", "FUSED_ADD_QUANT"),
}
Families = Sequence[tuple[str, int]]


def sglang_rows(site: Path, families: Families) -> Iterator[str]:
    """An export line for each row norm, with the schedules that SGLang picks on Hopper."""
    norm = triton_peers.load(site, "layernorm.norm")
    for family, width in families:
        if norm.is_supported_rmsnorm_hidden_size(width):
            name, mode = SGLANG_KERNELS[family]
            few, many, limit = norm._schedule_rmsnorm(width, 2, family != "norm")
            numbers = ", ".join(map(str, (width, limit, *few[1:], *many[1:])))
            yield f"EXPORT({name}_{width}, Rows<{mode}, {numbers}>)\n"


def compile_cute(families: Families, scratch: Path) -> None:
    cute.pretend_to_have_an_h100()
    for family, width in families:
        for name, kernel in CUTE_KERNELS[family](width):
            kernel.export_to_c(f"{scratch}/{name}_{width}.o", function_name=f"{name}_{width}")
            print(f"{name}_{width}", flush=True)


def compile_bindings(nvcc: Path, site: Path, scratch: Path) -> None:
    # FlashInfer's norm.cuh includes these and uses nothing of them, and nvcc comes without them.
    for unused in ("cublasLt.h", "cublas_v2.h", "curand_kernel.h"):
        (scratch / unused).touch()
    data, jit = site / "flashinfer/data", site / "sglang/kernels/jit"
    own_flags = {
        "flashinfer": "-std=c++17 -arch=sm_90 -use_fast_math "
        "-DFLASHINFER_ENABLE_BF16 -DENABLE_BF16 -DENABLE_FP8",
        "sglang": "-std=c++20 -gencode=arch=compute_90a,code=sm_90a -DSGL_CUDA_ARCH=900",
    }
    own_headers = {
        "flashinfer": (data / "include", data / "spdlog/include"),
        "sglang": (jit / "include", jit / "csrc"),
    }
    for source in sorted(Path(__file__).parent.glob("*.cu")):
        peer = source.stem.partition("_")[0]
        # The warnings are about the peers' headers.
        flags = ["-w", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]
        flags += own_flags[peer].split()
        flags += [f"-I{path}" for path in (scratch, *libinfo.include_paths(), *own_headers[peer])]
        subprocess.run([nvcc, "-c", *flags, source, "-o", scratch / f"{source.stem}.o"], check=True)
        print(source.name, flush=True)


def link(nvcc: Path, site: Path, scratch: Path, output: Path) -> None:
    runtime = next((site / "nvidia_cutlass_dsl").rglob("libcuda_dialect_runtime_static.a"))
    folders = nvcc.parent.parent / "lib", Path(libinfo.find_libtvm_ffi()).parent
    flags = ["-shared", "-arch=sm_90", "-Xlinker=-s", *(f"-L{folder}" for folder in folders)]
    objects = sorted(scratch.glob("*.o"))
    subprocess.run([nvcc, *flags, *objects, runtime, "-ltvm_ffi", "-o", output], check=True)


def pack_triton(site: Path, output: Path) -> None:
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in map(triton_peers.file_of, triton_peers.MODULES):
            archive.write(site / file, file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/peers/build", description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--widths", type=int, nargs="+", default=[], help="more, for the norm and add + norm"
    )
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    families = [(family, width) for family, widths in WIDTHS.items() for width in widths]
    families += [(family, width) for family in ("norm", "add") for width in arguments.widths]
    families = list(dict.fromkeys(families))

    site = cute.folder_of("sglang").parent
    nvcc = site / "nvidia/cu13/bin/nvcc"
    rows = "".join(sglang_rows(site, families))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "sglang_rows.inc").write_text(rows)
        compile_cute(families, scratch)
        compile_bindings(nvcc, site, scratch)
        link(nvcc, site, scratch, arguments.output)
    pack_triton(site, arguments.output.with_suffix(".zip"))


if __name__ == "__main__":
    main()
