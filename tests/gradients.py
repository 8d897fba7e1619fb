"""Gradients by autograd of the plain formula in fp64, and their comparison element by element."""

import torch

from oracle import norm

FP32_NOISE = 32 * 2.0**-24


def exact_gradients(x, residual, weight, eps, d_out, d_total=None, saved=None, **options):
    """For x, the residual and the weight: (the gradient, the size of its terms), or None.

    The backward pass has only the rounded sum, so the derivative is taken there if `saved` gives
    it. The mean square stays the forward pass's, unless `memory_efficient` has it recomputed.
    """
    multiplier, offset = options.get("multiplier", 1.0), options.get("weight_offset", 0.0)
    leaves = [
        t if t is None else t.detach().double().requires_grad_() for t in (x, residual, weight)
    ]
    u = multiplier * leaves[0] + (0 if residual is None else leaves[1])
    if saved is not None:
        if not options.get("memory_efficient") and not options.get("round_sum"):
            eps = eps + (u.square() - saved.double().square()).mean(-1, keepdim=True).detach()
        u = u + (saved.double() - u).detach()
    y, total = norm(u, None, leaves[2], eps, weight_offset=offset)
    dy, d_total = (torch.zeros_like(y) if d is None else d.double() for d in (d_out, d_total))
    torch.autograd.backward([y, total], [dy, d_total])

    with torch.no_grad():
        s = (u.square().mean(-1, keepdim=True) + eps).rsqrt()
        z, g = (u * s).abs(), (dy if weight is None else dy * (leaves[2] + offset)).abs()
        terms = s * (g + z * (g * z).mean(-1, keepdim=True)) + d_total.abs()
        sizes = abs(multiplier) * terms, terms, (dy.abs() * z).sum_to_size(x.shape[-1])
    return [t if t is None else (t.grad, size) for t, size in zip(leaves, sizes, strict=True)]


def assert_gradient(actual, exact, like):
    """Correctly rounded, but for the fp32 noise of terms that may cancel."""
    if exact is None:
        assert actual is None
        return
    value, size = exact
    assert (actual.dtype, actual.shape) == (like.dtype, like.shape)
    info = torch.finfo(actual.dtype)
    half_ulp = value.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps / 2
    wrong = ~((actual.double() - value).abs() <= half_ulp + FP32_NOISE * size)
    assert not wrong.any(), f"{wrong.sum()} are wrong: {actual[wrong][0]}, not {value[wrong][0]}"


def assert_gradients(actual, x, residual, weight, *arguments, **options):
    exact = exact_gradients(x, residual, weight, *arguments, **options)
    for each in zip(actual, exact, (x, residual, weight), strict=True):
        assert_gradient(*each)


def gradients_of(outputs, inputs, incoming):
    """torch.autograd.grad, with None allowed anywhere."""
    pairs = [(y, d) for y, d in zip(outputs, incoming, strict=True) if d is not None]
    wanted = [t is not None and t.requires_grad for t in inputs]
    leaves = [t for t, wants in zip(inputs, wanted, strict=True) if wants]
    ys, ds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, leaves, ds, allow_unused=True))
    return [next(found) if wants else None for wants in wanted]
