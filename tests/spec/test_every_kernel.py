"""Launch every local kernel in the table. comm/test_kernels.py does so for the collectives."""

from functools import partial

import pytest
import torch
import tune

from format_oracle import assert_format
from normfuse import (
    Fp8,
    Nvfp4,
    Quantized,
    add_rms_norm,
    dual_rms_norm,
    gated_rms_norm,
    rms_norm,
    rms_norm_backward,
)
from normfuse.ops.outputs import with_out
from normfuse.runtime import reference
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.request import Request, optional_stages, outputs_of
from normfuse.spec import flags, rules
from normfuse.spec.kernels import HALF_BACKWARD_TILES
from normfuse.spec.natives import NATIVE_KERNELS
from normfuse.spec.operands import HAS
from normfuse.spec.stages import FUSIONS
from normfuse.spec.variants import VARIANTS
from oracle import assert_norm, assert_quantized, assert_same_bits, norm, randn

ROWS = 3
QUANT = Fp8("row", keep_unquantized=True)
NVFP4 = Nvfp4(300.0, keep_unquantized=True)
# formats/test_persistent.py has the others.
LOCAL = [k for k in NATIVE_KERNELS if k.module == "few_rows" and not k.persistent]
FUSED = [variant for variant in VARIANTS if set(variant.stages) & set(FUSIONS)]
PLAIN = [variant for variant in VARIANTS if variant not in FUSED]


@pytest.fixture
def launched(request, use_backend):
    """(the device, a check of the kernels that ran). Only the simulator can tell which did."""
    device = use_backend("aot")

    def expect(name):
        if device.type == "cpu":
            assert name in [launch.name for launch in request.getfixturevalue("simulator").launches]

    return device, expect


def width_for(tile):
    """One that no narrower tile holds."""
    return (
        (16392 if tile.aligned else 2048 + 257) if tile.loops else tile.columns - (not tile.aligned)
    )


def checked(result, *inputs, **options):
    if isinstance(result, Quantized):
        is_fp8 = result.scales.dtype == torch.float32
        assert_format(result, result.unquantized, QUANT if is_fp8 else NVFP4)
        result = result.unquantized
    assert_norm(result, *inputs, **options)


@pytest.mark.parametrize(
    "variant", [v for v in PLAIN if v.kernel in ("forward", "dual")], ids=lambda v: v.name
)
def test_a_forward_variant_is_chosen_and_right(launched, variant):
    device, expect = launched
    width, dtype = width_for(variant.tile), DTYPES[variant.dtype]
    x, x2 = randn(2, ROWS, width, dtype=dtype, device=device)
    weight = randn(width, dtype=torch.float32 if variant.any_weight else dtype, device=device)
    quant = QUANT if "quantize" in variant.stages else None
    quant = NVFP4 if variant.any_format and not variant.is_general else quant
    # No native kernel takes a dual norm that rounds before the weight.
    rstd = torch.empty(ROWS, device=device)
    backend = BACKENDS[device]
    BACKENDS[device] = backend._replace(norm=lambda *a: backend.norm(*a, "kernel", rules.TRITON))
    if variant.kernel == "dual":
        y, y2 = dual_rms_norm(x, weight, x2, weight, quant=quant, round_before_weight=True)
        checked(y, x, None, weight, round_before_weight=True)
        checked(y2, x2, None, weight, round_before_weight=True)
    elif variant.residual:
        residual = randn(ROWS, width, dtype=DTYPES[variant.residual], device=device)
        y, total = add_rms_norm(x, residual, weight, quant=quant, rstd_out=rstd)
        checked(y, x, residual, weight, residual_out=total)
    else:
        checked(rms_norm(x, weight, quant=quant, rstd_out=rstd), x, None, weight)
    expect(variant.name)


@pytest.mark.parametrize(
    "variant", [v for v in PLAIN if v.kernel not in ("forward", "dual")], ids=lambda v: v.name
)
def test_a_backward_variant_is_chosen_and_right(launched, variant):
    device, expect = launched
    width, dtype = width_for(variant.tile), DTYPES[variant.dtype]
    if variant.tile.loops and variant.tile.aligned and variant.residual != "fp32":
        width = HALF_BACKWARD_TILES[-1].columns + 8
    saved = randn(ROWS, width, dtype=DTYPES[variant.residual or variant.dtype], device=device)
    d_out, weight = (
        randn(ROWS, width, dtype=dtype, device=device),
        randn(width, dtype=dtype, device=device),
    )
    found = rms_norm_backward(d_out, saved, weight, has_residual=True)
    leaves = [tensor.double().requires_grad_() for tensor in (saved, weight)]
    d_sum, d_weight = torch.autograd.grad(
        norm(leaves[0], None, leaves[1])[0], leaves, d_out.double()
    )
    for actual, exact in zip(found, (d_sum, d_sum, d_weight), strict=True):
        precision = max(torch.finfo(actual.dtype).eps, 1e-5)
        torch.testing.assert_close(actual.double(), exact, rtol=precision, atol=2e-5)
    expect(variant.name)


def assert_near_pytorchs(norms, originals):
    """The PyTorch path shares no code with the kernels, and tests/fusions holds it to fp64. A
    rounding that falls the other way, before a sum that cancels, is an ulp of a larger term."""
    for (_, ours), (x, theirs) in zip(norms, originals, strict=True):
        reference.norm(x, theirs)
        ulp = max(torch.finfo(x.dtype).eps, 1e-6)
        for name in ("out", "residual_out"):
            if (expected := getattr(theirs, name)) is not None:
                error = (getattr(ours, name).float() - expected).abs()
                assert error.max() <= 2 * ulp * expected.abs().max()
                assert error.mean() <= (1 if x.dtype == torch.float32 else 0.05) * ulp


def call_for(variant, device):
    """One with all the variant's stages."""
    torch.manual_seed(0)
    width, stages, dtype = width_for(variant.tile), variant.stages, DTYPES[variant.dtype]
    random = partial(randn, dtype=dtype, device=device)
    weight = partial(random, width, dtype=torch.float32 if variant.any_weight else dtype)
    x, r = random(ROWS, 1, width), Request(weight=weight())
    if "add" in stages:
        residual = random(ROWS, 1, width, dtype=DTYPES[variant.residual])
        r = r._replace(residual=residual, residual_out=residual)
    if "post_norm" in stages:
        r = r._replace(post_weight=weight(), residual_scale=random(1))
    if "gate" in stages:
        r = r._replace(gate=random(ROWS, 1, width))
    if "rotate" in stages:
        positions = torch.arange(ROWS, device=device)
        r = r._replace(cos_sin=random(ROWS, width // 32 * 16), positions=positions)
    r, _ = with_out(r, x, x.shape, QUANT if "quantize" in stages else None, None, r.residual_out)
    if "experts" in stages:
        index = torch.randint(-1, ROWS, (ROWS, 1, 2), dtype=torch.int32, device=device)
        x, r = x[:, 0], r._replace(expert_index=index, expert_gates=random(ROWS, 1, 2))
    if variant.kernel == "forward":
        return [(x, r)]
    second = r._replace(out=torch.empty_like(x), values=None, scales=None, flags=0)
    if r.values is not None:  # which one request cannot have with a rotation
        r = r._replace(cos_sin=None, positions=None)
    return [(x, r), (x, second)]


@pytest.mark.parametrize(
    "variant", [v for v in FUSED if v.kernel != "backward"], ids=lambda v: v.name
)
def test_a_fusions_variant_is_chosen_and_right(launched, variant):
    device, expect = launched
    norms = call_for(variant, device)
    tune.run(norms, tune.Choice(rules.TRITON))
    expect(variant.name)
    assert_near_pytorchs(norms, call_for(variant, device))
    if (r := norms[0][1]).values is not None:
        assert_quantized(Quantized(r.values, r.scales, r.out), r.out, QUANT)


@pytest.mark.parametrize(
    "variant", [v for v in FUSED if v.kernel == "backward"], ids=lambda v: v.name
)
def test_a_gates_backward_variant_is_chosen_and_right(launched, variant):
    device, expect = launched
    width, dtype = width_for(variant.tile), DTYPES[variant.dtype]
    x, gate, d_out, weights = randn(4, ROWS, width, dtype=dtype, device=device)
    inputs = [tensor.clone().requires_grad_() for tensor in (x, gate, weights[0])]
    found = torch.autograd.grad(gated_rms_norm(*inputs), inputs, d_out)
    x, gate, weight = leaves = [tensor.detach().double().requires_grad_() for tensor in inputs]
    y = norm(x, None, weight)[0] * gate * gate.sigmoid()
    for actual, exact in zip(found, torch.autograd.grad(y, leaves, d_out.double()), strict=True):
        precision = max(torch.finfo(actual.dtype).eps, 1e-5)
        torch.testing.assert_close(actual.double(), exact, rtol=precision, atol=2e-5)
    expect(variant.name)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(kernel, dtype) for kernel in LOCAL for dtype in kernel.dtypes],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_native_kernel_is_right_in_every_legal_form(launched, kernel, dtype):
    device, expect = launched
    recipe, served = kernel.recipe.name, set()
    random = partial(randn, dtype=DTYPES[dtype], device=device)
    forms = [choice for choice in tune.choices(recipe) if choice.kernel == kernel.name]
    if device.type == "cpu":  # the emulator has no PDL, and is slow
        forms = [choice for choice in forms if choice.release == kernel.releases[-1]]

    def example(width):
        torch.manual_seed(width)
        return tune.example(recipe, 13 if kernel.linear else ROWS, width, random)

    def run(width, choice):
        norms = example(width)
        if kernel.recipe.maybe & HAS.rstd:
            norms = [(x, r._replace(rstd=torch.zeros(len(x), device=device))) for x, r in norms]
        tune.run(norms, choice)
        return norms

    for width in (128, 256, 512) if kernel.linear else (128, 512, 3072, 5376, 24576):
        norms, originals = run(width, tune.Choice(rules.TRITON)), example(width)
        for (_, r), (x, first) in zip(norms, originals, strict=True):
            options = {"round_sum": bool(r.flags & flags.ROUND_SUM), "residual_out": r.residual_out}
            if optional_stages(r) & set(FUSIONS):
                assert_near_pytorchs([(x, r)], [(x, first)])
            elif r.values is None:
                assert_norm(r.out, x, first.residual, r.weight, **options)
            else:
                y = torch.empty_like(x)
                tune.run([(x, Request(first.residual, r.weight, y))], None)
                assert_norm(y, x, first.residual, r.weight, **options)
                scales = r.scales[:ROWS] if r.pad_scales else r.scales
                assert_format(Quantized(r.values, scales), y, tune.QUANT[recipe])
        for choice in forms:
            try:
                found = run(width, choice)
            except ValueError as error:
                assert "cannot serve this call" in str(error)
                continue
            served.add(choice.release)
            for (_, ours), (_, tritons) in zip(found, norms, strict=True):
                for pair in zip(outputs_of(ours), outputs_of(tritons), strict=True):
                    assert_same_bits(*pair)
    assert served == {choice.release for choice in forms}
    expect(kernel.symbol(dtype))
