"""The fusions against the modules of transformers that they stand in for."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from fusions.samples import BF16, FP32, label
from normfuse import gated_rms_norm, qk_rms_norm_rope, sandwich_rms_norm
from oracle import randn

both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
SIZES = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def modeling(need):
    need(find_spec("transformers"), "transformers")
    return lambda family: import_module(f"transformers.models.{family}.modeling_{family}")


def randomized(module, device, dtype):
    for parameter in module.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter.normal_()
    return module.to(device, dtype)


def assert_agrees(actual, expected):
    """A wrong order of rounding would change a quarter of the 16-bit elements, or more."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = 2e-6 if actual.dtype == FP32 else 2 * torch.finfo(actual.dtype).eps
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
    assert actual.dtype == FP32 or (actual != expected).float().mean() < 0.002


@both_dtypes
def test_a_gemma_3_decoder_layer(modeling, device, dtype):
    gemma = modeling("gemma3")
    config = gemma.Gemma3TextConfig(hidden_size=1152, head_dim=16, num_hidden_layers=1, **SIZES)
    config._attn_implementation = "eager"
    layer = randomized(gemma.Gemma3DecoderLayer(config, 0), device, dtype)
    seen = {}
    for name, module in layer.named_children():
        if name.endswith("layernorm"):
            module.register_forward_hook(lambda its, given, y: seen.update({its: (given[0], y)}))
    hidden, angles = (
        randn(1, 3, 1152, dtype=dtype, device=device),
        randn(1, 3, 16).to(device, dtype),
    )
    output = layer(hidden, position_embeddings=(angles.cos(), angles.sin()))

    post, pre = layer.post_attention_layernorm, layer.pre_feedforward_layernorm
    options = {"eps": config.rms_norm_eps, "weight_offset": 1.0}
    y, total = sandwich_rms_norm(seen[post][0], hidden, post.weight, pre.weight, **options)
    assert_agrees(total, seen[pre][0])
    assert_agrees(y, seen[pre][1])
    # The second sandwich ends in the next layer's first norm.
    post, following = layer.post_feedforward_layernorm, layer.input_layernorm
    y, total = sandwich_rms_norm(
        seen[post][0], seen[pre][0], post.weight, following.weight, **options
    )
    assert_agrees(total, output)
    assert_agrees(y, following(output))


@both_dtypes
def test_qwen3s_attention(modeling, device, dtype):
    qwen = modeling("qwen3")
    config = qwen.Qwen3Config(hidden_size=64, head_dim=128, num_hidden_layers=1, **SIZES)
    attention = randomized(qwen.Qwen3Attention(config, 0), device, dtype)
    q, k = randn(5, 6, 128, dtype=dtype, device=device).split([4, 2], 1)
    positions = torch.tensor([0, 1, 17, 999, 400], device=device)
    embedding = qwen.Qwen3RotaryEmbedding(config).to(device)
    cos, sin = (part[0] for part in embedding(q, torch.arange(1000, device=device)[None]))

    found = qk_rms_norm_rope(
        q, k, attention.q_norm.weight, attention.k_norm.weight,
        torch.cat([cos[:, :64], sin[:, :64]], 1), positions, config.rms_norm_eps,
        round_before_weight=True,
    )  # fmt: skip
    tensors = attention.q_norm(q), attention.k_norm(k), cos[positions], sin[positions]
    # transformers rounds both products of a rotation, unless it is given fp32.
    in_fp32 = qwen.apply_rotary_pos_emb(*(tensor.float() for tensor in tensors))
    for y, once, thrice in zip(found, in_fp32, qwen.apply_rotary_pos_emb(*tensors), strict=True):
        assert_agrees(y, once.to(dtype))
        assert (y - thrice).abs().max() <= max(
            2 * torch.finfo(dtype).eps, 2e-6
        ) * thrice.abs().max()


@both_dtypes
def test_qwen3_nexts_gated_norm(modeling, device, dtype):
    norm = randomized(modeling("qwen3_next").Qwen3NextRMSNormGated(128, 0.01), device, dtype)
    x, gate = randn(2, 16, 128, dtype=dtype, device=device)
    y = gated_rms_norm(x, gate, norm.weight, 0.01, round_before_weight=True)
    assert_agrees(y, norm(x, gate))


@both_dtypes
def test_mamba2s_gated_norm(modeling, device, dtype):
    mamba = modeling("mamba2")
    config = mamba.Mamba2Config(hidden_size=256, num_heads=8, head_dim=64, n_groups=1, state_size=4)
    norm = randomized(mamba.Mamba2Mixer(config, 0).norm, device, dtype)
    x, gate = randn(2, 4, 512, dtype=dtype, device=device)
    options = {"gate_first": True, "round_before_weight": True}
    y = gated_rms_norm(x, gate, norm.weight, norm.variance_epsilon, **options)
    assert_agrees(y, norm(x, gate))


def test_zamba2s_grouped_gated_norm(modeling, device):
    norm = randomized(modeling("zamba2").Zamba2RMSNormGated(512, 128, 0.01), device, BF16)
    x, gate = randn(2, 4, 512, device=device)
    options = {"gate_first": True, "group_size": 128, "round_before_weight": True}
    assert_agrees(gated_rms_norm(x, gate, norm.weight, 0.01, **options), norm(x, gate))
