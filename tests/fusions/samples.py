"""Inputs for the fusions, and one call of each for the tests of what they have in common."""

import torch
from torch.utils._pytree import tree_leaves

from normfuse import (
    Experts,
    add_rms_norm,
    gated_rms_norm,
    qk_rms_norm_rope,
    rms_norm,
    sandwich_rms_norm,
)
from oracle import assert_same_bits, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
POSITIONS = 11


def label(value):
    """A test's id."""
    if isinstance(value, dict):
        return ",".join(f"{name}={label(each)}" for name, each in value.items()) or "plain"
    return str(value).removeprefix("torch.")


def table(width, dtype=FP32, device="cpu"):
    angles = 7 * torch.rand(POSITIONS, width // 2, device=device)
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def integers(below, *shape, dtype=torch.int64, device="cpu"):
    return torch.randint(below, shape, dtype=dtype, device=device)


def spread(tensor):
    """An equal tensor whose strides all have gaps, and whose address is not aligned."""
    memory = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
    return memory[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def assert_same_results(actual, expected):
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (found is None) == (wanted is None)
        if wanted is not None and wanted.dtype == torch.int64:
            assert found.equal(wanted)
        elif wanted is not None:
            assert_same_bits(found, wanted)


def inputs(name, tokens, width, device, dtype=BF16):
    """For CALLS[name]: the tensors that have a row for each token, and then the others."""
    a, b = (randn(tokens, width, dtype=dtype, device=device) for _ in range(2))
    v, w = (randn(width, dtype=dtype, device=device) for _ in range(2))
    if name.startswith("rope"):
        q, k = (randn(tokens, heads, width, dtype=dtype, device=device) for heads in (3, 2))
        positions = integers(POSITIONS, tokens, 3, device=device)
        axes = integers(3, width // 4, device=device)
        return [q, k, positions], [v, w, table(width // 2 * 2, FP32, device), axes]
    if name.startswith("experts"):
        index = integers(7, tokens, 3, dtype=torch.int32, device=device) - 1
        gates, rows = torch.rand(tokens, 3, device=device), randn(6, width, device=device)
        return [a, b, index, gates], [rows.to(dtype), v, w]
    return [a, b], [v, w]


def _rope(q, k, positions, v, w, cos_sin, axes):
    return qk_rms_norm_rope(q, k, v, w, cos_sin, positions[:, 0])


def _rope_options(q, k, positions, v, w, cos_sin, axes):
    half = cos_sin[:, : 2 * len(axes)]
    options = {"axes": axes, "interleaved": True, "weight_offset": 1.0, "round_before_weight": True}
    return qk_rms_norm_rope(q, k, v, w, half, positions.t(), 0.1, **options)


CALLS = {
    "sandwich": lambda x, r, v, w: sandwich_rms_norm(x, r, v, w, weight_offset=1.0),
    "sandwich, scaled": lambda x, r, v, w: sandwich_rms_norm(
        x, r, v, w, 0.1, post_eps=0.3, residual_scale=v[:1], round_before_weight=True
    ),
    "sandwich, sum alone": lambda x, r, v, w: sandwich_rms_norm(
        x, r, v, None, residual_scale=0.7, out=False
    ),
    "gate": lambda x, z, v, w: gated_rms_norm(x, z, w),
    "gate, first": lambda x, z, v, w: gated_rms_norm(
        x, z, w, 0.1, activation="sigmoid", gate_first=True, group_size=len(w) // 2
    ),
    "groups": lambda x, z, v, w: rms_norm(x, w[: len(w) // 2], group_size=len(w) // 2),
    "rope": _rope,
    "rope, options": _rope_options,
    "experts": lambda shared, r, index, gates, rows, v, w: add_rms_norm(
        Experts(rows, index, gates, shared, 2.5), r, w
    ),
    "experts, sandwich": lambda shared, r, index, gates, rows, v, w: sandwich_rms_norm(
        Experts(rows, index, gates), r, v, w
    ),
}
