"""The conversions and the scale rules, on values that a norm seldom gives."""

import pytest
import torch

from format_oracle import E4M3, assert_format, quantize
from normfuse import Fp8, Int8, Mx, Nvfp4
from oracle import bits

pytestmark = pytest.mark.quick

NAN, INF = float("nan"), float("inf")
MXFP8, MXFP4 = Mx("fp8", swizzled=False), Mx("fp4", swizzled=False)


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    return values.where(values.isfinite(), 0)


def around(values):
    """With the fp32 on either side of each."""
    return torch.cat([values.nextafter(values.new_tensor(to)) for to in (-INF, INF)] + [values])


def in_groups(values, first, size):
    """Each group starts with `first`, which sets its scale."""
    values = torch.cat([values, values.new_zeros(-len(values) % (size - 1))]).view(-1, size - 1)
    return torch.cat([values.new_full((len(values), 1), first), values], 1).view(1, -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quant", [MXFP8, MXFP4, Nvfp4(1.7), Int8(0.37)], ids=str)
def test_every_16_bit_number(device, quant, dtype):
    y = every_finite(dtype).view(16, 4096).to(device)
    assert_format(quantize(y, quant), y, quant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("quant", [MXFP4, Nvfp4(1.0)], ids=["MX", "NV"])
def test_fp4_ties_go_to_the_even_code(device, quant, dtype):
    y = in_groups(around(torch.arange(-23, 24) / 4), 6, 16).repeat(1, 2).to(device, dtype)
    assert_format(quantize(y, quant), y, quant)
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6] * 4], dtype=dtype, device=device)
    assert bits(quantize(ties, quant).values)[0, :4].tolist() == [0x20, 0x42, 0x64, 0xF6]


@pytest.mark.parametrize(("quant", "largest"), [(MXFP8, 448.0), (MXFP4, 6.0)])
def test_an_mx_scale_rounds_up_at_every_exponent(device, quant, largest):
    peaks = around((largest * torch.arange(-152.0, 119).double().exp2()).float()).abs()
    y = (peaks[:, None] * torch.linspace(-1, 1, 32)).view(3, -1).to(device)
    assert_format(quantize(y, quant), y, quant)


def test_int8_divides(device):
    """Half of a row's amax is a tie, or one ulp off it, where a reciprocal would often differ."""
    peaks = (1 + torch.arange(128) / 128)[:, None]
    y = (peaks * torch.tensor([1, 0.5, -0.5, 0.25, 0, -1, 0.75, 0.1])).bfloat16().to(device)
    assert_format(quantize(y, Int8()), y, Int8())
    y = around((torch.arange(-130, 130) + 0.5) * 0.37).view(1, -1).to(device)
    assert_format(quantize(y, Int8(0.37)), y, Int8(0.37))


def scale_of(result):
    first = result.scales.flatten()[:1]
    return first.item() if first.dtype == torch.float32 else bits(first).view(torch.uint8)[0].item()


def first_values(result):
    """Two of them: FP4's codes, or the others' numbers."""
    if result.values.dtype == torch.float4_e2m1fn_x2:
        pair = bits(result.values)[0, 0].item()
        return [pair % 16, pair // 16]
    return result.values[0, :2].float().tolist()


# For a block of a first value and then ones, or of zeros: its scale, and its first two values.
SPECIAL = {
    "MXFP8": (MXFP8, (0, [0, 0]), (254, [-448, 0]), (255, [NAN, NAN])),
    "MXFP4": (MXFP4, (0, [0, 0]), (254, [15, 0]), (255, [0, 0])),
    "NVFP4": (Nvfp4(448.0), (0, [0, 0]), (0x7E, [15, 2]), (0x7F, [0, 0])),
    "packed": (Fp8(packed=True), (85, [0, 0]), (255, [NAN, 0]), (255, [NAN, NAN])),
    "32": (Fp8(group_size=32), (1e-10 / 448, [0, 0]), (INF, [NAN, 0]), (NAN, [NAN, NAN])),
    "capped": (Fp8(amax_limit=448), (1e-10 / 448, [0, 0]), (1, [-448, 1]), (NAN, [NAN, NAN])),
    "INT8": (Int8(), (2**-23, [0, 0]), (INF, [0, 0]), (NAN, [0, 0])),
    "static INT8": (Int8(0.5), (None, [0, 0]), (None, [-128, 2]), (None, [0, 2])),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", SPECIAL)
def test_zeros_an_infinity_and_a_nan(device, name, dtype):
    quant, *wanted = SPECIAL[name]
    for first, (scale, values) in zip((0, -INF, NAN), wanted, strict=True):
        y = torch.full((2, 128), float(first != 0), dtype=dtype, device=device)
        y[0, 0] = first
        result = quantize(y, quant)
        if scale is not None:
            assert scale_of(result) == pytest.approx(scale, rel=1e-6, abs=0, nan_ok=True)
        assert first_values(result) == pytest.approx(values, abs=0, nan_ok=True)
        assert bits(result.values[1]).equal(bits(quantize(y[1:], quant).values[0]))


def test_an_nvfp4_block_too_small_for_a_scale_is_all_zero_bytes(device):
    result = quantize(torch.full((1, 16), -1e-4, device=device), Nvfp4(1.0))
    assert not bits(result.values).any() and not bits(result.scales).any()


def test_nvfp4s_global_scale_multiplies(device):
    result = quantize(torch.full((1, 16), 3.0, device=device), Nvfp4(8.0, swizzled=False))
    assert result.scales.dtype == E4M3 and result.scales.float().item() == 4
    assert bits(result.values).eq(0x77).all()
