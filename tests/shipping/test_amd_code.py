"""What the machine code for gfx942 and gfx950 must and must not hold. None of it is run."""

import os
import re
import subprocess
import sys

import pytest

from normfuse.spec import formats, variants
from normfuse.spec.natives import NATIVE_KERNELS
from normfuse.spec.operands import STAGE_FLAGS
from shipping import machine_code

FORMATS = ("Bf16", "Fp16", "Fp32")
WIDE_LOAD, WIDE_STORE = "(global|buffer)_load_dwordx4", "(global|buffer)_store_dwordx4"
SYSTEM = ".* sc0 sc1"

# A scale, an expert's gate and a gathered angle may each be one 16-bit number.
STAGES = {"scale", "experts", "rotate"}
READ_SINGLE_NUMBERS = {v.name for v in variants.VARIANTS if STAGES & set(v.stages)} | {
    kernel.symbol(dtype)
    for kernel in NATIVE_KERNELS
    for dtype in kernel.dtypes
    if kernel.recipe.maybe & sum(STAGE_FLAGS[stage] for stage in STAGES)
}

PUSHING = "push|direct|streaming|gather"

# In a process of its own, since this one's Triton may be the interpreter.
COMPILE_IRIS = """
import sys
from normfuse.spec import targets
from normfuse.kernels.iris.collectives import specialize

for index, (*choice, stages) in enumerate([
    ("bf16", "bf16", 4096, False, True, {"add"}),
    ("fp16", "fp32", 8192, True, True, {"add", "quantize"}),
    ("fp32", None, 1024, False, False, ()),
]):
    kernel = specialize(*choice, frozenset(stages)).compile(targets.target(sys.argv[1]))
    assert kernel.metadata.shared <= 64 << 10
    open(f"{index}.image", "wb").write(kernel.kernel)
"""


@pytest.fixture(scope="session")
def iris_kernels(amd_arch, amd_kernels, read_amd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("iris")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE_IRIS, amd_arch]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return read_amd(path.read_bytes() for path in folder.iterdir())


def collectives(kernels, pattern=f"{PUSHING}|pull"):
    found = {name: k for name, k in kernels.items() if re.match(f"normfuse_({pattern})", name)}
    assert found
    return found


def test_every_variant_is_there_for_64_lanes(amd_kernels):
    for variant in variants.VARIANTS:
        assert amd_kernels[variant.name].facts["max_flat_workgroup_size"] == variant.tile.threads
    assert {name.rpartition("_")[2] for name in collectives(amd_kernels)} == set(FORMATS)
    assert {kernel.facts["wavefront_size"] for kernel in amd_kernels.values()} == {64}


def test_nothing_spills_to_memory(amd_kernels, iris_kernels):
    """Scalar registers may spill into the lanes of vector ones, which costs no memory access.
    When it loads one from the parameters again instead, clang can leave its few bytes reserved."""
    for name, kernel in (amd_kernels | iris_kernels).items():
        reserved = 52 if re.search("(direct|streaming)_(fused|any)", name) else 0
        assert kernel.facts["private_segment_fixed_size"] <= reserved, name
        assert kernel.facts["vgpr_spill_count"] == 0, name
        assert kernel.count("scratch_") == 0, name


def test_every_kernel_stores_and_none_traps(amd_kernels, iris_kernels):
    for name, kernel in (amd_kernels | iris_kernels).items():
        assert kernel.count("(global|buffer)_store"), name
        assert not kernel.count("s_trap"), name


def test_aligned_kernels_move_16_bytes_at_a_time(amd_kernels, iris_kernels):
    triton = {v.name: amd_kernels[v.name] for v in variants.VARIANTS if v.tile.aligned}
    for name, kernel in (triton | collectives(amd_kernels) | iris_kernels).items():
        if "unaligned" not in name:
            assert kernel.count(WIDE_LOAD) and kernel.count(WIDE_STORE), name
            assert name in READ_SINGLE_NUMBERS or not kernel.count(r"\w+_load_(ushort|short)"), name


def test_pushed_packets_have_system_scope(amd_kernels):
    for name, kernel in collectives(amd_kernels, PUSHING).items():
        # Two each for a header and a vector, and two more stores to empty its place.
        assert kernel.count("global_store_dwordx2" + SYSTEM) >= 6, name
        assert kernel.count("global_load_dwordx2" + SYSTEM) >= 4, name


def test_signals_release_and_acquire_at_system_scope(amd_kernels, iris_kernels):
    for name, kernel in (collectives(amd_kernels, "pull") | iris_kernels).items():
        assert kernel.count("buffer_wbl2 sc0 sc1"), name
        assert kernel.count("buffer_inv sc0 sc1"), name
        assert kernel.count("global_store_dwordx2" + SYSTEM), name


def test_every_collective_reads_a_clock(amd_kernels, iris_kernels):
    for name, kernel in (collectives(amd_kernels) | iris_kernels).items():
        assert kernel.count("s_memrealtime"), name


def twins(kernels, dtype):
    """A Triton kernel and a HIP one, which must give the same bits."""
    variant = variants.choose("forward", dtype, dtype, 4096, True, stages=frozenset({"quantize"}))
    return kernels[variant.name], kernels[f"normfuse_pull_{dtype.capitalize()}"]


@pytest.mark.parametrize("dtype", formats.FLOATS)
def test_both_languages_take_the_bare_rsqrt(amd_kernels, dtype):
    for kernel in twins(amd_kernels, dtype):
        assert kernel.count("v_rsq_f32") and not kernel.count("v_sqrt")
        # Rescuing a subnormal argument would compare it with 2^-126, and multiply it by 2^24.
        assert not kernel.count(".*0x4b800000") and not kernel.count("v_ldexp")


def test_no_forward_kernel_fuses_a_product_or_misrounds(amd_kernels, iris_kernels):
    """test_rounding.py reads a sample for every GPU. For these two, all the kernels are at hand."""
    for name, kernel in (amd_kernels | iris_kernels).items():
        if "backward" not in name:
            code = machine_code.amd(kernel.code)
            assert not machine_code.fused_products(code), name
            assert not machine_code.matching(code, machine_code.MISROUNDING), name


def test_both_languages_round_to_nearest_even(amd_kernels, amd_arch):
    for kernel in twins(amd_kernels, "fp16"):
        assert kernel.count("v_cvt(_pk)?_f16_f32")
    for kernel in twins(amd_kernels, "bf16"):
        # gfx942 has no instruction: it adds half a unit less one, and the last bit kept.
        software = kernel.count("v_add3_u32") and kernel.count("s_movk_i32 .*0x7fff")
        assert kernel.count("v_cvt_pk_bf16_f32") if amd_arch == "gfx950" else software


def test_both_languages_convert_to_fp8_alike(amd_kernels):
    for kernel in twins(amd_kernels, "fp16"):
        assert kernel.count("v_cvt_pk_fp8_f32") and kernel.count("v_cvt_pk_bf8_f32")
        # With this mode bit, an fp16 result that should be infinite would be 65504.
        assert not kernel.count("s_setreg.*HW_REG_MODE, 23")
