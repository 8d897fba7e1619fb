"""The fusions' gradients, against autograd of their formulas in fp64."""

import pytest
import torch

import normfuse
from fusions.formulas import activate, factors, rotation, unit
from fusions.samples import (
    BF16,
    CALLS,
    FP16,
    FP32,
    POSITIONS,
    assert_same_results,
    inputs,
    integers,
    label,
    spread,
    table,
)
from gradients import assert_gradient, gradients_of
from normfuse import (
    Experts,
    Fp8,
    add_rms_norm,
    gated_rms_norm,
    qk_rms_norm_rope,
    rms_norm,
    sandwich_rms_norm,
)
from oracle import randn


def leaves(device, dtype, *shapes):
    return [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


def in_fp64(tensors):
    return [
        t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in tensors
    ]


def freeze_all_but(tensors, *learning):
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index in learning)


def check_gate(x, gate, weight, eps=1e-6, d_out=None, **options):
    """One kernel makes these, so each is correctly rounded, but for the noise of its terms."""
    given = x, gate, weight
    if gate is None:
        y = rms_norm(x, weight, eps, **options)
    else:
        y = gated_rms_norm(*given, eps, **options)
    d_out = torch.randn_like(y) if d_out is None else d_out
    found = gradients_of([y], given, [d_out])

    x, z, w = exact = in_fp64(given)
    group, width = options.get("group_size", x.shape[-1]), x.shape[-1]
    opened = 1.0 if z is None else activate(z, options.get("activation", "silu"))
    before, after = (opened, 1.0) if options.get("gate_first") else (1.0, opened)
    before = before * options.get("multiplier", 1.0)
    n, factor = unit(x * before, eps, group), factors(w, width, options.get("weight_offset", 0.0))
    values = gradients_of([n * factor * after], exact, [d_out.double()])

    def mean(terms):
        return terms.unflatten(-1, (-1, group)).mean(-1).repeat_interleave(group, -1)

    with torch.no_grad():
        g = (d_out * after * factor).abs()
        d_u = (g + n.abs() * mean(g * n.abs())) / (mean((x * before) ** 2) + eps).sqrt()
        d_opened = d_u * x if options.get("gate_first") else d_out * n * factor
        d_weight = (d_out * after * n).abs().reshape(-1, width if w is None else len(w)).sum(0)
    # The activation's slope is at most 1.1, and its own noise may double the rest.
    sizes = d_u * before, 1.1 * d_opened, d_weight
    for actual, value, size, like in zip(found, values, sizes, given, strict=True):
        assert_gradient(actual, value if value is None else (value, 2 * size.abs()), like)


def gate_leaves(width, device, dtype=BF16, rows=3):
    return leaves(device, dtype, (rows, width), (rows, width), (width,))


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "activation"),
    [(BF16, 128, "silu"), (BF16, 128, "sigmoid"), (FP16, 128, "silu"), (FP32, 128, "silu"),
     (FP32, 128, "sigmoid"), (BF16, 111, "silu")],
    ids=label,
)  # fmt: skip
def test_the_gate(device, dtype, width, activation, gate_first):
    check_gate(*gate_leaves(width, device, dtype), activation=activation, gate_first=gate_first)


@pytest.mark.parametrize(("width", "gate_first"), [(1027, False), (1027, True), (8200, True)])
def test_a_gate_too_wide_for_one_tile(use_backend, width, gate_first):
    check_gate(*gate_leaves(width, use_backend("aot"), rows=1), gate_first=gate_first)


@pytest.mark.parametrize(
    ("width", "group", "weight_width"), [(384, 128, 384), (384, 128, 128), (21, 7, 21), (21, 7, 7)]
)
def test_groups(device, width, group, weight_width):
    x, gate, weight = leaves(device, BF16, (3, width), (3, width), (weight_width,))
    check_gate(x, gate, weight, group_size=group, gate_first=True)
    check_gate(x, None, weight, 0.3, group_size=group, multiplier=-0.5, weight_offset=1.0)


def test_groups_in_more_rows_than_one_tile_holds(device):
    x, gate, weight = leaves(device, BF16, (2, 9, 256), (2, 9, 256), (128,))
    check_gate(x, gate, weight, group_size=128)


def test_the_gate_with_an_fp32_weight_and_none(device):
    x, gate, _ = gate_leaves(128, device)
    for weight in (*leaves(device, FP32, (128,)), None):
        check_gate(x, gate, weight, 0.3, weight_offset=0.5, round_before_weight=True)


def test_the_gate_with_any_strides(device):
    given = leaves(device, BF16, (2, 2, 2, 16), (2, 2, 2, 16), (16,))
    given = [spread(tensor.detach()).requires_grad_() for tensor in given]
    check_gate(*given, d_out=randn(1, device=device).expand(2, 2, 2, 16), group_size=8)


@pytest.mark.parametrize("learning", range(3))
def test_the_gate_with_frozen_inputs(device, learning):
    given = gate_leaves(128, device)
    freeze_all_but(given, learning)
    check_gate(*given, gate_first=learning == 1)


def test_a_gate_far_from_zero_has_finite_gradients(device):
    x, _, weight = gate_leaves(128, device, rows=1)
    gate = torch.tensor([[-3e4, -200, 200, 3e4]], device=device).to(BF16).repeat(1, 32)
    check_gate(x, gate.requires_grad_(), weight)


@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_the_gates_gradient_is_one_kernel_and_the_weights_sum(simulator, use_backend, backend):
    given, simulator.executes = gate_leaves(256, use_backend(backend)), False
    for learning, launches in [((0, 1), 1), ((0, 1, 2), 2)]:
        freeze_all_but(given, *learning)
        y = gated_rms_norm(*given, group_size=128)
        simulator.launches.clear()
        with torch.profiler.profile() as profile:
            gradients_of([y], given, [y.detach()])
        assert len(simulator.launches) == launches
        assert not {"aten::mul", "aten::copy_"} & {event.name for event in profile.events()}


def check_chain(call, formula, given, used=(0, 1)):
    """These take several kernels, and round between them as unfused operators would."""
    outputs, exact = call(*given), in_fp64(given)
    incoming = [torch.randn_like(y) if i in used else None for i, y in enumerate(outputs)]
    found = gradients_of(outputs, given, incoming)
    values = gradients_of(
        formula(*exact), exact, [d if d is None else d.double() for d in incoming]
    )
    tolerance = max(2 * torch.finfo(given[0].dtype).eps, 2e-6)
    for actual, value, like in zip(found, values, given, strict=True):
        assert (actual is None) == (value is None)
        if value is not None:
            assert (actual.dtype, actual.shape) == (like.dtype, like.shape)
            # A scale's gradient is one sum of every element's term, which may cancel.
            size = value.abs().max() if value.numel() > 1 else 2 * given[0].numel() ** 0.5
            assert (actual - value).abs().max() <= tolerance * size


def check_sandwich(given, used=(0, 1), number=None, out=None):
    def call(x, residual, post_weight, weight, scale=number):
        options = {"post_eps": 0.1, "weight_offset": 1.0, "residual_scale": scale, "out": out}
        return sandwich_rms_norm(x, residual, post_weight, weight, 0.3, **options)

    def formula(x, residual, post_weight, weight, scale=number or 1.0):
        total = (unit(x, 0.1) * (post_weight + 1) + residual) * scale
        return unit(total, 0.3) * (1 if weight is None else weight + 1), total

    check_chain(call, formula, given, used)


def sandwich_leaves(device, dtype=FP32):
    scale = torch.tensor([0.7], dtype=dtype, device=device, requires_grad=True)
    return [*leaves(device, dtype, (2, 128), (2, 128), (128,), (128,)), scale]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("scale", ["none", "number", "tensor"])
def test_the_sandwich(device, dtype, scale):
    given = sandwich_leaves(device, dtype)[: 5 if scale == "tensor" else 4]
    check_sandwich(given, number=0.7 if scale == "number" else None)


def test_the_sandwich_with_an_fp32_residual_and_weights(device):
    check_sandwich([sandwich_leaves(device, BF16)[0], *sandwich_leaves(device)[1:]])


@pytest.mark.parametrize("used", range(2))
def test_the_sandwich_with_an_unused_output(device, used):
    check_sandwich(sandwich_leaves(device), [used])


def test_the_sandwich_that_stops_at_the_sum(device):
    check_sandwich([*sandwich_leaves(device)[:3], None], [1], out=False)


@pytest.mark.parametrize("learning", range(5))
def test_the_sandwich_with_frozen_inputs(use_backend, learning):
    given = sandwich_leaves(use_backend("aot"))
    freeze_all_but(given, learning)
    check_sandwich(given, [0])
    _, total = sandwich_rms_norm(*given[:4], residual_scale=given[4])
    assert total.requires_grad == (learning != 3)


def check_rope(given, used=(0, 1), rotary=128, multimodal=False, interleaved=False):
    device, width = given[0].device, given[0].shape[-1]
    axes = integers(3, rotary // 2, device=device) if multimodal else None
    positions = integers(POSITIONS, *[3] * multimodal, 2, device=device)
    cos_sin = table(rotary, FP32, device)
    cos, sin, partner = rotation(cos_sin, positions, width, axes, interleaved)

    def call(*tensors):
        options = {"axes": axes, "interleaved": interleaved, "weight_offset": 1.0}
        return qk_rms_norm_rope(*tensors, cos_sin, positions, 0.3, **options)

    def formula(q, k, q_weight, k_weight):
        norms = unit(q, 0.3) * factors(q_weight, width, 1), unit(k, 0.3) * (k_weight + 1)
        return [n * cos + n[..., partner] * sin for n in norms]

    check_chain(call, formula, given, used)


def rope_leaves(device, dtype=FP32):
    return leaves(device, dtype, (2, 3, 128), (2, 1, 128), (128,), (128,))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (FP32, {}), (FP32, {"rotary": 32, "interleaved": True}),
     (FP32, {"rotary": 64, "multimodal": True})],
    ids=label,
)  # fmt: skip
def test_the_rotation(device, dtype, options):
    check_rope(rope_leaves(device, dtype), **options)


def test_the_rotation_with_an_unused_output(device):
    q, k, _, k_weight = given = rope_leaves(device)
    check_rope(given, [1])
    check_rope([q, k, None, k_weight], [0])


@pytest.mark.parametrize("learning", range(4))
def test_the_rotation_with_frozen_inputs(use_backend, learning):
    device = use_backend("aot")
    given = rope_leaves(device)
    freeze_all_but(given, learning)
    check_rope(given, [learning % 2])
    results = qk_rms_norm_rope(*given, table(128, FP32, device), integers(1, 2, device=device))
    assert not results[1 - learning % 2].requires_grad


DIFFERENTIABLE = [name for name in CALLS if not name.startswith("experts")]


def every_gradient(name, tokens, width, device, **options):
    """The table of a rotation has none, and nor have integers."""
    by_token, others = inputs(name, tokens, width, device)
    learning = [tensor.requires_grad_() for tensor in (*by_token[:2], *others[:2])]
    results = CALLS[name](*by_token, *others)
    results = [results] if isinstance(results, torch.Tensor) else results
    results = [y for y in results if y is not None]
    return torch.autograd.grad(results, learning, results, allow_unused=True, **options)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_no_tokens_give_the_weights_a_gradient_of_zero(device, name):
    found = [d for d in every_gradient(name, 0, 128, device) if d is not None]
    assert found[0].numel() == 0 and found[-1].shape == (128,) and not found[-1].any()


@pytest.mark.parametrize("name", ["sandwich", "gate", "rope"])
def test_no_columns_have_empty_gradients(device, name):
    assert not any(d.numel() for d in every_gradient(name, 2, 0, device) if d is not None)


@pytest.mark.parametrize("name", ["sandwich", "gate", "gate, first", "rope"])
def test_both_kernel_paths_give_the_same_gradients(use_backend, name):
    found = []
    for backend in ("aot", "jit"):
        torch.manual_seed(0)
        found.append(every_gradient(name, 2, 128, use_backend(backend)))
    assert_same_results(*found)


@pytest.mark.parametrize("name", ["sandwich", "gate", "rope"])
def test_a_second_derivative_is_refused(name):
    first = every_gradient(name, 2, 128, "cpu", create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        first.sum().backward()


@pytest.mark.parametrize("name", ["sandwich", "gate", "rope"])
def test_a_derivative_by_the_incoming_gradient_is_refused(name):
    """torch's jvp differentiates the backward pass in that way, and takes no path for zero."""
    x, weight, table = torch.randn(2, 3, 16), torch.randn(16), torch.randn(2, 16)
    calls = {
        "sandwich": lambda t: normfuse.sandwich_rms_norm(t, x, weight, weight)[0],
        "gate": lambda t: normfuse.gated_rms_norm(t, x, weight),
        "rope": lambda t: normfuse.qk_rms_norm_rope(t, x, None, None, table, torch.arange(2))[0],
    }
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.jvp(calls[name], x, x)


def test_an_unused_weight_gives_the_sum_no_gradient():
    x, weight = torch.randn(2, 16), torch.randn(16, requires_grad=True)
    assert not normfuse.sandwich_rms_norm(x, x, x[0], weight, out=False)[1].requires_grad


def refused(what):
    return pytest.raises(RuntimeError, match=f"^{what} don't support automatic differentiation")


@pytest.mark.parametrize("learning", ["rows", "gates", "shared", "residual"])
def test_experts_refuse_gradients(learning):
    (shared, residual, index, gates), (rows, v, w) = inputs("experts", 2, 128, "cpu")
    {"rows": rows, "gates": gates, "shared": shared, "residual": residual}[
        learning
    ].requires_grad_()
    experts = Experts(rows, index, gates, shared)
    with refused("sums of experts"):
        add_rms_norm(experts, residual, w)
    with refused("sums of experts"):
        sandwich_rms_norm(experts, residual, v, w)
    with torch.no_grad():
        assert add_rms_norm(experts, residual, w)[0].isfinite().all()


def test_a_table_given_outputs_and_fp8_refuse_gradients():
    (q, k, positions), (v, w, cos_sin, _) = inputs("rope", 2, 128, "cpu")
    with refused("tables of cos_sin"):
        qk_rms_norm_rope(q, k, v, w, cos_sin.clone().requires_grad_(), positions[:, 0])
    w.requires_grad_()
    for call in (
        lambda: qk_rms_norm_rope(q, k, v, w, cos_sin, positions[:, 0], q_out=q),
        lambda: gated_rms_norm(q, q.clone(), w, out=q),
        lambda: sandwich_rms_norm(q, q.clone(), w, v, out=q),
    ):
        with refused("functions with out=... arguments"):
            call()
    with refused("FP8 outputs"):
        gated_rms_norm(q, q, w, quant=Fp8())


def test_autograd_hears_of_a_write_in_place(device):
    (q, k, positions), (v, w, cos_sin, _) = inputs("rope", 1, 128, device)
    for call in (
        lambda: qk_rms_norm_rope(q, k, v, w, cos_sin, positions[:, 0], k_out=k),
        lambda: gated_rms_norm(k, q[:, :2], w, out=k),
        lambda: sandwich_rms_norm(q[:, :2], k, v, w, residual_out=k),
    ):
        saves_k = (w.clone().requires_grad_() * k).sum()
        call()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saves_k.backward()
