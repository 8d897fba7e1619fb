"""Which modules `swap_norms` takes, what they then compute, and how they go back."""

# Tables, with one case to a line.
# ruff: noqa: E501

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.nn import Module, Parameter, Sequential
from torch.nn.functional import dropout, normalize, rms_norm, silu

from normfuse import nn
from oracle import assert_same_bits, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 256

pytestmark = pytest.mark.filterwarnings("error:A swapped")


def n(x, eps=1e-5):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Own(Module):
    """A user's class, with no telling name."""

    def __init__(self, formula, dtype=BF16):
        super().__init__()
        self.formula, self.gain = formula, Parameter(randn(WIDTH, dtype=dtype, device=DEVICE))

    def forward(self, hidden):
        return self.formula(hidden, self.gain)


class OwnOfTwo(Own):
    def forward(self, hidden, z=None):
        return self.formula(hidden, z, self.gain)


def llama(x, w):
    return w * n(x).to(x.dtype)


def by_groups(x):
    return n(x.unflatten(-1, (-1, 64))).flatten(-2)


def mamba(x, z, w):
    return w * by_groups(x if z is None else x * silu(z.float())).to(x.dtype)


def with_residual(x, residual, w):
    total = x.float() + residual
    return llama(total, w.float()).to(x.dtype), total.to(x.dtype)


NORMS = {
    "rounded before the weight": partial(Own, llama),
    "rounded once": partial(Own, lambda x, w: (n(x, 1e-12) * w).to(x.dtype)),
    "an offset": partial(Own, lambda x, w: (n(x, 0.5) * (1 + w.float())).type_as(x)),
    "a division": partial(
        Own, lambda x, w: (x / (x.float().square().sum(-1, True) / WIDTH).sqrt() * w).to(x.dtype)
    ),
    "torch's function": partial(Own, lambda x, w: rms_norm(x, (WIDTH,), w)),
    "groups": partial(Own, lambda x, w: (by_groups(x) * w).to(x.dtype)),
    "a gate first": partial(OwnOfTwo, mamba),
    "a gate after": partial(OwnOfTwo, lambda x, z, w: (llama(x, w) * silu(z.float())).to(x.dtype)),
    "a sigmoid": partial(OwnOfTwo, lambda x, z, w: (n(x) * w * z.float().sigmoid()).to(x.dtype)),
    "a residual": partial(OwnOfTwo, with_residual),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_users_own_norm_keeps_its_results_and_gradients(name):
    original = NORMS[name]()
    swapped = copy.deepcopy(original)
    assert nn.swap_norms(swapped).swapped == {"": type(original).__name__}
    inputs = randn(2 if isinstance(original, OwnOfTwo) else 1, 4, 16, WIDTH, device=DEVICE)
    inputs = [each.clone().requires_grad_() for each in inputs]
    results = [module(*inputs) for module in (swapped, original)]
    found, wanted = (torch.stack(y) if isinstance(y, tuple) else y for y in results)
    assert "norm" in (results[0] if found is results[0] else results[0][0]).grad_fn.name().lower()
    # The wrong order of rounding changes about a quarter of the elements.
    assert (found != wanted).float().mean() < 0.002
    d_out = torch.randn_like(found)
    pairs = (found, swapped), (wanted, original)
    gradients = (torch.autograd.grad(y, [*inputs, module.gain], d_out) for y, module in pairs)
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


def optional_residual(x, residual, w):
    return llama(x, w) if residual is None else (llama(x + residual, w), x + residual)


@pytest.mark.parametrize(
    ("module", "eps"),
    [
        *((NORMS[name], 1e-5) for name in ("a residual", "a gate first", "a gate after")),
        (partial(OwnOfTwo, optional_residual), 1e-5),
        (partial(Own, lambda x, w: (n(x, 1e-30) * w).to(x.dtype)), 1e-30),
    ],
)
def test_eps_is_found_where_it_barely_shows(module, eps):
    module = module()
    assert nn.swap_norms(module).swapped and module.eps == eps


def test_norms_that_differ_in_a_buffer_are_tried_apart():
    class Masked(Own):
        def forward(self, x):
            return llama(x, self.gain) if self.mask is None else llama(x, self.gain) * self.mask

    model = Sequential(Masked(None), Masked(None), Masked(None))
    for module, mask in zip(model, (None, torch.zeros(WIDTH), None), strict=True):
        module.register_buffer("mask", mask)
    assert list(nn.swap_norms(model).swapped) == ["0", "2"]


def test_a_compiled_norm_of_heads_has_the_eager_ones_options_and_dtype():
    module, x = Own(llama, FP32), randn(2, 3, 4, WIDTH, device=DEVICE)
    torchs = torch.nn.RMSNorm(WIDTH, device=DEVICE)
    nn.swap_norms(Sequential(module, torchs))
    for each in module, torchs:
        each.eps, each.weight_offset = 0.5, 1.0
        torch.testing.assert_close(torch.compile(each, backend="aot_eager")(x), each(x))


class Counting(Own):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return llama(x, self.gain)


class Noisy(Own):
    def forward(self, x):
        return llama(x, self.gain) if self.training else llama(x, self.gain) * 2


class Scaled(Own):
    def __init__(self, formula):
        super().__init__(formula)
        self.register_buffer("scale", torch.ones(WIDTH, dtype=BF16))

    def forward(self, x):
        return llama(x, self.gain) * self.scale


class Flagged(Own):
    def forward(self, x, *, dim=-1):
        return llama(x, self.gain)


def quietly(x, w):
    try:
        return llama(x, w).clamp(-1e4, 1e4)
    except Exception:
        return llama(x, w)


DOUBTFUL = {
    "eps outside the root": (Own, lambda x, w: w * x / (x.pow(2).mean(-1, True).sqrt() + 1e-6), "results differ"),
    "centred": (Own, lambda x, w: llama(x - x.mean(-1, keepdim=True), w), "it uses sub"),
    "a factor near 1": (Own, lambda x, w: llama(x, w) * 1.001, "results differ"),
    "a clamp far out": (Own, lambda x, w: llama(x, w).clamp(-1e4, 1e4), "it uses clamp"),
    "a clamp whose error it hides": (Own, quietly, "it uses clamp"),
    "an L2 norm": (Own, lambda x, w: llama(normalize(x, dim=-1), w), "it uses normalize"),
    "dropout": (Own, lambda x, w: dropout(llama(x, w), 1e-9), "it uses dropout"),
    "a branch on values": (Own, lambda x, w: llama(x, w) if x.sum().item() else x, "it uses item"),
    "a branch on the device": (Own, lambda x, w: x if x.is_cuda else llama(x, w), "it uses is_cuda"),
    "a stopped gradient": (Own, lambda x, w: llama(x, w.detach()), "it uses detach"),
    "a gradient cut off quietly": (Own, lambda x, w: llama(x, torch.no_grad()(w.clone)()), "it uses|gradients differ"),
    "channels first": (Own, lambda x, w: w * (x * (x.pow(2).mean(1, True) + 1e-5).rsqrt()), "input's shape"),
    "channels first if they can be": (Own, lambda x, w: w.view(-1, 1, 1) * x if x.ndim == 4 and x.shape[1] == WIDTH else llama(x, w), "channels come first"),
    "a factor that is 1 for now": (Own, lambda x, w: 1.0 * llama(x, w), "a factor of 1"),
    "a squeeze": (Own, lambda x, w: llama(x, w).squeeze(1), "input's shape"),
    "all in 16 bits": (Own, lambda x, w: x * (x.pow(2).mean(-1, True) + 1e-5).rsqrt() * w, "rounds 16-bit"),
    "another gate": (OwnOfTwo, lambda x, z, w: llama(x, w) * z, "results differ"),
    "something else with no gate": (OwnOfTwo, lambda x, z, w: x * 2 if z is None else mamba(x, z, w), "how it is called"),
    "a counter": (Counting, None, "changes its attributes"),
    "another in eval mode": (Noisy, None, "how it is called"),
    "a buffer": (Scaled, None, "a tensor of its own"),
    "an option": (Flagged, None, "its forward takes more"),
}  # fmt: skip


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_is_doubtful_is_left_as_it_was(name):
    kind, formula, reason = DOUBTFUL[name]
    module = type("SomeNorm", (kind,), {})(formula)
    before, random_state = (type(module), dict(vars(module))), torch.get_rng_state()
    report = nn.swap_norms(module)
    assert not report.swapped and any(each in report.left[""] for each in reason.split("|"))
    assert (type(module), vars(module)) == before and module.gain.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_call_that_was_not_probed_runs_the_norms_own_code_and_says_so():
    sloppy = Own(DOUBTFUL["all in 16 bits"][1], FP32)
    gated, x = OwnOfTwo(mamba), randn(4, WIDTH, device=DEVICE)
    flat = Own(lambda x, w: llama(x.view(x.shape[0], WIDTH), w).view(x.shape))
    calls = [
        (sloppy, [x], "rounds 16-bit values"),
        (gated, [x, x[0]], "its z has another shape or dtype"),
        (gated, [x.double(), x.double()], "do not take its dtypes"),
        (flat, [x[:, None]], "not seen to take an input of this shape"),
    ]
    wanted = [module(*inputs) for module, inputs, _ in calls]
    assert len(nn.swap_norms(Sequential(sloppy, gated, flat)).swapped) == 3
    for (module, inputs, reason), y in zip(calls, wanted, strict=True):
        with pytest.warns(RuntimeWarning, match=f"runs its own code, as .*{reason}"):
            assert torch.equal(module(*inputs), y)


def test_every_way_to_call_one():
    plain, gated = Own(llama), OwnOfTwo(mamba)
    x, z = randn(2, 4, WIDTH, device=DEVICE)
    wanted = gated(x.float(), z), gated(x)
    nn.swap_norms(Sequential(plain, gated))
    assert isinstance(plain, nn.RMSNorm) and isinstance(plain, Own) and plain.weight is plain.gain
    assert (plain.eps, plain.round_before_weight, plain.normalized_shape) == (1e-5, True, (WIDTH,))
    assert_same_bits(plain(hidden=x).detach(), plain(x=x).detach())
    y, total = plain(x, residual=z)
    assert torch.equal(total, x + z) and torch.equal(y, plain(total))
    torch.testing.assert_close((gated(z=z, hidden=x.float()), gated(x)), wanted)
    with pytest.raises(TypeError, match="Own takes no argument gate"):
        plain(x, gate=z)


def test_a_result_in_the_weights_dtype_keeps_it():
    t5 = Own(lambda x, w: w * n(x).to(w.dtype), FP16)
    x = randn(4, WIDTH, dtype=FP32, device=DEVICE)
    wanted = t5(x)
    assert nn.swap_norms(t5).swapped
    torch.testing.assert_close(t5(x), wanted, rtol=2e-3, atol=1e-4)


def offloaded(module):
    """As Accelerate has it: the weight is on no device but during a call."""
    real, module.gain = module.gain, Parameter(module.gain.to("meta"))

    def forward(*inputs):
        absent, module.gain = module.gain, real
        y = module._old_forward(*inputs)
        module.gain = absent
        return y

    module._old_forward, module.forward = module.forward, forward
    return module


def test_hooks_survive_and_it_all_goes_back():
    model = Sequential(Own(llama), offloaded(Own(llama)), torch.nn.RMSNorm(WIDTH).to(DEVICE, BF16))
    x, calls = randn(4, WIDTH, device=DEVICE).requires_grad_(), []
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    model[0].register_full_backward_hook(lambda *_: calls.append("backward"))
    handle = model[1].register_forward_hook(lambda _, __, y: calls.append(y.grad_fn.name()))
    wanted, before = model(x), [(type(each), set(vars(each))) for each in model]
    own_node, names = calls[1], list(model.state_dict())

    calls.clear()
    assert len(nn.swap_norms(model).swapped) == 3 and not calls
    model(x).sum().backward()
    assert calls == ["before", "NormBackward", "backward"] and list(model.state_dict()) == names

    calls.clear()
    assert nn.restore_norms(model) == ["0", "1", "2"] and nn.restore_norms(model) == []
    assert [(type(each), set(vars(each))) for each in model] == before
    assert torch.equal(model(x), wanted) and calls == ["before", own_node]
    handle.remove()
    assert not model[1]._forward_hooks


def test_a_replaced_forward_is_left():
    module = Own(llama)
    module.forward = lambda x: x
    assert nn.swap_norms(module).left == {"": "its forward has been replaced"}


def test_a_swapped_norm_can_be_copied_and_pickled():
    module, x = torch.nn.RMSNorm(WIDTH, 0.5), torch.randn(2, WIDTH)
    module.forward = module.forward  # as Accelerate leaves it
    nn.swap_norms(module)
    assert type(type(module)(8)) is torch.nn.RMSNorm
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded:
        assert type(twin) is type(module) and torch.equal(twin(x), module(x))
        assert nn.restore_norms(twin) and type(twin) is torch.nn.RMSNorm


@pytest.mark.parametrize(
    "context", [torch.inference_mode, partial(torch.device, "meta"), partial(torch.autocast, "cpu")]
)
def test_the_callers_modes_do_not_matter(context):
    module = Own(llama)
    with context():
        assert nn.swap_norms(module).swapped


def test_a_forward_that_is_compiled_already():
    class Compiled(Own):
        forward = torch.compile(lambda self, x: llama(x, self.gain))

    assert nn.swap_norms(Compiled(None)).swapped
