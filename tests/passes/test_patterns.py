"""Each pattern fires and keeps the graph's roundings, and each near miss is left as it was."""

import pytest
import torch
from torch.nn import functional

import normfuse
from passes.graphs import (
    Tensors,
    assert_same_rounding,
    gemma,
    heads,
    llama,
    plain,
    rotate,
    silu,
    through_pass,
    to_fp8,
    unit,
)

BF16 = torch.bfloat16


def added(total, norm, *weights, dtype=BF16):
    return norm(total, *weights), total.to(dtype)


def row_fp8(y, floor):
    scale = floor(y.abs().amax(-1, keepdim=True).float())
    return to_fp8(y, scale), scale


def vllm_floor(amax):
    return (amax / 448).clamp(min=0.008)


def block_fp8(y, size=128):
    values, scales = row_fp8(y.view(len(y), -1, size), lambda amax: amax.clamp(min=1e-10) / 448)
    return values.view(y.shape), scales.squeeze(-1)


def rotated(t, table=None, **options):
    rows = (t.table if table is None else table)[t.positions]
    return [rotate(each, rows, **options) for each in heads(t)]


def grouped(u, w):
    return (unit(u.view(len(u), -1, 64)).view(u.shape) * w.float()).to(w.dtype)


def with_y(y, scale):
    return y, to_fp8(y, scale)


def written_twice(t):
    u = t.x.float()
    return (u * ((u * u).mean(-1, keepdim=True) + 1e-5).pow(-0.5) * t.w).to(BF16)


PATTERNS = {
    "Llama": ("norm", lambda t: llama(t.x, t.w)),
    "Gemma": ("norm", lambda t: gemma(t.x, t.w)),
    "torch's": ("norm", lambda t: functional.rms_norm(t.x, [256], t.w, 1e-5)),
    "no weight": ("norm", lambda t: unit(t.x).to(BF16)),
    "an fp32 weight": ("norm", lambda t: (unit(t.x) * t.w32).to(BF16)),
    "all in fp32": ("norm", lambda t: unit(t.r32) * t.w32),
    "other spellings": ("norm", written_twice),
    "groups": ("norm", lambda t: grouped(t.x.float(), t.w)),
    "a 16-bit add": ("add + norm", lambda t: added(t.x + t.r, llama, t.w)),
    "an fp32 add": ("add + norm", lambda t: added(t.x.float() + t.r.float(), plain, t.w)),
    "a cast sum": ("add + norm", lambda t: added((t.x.float() + t.r.float()).to(BF16), plain, t.w)),
    "an fp32 residual": ("add + norm", lambda t: added(t.r32 + t.x, plain, t.w, dtype=torch.float32)),
    "an unused sum": ("add + norm", lambda t: plain(t.x + t.r, t.w)),
    "three dimensions": ("add + norm", lambda t: llama(t.x.view(2, -1, 256) + t.r.view(2, -1, 256), t.w)),
    "a GEMM after": ("add + norm + hint", lambda t: functional.linear(llama(t.x + t.r, t.w), t.up)),
    "a sandwich": ("sandwich", lambda t: added(t.r + gemma(t.x, t.w2, 0.5), gemma, t.w)),
    "an unrounded sandwich": ("sandwich", lambda t: added(gemma(t.x, t.w2).float() + t.r, gemma, t.w)),
    "a gate": ("norm + gate", lambda t: (unit(t.x) * t.w * silu(t.z)).to(BF16)),
    "a rounded gate": ("norm + gate", lambda t: (llama(t.x, t.w) * silu(t.z)).to(BF16)),
    "a sigmoid": ("norm + gate", lambda t: (unit(t.x) * t.w * t.z.float().sigmoid()).to(BF16)),
    "a gate first": ("norm + gate", lambda t: grouped(t.x.float() * silu(t.z), t.w)),
    "static FP8": ("norm + FP8", lambda t: to_fp8(plain(t.x, t.w), t.scale)),
    "FP8 and y": ("add + norm + FP8", lambda t: with_y(plain(t.x + t.r, t.w), t.scale)),
    "row FP8": ("norm + FP8", lambda t: row_fp8(plain(t.x, t.w), vllm_floor)),
    "block FP8": ("norm + FP8", lambda t: block_fp8(plain(t.x, t.w))),
    "blocks of 32": ("norm + FP8", lambda t: block_fp8(plain(t.x, t.w), 32)),
    "blocks of 64": ("norm + FP8", lambda t: block_fp8(plain(t.x, t.w), 64)),
    "a rotation": ("q/k norm + RoPE", rotated),
    "an interleaved one": ("q/k norm + RoPE", lambda t: rotated(t, interleaved=True)),
    "a partial one": ("q/k norm + RoPE", lambda t: rotated(t, t.narrow)),
}  # fmt: skip


@pytest.fixture
def t(use_backend):
    return Tensors(use_backend("aot"))


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_fires(t, name):
    form, function = PATTERNS[name]
    fuse, found = through_pass(function, t)
    assert (fuse.taken, fuse.left) == ({form: 1}, {})
    assert_same_rounding(found, function(t))


@pytest.mark.parametrize("name", ["a GEMM after", "a sandwich", "block FP8", "a rotation"])
def test_it_fires_for_any_number_of_rows(t, name):
    form, function = PATTERNS[name]
    for tensor in (t.x, t.r, t.positions):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    fuse, found = through_pass(function, t, dynamic=None)
    assert fuse.taken == {form: 1}
    assert_same_rounding(found, function(t))


@pytest.mark.parametrize("wraps", [False, True])
def test_a_negative_position_counts_from_the_end_where_the_graph_lets_it(t, wraps, monkeypatch):
    def function(t):
        rows = t.table[t.positions] if wraps else t.table.index_select(0, t.positions)
        return [rotate(each, rows) for each in heads(t)]

    given, rope = [], normfuse.qk_rms_norm_rope
    monkeypatch.setattr(
        normfuse, "qk_rms_norm_rope", lambda *a, **k: given.append(a[5]) or rope(*a, **k)
    )
    t.positions[1] = -2 if wraps else 7
    fuse, found = through_pass(function, t)
    assert fuse.taken == {"q/k norm + RoPE": 1}
    assert (given[0].data_ptr() != t.positions.data_ptr()) == wraps  # which would cost a launch
    assert_same_rounding(found, function(t))


def with_rsqrt(t):
    rstd = torch.rsqrt(t.x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return (t.x.float() * rstd).to(BF16), rstd


def statistic(x, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def with_fp32_sum(t):
    total = t.x.float() + t.r.float()
    return plain(total, t.w), total


def weighed_by_its_sum(t):
    total = t.x + t.r
    return llama(total, torch.mm(t.r[:1, :6], total)[0])


def with_unrotated(t):
    q, k = heads(t)
    return rotate(q, t.table[t.positions]), rotate(k, t.table[t.positions]), q


BEFORE, AFTER = "the work before it", "the work after it"
NEAR_MISSES = {
    "a mean of columns": ("last dimension", lambda t: (t.x.float() * statistic(t.x.float(), 0)).to(BF16)),
    "one number": ("last dimension", lambda t: unit(t.x[0, 0]).to(BF16)),
    "a negative eps": ("its eps", lambda t: unit(t.x, -1e-3).to(BF16)),
    "a variable eps": ("its eps", lambda t: unit(t.x, t.scale).to(BF16)),
    "bits read as fp16": (AFTER, lambda t: to_fp8(plain(t.x, t.w).view(torch.float16), t.scale)),
    "a 16-bit mean": ("in fp32", lambda t: t.x * statistic(t.x)),
    "another's rsqrt": ("other than its input", lambda t: (t.r.float() * statistic(t.x.float())).to(BF16)),
    "an rsqrt that is kept": ("used again", with_rsqrt),
    "an fp32 result": ("before it is rounded", lambda t: unit(t.x) * t.w),
    "a bias": ("before it is rounded", lambda t: (unit(t.x) * t.w + t.w2).to(BF16)),
    "a weight for each element": ("before it is rounded", lambda t: (unit(t.x) * t.z).to(BF16)),
    "a GELU gate": ("before it is rounded", lambda t: (unit(t.x) * functional.gelu(t.z.float())).to(BF16)),
    "a 16-bit gate": (AFTER, lambda t: llama(t.x, t.w) * functional.silu(t.z)),
    "a gate rounded alone": (AFTER, lambda t: (plain(t.x, t.w) * silu(t.z)).to(BF16)),
    "a rounded offset": (BEFORE, lambda t: llama(t.x, 1 + t.w)),
    "a scaled add": (BEFORE, lambda t: llama(torch.add(t.x, t.r, alpha=2), t.w)),
    "a broadcast add": (BEFORE, lambda t: llama(t.x + t.w2, t.w)),
    "three terms": (BEFORE, lambda t: llama(t.x + t.r + t.z, t.w)),
    "an activation after": (AFTER, lambda t: llama(t.x + t.r, t.w).relu()),
    "an fp32 sum that is kept": ("used again", with_fp32_sum),
    "a transposed result": ("not contiguous", lambda t: unit(t.x.view(2, 3, 256).transpose(0, 1)).to(BF16)),
    "another FP8 range": (AFTER, lambda t: to_fp8(plain(t.x, t.w), t.scale, 224.0)),
    "a scale for each column": (AFTER, lambda t: to_fp8(plain(t.x, t.w), t.w32)),
    "a scale with no floor": (AFTER, lambda t: row_fp8(plain(t.x, t.w), lambda amax: amax / 448)),
    "a scale with a margin": (AFTER, lambda t: row_fp8(plain(t.x, t.w), lambda a: vllm_floor(a * 2))),
    "a weight from its own sum": ("its own sum", weighed_by_its_sum),
    "a rotation back": (AFTER, lambda t: rotated(t, sign=-1)),
    "q alone": (AFTER, lambda t: rotated(t)[0]),
    "two tables": (AFTER, lambda t: [rotated(t)[0], rotated(t, t.narrow)[1]]),
    "one position for all": (AFTER, lambda t: [rotate(x, t.table[t.positions[:1]]) for x in heads(t)]),
    "a q that is kept": ("used again", with_unrotated),
}  # fmt: skip


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(t, name):
    reason, function = NEAR_MISSES[name]
    fuse, found = through_pass(function, t)
    assert not fuse.taken
    assert fuse.left and all(reason in each for each in fuse.left)
    assert_same_rounding(found, function(t))


def test_norms_that_round_differently_are_no_sandwich(t):
    def function(t):
        return added(t.r + llama(t.x, t.w2), gemma, t.w)

    fuse, found = through_pass(function, t)
    assert not any("sandwich" in form for form in fuse.taken)
    assert_same_rounding(found, function(t))


def test_a_stack_of_experts_is_no_hint(t):
    stack = t.up.view(2, 4, 256).mT
    fuse, _ = through_pass(
        lambda t, stack: torch.bmm(llama(t.x, t.w).view(2, 3, 256), stack), t, stack
    )
    assert fuse.taken == {"norm": 1}


def test_a_backend_that_was_not_asked_for_is_left(monkeypatch):
    monkeypatch.delenv("NORMFUSE_BACKEND", raising=False)
    fuse, _ = through_pass(PATTERNS["Llama"][1], Tensors("cpu"))
    assert not fuse.taken and "no precompiled kernel serves it" in str(fuse)
