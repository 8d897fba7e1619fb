"""The gated and the grouped norms, against fp64."""

import pytest
import torch

from fusions import formulas
from fusions.formulas import assert_within
from fusions.samples import BF16, FP16, FP32, label
from normfuse import Fp8, gated_rms_norm, rms_norm
from oracle import assert_norm, assert_quantized, assert_same_bits, randn

both_orders = pytest.mark.parametrize("gate_first", [False, True], ids=["after", "first"])


def tensors(width, device, dtype=BF16, rows=2):
    x, gate = randn(2, rows, width, dtype=dtype, device=device)
    return x, 3 * gate, randn(width, dtype=dtype, device=device)


def check(x, *arguments, **options):
    y = gated_rms_norm(x, *arguments, **options)
    assert_within(y, formulas.gated(x, *arguments, **options), x.dtype)


def test_the_bounds_tell_the_two_roundings_apart():
    given = tensors(4096, "cpu")
    once, twice = (formulas.gated(*given, round_before_weight=flag) for flag in (False, True))
    for low, high in (once, twice):
        assert (low == high).double().mean() > 0.998
    with pytest.raises(AssertionError, match="are wrong"):
        assert_within(once.low.to(BF16), twice, BF16)


@both_orders
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(BF16, 128), (BF16, 192), (BF16, 4096), (BF16, 111), (BF16, 2051), (BF16, 16392), (FP16, 128),
     (FP32, 512)],
    ids=label,
)  # fmt: skip
def test_dtypes_and_widths(device, dtype, width, gate_first):
    check(*tensors(width, device, dtype, rows=1 if width > 2048 else 2), gate_first=gate_first)


@both_orders
@pytest.mark.parametrize("round_before_weight", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_every_form(device, activation, round_before_weight, gate_first):
    options = {"activation": activation, "round_before_weight": round_before_weight}
    check(*tensors(128, device, rows=7), gate_first=gate_first, **options)


@both_orders
def test_an_fp32_weight_and_none(device, gate_first):
    x, gate, _ = tensors(128, device)
    for weight in (torch.randn(128, device=device), None):
        check(x, gate, weight, 0.3, weight_offset=0.5, gate_first=gate_first)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gates_far_from_zero(device, activation):
    x, _, weight = tensors(512, device, FP32, rows=1)
    check(x, torch.linspace(-70, 70, 512, device=device)[None], weight, activation=activation)
    # Here the exponential overflows, or vanishes.
    gate = torch.tensor([[-1e30, -200, 200, 1e30]], device=device).repeat(1, 128)
    y = gated_rms_norm(x, gate, weight, activation=activation)
    assert not y[gate < 0].any()
    opened = rms_norm(x, weight) * (gate if activation == "silu" else 1)
    assert_same_bits(y[gate > 0], opened[gate > 0])


def test_heads_and_their_gates_as_slices_of_one_projection(device):
    x, gate = randn(3, 5, 3, 128, device=device)[:, :, 1:].unbind(2)
    check(x, gate, randn(128, device=device))


GROUPS = [(384, 128), (1536, 512), (120, 40), (21, 7), (5, 1), (128, 128), (16400, 8200)]


@pytest.mark.parametrize("whole_weight", [False, True], ids=["group's weight", "whole weight"])
@pytest.mark.parametrize(("width", "group"), GROUPS)
def test_groups(device, width, group, whole_weight):
    x, gate, weight = tensors(width, device, rows=2 if group % 8 == 0 and group < 8192 else 1)
    weight = weight if whole_weight else weight[:group]
    y = rms_norm(x, weight, group_size=group)
    assert_within(y, formulas.gated(x, None, weight, group_size=group), BF16)
    check(x, gate, weight, group_size=group, gate_first=whole_weight)


def test_groups_take_the_plain_norms_options(device):
    x, weight = randn(2, 3, 256, device=device).transpose(0, 1), torch.randn(256, device=device)
    options = {"multiplier": 0.5, "weight_offset": 1.0, "round_before_weight": True}
    for its in (weight, None):
        y = rms_norm(x, its, 0.3, group_size=128, **options)
        for part in (slice(128), slice(128, None)):
            assert_norm(y[..., part], x[..., part], None, its if its is None else its[part], 0.3,
                        **options)  # fmt: skip


@pytest.mark.parametrize(("width", "group"), [(128, None), (384, 128), (2051, None)])
def test_in_place(device, width, group):
    x, gate, weight = tensors(width, device)
    expected = gated_rms_norm(x, gate, weight, group_size=group)
    assert gated_rms_norm(x, gate, weight, group_size=group, out=x) is x
    assert_same_bits(x, expected)
    expected = rms_norm(x, weight, group_size=group)
    assert rms_norm(x, weight, group_size=group, out=x) is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize(
    ("group", "quant"),
    [(None, {}), (None, {"scale": "row"}), (128, {}), (256, {"row_major": True}),
     (128, {"scale": 0.02, "e5m2": True}), (512, {"scale": "row"}),
     # A scale that covers several groups.
     (64, {"power_of_two": True, "least_scale": 0.1}), (128, {"scale": "row"}),
     (128, {"scale": "row", "keep_unquantized": True})],
    ids=label,
)  # fmt: skip
def test_fp8(device, group, quant):
    (x, gate, weight), quant = tensors(512, device), Fp8(**quant)
    y = gated_rms_norm(x, gate, weight, group_size=group)
    assert_quantized(gated_rms_norm(x, gate, weight, group_size=group, quant=quant), y, quant)


def test_fp8_of_groups_with_no_gate(device):
    x, _, weight = tensors(384, device)
    for group, scale in [(192, "block"), (128, "block"), (128, torch.tensor(0.02, device=device))]:
        y, quant = rms_norm(x, weight[:group], group_size=group), Fp8(scale)
        assert_quantized(rms_norm(x, weight[:group], group_size=group, quant=quant), y, quant)
