"""Every norm in every format, on every path, against the formulas."""

import pickle
from dataclasses import replace

import pytest
import torch

import normfuse
from format_oracle import FORMATS, assert_format, up, whole
from normfuse import Experts, Fp8, Int8, Mx, Nvfp4, Quantized, add_rms_norm, rms_norm
from oracle import DTYPES, INTEGERS, assert_norm, assert_same_bits, bits, randn

BF16, FP16, FP32 = DTYPES
every_format = pytest.mark.parametrize("quant", FORMATS.values(), ids=list(FORMATS))
one_of_each = pytest.mark.parametrize("name", ["MXFP8", "NVFP4", "packed 32", "32, padded", "INT8"])


@every_format
@pytest.mark.parametrize(
    ("dtype", "shape"), [(BF16, (5, 384)), (FP16, (1, 4096)), (FP32, (2, 9344))], ids=str
)
def test_a_norm_and_an_add(device, quant, dtype, shape):
    (x, residual), weight = randn(2, *shape, dtype=dtype, device=device), randn(shape[1])
    weight = weight.to(device, dtype)
    y, total = add_rms_norm(x, residual, weight)
    assert_norm(y, x, residual, weight, residual_out=total)
    kept = replace(quant, keep_unquantized=True)
    result, same_total = add_rms_norm(x, residual, weight, quant=kept)
    assert_format(result, y, kept)
    assert_same_bits(same_total, total)
    result = rms_norm(x, weight, quant=quant)
    assert_format(result, rms_norm(x, weight), quant)
    assert result.unquantized is None


def fusions(device):
    (x, other), (weight, post) = randn(2, 3, 384, device=device), randn(2, 384, device=device)
    index = torch.tensor([[0, 2], [1, -1], [2, 2]], dtype=torch.int32, device=device)
    experts, gated = Experts(x, index, randn(3, 2, device=device)), normfuse.gated_rms_norm
    return {
        "sandwich": lambda q: normfuse.sandwich_rms_norm(x, other, post, weight, quant=q)[0],
        "experts": lambda q: add_rms_norm(experts, other, weight, quant=q)[0],
        "gate": lambda q: gated(x, other, weight, quant=q),
        "groups": lambda q: gated(x, other, weight, group_size=192, quant=q),
        "one group's weight": lambda q: rms_norm(x, weight[:96], group_size=96, quant=q),
        "a scale that spans groups": lambda q: rms_norm(x, weight, group_size=24, quant=q),
        "first of two": lambda q: normfuse.dual_rms_norm(x, weight, other, None, quant=q)[0],
        "second of two": lambda q: normfuse.dual_rms_norm(other[:1], None, x, weight, quant2=q)[1],
    }


@one_of_each
@pytest.mark.parametrize("fusion", fusions("cpu"))
def test_every_fusion(device, name, fusion):
    call = fusions(device)[fusion]
    assert_format(call(FORMATS[name]), call(None), FORMATS[name])


VIEWS = {
    "heads": lambda t: t[:, :2, :, :96],
    "three axes": lambda t: t[:, ::2, :2, :96],
    "transposed": lambda t: t[0, :, :, :96].transpose(0, 1),
    "unaligned": lambda t: t[0, 0, :, 1:97],
    "strided columns": lambda t: t[0, 0, :, ::2],
    "one dimension": lambda t: t[0, 0, 0, :96],
}


@one_of_each
@pytest.mark.parametrize("view", VIEWS)
def test_scales_follow_the_rows_of_any_view(device, name, view):
    x = VIEWS[view](randn(2, 3, 3, 192, device=device))
    assert_format(rms_norm(x, quant=FORMATS[name]), rms_norm(x), FORMATS[name])


def spoiled(result):
    for part in (result.values, *([] if result.scales is None else [whole(result.scales)])):
        part.view(INTEGERS[part.itemsize]).fill_(85)
    return result


@pytest.mark.parametrize("rows", [1, 3, 130])
@pytest.mark.parametrize(
    "quant", [*FORMATS.values(), Fp8(), Fp8(pad_rows=True)], ids=[*FORMATS, "128", "128, padded"]
)
def test_padding_is_written_in_a_reused_output(device, quant, rows):
    x = randn(rows, 384 if isinstance(quant, Fp8) else 160, device=device)
    weight = randn(x.shape[1], device=device)
    out = spoiled(rms_norm(x, weight, quant=quant))
    again = rms_norm(x, weight, quant=quant, out=out)
    assert all(old is new for old, new in zip(out, again, strict=True))
    assert_format(out, rms_norm(x, weight), quant)


@pytest.mark.parametrize("quant", [Fp8(packed=True), Fp8(group_size=64)], ids=["packed", "64"])
def test_the_callers_own_scales_are_padded_and_nothing_else_is_touched(device, quant):
    x = randn(3, 640, device=device)
    columns, dtype = (2, torch.int32) if quant.packed else (10, FP32)
    memory = torch.full((columns + 2, 4), 7, dtype=dtype, device=device)
    out = Quantized(x.new_empty(x.shape, dtype=rms_norm(x, quant=quant).values.dtype))
    result = rms_norm(x, quant=quant, out=out._replace(scales=memory[1:-1].t()[:3]))
    assert_format(result, rms_norm(x), quant)
    assert memory[[0, -1]].eq(7).all()


def test_a_slice_of_the_released_layout_keeps_the_rows_after_it(device):
    x = randn(4, 256, device=device)
    values, scales, _ = rms_norm(x, quant=Fp8())
    before = scales.clone()
    rms_norm(x[:3], quant=Fp8(), out=Quantized(values[:3], scales[:3]))
    assert_same_bits(scales, before)


def test_a_copy_of_an_earlier_result_is_written_itself(device):
    x, other = randn(2, 3, 256, device=device)
    out = pickle.loads(pickle.dumps(rms_norm(other, quant=Fp8()).scales))
    wanted = rms_norm(x, quant=Fp8())
    rms_norm(x, quant=Fp8(), out=Quantized(torch.empty_like(wanted.values), out))
    assert_same_bits(out, wanted.scales)


def test_a_slice_from_a_later_row_keeps_the_rows_before_it(device):
    x, quant = randn(4, 256, device=device), Fp8(group_size=64)
    values, scales, _ = rms_norm(x, quant=quant)
    before = scales.clone()
    rms_norm(x[1:], quant=quant, out=Quantized(values[1:], scales[1:]))
    assert_same_bits(scales, before)


def by_row(result, rows):
    values, scales = (part if part is None else bits(part).cpu() for part in result[:2])
    if scales is not None and scales.dim() == 1:
        scales = scales.view(up(rows, 128) // 128, -1, 32, 4, 4).transpose(1, 3).flatten(0, 2)
    return [part[rows - 1] for part in (values, scales) if part is not None]


@every_format
def test_bytes_and_scales_do_not_depend_on_the_batch(device, quant):
    rows = 2001 if device.type == "cuda" else 140
    x, weight = randn(rows, 512, device=device), randn(512, device=device)
    alone, batch = (rms_norm(part, weight, quant=quant) for part in (x[-1:], x))
    for pair in zip(by_row(alone, 1), by_row(batch, rows), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("kind", [Nvfp4, Int8])
def test_a_scale_may_be_a_tensor(device, kind):
    x, quant = randn(3, 64, device=device), kind(torch.tensor([0.37], device=device))
    result = rms_norm(x, quant=quant)
    assert_format(result, rms_norm(x), kind(0.37))
    assert kind is Nvfp4 or result.scales is quant.scale


@pytest.mark.parametrize("quant", [Mx("fp4", swizzled=False), Int8()], ids=["FP4", "INT8"])
def test_outputs_may_be_strided(device, quant):
    x = randn(3, 64, device=device)
    usual = rms_norm(x, quant=quant)
    memory = [bits(part).new_full((3, 2 * part.shape[1] + 1), 7) for part in usual[:2]]
    out = Quantized(*(m[:, 1::2].view(part.dtype) for m, part in zip(memory, usual, strict=False)))
    rms_norm(x, quant=quant, out=out)
    for found, part in zip(memory, usual, strict=False):
        assert_same_bits(found[:, 1::2], bits(part))
        assert found[:, ::2].eq(7).all()


@every_format
def test_no_rows(device, quant):
    result = rms_norm(randn(0, 256, device=device), quant=quant)
    assert result.values.numel() == 0 and (result.scales is None or result.scales.numel() == 0)


@every_format
def test_it_is_supported(device, quant):
    assert normfuse.supports(256, device=device, quant=quant)
    takes_any_width = isinstance(quant, Int8) or getattr(quant, "scale", "block") != "block"
    assert bool(normfuse.supports(264, device=device, quant=quant)) == takes_any_width
