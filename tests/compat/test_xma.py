"""The drop-in module for xma."""

from enum import Enum

import pytest
import torch

from gradients import assert_gradients, exact_gradients, gradients_of
from normfuse.compat import xma
from normfuse.compat.xma import KernelBackend
from oracle import assert_norm, assert_same_bits, randn

BF16_EPS = 2.0**-7
# With the members of xma's own.
Theirs = Enum(
    "KernelBackend",
    {name: name for name in ("cuda", "jax", "mps", "nki", "pallas", "rocm", "torch", "triton")},
)
TORCH_BACKENDS = KernelBackend.torch, Theirs.torch
FORMS = pytest.mark.parametrize(
    ("has_residual", "has_weight", "eps", "multiplier"),
    [
        (True, True, 0.1, None),
        (True, False, None, 0.5),
        (False, True, None, 0.5),  # the multiplier must reach a gradient with no residual too
        (False, False, 0.1, None),
    ],
)


def inputs(device, has_residual=True, has_weight=True, dtype=torch.bfloat16):
    x, residual, weight = (randn(*s, dtype=dtype, device=device) for s in [(3, 256)] * 2 + [(256,)])
    return x, residual if has_residual else None, weight if has_weight else None


def check_forward(y, xr, tensors, eps, multiplier):
    assert (xr is None) == (tensors[1] is None)
    with torch.no_grad():
        options = {"multiplier": multiplier or 1.0, "round_before_weight": True}
        assert_norm(y, *tensors, eps or BF16_EPS, xr, **options)


@FORMS
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_both_passes(device, has_residual, has_weight, eps, multiplier, memory_efficient):
    tensors = inputs(device, has_residual, has_weight)
    arguments = *tensors, eps, multiplier, memory_efficient
    check_forward(*xma.fused_residual_add_rmsnorm(*arguments), tensors, eps, multiplier)
    for tensor in tensors:
        if tensor is not None:
            tensor.requires_grad_()
    y, xr = xma.fused_residual_add_rmsnorm(*arguments)
    check_forward(y, xr, tensors, eps, multiplier)
    incoming = inputs(device, has_residual)[:2]
    found = gradients_of((y, xr), tensors, incoming)
    options = {"multiplier": multiplier or 1.0, "memory_efficient": memory_efficient}
    assert_gradients(found, *tensors, eps or BF16_EPS, *incoming, xr, **options)


@FORMS
@pytest.mark.parametrize("output_std", [False, True])
def test_the_passes_apart(device, has_residual, has_weight, eps, multiplier, output_std):
    x, _, weight = tensors = inputs(device, has_residual, has_weight)
    y, xr, s = xma.fused_residual_add_rmsnorm_forward(
        *tensors, eps, multiplier, output_std, KernelBackend.triton
    )
    check_forward(y, xr, tensors, eps, multiplier)
    if output_std:
        u = x.double() * (multiplier or 1) + (tensors[1] if has_residual else 0)
        exact = (u.square().mean(-1) + (eps or BF16_EPS)).rsqrt()
        torch.testing.assert_close(s, exact.float(), rtol=1e-6, atol=0)
    else:
        assert s is None
    dy, dxr, _ = inputs(device, has_residual)
    found = xma.fused_residual_add_rmsnorm_backward(
        xr if has_residual else x, weight, s, dy, dxr, has_residual, multiplier, eps
    )
    options = {"multiplier": multiplier or 1.0, "memory_efficient": not output_std}
    assert_gradients(found, *tensors, eps or BF16_EPS, dy, dxr, xr, **options)
    assert found[1] is None or found[1].data_ptr() != found[0].data_ptr()


@pytest.mark.parametrize(
    "backend", [None, *KernelBackend, *(Theirs[b.name] for b in KernelBackend)]
)
def test_only_the_torch_backend_launches_nothing(simulator, backend):
    x, is_torch = torch.full((1, 256), 2**-7, dtype=torch.bfloat16), backend in TORCH_BACKENDS
    y = xma.rmsnorm(x, None, None, kernel_backend=backend)
    # eps=None is fp32's epsilon to xma's torch backend, and bf16's to its kernels.
    assert y.unique().tolist() == [1.0 if is_torch else pytest.approx(129**-0.5, rel=2**-8)]
    assert len(simulator.launches) == (not is_torch)


@FORMS
@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_the_torch_backend_rounds_as_xmas_does(backend, has_residual, has_weight, eps, multiplier):
    x, residual, weight = inputs("cpu", has_residual, has_weight)
    multiplier = multiplier and 0.3  # one whose product needs rounding
    y, xr = xma.fused_residual_add_rmsnorm(
        x, residual, weight, eps, multiplier, kernel_backend=backend
    )
    assert (xr is None) == (residual is None)
    product = x * (multiplier or 1)
    assert_norm(y, product, residual, weight, eps or 2**-23, xr, round_sum=True)


def test_the_passes_apart_take_parameters(device):
    plain, (dy, dxr, _) = inputs(device), inputs(device)

    def both_passes(x, residual, weight):
        y, xr, s = xma.fused_residual_add_rmsnorm_forward(
            x, residual, weight, 0.1, None, True, Theirs.triton
        )
        assert not y.requires_grad
        check_forward(y, xr, plain, 0.1, None)
        return xma.fused_residual_add_rmsnorm_backward(xr, weight, s, dy, dxr, True, None, 0.1), xr

    found, xr = both_passes(*map(torch.nn.Parameter, plain))
    assert_gradients([each.detach() for each in found], *plain, 0.1, dy, dxr, xr)


def test_xmas_own_enum_compiles():
    x = randn(3, 64)
    compiled = torch.compile(xma.rmsnorm, fullgraph=True, backend="aot_eager")
    assert_norm(compiled(x, None, 0.1, kernel_backend=Theirs.cuda), x, None, None, 0.1)


def test_the_torch_backend_is_differentiable():
    tensors = [tensor.requires_grad_() for tensor in inputs("cpu", dtype=torch.float32)]
    outputs = xma.fused_residual_add_rmsnorm(*tensors, 0.1, 0.5, kernel_backend=KernelBackend.torch)
    incoming = inputs("cpu", dtype=torch.float32)[:2]
    exact = exact_gradients(*tensors, 0.1, *incoming, multiplier=0.5)
    for found, (value, _) in zip(gradients_of(outputs, tensors, incoming), exact, strict=True):
        torch.testing.assert_close(found, value.float())


def test_memory_efficient_saves_no_rsqrt():
    x, saved = randn(3, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = xma.rmsnorm(x, None, None, True)
    assert [tensor.shape for tensor in saved] == [x.shape]
    assert_same_bits(y, xma.rmsnorm(x, None))


def test_bad_input():
    x, residual, weight = inputs("cpu")
    with pytest.raises(TypeError, match="kernel_backend must be a KernelBackend"):
        xma.rmsnorm(x, weight, kernel_backend="triton")
    with pytest.raises(ValueError, match="weight has shape"):
        xma.rmsnorm(x, weight[:1], kernel_backend=KernelBackend.torch)
    with pytest.raises(ValueError, match="dxr must be None when there is no residual"):
        xma.fused_residual_add_rmsnorm_backward(x, weight, None, x, residual, False, None, None)
    with pytest.raises(TypeError, match="must be a KernelBackend or None, not Accelerator"):
        xma.rmsnorm(x, weight, kernel_backend=Enum("Accelerator", ["cuda"]).cuda)
    with pytest.raises(ValueError, match="kernel_backend is pallas, but must be one of"):
        xma.rmsnorm(x, weight, kernel_backend=Theirs.pallas)
