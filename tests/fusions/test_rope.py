"""The norms of q and k and their rotation, against fp64."""

import pytest
import torch

from fusions import formulas
from fusions.formulas import assert_within
from fusions.samples import BF16, FP16, FP32, POSITIONS, assert_same_results, integers, label, table
from normfuse import dual_rms_norm, qk_rms_norm_rope
from oracle import assert_same_bits, randn

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "neighbours"])


def tensors(width, device, dtype=BF16, rotary=None, tokens=2, heads=(3, 1)):
    """q, k, their weights, the table and the positions."""
    q, k = randn(tokens, sum(heads), width, dtype=dtype, device=device).split(heads, 1)
    cos_sin = table(width if rotary is None else rotary, FP32, device)
    weights = randn(2, width, dtype=dtype, device=device)
    return [q, k, *weights, cos_sin, integers(POSITIONS, tokens, device=device)]


def check(q, k, q_weight, k_weight, *arguments, **options):
    results = qk_rms_norm_rope(q, k, q_weight, k_weight, *arguments, **options)
    for y, x, weight in zip(results, (q, k), (q_weight, k_weight), strict=True):
        assert_within(y, formulas.rope(x, weight, *arguments, **options), x.dtype)
    return results


@both_pairings
@pytest.mark.parametrize(
    ("dtype", "width", "rotary"),
    [(BF16, 64, 64), (BF16, 128, 128), (BF16, 128, 64), (BF16, 128, 96), (BF16, 128, 20),
     (BF16, 128, 0), (BF16, 256, 256), (BF16, 256, 64), (BF16, 111, 110), (FP16, 128, 128),
     (FP32, 128, 32)],
    ids=label,
)  # fmt: skip
def test_dtypes_and_widths(device, dtype, width, rotary, interleaved):
    check(*tensors(width, device, dtype, rotary), interleaved=interleaved)


@both_pairings
def test_a_head_too_wide_for_one_tile_in_place(device, interleaved):
    q, k, *_ = given = tensors(4101, device, rotary=4098, tokens=1, heads=(1, 1))
    expected = check(*given, interleaved=interleaved)
    qk_rms_norm_rope(*given, interleaved=interleaved, q_out=q, k_out=k)
    assert_same_results((q, k), expected)


def test_a_16_bit_table_and_int32_positions(device):
    *others, cos_sin, positions = tensors(128, device)
    check(*others, cos_sin.to(BF16), positions)
    check(*others, cos_sin, positions.int())


def test_weights_and_options(device):
    q, k, q_weight, k_weight, *rest = tensors(128, device)
    check(q, k, q_weight, k_weight, *rest, 0.3, weight_offset=1.0, round_before_weight=True)
    check(q, k, torch.randn(128, device=device), k_weight, *rest)
    check(q, k, None, k_weight, *rest, weight_offset=0.5)


def test_columns_that_do_not_rotate_have_the_norms_bits(device):
    q, k, q_weight, k_weight, *_ = given = tensors(128, device, rotary=32)
    plain = dual_rms_norm(q, q_weight, k, k_weight)
    for y, n in zip(qk_rms_norm_rope(*given), plain, strict=True):
        assert_same_bits(y[..., 32:], n[..., 32:])


@both_pairings
@pytest.mark.parametrize(
    "dtypes", [(torch.int32, torch.int64), (torch.int64, torch.int32)], ids=str
)
def test_multimodal_positions(device, dtypes, interleaved):
    positions = torch.tensor([[0, 7], [3, 10], [5, 1]], dtype=dtypes[0], device=device)
    axes = integers(3, 32, dtype=dtypes[1], device=device)
    check(*tensors(128, device, rotary=64)[:5], positions, axes=axes, interleaved=interleaved)


@pytest.mark.parametrize(("rotary", "interleaved"), [(128, False), (64, False), (20, True)])
def test_a_position_outside_the_table_spoils_only_its_rotated_columns(device, rotary, interleaved):
    positions = torch.tensor([-1, POSITIONS - 1, POSITIONS, 2**32 + 1, -(2**63)], device=device)
    *others, cos_sin, _ = tensors(128, device, rotary=rotary, tokens=5, heads=(1, 1))
    q, _ = check(*others, cos_sin, positions, interleaved=interleaved)
    assert q.isnan().sum((1, 2)).tolist() == [rotary, 0, rotary, rotary, rotary]


def test_an_empty_table_has_no_position(device):
    *others, cos_sin, positions = tensors(128, device, rotary=64)
    q, _ = check(*others, cos_sin[:0], positions)
    assert q[..., :64].isnan().all()


def test_a_bad_axis_or_multimodal_position_spoils_only_its_pairs(device):
    positions = torch.tensor([[0, 7], [3, POSITIONS], [5, 1]], device=device)
    axes = torch.tensor([0, 1, 2, 3, -1, 2**32, 0, 0], device=device)
    q, _ = check(*tensors(128, device, rotary=16)[:5], positions, axes=axes)
    assert q[:, 0].isnan().sum(1).tolist() == [6, 8]


@pytest.mark.parametrize(("rotary", "interleaved"), [(128, False), (32, False), (128, True)])
def test_in_place_in_a_projection_with_a_gate_after_each_head(device, rotary, interleaved):
    projection = randn(2, 3 * 256 + 2 * 128, device=device)
    before = projection.clone()
    q, k = projection[:, :768].unflatten(1, (3, 256))[..., :128], projection[:, None, 768:896]
    rest = tensors(128, device, rotary=rotary)[2:]
    expected = check(q, k, *rest, interleaved=interleaved)
    found = qk_rms_norm_rope(q, k, *rest, interleaved=interleaved, q_out=q, k_out=k)
    assert found[0] is q and found[1] is k
    assert_same_results((q, k), expected)
    for others in (slice(128, 256), slice(384, 512), slice(640, 768), slice(896, None)):
        assert_same_bits(projection[:, others], before[:, others])


def test_tokens_may_have_two_dimensions_or_none(device):
    rest = tensors(128, device)[2:5]
    q, k = randn(2, 3, 3, 128, device=device).transpose(1, 2).split([2, 1], 2)
    positions = integers(POSITIONS, 3, device=device).expand(2, 3)
    check(q, k, *rest, positions)
    check(q[0, 0], k[0, 0], *rest, positions[0, 0])


def test_k_may_have_no_heads(device):
    check(*tensors(128, device, heads=(3, 0)))
