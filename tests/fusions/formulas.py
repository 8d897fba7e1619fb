"""The fusions' formulas in fp64. They share no code with the package.

These formulas round part way, where fp32's noise can tip a tie, and their sums can cancel. So each
carries bounds through its steps. For nearly every 16-bit element, the two bounds are one number.
"""

from typing import NamedTuple

import torch

ULP = 2.0**-23  # of fp32, relative, at its largest
NORM_ULPS = 8  # as oracle.assert_accurate allows


class Bounds(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    def map(self, function):
        return Bounds(function(self.low), function(self.high))

    def rounded(self, dtype):
        return self.map(lambda bound: bound.to(dtype).double())

    def noisy(self, ulps):
        low, high = self
        return Bounds(low - low.abs() * ulps * ULP, high + high.abs() * ulps * ULP)

    def times(self, factor, ulps=1):
        a, b = self.low * factor, self.high * factor
        return Bounds(a.minimum(b), a.maximum(b)).noisy(ulps)

    def plus(self, other):
        return Bounds(self.low + other.low, self.high + other.high).noisy(1)


def exactly(tensor):
    return Bounds(tensor.double(), tensor.double())


def assert_within(actual, bounds, dtype):
    """NaN is needed where the bounds have it, and nowhere else."""
    assert (actual.dtype, actual.shape) == (dtype, bounds.low.shape)
    low, high = bounds.rounded(dtype)
    wrong = ~torch.where(low.isnan(), actual.isnan(), (low <= actual) & (actual <= high))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong: {actual[wrong][0]} at "
        f"{wrong.nonzero()[0].tolist()} is not from {low[wrong][0]} to {high[wrong][0]}"
    )


def unit(u, eps, group_size=None):
    groups = u.unflatten(-1, (-1, group_size or u.shape[-1]))
    return (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)


def factors(weight, width, offset):
    """One group's weight serves every group."""
    return 1.0 if weight is None else (weight.double() + offset).repeat(width // len(weight))


def activate(z, activation):
    return z.sigmoid() * {"silu": z, "sigmoid": 1}[activation]


def gated(
    x,
    gate=None,
    weight=None,
    eps=1e-6,
    *,
    activation="silu",
    gate_first=False,
    group_size=None,
    weight_offset=0.0,
    round_before_weight=False,
):
    """With no gate, this is the plain or the grouped norm."""
    u, ulps = x.double(), NORM_ULPS
    if gate is not None:
        activated = activate(gate.double(), activation)
        # The exponential's argument is rounded, which matters the more, the further a gate shuts.
        gate_ulps = 5 + (-gate.double()).clamp(min=0)
    if gate_first:
        u, ulps = u * activated, ulps + gate_ulps + gate_ulps.amax(-1, keepdim=True)
    y = exactly(unit(u, eps, group_size)).noisy(ulps)
    y = y.rounded(x.dtype) if round_before_weight else y
    # A product of two 16-bit numbers is exact in fp32, and often a tie.
    is_exact = round_before_weight and not weight_offset and x.element_size() == 2
    is_exact &= weight is None or weight.element_size() == 2
    y = y.times(factors(weight, x.shape[-1], weight_offset), 0 if is_exact else 1)
    if gate is not None and not gate_first:
        y = (y.rounded(x.dtype) if round_before_weight else y).times(activated, gate_ulps)
    return y.rounded(x.dtype)


def sandwich_sum(x, residual, post_weight, post_eps=1e-6, residual_scale=None, **options):
    first = gated(x, None, post_weight, post_eps, **options)
    total = first.map(lambda bound: (bound + residual.double()).float()).rounded(residual.dtype)
    if residual_scale is not None:
        scale = torch.as_tensor(residual_scale, dtype=torch.float32).item()
        total = total.times(scale, 0).rounded(torch.float32).rounded(residual.dtype)
    return total


def rotation(cos_sin, positions, width, axes=None, interleaved=False):
    """(cos, sin, partner), such that column j becomes n[j] * cos[j] + n[partner[j]] * sin[j]."""
    half, table, partner = cos_sin.shape[1] // 2, cos_sin.double().tolist(), list(range(width))
    tokens = positions.shape if axes is None else positions.shape[1:]
    places = dict(enumerate(positions.reshape(-1, tokens.numel()).tolist()))
    cos, sin = ([[value] * width for _ in range(tokens.numel())] for value in (1.0, 0.0))
    for i, axis in enumerate([0] * half if axes is None else axes.tolist()):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + half)
        partner[a], partner[b] = b, a
        for token, p in enumerate(places.get(axis, [-1] * tokens.numel())):
            c, s = table[p][i::half] if 0 <= p < len(table) else (torch.nan, torch.nan)
            cos[token][a], cos[token][b], sin[token][a], sin[token][b] = c, c, -s, s
    cos, sin = torch.tensor([cos, sin], dtype=torch.float64).view(2, *tokens, 1, width)
    return cos.to(cos_sin.device), sin.to(cos_sin.device), partner


def rope(x, weight, cos_sin, positions, eps=1e-6, *, axes=None, interleaved=False, **options):
    n = gated(x, None, weight, eps, **options)
    cos, sin, partner = rotation(cos_sin, positions, x.shape[-1], axes, interleaved)
    return n.times(cos).plus(n.map(lambda bound: bound[..., partner]).times(sin))


def experts(rows, index, gates, shared=None, factor=1.0):
    sums = []
    for choices, its_gates in zip(index.tolist(), gates.tolist(), strict=True):
        total = exactly(rows.new_zeros(rows.shape[1]))
        for row, gate in zip(choices, its_gates, strict=True):
            if 0 <= row < len(rows):
                total = total.plus(exactly(rows[row]).times(gate))
            elif row != -1:
                total = total.times(torch.nan)
        sums.append(total)
    total = Bounds(*map(torch.stack, zip(*sums, strict=True))).times(factor)
    return total if shared is None else total.plus(exactly(shared))
