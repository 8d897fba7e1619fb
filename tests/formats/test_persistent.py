"""The kernels whose CTAs take many rows: each has Triton's bytes, in each layout that it serves."""

import pytest
import torch
import tune

from format_oracle import FORMATS, assert_format
from normfuse import Fp8, Mx, Nvfp4, Quantized, add_rms_norm, rms_norm
from normfuse.ops.outputs import with_out
from normfuse.runtime import devices
from normfuse.runtime.request import Request, outputs_of
from normfuse.spec import flags
from normfuse.spec.natives import NATIVE_KERNELS
from oracle import HALVES, INTEGERS, assert_same_bits, randn

QUANTS = {
    "static": [FORMATS["static, padded"]],
    "row": [FORMATS["row, padded"]],
    "block": [Fp8(power_of_two=True), Fp8(amax_limit=2.5), Fp8(pad_rows=True)],
    "small_block": [FORMATS["64, capped"], FORMATS["32, padded"]],
    "packed": [FORMATS["packed"], FORMATS["packed 32"]],
    "mxfp8": [FORMATS["MXFP8"], FORMATS["MXFP8 by row"]],
    "mxfp4": [FORMATS["MXFP4"]],
    "nvfp4": [FORMATS["NVFP4"], FORMATS["NVFP4 by row"]],
    "static_int8": [FORMATS["static INT8"]],
    "row_int8": [FORMATS["INT8"]],
    "add_fp4": [Nvfp4(300.0), Mx("fp4")],
}
CASES = [(name, quant) for name in QUANTS for quant in QUANTS[name]]


def test_the_cases_cover_the_table():
    names = {kernel.name for kernel in NATIVE_KERNELS if kernel.persistent}
    assert names == {f"persistent_{name}" for name in QUANTS}


@pytest.mark.parametrize(("name", "quant"), CASES, ids=str)
def test_many_rows(use_backend, name, quant):
    """The width fills no whole warp, and where it can no whole four of scales."""
    device, turn = use_backend("aot"), CASES.index((name, quant))
    width = 4096 + max(32, getattr(quant, "group_size", 0))
    per_sm = 3 if device.type == "cpu" else 7
    rows, dtype = per_sm * devices.sm_count(device) + 3, HALVES[turn % 2]
    x, residual = randn(2, rows, width, dtype=dtype, device=device)
    weight, adds = randn(width, dtype=dtype, device=device), name.startswith("add")
    options = {"multiplier": 0.5, "weight_offset": 1.0}

    def run(kernel):
        total = residual.clone() if adds else None
        request = Request(
            total, weight, flags=flags.ROUND_BEFORE_WEIGHT * (turn % 3 == 0), **options
        )
        request, result = with_out(request, x, x.shape, quant, None, total)
        for part in request.values, request.scales:
            if part is not None:
                part.view(INTEGERS[part.itemsize]).fill_(85)
        tune.run([(x, request)], tune.Choice(kernel))
        return result, outputs_of(request)

    (result, ours), (_, tritons) = run(f"persistent_{name}"), run("triton")
    options["round_before_weight"] = turn % 3 == 0
    y = add_rms_norm(x, residual, weight, **options)[0] if adds else rms_norm(x, weight, **options)
    assert_format(result, y, quant)
    for pair in zip(ours, tritons, strict=True):
        assert_same_bits(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [*FORMATS.values(), Fp8()], ids=[*FORMATS, "128"])
def test_the_rules_choice_at_8000_rows(use_backend, quant):
    device = use_backend("aot")
    x, weight = randn(8001, 1024, device=device), randn(1024, device=device)
    assert_format(rms_norm(x, weight, quant=quant), rms_norm(x, weight), quant)


def test_values_that_are_not_16_byte_aligned_take_another_kernel(use_backend):
    device, quant = use_backend("aot"), Mx("fp4")
    x, weight = randn(2 * devices.sm_count(device), 1024, device=device), randn(1024, device=device)
    usual = rms_norm(x, weight, quant=quant)
    memory = torch.empty(len(x), 520, dtype=usual.values.dtype, device=device)
    result = rms_norm(x, weight, quant=quant, out=usual._replace(values=memory[:, 8:]))
    assert_format(result, rms_norm(x, weight), quant)


@pytest.mark.parametrize(
    ("group", "per_sm", "skipped", "gap"),
    [(32, 6, 4, 1), (64, 12, 0, 5), (32, 6, 1, 0), (32, 6, 0, 2)],
)
def test_rows_that_store_their_scales_four_at_a_time(use_backend, group, per_sm, skipped, gap):
    """Three rows are left over. The last two cases misalign the first column, or the later ones."""
    device, quant, width = use_backend("aot"), Fp8(group_size=group), 8192 + 128
    rows = per_sm * devices.sm_count(device) + 7
    x, weight = randn(rows, width, device=device), randn(width, device=device)
    memory = torch.full((width // group, skipped + rows + gap), 7.0, device=device)
    out = Quantized(
        x.new_empty(x.shape, dtype=torch.float8_e4m3fn), memory.t()[skipped : skipped + rows]
    )
    request, _ = with_out(Request(weight=weight), x, x.shape, quant, out)
    tune.run([(x, request)], tune.Choice("persistent_small_block"))
    by_row = Fp8(group_size=group, row_major=True)
    assert_format(out._replace(scales=out.scales.contiguous()), rms_norm(x, weight), by_row)
    assert memory[:, :skipped].eq(7).all() and memory[:, skipped + rows :].eq(7).all()
