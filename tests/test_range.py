"""The range that docs/api.md states, within which squares in fp32 neither vanish nor overflow."""

import pytest
import torch

import normfuse
from gradients import assert_gradients
from oracle import assert_norm, randn

SMALLEST = 2e-38  # of mean(u * u) + eps
LARGEST = 3e38  # of sum(u * u) + eps

# A tile of several rows, one that few rows take to a native kernel, an unaligned one, and a loop.
WIDTHS = [128, 4096, 1001, 20480]
DTYPES = [torch.bfloat16, torch.float32]  # fp16 reaches neither end


def rows_at(end, width, dtype, device):
    """Within 5% of that end: a random row, an even one, and one that is all in one element."""
    x = torch.randn(3, width, dtype=torch.float64)
    x[1], x[2], x[2, 5] = 1, 0, 1
    total = 1.025 * SMALLEST * width if end == "low" else 0.975 * LARGEST
    x = (x * (total / x.square().sum(-1, keepdim=True)).sqrt()).to(dtype)
    squares = x.double().square()
    assert squares.mean(-1).min() >= SMALLEST and squares.sum(-1).max() <= LARGEST
    return x.to(device)


@pytest.mark.parametrize("end", ["low", "high"])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_at_either_end_are_accurate(device, dtype, width, end):
    x, weight = rows_at(end, width, dtype, device), randn(width, dtype=dtype, device=device)
    assert_norm(normfuse.rms_norm(x, weight, 0.0), x, None, weight, 0.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_smallest_eps_brings_any_small_row_into_range(device, dtype):
    x = torch.tensor([[1e-20], [1e-30], [0.0]], dtype=dtype, device=device).repeat(1, 256)
    assert_norm(normfuse.rms_norm(x, None, SMALLEST), x, eps=SMALLEST)


@pytest.mark.parametrize("end", ["low", "high"])
@pytest.mark.parametrize("width", [128, 20480])
def test_gradients_at_either_end_are_accurate(device, width, end):
    x, weight = rows_at(end, width, torch.bfloat16, device), randn(width, device=device)
    leaves = x.requires_grad_(), weight.requires_grad_()
    y, d_out = normfuse.rms_norm(x, weight, 0.0, memory_efficient=True), torch.randn_like(x)
    d_x, d_weight = torch.autograd.grad(y, leaves, d_out)
    assert_gradients((d_x, None, d_weight), x, None, weight, 0.0, d_out, memory_efficient=True)


def test_beyond_it_a_row_is_infinite_or_zero_and_harms_no_other(device):
    x = torch.tensor([[1e-25], [2e18], [3.0]], dtype=torch.bfloat16, device=device).repeat(1, 256)
    small, large, usual = normfuse.rms_norm(x, None, 0.0)
    assert small.isinf().all() and large.eq(0).all() and usual.eq(1).all()
