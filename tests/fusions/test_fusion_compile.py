"""The fusions under torch.compile, torch.export and opcheck. Eager calls are the reference."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusions import samples
from fusions.samples import assert_same_results
from normfuse import (
    Experts,
    Fp8,
    add_rms_norm,
    gated_rms_norm,
    qk_rms_norm_rope,
    sandwich_rms_norm,
)
from normfuse.spec import constants
from normfuse.torch_ops import fusions

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# On a CPU, inductor spends seconds in a C++ compiler for each graph.
COMPILER = "inductor" if HAS_GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def rope_in_one_projection(projection, _, positions, v, w, cos_sin, axes):
    q, k = projection[:, :2], projection[:, 2:]
    qk_rms_norm_rope(q, k, v, w, cos_sin, positions[:, 0], q_out=q, k_out=k)


CALLS = samples.CALLS | {
    "sandwich in place": lambda x, r, v, w: sandwich_rms_norm(x, r, v, w, out=x, residual_out=r),
    "sandwich to fp8": lambda x, r, v, w: sandwich_rms_norm(x, r, v, w, quant=Fp8()),
    "gate in place": lambda x, z, v, w: gated_rms_norm(x, z, w, activation="sigmoid", out=x),
    "gate to fp8": lambda x, z, v, w: gated_rms_norm(x, z, w, group_size=64, quant=Fp8("row")),
    "rope in place": rope_in_one_projection,
    "experts in place": lambda shared, r, index, gates, rows, v, w: add_rms_norm(
        Experts(rows, index, gates, shared), r, w, out=shared, residual_out=r
    ),
}


def inputs(name, tokens):
    return tree_leaves(samples.inputs(name, tokens, 128, DEVICE))


def tensors_in(results):
    return [y for y in tree_leaves(results) if y is not None]


# Tracing is slow, and these take the same operators as others do.
SIMILAR = "sandwich", "gate", "groups", "rope, options", "experts"


@pytest.mark.parametrize("name", [name for name in CALLS if name not in SIMILAR])
def test_one_whole_graph_serves_every_token_count(name):
    counter, graphs = CompileCounterWithBackend(COMPILER), []
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend=counter)
    for tokens in (5, 12):
        ours = inputs(name, tokens)
        theirs = [tensor.clone() for tensor in ours]
        assert_same_results((compiled(*ours), ours), (CALLS[name](*theirs), theirs))
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] > 0, graphs


@pytest.mark.parametrize(
    "name", ["sandwich, scaled", "sandwich, sum alone", "gate", "groups", "rope, options"]
)
def test_training(name):
    # Inductor may leave out a rounding between its own operators, so it would not match eager.
    backend = "aot_eager" if name.startswith("sandwich") else COMPILER
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 12):
        by_token, others = samples.inputs(name, tokens, 128, DEVICE)
        learning = [tensor.requires_grad_() for tensor in (*by_token[:2], *others[:2])]
        found, expected = (tensors_in(f(*by_token, *others)) for f in (compiled, CALLS[name]))
        assert_same_results(found, expected)
        incoming = [torch.randn_like(y) for y in expected]
        gradients = (
            torch.autograd.grad(y, learning, incoming, allow_unused=True) for y in (found, expected)
        )
        assert_same_results(*gradients)


def test_numbers_may_change_between_calls():
    def call(shared, r, index, gates, rows, v, w, number):
        options = {"post_eps": number, "residual_scale": number}
        experts = Experts(rows, index, gates, shared, number)
        return [sandwich_rms_norm(x, r, v, w, **options) for x in (shared, experts)]

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=COMPILER)
    given = inputs("experts", 5)
    for number in (0.3, 1.0):
        assert_same_results(compiled(*given, number), call(*given, number))


@pytest.mark.parametrize(
    ("name", "strict"),
    [("sandwich, scaled", False), ("gate, first", True), ("rope, options", True),
     ("rope in place", False), ("experts", False), ("experts in place", True)],
)  # fmt: skip
def test_export(name, strict):
    class Module(torch.nn.Module):
        def forward(self, tensors):
            return tensors_in(CALLS[name](*tensors))

    by_token, others = samples.inputs(name, 5, 128, DEVICE)
    shapes = [{0: torch.export.Dim.AUTO}] * len(by_token) + [None] * len(others)
    program = torch.export.export(
        Module(), (by_token + others,), dynamic_shapes=(shapes,), strict=strict
    )
    assert "torch.ops.normfuse" in program.graph_module.code
    for each in (program, program.run_decompositions()):
        ours = inputs(name, 12)
        theirs = [tensor.clone() for tensor in ours]
        assert_same_results((each.module()(ours), ours), (Module()(theirs), theirs))


def operator_calls():
    x, r, v, w = (tensor.requires_grad_() for tensor in inputs("sandwich", 5))
    scale = torch.full((1,), 0.5, device=DEVICE, requires_grad=True)
    q, k, positions, _, _, cos_sin, _ = inputs("rope", 5)
    heads = q.requires_grad_(), k.requires_grad_()
    gate = 0.1, 1.0, 1.0, 0, True, False, 64
    return {
        "sandwich_norm": (x, r, v, w, scale, 0.1, 0.2, 0.5, 1.0, 1.0, 0, True),
        "gated_norm": (x, r, w, *gate),
        "gated_norm_backward": (
            *(tensor.detach() for tensor in (x, x, r, w)),
            *gate,
            constants.WANT_GATE | constants.WANT_WEIGHT,
        ),
        "qk_norm_rope": (*heads, v, w, cos_sin, positions[:, 0], None, 0.1, 0.0, 0, True),
    }


@pytest.mark.parametrize(
    "name", ["sandwich_norm", "gated_norm", "gated_norm_backward", "qk_norm_rope"]
)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(fusions, name), operator_calls()[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("in_place", [False, True])
def test_bad_input_is_named_while_tracing(in_place):
    q, k, positions, v, w, cos_sin, _ = inputs("rope", 5)
    compiled = torch.compile(qk_rms_norm_rope, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"k_weight has shape \[9\], but must have shape \[128\]"):
        compiled(q, k, v, w[:9], cos_sin, positions[:, 0], q_out=q if in_place else None)


@pytest.mark.parametrize("name", ["sandwich, scaled", "gate", "rope, options", "experts"])
def test_an_unusual_tensor_may_take_any_role(name):
    """A wrapper has no memory of its own, and a lazy negation has the wrong values in it."""
    given = inputs(name, 2)
    expected = tensors_in(CALLS[name](*given))
    for index, tensor in enumerate(given):
        for unusual in (TwoTensor(tensor, tensor.clone()), (-tensor)._neg_view()):
            found = CALLS[name](*given[:index], unusual, *given[index + 1 :])
            assert_same_results(
                tree_map_only(TwoTensor, lambda y: y.b, tensors_in(found)), expected
            )
