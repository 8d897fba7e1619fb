"""The sum of experts as a source of rows: against fp64, and against the norm of that sum."""

import pytest
import torch

from fusions import formulas
from fusions.formulas import assert_within
from fusions.samples import BF16, FP16, FP32, assert_same_results, integers, label
from normfuse import Experts, Fp8, add_rms_norm, add_rms_norm_fp8, sandwich_rms_norm
from oracle import assert_norm, assert_quantized, assert_same_bits, randn


def make(width, device, dtype=BF16, k=3, tokens=2):
    index = integers(5, tokens, k, dtype=torch.int32, device=device)
    rows, shared = randn(5 + tokens, width, dtype=dtype, device=device).split([5, tokens])
    return Experts(rows, index, torch.randn(tokens, k, device=device), shared, 2.5)


def checked_sum(experts):
    """A residual of zeros leaves the sum itself in residual_out."""
    rows = experts.rows
    zeros = rows.new_zeros(len(experts.index), rows.shape[1])
    _, x = add_rms_norm(experts, zeros, rows.new_ones(rows.shape[1]))
    assert_within(x, formulas.experts(*experts), rows.dtype)
    return x


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(BF16, 1152), (BF16, 7168), (BF16, 2051), (BF16, 8200), (FP16, 1152), (FP32, 640)],
    ids=label,
)
def test_dtypes_and_widths(device, dtype, width):
    experts = make(width, device, dtype, tokens=1 if width > 2048 else 2)
    residual, weight = torch.randn_like(experts.shared), torch.randn_like(experts.rows[0])
    y, total = add_rms_norm(experts, residual, weight)
    assert_norm(y, checked_sum(experts), residual, weight, residual_out=total)


@pytest.mark.parametrize("k", [0, 1, 8, 11, 35])
def test_any_number_of_experts(device, k):
    checked_sum(make(1152, device, k=k, tokens=1))


def test_16_bit_gates_and_no_shared_expert(device):
    rows, index, gates, *_ = make(1152, device)
    checked_sum(Experts(rows, index, gates.to(BF16)))


def test_the_sum_is_taken_in_order(device):
    rows = torch.tensor([[2.0**30], [1], [-(2.0**30)]], device=device).to(BF16).repeat(1, 1152)
    index = torch.tensor([[0, 1, 2], [0, 2, 1]], dtype=torch.int32, device=device)
    x = checked_sum(Experts(rows, index, torch.ones(2, 3, device=device)))
    assert x[0].eq(0).all() and x[1].eq(1).all()


@pytest.mark.parametrize("width", [1152, 111])
def test_minus_one_is_skipped_whatever_the_padding_holds(device, width):
    experts = make(width, device)
    experts.index.copy_(torch.tensor([[-1, 2, -1], [-1, -1, -1]]))
    experts.gates[experts.index < 0] = experts.rows[[0, 1, 3, 4]] = torch.nan
    x = checked_sum(experts)
    assert x.isfinite().all()
    assert_same_bits(x[1], experts.shared[1])


@pytest.mark.parametrize("width", [1152, 111])
def test_any_other_index_outside_the_rows_spoils_only_its_token(device, width):
    experts = make(width, device, tokens=5)
    experts.index[:, 1] = torch.tensor([5, -2, 4, 2**31 - 1, -(2**31)])
    experts.gates[0] = 0
    assert checked_sum(experts).isnan().sum(1).tolist() == [width, width, 0, width, width]


def test_a_rank_may_have_no_rows(device):
    experts = make(1152, device)
    experts.index[0] = -1
    x = checked_sum(experts._replace(rows=experts.rows[:0]))
    assert x.isnan().sum(1).tolist() == [0, 1152]


@pytest.mark.parametrize(("width", "tokens"), [(1152, 2), (2051, 1)])
def test_it_stands_for_its_sum_in_every_call(device, width, tokens):
    experts = make(width, device, k=2, tokens=tokens)
    x, weights = checked_sum(experts), randn(2, width, device=device)
    residual = torch.randn_like(x)
    options = {"multiplier": 0.3, "weight_offset": 1.0, "round_sum": True}
    for call in (
        lambda x: add_rms_norm(x, residual, weights[0], 0.1, **options),
        lambda x: add_rms_norm(x, residual.float(), weights[0].float()),
        lambda x: add_rms_norm(x, residual, out=False),
        lambda x: sandwich_rms_norm(x, residual, *weights, residual_scale=0.7),
    ):
        assert_same_results(call(experts), call(x))


def test_rstd_has_an_element_for_each_token(device):
    experts, rstd = make(1152, device), torch.empty(2, device=device)
    add_rms_norm(experts, torch.zeros_like(experts.shared), rstd_out=rstd)
    exact = (checked_sum(experts).double().square().mean(1) + 1e-6).rsqrt()
    torch.testing.assert_close(rstd.double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [1152, 2051])
def test_in_place_of_the_shared_expert(device, width):
    experts, (residual, weights) = make(width, device), randn(2, 2, width, device=device)
    expected = add_rms_norm(experts, residual, weights[0])
    add_rms_norm(experts, residual, weights[0], out=experts.shared, residual_out=residual)
    assert_same_results((experts.shared, residual), expected)


@pytest.mark.parametrize("scale", ["block", "row"])
def test_fp8(device, scale):
    experts, residual, quant = make(1152, device), randn(2, 1152, device=device), Fp8(scale)
    y, total = add_rms_norm(experts, residual)
    result, also_total = add_rms_norm_fp8(experts, residual, quant=quant)
    assert_quantized(result, y, quant)
    assert_same_bits(also_total, total)
