"""The fusions in fp64. They round on the way, so each step carries the range of its right values.

Operands have their names in spec/operands.py. Gradients pass through a rounding unchanged.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse.cli.check.exact import EPS, FP32_NOISE, Exact, rounded, wide

FP32_STEP = 2.0**-23


def _round(e: Exact, dtype: torch.dtype) -> Exact:
    value = e.value.detach()
    low, high = (rounded(value + sign * e.slack, dtype) for sign in (-1, 1))
    return Exact((low + high) / 2 + (e.value - value), (high - low) / 2)


def _size(e: Exact) -> Tensor:
    return e.value.detach().abs()


def _times(a: Exact, b: Exact) -> Exact:
    slack = _size(a) * b.slack + (_size(b) + b.slack) * a.slack
    return Exact(a.value * b.value, slack + _size(a) * _size(b) * FP32_STEP)


def _plus(a: Exact, b: Exact) -> Exact:
    return Exact(a.value + b.value, (_size(a) + _size(b)) * FP32_STEP + a.slack + b.slack)


def _given(value: Tensor | float) -> Exact:
    return Exact(wide(torch.as_tensor(value)))


def _normed(u: Exact, weight: Tensor | None, eps: float, dtype: torch.dtype, o: Any) -> Exact:
    width = u.value.shape[-1]
    group = o.get("group_size") or width

    def group_mean(terms: Tensor) -> Tensor:
        return torch.repeat_interleave(terms.unflatten(-1, (-1, group)).mean(-1), group, -1)

    squares = group_mean(u.value.square()) + eps
    doubt = group_mean((_size(u) + u.slack) * u.slack) / squares.detach()
    rstd = squares.rsqrt()
    n = _times(u, Exact(rstd, rstd.detach() * (FP32_NOISE + doubt)))
    n = _round(n, dtype) if o.get("round_before_weight") else n
    if weight is None:
        return n
    factor = wide(weight).repeat(width // len(weight)) + o.get("weight_offset", 0.0)
    return _times(n, Exact(factor))


def _sum_of_experts(rows: Tensor, o: Any) -> Exact:
    index = o["expert_index"].cpu()
    terms = (wide(rows)[index] * wide(o["expert_gates"])[..., None]).where(index[..., None] >= 0, 0)
    total = Exact(terms.sum(1), terms.abs().sum(1) * index.shape[1] * FP32_STEP)
    total = _times(total, _given(o.get("expert_factor", 1.0)))
    return _plus(total, _given(o.get("expert_shared", 0.0)))


def _activation(o: Any) -> Exact:
    z = wide(o["gate"])
    value = z.sigmoid() * (1 if o.get("sigmoid") else z)
    return Exact(value, FP32_NOISE * value.detach().abs())


def _rotated(n: Exact, o: Any) -> Exact:
    """Each column is itself times a cosine, plus its partner times a sine."""
    table, positions = wide(o["cos_sin"]), o["positions"].cpu()
    width, pairs = n.value.shape[-1], torch.arange(table.shape[1] // 2)
    at = positions[o["axes"].cpu()].T if "axes" in o else positions[:, None]
    a, b = (2 * pairs, 2 * pairs + 1) if o.get("interleaved") else (pairs, pairs + len(pairs))
    partner = torch.arange(width)
    partner[a], partner[b] = b, a
    cos, sin = table.new_ones(len(at), 1, width), table.new_zeros(len(at), 1, width)
    cos[:, 0, a] = cos[:, 0, b] = table[at, pairs]
    sin[:, 0, b] = table[at, pairs + len(pairs)] * (-1 if o.get("rotate_back") else 1)
    sin[:, 0, a] = -sin[:, 0, b]
    partners = Exact(*(torch.as_tensor(part)[..., partner] for part in n))
    return _plus(_times(n, Exact(cos)), _times(partners, Exact(sin)))


def fusion(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    o: dict[str, Any],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> tuple[Exact, Exact]:
    """(y, the sum), which have these dtypes."""
    dtype, sum_dtype = dtypes
    if weight is None and "cos_sin" in o:
        return _rotated(Exact(wide(x), torch.zeros(x.shape)), o), _given(x)
    u = _round(_sum_of_experts(x, o), dtype) if "expert_index" in o else _given(x)
    if "post_weight" in o:
        u = _round(_normed(u, o["post_weight"], o.get("post_eps", EPS), dtype, o), dtype)
    if residual is not None:
        u = _round(Exact(u.value + wide(residual), u.slack), torch.float32)
    if "residual_scale" in o or "residual_multiplier" in o:
        factor = _given(o.get("residual_scale", 1.0)).value * o.get("residual_multiplier", 1.0)
        u = _times(_round(u, sum_dtype), Exact(factor))
    total = u
    is_implied = "post_weight" in o and not o.get("unrounded_sum")
    if is_implied or (residual is not None and o.get("round_sum")):
        u = _round(u, sum_dtype)
    gates_after = "gate" in o and not o.get("gate_first")
    if "gate" in o and not gates_after:
        u = _times(u, _activation(o))
    y = _normed(u, weight, EPS, dtype, o)
    if gates_after:
        y = _times(_round(y, dtype) if o.get("round_before_weight") else y, _activation(o))
    return _rotated(_round(y, dtype), o) if "cos_sin" in o else y, total
