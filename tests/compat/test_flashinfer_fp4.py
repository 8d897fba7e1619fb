"""FlashInfer's FP4 norms: its shapes and dtypes, with the bytes of our formats."""

import pytest
import torch

from format_oracle import E4M3, FP4, microscaled, swizzle
from normfuse import Mx, Nvfp4, add_rms_norm, rms_norm
from normfuse.compat.flashinfer import add_rmsnorm_fp4quant, rmsnorm_fp4quant
from oracle import assert_same_bits, bits, randn


def wanted_for(y, block_size, factor=1.0):
    quant = Nvfp4(factor) if block_size == 16 else Mx("fp4")
    return microscaled(y.cpu().float().flatten(0, -2), quant)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("leading", [(3,), (2, 3)], ids=str)
def test_it_allocates_as_flashinfer_does(device, leading, block_size, swizzled):
    x, weight = randn(*leading, 96, device=device), randn(96, device=device).requires_grad_()
    values, scales = rmsnorm_fp4quant(
        x, weight, global_scale=torch.tensor([37.0], device=device), block_size=block_size,
        is_sf_swizzled_layout=swizzled,
    )  # fmt: skip
    assert (values.dtype, scales.dtype) == (FP4, E4M3 if block_size == 16 else torch.uint8)
    wanted, by_row = wanted_for(rms_norm(x, weight.detach()), block_size, 37.0)
    assert_same_bits(bits(values), wanted.view(*leading, 48))
    assert_same_bits(bits(scales), swizzle(by_row) if swizzled else by_row.view(*leading, -1))


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("block_size", [16, 32])
def test_an_add_with_every_output(device, block_size, is_given):
    (x, residual), weight = randn(2, 2, 3, 96, device=device), randn(96, device=device)
    y, total = add_rms_norm(x, residual, weight, 0.1, round_sum=True)
    values, by_row = wanted_for(y, block_size)
    wanted = values.view(2, 3, -1), swizzle(by_row), by_row.view(2, 3, -1)
    given = [torch.full_like(each, 85, device=device) if is_given else None for each in wanted]
    y_out = torch.empty_like(x)
    results = add_rmsnorm_fp4quant(
        x, residual, weight, *given[:2], eps=0.1, block_size=block_size,
        output_both_sf_layouts=True, block_scale_unswizzled=given[2], y_out=y_out,
    )  # fmt: skip
    for found, own, expected in zip(results, given, wanted, strict=True):
        assert_same_bits(bits(found), expected)
        assert own is None or found is own
    assert_same_bits(y_out, y)
    assert_same_bits(residual, total)


def test_bad_input_leaves_the_residual(device):
    (x, residual), weight = randn(2, 3, 64, device=device), randn(64, device=device)
    before, wrong = residual.clone(), torch.empty(3, 5, dtype=E4M3, device=device)
    for options, message in [
        ({"block_size": 8}, "block_size is 8, but must be 16 or 32"),
        ({"scale_format": "ue8m0"}, "block_size=16 needs 'e4m3'"),
        ({"block_scale": wrong}, r"block_scale has shape \[3, 5\]"),
        ({"y_fp4": wrong}, "y_fp4 has dtype float8_e4m3fn"),
        ({"block_scale_unswizzled": wrong, "output_both_sf_layouts": True}, "unswizzled has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            add_rmsnorm_fp4quant(x, residual, weight, **options)
    assert residual.equal(before)
