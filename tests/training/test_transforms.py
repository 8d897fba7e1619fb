"""torch.func against the plain formulas, and the errors of what has no support."""

from importlib.util import find_spec

import pytest
import torch
from torch.func import functional_call, functionalize, grad, hessian, jacrev, jvp, vmap
from torch.nn.functional import silu

import normfuse
from oracle import assert_same_bits, randn

FP32 = torch.float32
BATCH, TOKENS, HEADS, WIDTH = 3, 2, 2, 16


def plain(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * w


def table(x):
    return torch.arange(4.0 * WIDTH, device=x.device).view(4, WIDTH).sin()


def positions(x):
    return torch.arange(1, 1 + TOKENS, device=x.device)


def rotated(n):
    cos, sin = table(n)[positions(n)].unsqueeze(1).chunk(2, -1)
    a, b = n.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def grouped(x, w):
    return plain(x.unflatten(-1, (2, -1)), 1).flatten(-2) * w


# Each is (ours, the formula), of two tensors of rows and a weight.
CALLS = {
    "norm": (lambda x, r, w: [normfuse.rms_norm(x, w, 0.1)], lambda x, r, w: [plain(x, w)]),
    "add": (
        lambda x, r, w: normfuse.add_rms_norm(x, r, w, 0.1, multiplier=0.5, prefetch=r),
        lambda x, r, w: [plain(0.5 * x + r, w), 0.5 * x + r],
    ),
    "dual": (
        lambda x, r, w: normfuse.dual_rms_norm(x, w, r, None, 0.1),
        lambda x, r, w: [plain(x, w), plain(r, 1)],
    ),
    "sandwich": (
        lambda x, r, w: normfuse.sandwich_rms_norm(x, r, w, w, 0.1),
        lambda x, r, w: [plain(plain(x, w) + r, w), plain(x, w) + r],
    ),
    "gate": (
        lambda x, r, w: [normfuse.gated_rms_norm(x, r, w, 0.1, group_size=WIDTH // 2)],
        lambda x, r, w: [grouped(x, w) * silu(r)],
    ),
    "rope": (
        lambda x, r, w: normfuse.qk_rms_norm_rope(x, r, w, w, table(x), positions(x), 0.1),
        lambda x, r, w: [rotated(plain(x, w)), rotated(plain(r, w))],
    ),
}


def loss(call):
    return lambda *tensors: sum(y.sin().sum() for y in call(*tensors))


def per_sample(call):
    return vmap(grad(loss(call), (0, 1, 2)), (0, 0, None))


TRANSFORMS = {
    "grad": lambda f, x, r, w: grad(loss(f), (0, 1, 2))(x[0], r[0], w[0]),
    "vmap": lambda f, x, r, w: vmap(f, (2, None, None))(x.movedim(0, 2), r[0], w[0]),
    "vmap of weights": lambda f, x, r, w: vmap(f, (None, 0, 0))(x[0], r, w),
    "per-sample": lambda f, x, r, w: per_sample(f)(x, r, w[0]),
    "an ensemble's": lambda f, x, r, w: vmap(grad(loss(f), 2))(x, r, w),
    "grad of vmap": lambda f, x, r, w: grad(loss(vmap(f, (0, 0, None))), (0, 2))(x, r, w[0]),
    "jacrev": lambda f, x, r, w: jacrev(lambda *t: f(*t)[0][0, 0, :3], (0, 2))(x[0], r[0], w[0]),
    "functionalize": lambda f, x, r, w: functionalize(f)(x[0], r[0], w[0]),
    "functionalized grad": lambda f, x, r, w: functionalize(grad(loss(f)))(x[0], r[0], w[0]),
}


def inputs(device, dtype=FP32):
    x, r = randn(2, BATCH, TOKENS, HEADS, WIDTH, dtype=dtype, device=device)
    return x, r, randn(BATCH, WIDTH, dtype=dtype, device=device)


@pytest.fixture
def device(use_backend):
    return use_backend("aot")


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CALLS)
def test_a_transform_gives_the_formulas_results(device, name, transform):
    tensors = inputs(device)
    found, wanted = (TRANSFORMS[transform](call, *tensors) for call in CALLS[name])
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_a_sample_has_the_same_bits_under_vmap(device, name):
    (x, r, w), ours = inputs(device, torch.bfloat16), CALLS[name][0]
    batched = vmap(ours, (0, 0, None))(x, r, w[0])
    for found, wanted in zip(batched, ours(x[1], r[1], w[0]), strict=True):
        assert_same_bits(found[1], wanted)


def test_vmap_within_vmap_and_under_autograd(device):
    x, r, w = inputs(device)
    found, wanted = (
        torch.autograd.grad(loss(vmap(vmap(call, (0, 0, None))))(x, r, w.requires_grad_()), w)
        for call in CALLS["add"]
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    found, wanted = (vmap(per_sample(call))(x, r, w.detach()) for call in CALLS["add"])
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_batched_incoming_gradients(device):
    x, _, w = inputs(device)
    leaves = x[0].clone().requires_grad_(), w[0].clone().requires_grad_()
    found, wanted = (
        torch.autograd.grad(call(leaves[0], None, leaves[1]), leaves, [x], is_grads_batched=True)
        for call in CALLS["norm"]
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_a_swapped_models_per_sample_gradients(compiler):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.RMSNorm(WIDTH), torch.nn.Linear(WIDTH, 1)
    model, x = torch.nn.Sequential(*layers).to(device), inputs(device)[0]
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    gradients = vmap(grad(lambda p, x: functional_call(model, p, x).square().sum()), (None, 0))
    wanted = gradients(parameters, x)
    assert normfuse.nn.swap_norms(model).swapped
    if compiler:
        gradients = torch.compile(gradients, fullgraph=True, backend=compiler)
    torch.testing.assert_close(gradients(parameters, x), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_second_and_forward_mode_derivatives_raise(device, name):
    (x, r, w), f = inputs(device), loss(CALLS[name][0])
    x, r, w = x[0], r[0], w[0]
    with pytest.raises(RuntimeError, match="normfuse has no second derivatives"):
        grad(lambda x: grad(f)(x, r, w).square().sum())(x)
    for derive in (
        lambda: jvp(lambda x: f(x, r, w), (x,), (x,)),
        lambda: hessian(f)(x, r, w),
        lambda: jvp(lambda x: vmap(f, (0, None, None))(x, r, w), (x[None],), (x[None],)),
    ):
        with pytest.raises(NotImplementedError, match="normfuse has no forward-mode derivatives"):
            derive()


@pytest.mark.parametrize("transform", [vmap, functionalize])
def test_a_call_that_writes_is_refused(transform):
    x = torch.randn(2, 3, 128)
    with pytest.raises(NotImplementedError, match=r"arguments don't support torch\.func"):
        transform(lambda x: normfuse.rms_norm(x, out=x))(x)
    with pytest.raises(NotImplementedError, match=r"FP8 outputs don't support torch\.func"):
        transform(normfuse.rms_norm_fp8)(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_is_refused(tmp_path, dynamo):
    if dynamo and not find_spec("onnxscript"):
        pytest.skip("needs onnxscript")
    model = torch.nn.Sequential(torch.nn.RMSNorm(8))
    normfuse.nn.swap_norms(model)
    with pytest.raises(RuntimeError, match=r"exported to ONNX.*restore_norms"):
        torch.onnx.export(model, (torch.randn(2, 8),), tmp_path / "model.onnx", dynamo=dynamo)
    assert not list(tmp_path.iterdir())
