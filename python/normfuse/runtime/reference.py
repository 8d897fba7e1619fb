"""The arithmetic in plain PyTorch. It serves every device that the kernels do not."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from normfuse.runtime.quantize import stage_quantize
from normfuse.runtime.request import Backward, Request, job_flags, shape_of
from normfuse.spec import constants, flags


def tree_sum(terms: Tensor) -> Tensor:
    """Sum each row by adding neighbours, as the kernels do. torch.sum's order follows the shape."""
    while terms.shape[-1] > 1:
        if terms.shape[-1] % 2:
            terms = pad(terms, (0, 1))
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms


def _inverse_rms(u: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(tree_sum(u * u) / u.shape[-1] + eps)


def _weighted(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return values if weight is None else values * (weight.float() + offset)


def _logistic(z: Tensor) -> Tensor:
    """On a CPU, torch.sigmoid's bits follow an element's place in the tensor."""
    return 1 / (1 + torch.exp(-z))


def _activation(r: Request | Backward) -> Tensor:
    z = r.gate.float()
    return _logistic(z) if r.sigmoid else z * _logistic(z)


def _look_up(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """In fp32, and NaN for a row that the table has not got."""
    exists = (rows >= 0) & (rows < len(table))
    table = table if len(table) else table.new_zeros(1, table.shape[1])
    return table[rows.where(exists, 0), columns].float().where(exists, torch.nan)


def stage_experts(x: Tensor, r: Request) -> Tensor:
    if r.expert_index is None:
        return x
    total = x.new_zeros(shape_of(x, r), dtype=torch.float32)
    columns = torch.arange(x.shape[1], device=x.device)
    for j in range(r.expert_index.shape[-1]):
        index, gate = r.expert_index[..., j, None], r.expert_gates[..., j, None]
        total += (_look_up(x, index, columns) * gate).where(index != constants.NO_EXPERT, 0)
    total *= r.expert_factor
    return stage_round(total if r.expert_shared is None else total + r.expert_shared, x.dtype)


def stage_post_norm(x: Tensor, r: Request) -> Tensor:
    if r.post_weight is None:
        return x
    options = r.flags & flags.ROUND_BEFORE_WEIGHT
    first = Request(None, r.post_weight, eps=r.post_eps, weight_offset=r.weight_offset)
    return result(x, first._replace(flags=options))


def stage_scale(u: Tensor, r: Request, dtype: torch.dtype) -> Tensor:
    if r.residual_scale is None and r.residual_multiplier == 1:
        return u
    scale = 1.0 if r.residual_scale is None else r.residual_scale.float().reshape(())
    scaled: Tensor = u.to(dtype).float() * (scale * r.residual_multiplier)
    return scaled


def stage_add(x: Tensor, r: Request) -> Tensor:
    u: Tensor = x.float() * r.multiplier
    if r.residual is not None:
        u = u + r.residual
    dtype = x.dtype if r.residual is None else r.residual.dtype
    u = stage_scale(u, r, dtype)
    rounded = u.to(dtype)
    if r.residual_out is not None:
        r.residual_out.copy_(rounded)
    return rounded.float() if job_flags(r) & flags.ROUND_SUM else u


def stage_group(rows: Tensor, r: Request | Backward) -> Tensor:
    """[..., groups, a group's columns]"""
    return rows.unflatten(-1, (-1, r.group_size)) if r.group_size else rows.unsqueeze(-2)


def stage_norm(u: Tensor, r: Request) -> Tensor:
    rstd = _inverse_rms(u, r.eps)
    if r.rstd is not None:
        r.rstd.copy_(rstd[..., 0, 0])
    return u * rstd


def stage_weight(n: Tensor, r: Request, dtype: torch.dtype) -> Tensor:
    if r.flags & flags.ROUND_BEFORE_WEIGHT:
        n = n.to(dtype).float()
    return _weighted(n, None if r.weight is None else stage_group(r.weight, r), r.weight_offset)


def stage_gate(y: Tensor, r: Request, dtype: torch.dtype) -> Tensor:
    if r.gate is None or r.gate_first:
        return y
    return (y.to(dtype).float() if r.flags & flags.ROUND_BEFORE_WEIGHT else y) * _activation(r)


def stage_round(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y.to(dtype)


def stage_rotate(n: Tensor, r: Request) -> Tensor:
    if r.cos_sin is None:
        return n
    count = r.cos_sin.shape[1] // 2
    pairs, positions = torch.arange(count, device=n.device), r.positions[..., None]
    if r.axes is not None:
        exists = (r.axes >= 0) & (r.axes < constants.POSITION_AXES)
        positions = r.positions.movedim(0, -1)[..., r.axes.where(exists, 0)].where(exists, -1)
    cos = _look_up(r.cos_sin, positions, pairs).unsqueeze(-2)
    sin = _look_up(r.cos_sin, positions, pairs + count).unsqueeze(-2) * (-1 if r.rotate_back else 1)
    left, right = (2 * pairs, 2 * pairs + 1) if r.interleaved else (pairs, pairs + count)
    a, b, y = n[..., left].float(), n[..., right].float(), n.clone()
    y[..., left] = stage_round(a * cos - b * sin, n.dtype)
    y[..., right] = stage_round(b * cos + a * sin, n.dtype)
    return y


def result(x: Tensor, r: Request) -> Tensor:
    """The stages from the source to the rounding."""
    u = stage_add(stage_post_norm(x, r), r)
    if r.gate_first:
        u = u * _activation(r)
    y = stage_weight(stage_norm(stage_group(u, r), r), r, x.dtype).flatten(-2)
    return stage_round(stage_gate(y, r, x.dtype), x.dtype)


def norm(x: Tensor, r: Request) -> None:
    if not all(shape_of(x, r)):
        return
    x = stage_experts(x, r)
    y = stage_rotate(x if r.flags & flags.PASS_THROUGH else result(x, r), r)
    if r.values is not None:
        stage_quantize(y, r)
    if r.out is not None:
        r.out.copy_(y)


def _slope(b: Backward) -> Tensor:
    """The activation's derivative. 1 - sigmoid(z) would cancel where the gate is open."""
    z = b.gate.float()
    return _activation(b) * _logistic(-z) + (0 if b.sigmoid else _logistic(z))


def _as_normalized(b: Backward) -> tuple[Tensor, Tensor, Tensor]:
    """By group: the gradient that reaches the weighted norm, each rsqrt, and the bare norm."""
    x, d_out = b.saved.float() * b.saved_scale, b.d_out.float()
    gates_after = b.gate is not None and not b.gate_first
    u = stage_group(x * _activation(b) if b.gate_first else x, b)
    dy = stage_group(d_out * _activation(b) if gates_after else d_out, b)
    rstd = _inverse_rms(u, b.eps) if b.rstd is None else b.rstd[..., None, None]
    return dy, rstd, u * rstd


def weight_gradients(b: Backward) -> Tensor:
    """One for each index of the first dimension."""
    dy, _, z = _as_normalized(b)
    terms = (dy * z).reshape(len(z), z.shape[1:].numel() // b.weight.numel(), b.weight.numel())
    return terms.sum(1).to(b.weight.dtype)


def backward(b: Backward) -> None:
    dy, rstd, z = _as_normalized(b)
    weight = None if b.weight is None else stage_group(b.weight, b)
    if b.d_weight is not None and weight is not None:
        b.d_weight.copy_((dy * z).sum_to_size(weight.shape).flatten())
    if b.d_x is None and b.d_residual is None and b.d_gate is None:
        return
    g = _weighted(dy, weight, b.weight_offset)
    du = (rstd * (g - z * (g * z).mean(-1, keepdim=True))).flatten(-2)
    if b.d_residual_out is not None:
        du = du + b.d_residual_out
    if b.d_gate is not None:
        y = _weighted(z, weight, b.weight_offset).flatten(-2)
        x = b.saved.float() * b.saved_scale
        b.d_gate.copy_((du * x if b.gate_first else b.d_out * y) * _slope(b))
    if b.d_x is not None:
        b.d_x.copy_((du * _activation(b) if b.gate_first else du) * b.multiplier)
    if b.d_residual is not None:
        b.d_residual.copy_(du)
