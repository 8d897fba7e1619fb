"""Norm, add, norm: against fp64, and against its two parts."""

import pytest
import torch

from fusions import formulas
from fusions.formulas import assert_within
from fusions.samples import BF16, FP16, FP32, assert_same_results, label
from normfuse import Fp8, add_rms_norm, rms_norm, sandwich_rms_norm
from oracle import assert_norm, assert_quantized, assert_same_bits, randn


def tensors(width, device, dtypes=(BF16,) * 4, rows=2):
    """x, the residual, the post-norm's weight and the weight."""
    shapes = (rows, width), (rows, width), (width,), (width,)
    return [randn(*s, dtype=d, device=device) for s, d in zip(shapes, dtypes, strict=True)]


def check(x, residual, post_weight, weight, eps=1e-6, post_eps=None, scale=None, **options):
    y, total = sandwich_rms_norm(
        x, residual, post_weight, weight, eps, post_eps=post_eps, residual_scale=scale, **options
    )
    post_eps = eps if post_eps is None else post_eps
    bounds = formulas.sandwich_sum(x, residual, post_weight, post_eps, scale, **options)
    assert_within(total, bounds, residual.dtype)
    assert_norm(y, torch.zeros_like(x), total, weight, eps, **options)
    if scale is None:
        first = rms_norm(x, post_weight, post_eps, **options)
        parts = add_rms_norm(first, residual, weight, eps, round_sum=True, **options)
        assert_same_results((y, total), parts)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(BF16, 1), (BF16, 1152), (BF16, 4096), (BF16, 2051), (BF16, 16392), (FP16, 1152), (FP32, 640)],
    ids=label,
)
def test_dtypes_and_widths(device, dtype, width):
    check(*tensors(width, device, [dtype] * 4, rows=1 if width > 8192 else 2))


@pytest.mark.parametrize("wide", [(1,), (2,), (3,), (1, 2, 3)], ids=str)
def test_an_fp32_residual_or_weight(device, wide):
    dtypes = [FP32 if index in wide else BF16 for index in range(4)]
    check(*tensors(1152, device, dtypes), weight_offset=1.0)


@pytest.mark.parametrize(
    "options",
    [{"weight_offset": 1.0}, {"round_before_weight": True}, {"eps": 0.5}, {"post_eps": 0.5},
     {"eps": 0.5, "post_eps": 0.0}],
    ids=label,
)  # fmt: skip
def test_options(device, options):
    check(*tensors(1152, device), **options)


@pytest.mark.parametrize("width", [1152, 2051, 16392])
def test_an_unrounded_sum(device, width):
    x, residual, post_weight, weight = tensors(width, device)
    y, total = sandwich_rms_norm(x, residual, post_weight, weight, unrounded_sum=True)
    first = rms_norm(x, post_weight)
    assert_norm(y, first, residual, weight)
    assert_same_results((y, total), add_rms_norm(first, residual, weight))
    assert not torch.equal(y, sandwich_rms_norm(x, residual, post_weight, weight)[0])


def test_the_offset_reaches_the_first_norm_when_the_second_has_no_weight(device):
    check(*tensors(1152, device)[:3], None, weight_offset=0.5)


@pytest.mark.parametrize(
    ("kind", "width", "residual_dtype"),
    [(float, 1152, BF16), (BF16, 1152, BF16), (FP32, 1152, BF16), (BF16, 1152, FP32),
     (float, 2051, BF16)],
    ids=label,
)  # fmt: skip
def test_the_residual_scale(device, kind, width, residual_dtype):
    scale = -0.37 if kind is float else torch.tensor([0.37], dtype=kind, device=device)
    check(*tensors(width, device, (BF16, residual_dtype, BF16, BF16)), scale=scale)


def test_a_residual_scale_of_zero_is_not_taken_for_none(device):
    for scale in (0, torch.zeros((), device=device)):
        y, total = sandwich_rms_norm(*tensors(1152, device), residual_scale=scale)
        assert not y.any() and not total.any()


@pytest.mark.parametrize("width", [1152, 2051])
def test_either_result_may_be_left_out(device, width):
    x, residual, post_weight, _ = given = tensors(width, device)
    y, total = sandwich_rms_norm(*given)
    assert_same_results(sandwich_rms_norm(*given, residual_out=False), (y, None))
    assert_same_results(sandwich_rms_norm(*given, out=False), (None, total))
    found = sandwich_rms_norm(x, residual, post_weight, None, out=False, residual_out=residual)
    assert found[0] is None and found[1] is residual
    assert_same_bits(residual, total)


@pytest.mark.parametrize("width", [1152, 2051])
def test_in_place(device, width):
    x, residual, *_ = given = tensors(width, device)
    expected = sandwich_rms_norm(*given, residual_scale=0.5)
    y, total = sandwich_rms_norm(*given, residual_scale=0.5, out=x, residual_out=residual)
    assert y is x and total is residual
    assert_same_results((x, residual), expected)


@pytest.mark.parametrize(
    ("scale", "width"), [("block", 1152), ("row", 1152), (0.02, 1152), ("row", 2051)]
)
def test_fp8(device, scale, width):
    given, quant = tensors(width, device), Fp8(scale, keep_unquantized=scale == "block")
    y, total = sandwich_rms_norm(*given)
    result, also_total = sandwich_rms_norm(*given, quant=quant)
    assert_quantized(result, y, quant)
    assert_same_bits(also_total, total)
