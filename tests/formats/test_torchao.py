"""Each layout against torchao's, byte for byte."""

import pytest
import torch

from format_oracle import E4M3, FP4, whole
from normfuse import Fp8, Int8, Mx, Nvfp4, rms_norm
from oracle import assert_same_bits, bits, randn

SHAPES = [(1, 96), (3, 4096), (130, 160)]


@pytest.fixture
def ao(need):
    from importlib.util import find_spec

    need(find_spec("torchao"), "torchao")
    from torchao.prototype import mx_formats
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils  # noqa: F401

    return mx_formats


def normed(shape, device, quant):
    x, weight = randn(*shape, device=device), randn(shape[1], device=device)
    return rms_norm(x, weight, quant=quant), rms_norm(x, weight).cpu()


def to_mx(ao, y, dtype, block):
    return ao.mx_tensor.to_mx(y, dtype, block, ao.mx_tensor.ScaleCalculationMode.RCEIL)


def assert_same(ao, result, values, scales, swizzled):
    assert_same_bits(bits(result.values), bits(values))
    assert result.scales.dtype == scales.dtype
    scales = bits(scales)
    assert_same_bits(bits(result.scales), ao.utils.to_blocked(scales) if swizzled else scales)


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("element", "dtype"), [("fp8", E4M3), ("fp4", FP4)])
def test_mx(ao, device, element, dtype, shape, swizzled):
    result, y = normed(shape, device, Mx(element, swizzled=swizzled))
    scales, values = to_mx(ao, y, dtype, 32)
    assert_same(ao, result, values, scales, swizzled)


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_nvfp4(ao, device, shape, swizzled):
    """torchao divides by 1 / G, which is exact for a power of two."""
    result, y = normed(shape, device, Nvfp4(128.0, swizzled=swizzled))
    scales, values = ao.nvfp4_tensor.nvfp4_quantize(y, 16, torch.tensor(1 / 128))
    assert_same(ao, result, values, scales, swizzled)


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("rows", [1, 3, 130])
def test_packed_scales_are_mx_exponents(ao, device, rows, group):
    result, y = normed((rows, 640), device, Fp8(group_size=group, packed=True))
    scales, values = to_mx(ao, y, E4M3, group)
    assert_same_bits(result.values, values)
    assert result.scales.stride() == (1, -(-rows // 4) * 4)
    found = bits(whole(result.scales)).cpu().flatten().view(torch.uint8)
    found = found.view(result.scales.stride(1), -1)
    assert_same_bits(found[:rows, : 640 // group], bits(scales))
    assert found.count_nonzero() == scales.numel()


@pytest.mark.parametrize("group", [32, 64, 128])
def test_fp32_block_scales(ao, device, group):
    from torchao.quantization.quant_primitives import _choose_scale_float8

    result, y = normed((3, 640), device, Fp8(group_size=group, amax_limit=3.0))
    assert_same_bits(result.scales, _choose_scale_float8(y.float(), [1, group], hp_value_ub=3.0))


def test_int8(ao, device):
    from torchao.quantization import quant_primitives as primitives

    result, y = normed((130, 160), device, Int8())
    scales, zeros = primitives.choose_qparams_affine(
        y.float(), primitives.MappingType.SYMMETRIC, (1, 160), torch.int8, -127, 127, 2**-23
    )
    assert_same_bits(result.scales, scales.view(-1, 1))
    values = primitives.quantize_affine(y.float(), (1, 160), scales, zeros, torch.int8)
    # It multiplies by the reciprocal, so a tie may go the other way.
    is_tie = (y.float() / scales.view(-1, 1)).frac().abs().sub(0.5).abs() < 1e-4
    assert result.values.cpu().eq(values).logical_or(is_tie).all()
