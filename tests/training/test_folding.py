"""Residual adds under Inductor: which fold into the norm after them, and that nothing changes."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import normfuse
from oracle import assert_same_bits, randn

BF16, FP32 = torch.bfloat16, torch.float32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPS = torch.ops.normfuse


class StopAfterFolding(Exception):
    pass


def compiled(function, seen, stops=False):
    """`seen` gains, for each norm and each backward pass, whether it took an add in."""

    def look(graph):
        for operator in OPS.norm.default, OPS.norm_backward.default:
            nodes = graph.find_nodes(op="call_function", target=operator)
            seen.append([node.args[1] is not None for node in nodes])
        if stops:  # a CPU would spend seconds in its C++ compiler
            raise StopAfterFolding

    torch.compiler.reset()
    options = {"joint_custom_post_pass": look}
    return torch.compile(function, fullgraph=True, options=options)


@pytest.fixture(autouse=True)
def no_cache():
    with config.patch(force_disable_caches=True):
        yield


class Layers(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(64, dtype=dtype) for _ in range(3))
        self.mixes = torch.nn.ModuleList(
            torch.nn.Linear(64, 64, False, dtype=dtype) for _ in range(3)
        )

    def forward(self, x):
        for norm, mix in zip(self.norms[:2], self.mixes, strict=False):
            x = x + mix(norm(x))
        return self.mixes[2](self.norms[2](x))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_swapped_models_adds_fold_in_both_passes(autocast):
    dtype = FP32 if autocast else BF16
    model, seen = Layers(dtype).to(DEVICE), []
    normfuse.nn.swap_norms(model)
    step = compiled(model, seen)
    for rows in 5, 7:  # the second makes the graph dynamic
        x = randn(2, rows, 64, dtype=dtype, device=DEVICE).requires_grad_()
        with torch.autocast(DEVICE, BF16, enabled=autocast):
            found, wanted = step(x), model(x)
        assert seen[-2:] == [[False, True, True], [False, True, True]]
        assert_same_bits(found.detach(), wanted.detach())
        leaves, d_out = [x, *model.parameters()], torch.randn_like(wanted)
        gradients = (torch.autograd.grad(y, leaves, d_out) for y in (found, wanted))
        for ours, theirs in zip(*gradients, strict=True):
            assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


@pytest.mark.parametrize("shape", [(6, 64), (2, 3, 64)], ids=str)
def test_the_gemms_sum_the_gradient_of_a_norm_with_three_readers(shape):
    def block(x, w, *projections):
        y = normfuse.rms_norm(x, w)
        return [linear(y, each) for each in projections]

    shapes = shape, (64,), (64, 64), (16, 64), (32, 64)
    leaves = [randn(*each, dtype=FP32, device=DEVICE).requires_grad_() for each in shapes]
    incoming = [torch.randn_like(y) for y in block(*leaves)]
    found, (_, code) = run_and_get_code(
        lambda: torch.autograd.grad(compiled(block, [])(*leaves), leaves, incoming)
    )
    wanted = torch.autograd.grad(block(*leaves), leaves, incoming)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert code.count("launch_addmm.default(") == 2 and code.count("launch_backward.default(") == 1


def test_a_lazily_negated_input_keeps_its_sign():
    x = torch.complex(*randn(2, 3, 64, dtype=FP32, device=DEVICE)).conj().imag
    assert_same_bits(compiled(norm, [])(x), norm(x.resolve_neg()))


def norm(x):
    return normfuse.rms_norm(x)


def used_before(x, r, w):
    total = linear(x, w) + r
    return linear(total, w), norm(total)


def across_a_checkpoint(x, r, w):
    total = checkpoint(lambda x: linear(x, w) + r, x, use_reentrant=False)
    return checkpoint(lambda t: linear(norm(t), w), total, use_reentrant=False)


CASES = {
    "plain": (True, lambda x, r, w: norm(linear(x, w) + r)),
    "with itself": (True, lambda x, r, w: norm(r + r)),
    "within a checkpoint": (
        True,
        lambda x, r, w: checkpoint(lambda x: norm(linear(x, w) + r), x, use_reentrant=False),
    ),
    "across a checkpoint": (False, across_a_checkpoint),
    "alpha": (False, lambda x, r, w: norm(torch.add(x, r, alpha=2))),
    "broadcast": (False, lambda x, r, w: norm(x + r[0])),
    "a number": (False, lambda x, r, w: norm(x + 1)),
    "a multiplier": (False, lambda x, r, w: normfuse.rms_norm(x + r, multiplier=2.0)),
    "a scaled term": (False, lambda x, r, w: norm(0.3 * x + r)),
    "transposed": (False, lambda x, r, w: norm(x.transpose(0, 1) + r.transpose(0, 1))),
    "a result in fp32": (False, lambda x, r, w: norm(x + w.float()[:6].view(2, 3, 64))),
    "used before": (False, used_before),
}


@pytest.mark.parametrize("case", CASES)
def test_which_adds_fold(case):
    (folds, function), seen = CASES[case], []
    x, r = (each.clone().requires_grad_() for each in randn(2, 2, 3, 64, device=DEVICE))
    with pytest.raises(Exception, match="StopAfterFolding"):
        compiled(function, seen, stops=True)(x, r, randn(64, 64, device=DEVICE))
    assert seen[0] == [folds]
