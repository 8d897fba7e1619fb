"""Bad input to a fusion names the caller's argument on every path, and nothing is written."""

from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

from fusions.samples import FP16, FP32, assert_same_results, inputs
from normfuse import (
    Experts,
    Fp8,
    add_rms_norm,
    gated_rms_norm,
    qk_rms_norm_rope,
    rms_norm,
    sandwich_rms_norm,
    supports,
)
from normfuse.runtime import eager
from oracle import assert_same_bits, randn

pytestmark = pytest.mark.quick

APART = ", but an output must be apart from every argument, or exactly the input it replaces"


def sandwich(t, **changes):
    given = {"x": t.x, "residual": t.r, "post_weight": t.w, "weight": t.w, "out": t.y}
    sandwich_rms_norm(**given | changes)


def gate(t, **changes):
    gated_rms_norm(**{"x": t.x, "gate": t.r, "weight": t.w, "out": t.y} | changes)


def groups(t, **changes):
    rms_norm(**{"x": t.x, "weight": t.w, "group_size": 64, "out": t.y} | changes)


def rope(t, **changes):
    given = {"q": t.q, "k": t.k, "q_weight": t.w[:64], "k_weight": t.w[64:128], "q_out": t.q}
    qk_rms_norm_rope(**given | {"cos_sin": t.table, "positions": t.index[:, 0]} | changes)


def experts(t, residual=None, out=None, **changes):
    given = {"rows": t.x[:3], "index": t.index, "gates": t.table[:4, :2]} | changes
    residual = t.r if residual is None else residual
    add_rms_norm(Experts(**given), residual, t.w, out=t.y if out is None else out)


# Each gives what to change in a good call. x, r and y are [4, 256], q and k [4, 2, 64], w [256] and
# table [8, 64], all bf16; index is int32 [4, 2].
CASES = [
    (sandwich, lambda t: {"post_weight": t.w[1:]}, ValueError, "post_weight has shape [255], but must have shape [256]"),
    (sandwich, lambda t: {"post_weight": t.w.half()}, TypeError, "post_weight has dtype float16, but must be bfloat16 or float32"),
    (sandwich, lambda t: {"post_weight": t.y[1]}, ValueError, "out overlaps post_weight" + APART),
    (sandwich, lambda t: {"post_eps": -1.0}, ValueError, "post_eps is -1, but must be finite and not negative"),
    (sandwich, lambda t: {"eps": -1.0}, ValueError, "eps is -1, but must be finite and not negative"),
    (sandwich, lambda t: {"residual_scale": t.w}, ValueError, "residual_scale has 256 elements, but must have one"),
    (sandwich, lambda t: {"residual_scale": t.index[0, 0]}, TypeError, "residual_scale has dtype int32, but must be bfloat16 or float32"),
    (sandwich, lambda t: {"residual_scale": float("inf")}, ValueError, "residual_scale is inf, but must be finite"),
    (sandwich, lambda t: {"residual_scale": t.r[0, 0], "residual_out": t.r}, ValueError, "residual_out overlaps residual_scale" + APART),
    (gate, lambda t: {"gate": t.r[:1]}, ValueError, "gate has shape [1, 256], but must have shape [4, 256]"),
    (gate, lambda t: {"gate": t.r.half()}, TypeError, "gate has dtype float16, but must be bfloat16"),
    (gate, lambda t: {"out": t.r}, ValueError, "out overlaps gate" + APART),
    (gate, lambda t: {"group_size": 100}, ValueError, "group_size is 100, but must divide the width, which is 256"),
    (gate, lambda t: {"group_size": 512, "quant": Fp8(), "out": None}, ValueError, "group_size is 512, but must divide the width, which is 256"),
    (gate, lambda t: {"group_size": 64, "weight": t.w[:128]}, ValueError, "weight has shape [128], but must have shape [256] or [64]"),
    (groups, lambda t: {"rstd_out": t.w[:4].float()}, ValueError, "rstd cannot be combined with group_size"),
    (rope, lambda t: {"q": t.q.int()}, TypeError, "q has dtype int32, but must be bfloat16, float16 or float32"),
    (rope, lambda t: {"q": t.q[0, 0], "q_out": None}, ValueError, "q has shape [64], but must end in [heads, width]"),
    (rope, lambda t: {"k": t.k.half()}, TypeError, "k has dtype float16, but must be bfloat16"),
    (rope, lambda t: {"k": t.k[:3]}, ValueError, "positions has shape [4], but must have shape [3]"),
    (rope, lambda t: {"k_weight": t.w}, ValueError, "k_weight has shape [256], but must have shape [64]"),
    (rope, lambda t: {"k_out": t.q}, ValueError, "q_out overlaps k_out" + APART),
    (rope, lambda t: {"k": t.q}, ValueError, "q_out overlaps k" + APART),
    (rope, lambda t: {"eps": -1.0}, ValueError, "eps is -1, but must be finite and not negative"),
    (rope, lambda t: {"cos_sin": t.table[:, :63]}, ValueError, "cos_sin has shape [8, 63], but must be [positions, R] for an even R up to 64"),
    (rope, lambda t: {"cos_sin": t.x}, ValueError, "cos_sin has shape [4, 256], but must be [positions, R] for an even R up to 64"),
    (rope, lambda t: {"cos_sin": t.table[0]}, ValueError, "cos_sin has shape [64], but must be [positions, R] for an even R up to 64"),
    (rope, lambda t: {"cos_sin": t.table.half()}, TypeError, "cos_sin has dtype float16, but must be bfloat16 or float32"),
    (rope, lambda t: {"cos_sin": t.q[0]}, ValueError, "q_out overlaps cos_sin" + APART),
    (rope, lambda t: {"positions": t.w[:4]}, TypeError, "positions has dtype bfloat16, but must be int32 or int64"),
    (rope, lambda t: {"positions": t.index.new_zeros(3, 4)}, ValueError, "positions has shape [3, 4], but must have shape [4]"),
    (rope, lambda t: {"axes": t.index.new_zeros(32)}, ValueError, "positions has shape [4], but must have shape [3, 4]"),
    (rope, lambda t: {"axes": t.index[0], "positions": t.index.new_zeros(3, 4)}, ValueError, "axes has shape [2], but must have shape [32]"),
    (rope, lambda t: {"axes": t.w[:32]}, TypeError, "axes has dtype bfloat16, but must be int32 or int64"),
    (experts, lambda t: {"index": t.index.long()}, TypeError, "expert_index has dtype int64, but must be int32"),
    (experts, lambda t: {"gates": t.table[:4, :3]}, ValueError, "expert_gates has shape [4, 3], but must have shape [4, 2]"),
    (experts, lambda t: {"gates": t.index}, TypeError, "expert_gates has dtype int32, but must be bfloat16 or float32"),
    (experts, lambda t: {"shared": t.x[:3]}, ValueError, "expert_shared has shape [3, 256], but must have shape [4, 256]"),
    (experts, lambda t: {"shared": t.x.float()}, TypeError, "expert_shared has dtype float32, but must be bfloat16"),
    (experts, lambda t: {"factor": float("nan")}, ValueError, "expert_factor is nan, but must be finite"),
    (experts, lambda t: {"residual": t.r[:3]}, ValueError, "residual has shape [3, 256], but must have shape [4, 256]"),
    (experts, lambda t: {"rows": t.x, "out": t.x}, ValueError, "out overlaps x" + APART),
]  # fmt: skip

# These never reach the object.
PYTHON_CASES = [
    (sandwich, lambda t: {"x": None}, TypeError, "x must be a tensor, not None"),
    (sandwich, lambda t: {"residual": None}, TypeError, "residual must be a tensor, not None"),
    (sandwich, lambda t: {"post_weight": None}, TypeError, "post_weight must be a tensor, not None"),
    (sandwich, lambda t: {"post_eps": "small"}, TypeError, "post_eps must be a number"),
    (sandwich, lambda t: {"residual_scale": [0.5]}, TypeError, "residual_scale must be a number"),
    (sandwich, lambda t: {"residual_scale": t.w[0].to("meta")}, ValueError, "residual_scale is on meta, but must be on {device}"),
    (sandwich, lambda t: {"out": False, "residual_out": False}, TypeError, "out must be a tensor, not bool"),
    (sandwich, lambda t: {"x": t.x.to_sparse(), "out": None}, TypeError, "x is sparse or nested, but must be a dense tensor"),
    (sandwich, lambda t: {"residual": t.r.to_sparse()}, TypeError, "residual is sparse or nested, but must be a dense tensor"),
    (gate, lambda t: {"gate": None}, TypeError, "gate must be a tensor, not None"),
    (gate, lambda t: {"gate": 0.5}, TypeError, "gate must be a tensor, not float"),
    (gate, lambda t: {"x": Experts(t.x, t.index, t.x)}, TypeError, "x must be a tensor, not Experts"),
    (gate, lambda t: {"activation": "gelu"}, ValueError, 'activation is \'gelu\', but must be "silu" or "sigmoid"'),
    (gate, lambda t: {"out": False}, TypeError, "out must be a tensor, not bool"),
    (gate, lambda t: {"group_size": 0}, ValueError, "group_size is 0, but must be from 1 to 1048576"),
    (groups, lambda t: {"group_size": 64.0}, TypeError, "group_size must be an integer"),
    (groups, lambda t: {"group_size": True}, TypeError, "group_size must be an integer"),
    (rope, lambda t: {"q": None}, TypeError, "q must be a tensor, not None"),
    (rope, lambda t: {"k": None}, TypeError, "k must be a tensor, not None"),
    (rope, lambda t: {"k": t.k.to_sparse()}, TypeError, "k is sparse or nested, but must be a dense tensor"),
    (rope, lambda t: {"k_out": False}, TypeError, "k_out must be a tensor, not bool"),
    (rope, lambda t: {"cos_sin": None}, TypeError, "cos_sin must be a tensor, not None"),
    (rope, lambda t: {"cos_sin": (t.table, t.table)}, TypeError, "cos_sin must be a tensor, not tuple"),
    (rope, lambda t: {"positions": None}, TypeError, "positions must be a tensor, not None"),
    (rope, lambda t: {"positions": t.index[:, 0].to("meta")}, ValueError, "positions is on meta, but must be on {device}"),
    (rope, lambda t: {"axes": [0] * 32}, TypeError, "axes must be a tensor, not list"),
    (experts, lambda t: {"rows": t.q}, ValueError, "x has shape [4, 2, 64], but must have two dimensions"),
    (experts, lambda t: {"index": None}, TypeError, "expert_index must be a tensor, not None"),
    (experts, lambda t: {"index": t.index[0, 0]}, ValueError, "expert_index has no dimensions, but must have at least one"),
    (experts, lambda t: {"gates": None}, TypeError, "expert_gates must be a tensor, not None"),
    (experts, lambda t: {"shared": 2.5}, TypeError, "expert_shared must be a tensor, not float"),
    (experts, lambda t: {"factor": None}, TypeError, "expert_factor must be a number"),
]  # fmt: skip


def assert_refused(device, call, changes, kind, message):
    memory = randn(19, 256, device=device)
    before, (x, r, y, q, k, table, w) = memory.clone(), memory.split([4, 4, 4, 2, 2, 2, 1])
    t = SimpleNamespace(x=x, r=r, y=y, q=q.view(4, 2, 64), k=k.view(4, 2, 64), w=w[0])
    t.table, t.index = table.view(8, 64), torch.zeros(4, 2, dtype=torch.int32, device=device)
    with pytest.raises(kind) as caught:
        call(t, **changes(t))
    assert str(caught.value) == message.format(device=device)
    assert_same_bits(memory, before)


@pytest.mark.parametrize("case", CASES + PYTHON_CASES, ids=lambda case: case[3][:40])
def test_every_path_gives_the_same_error(device, case):
    assert_refused(device, *case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[3][:40])
def test_the_object_gives_that_error_by_itself(use_backend, monkeypatch, case):
    monkeypatch.setattr(eager, "explain", lambda error, *_: error)
    assert_refused(use_backend("aot"), *case)


def test_any_real_number_serves_as_a_scalar(device):
    (shared, r, index, gates), (rows, v, w) = inputs("experts", 1, 128, device)

    def calls(number):
        options = {"post_eps": number, "residual_scale": number}
        sources = shared, Experts(rows, index, gates, shared, number)
        return [sandwich_rms_norm(x, r, v, w, **options) for x in sources]

    assert_same_results(calls(Fraction(2)), calls(2.0))
    assert_same_results(calls(2), calls(2.0))


@pytest.mark.parametrize(
    "question",
    [{"fusion": "sandwich", "residual_dtype": FP32, "quant": Fp8()},
     {"fusion": "experts", "dtype": FP16, "weight_dtype": FP32, "quant": Fp8("row")},
     {"fusion": "gate"}, {"fusion": "gate", "group_size": 64, "quant": Fp8("row")},
     {"group_size": 64}, {"fusion": "rope"}, {"fusion": "rope", "rotary_width": 20}],
    ids=lambda question: ",".join(question),
)  # fmt: skip
def test_supports_says_yes_with_the_plain_norms_backend(device, question):
    answer = supports(256, device=device, **question)
    assert answer and answer == supports(256, device=device)


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({"fusion": "bread"}, "fusion is 'bread', but must be None or one of sandwich, gate, rope, experts"),
        ({"fusion": "sandwich", "weight_dtype": FP16}, "weight has dtype float16, but must be bfloat16 or float32"),
        ({"fusion": "sandwich", "group_size": 64}, "group_size cannot be combined with post_weight"),
        ({"fusion": "experts", "group_size": 64}, "group_size cannot be combined with expert_index"),
        ({"fusion": "gate", "residual_dtype": FP32}, "gate cannot be combined with residual"),
        ({"fusion": "gate", "group_size": 100}, "group_size is 100, but must divide the width, which is 256"),
        ({"group_size": 0}, "group_size is 0, but must be from 1 to 1048576"),
        ({"rotary_width": 64}, 'rotary_width must be None unless fusion is "rope"'),
        ({"fusion": "rope", "rotary_width": 63}, "rotary_width is 63, but must be even"),
        ({"fusion": "rope", "rotary_width": 512}, "rotary_width is 512, but must be from 0 to 256"),
        ({"fusion": "rope", "rotary_width": -2}, "rotary_width is -2, but must be from 0 to 256"),
        ({"fusion": "rope", "rotary_width": 0.25}, "rotary_width must be an integer"),
        ({"fusion": "rope", "quant": Fp8()}, 'quant must be None when fusion is "rope"'),
    ],
)  # fmt: skip
def test_supports_says_why_not(question, reason):
    answer = supports(256, **question)
    assert not answer and answer.reason == reason
