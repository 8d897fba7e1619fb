"""Checks of a contender's output, so that one which computes nothing cannot win."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normfuse import Experts
from normfuse.cli.bench.peers import EPS

LAST = slice(-8, None)  # cheap at any size, and the rows that a short grid would miss
TOLERANCE = 0.02  # of a row's length: loose, as each peer rounds in its own places

Function = Callable[..., Any]


def outputs(returned: Any, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors that a call returned if it allocates, and else the buffers that it wrote."""
    values = returned if isinstance(returned, tuple) else (returned,)
    fresh = [t for t in values if isinstance(t, Tensor) and t.shape == buffers[0].shape]
    return fresh[: len(buffers)] if len(fresh) >= len(buffers) else buffers


def _last(tensor: Tensor) -> Tensor:
    return tensor[LAST].to(torch.float32, copy=True)


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight.float()


def _expect(
    found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float = TOLERANCE
) -> None:
    for got, want in zip(found, wanted, strict=True):
        error = ((_last(got) - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
        if not error <= tolerance:
            raise RuntimeError(f"its output is wrong, by {error:.2f} of a row's length")


def add(function: Function, x: Tensor, residual: Tensor, weight: Tensor) -> None:
    total = _last(x) + _last(residual)
    _expect(outputs(function(x, residual, weight), (x, residual)), (_normed(total, weight), total))


def norm(function: Function, x: Tensor, weight: Tensor, out: Tensor) -> None:
    wanted = _normed(_last(x), weight)
    _expect(outputs(function(x, weight, out), (out,)), (wanted,))


def qk(function: Function, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> None:
    wanted = _normed(_last(q), q_weight), _normed(_last(k), k_weight)
    function(q, k, q_weight, k_weight)
    _expect((q, k), wanted)


def sandwich(function: Function, *tensors: Tensor) -> None:
    x, residual, post_weight, weight = tensors
    total = _normed(_last(x), post_weight) + _last(residual)
    _expect(outputs(function(*tensors), (x, residual)), (_normed(total, weight), total))


def gate(activate: Function, function: Function, *tensors: Tensor) -> None:
    x, z, weight, out = tensors
    wanted = _normed(_last(x), weight) * activate(_last(z))
    _expect(outputs(function(*tensors), (out,)), (wanted,))


def gate_first(group: int, function: Function, *tensors: Tensor) -> None:
    x, z, weight, out = tensors
    groups = (_last(x) * functional.silu(_last(z))).unflatten(1, (-1, group))
    wanted = _normed(groups, weight.view(-1, group)).flatten(1)
    _expect(outputs(function(*tensors), (out,)), (wanted,))


def gate_backward(function: Function, *tensors: Tensor) -> None:
    """The gradients of x and the gate alone."""
    d_out, x, z, weight, d_x, d_gate = tensors
    with torch.enable_grad():
        inputs = _last(x).requires_grad_(), _last(z).requires_grad_()
        y = _normed(inputs[0], weight) * functional.silu(inputs[1])
        wanted = torch.autograd.grad(y, inputs, _last(d_out))
    _expect(outputs(function(*tensors), (d_x, d_gate)), wanted)


def rope(function: Function, *tensors: Tensor) -> None:
    q, k, q_weight, k_weight, table, positions, _ = tensors
    turns = torch.complex(*table[positions[LAST], None].chunk(2, -1))
    wanted = []
    for heads, weight in (q, q_weight), (k, k_weight):
        turned = torch.complex(*_normed(_last(heads), weight).chunk(2, -1)) * turns
        wanted.append(torch.cat([turned.real, turned.imag], -1))
    _expect((*outputs(function(*tensors), (q,)), k), wanted)


def _last_of_source(x: Any) -> Tensor:
    if not isinstance(x, Experts):
        return _last(x)
    routed = (x.rows[x.index[LAST]] * x.gates[LAST, :, None]).sum(1) * x.factor
    return routed if x.shared is None else routed + _last(x.shared)


def experts(function: Function, x: Experts, residual: Tensor, weight: Tensor, out: Tensor) -> None:
    total = _last_of_source(x) + _last(residual)
    function(x, residual, weight, out)
    _expect((out, residual), (_normed(total, weight), total))


def add_fp8(function: Function, *tensors: Tensor) -> None:
    """The 16-bit output alone."""
    _, _, y, x, residual, weight = tensors
    wanted = _normed(_last(x) + _last(residual), weight)
    function(*tensors)
    _expect((y,), (wanted,))


def add_static_fp8(function: Function, *tensors: Tensor) -> None:
    """With a scale of 1. Rounding to e4m3 alone costs about 3%."""
    x, residual, weight, values = tensors
    wanted = _normed(_last(x) + _last(residual), weight)
    function(x, residual, weight)
    _expect((values,), (wanted,), 0.05)


def mxfp8(function: Function, x: Tensor, weight: Tensor) -> None:
    """y, and what the values and their swizzled scales stand for."""
    wanted = _normed(_last(x), weight)
    y, values, swizzled = function(x, weight)
    tiles = swizzled.view(torch.uint8).view(-1, x.shape[1] // 128, 32, 4, 4).transpose(1, 3)
    scales = (tiles.reshape(-1, x.shape[1] // 32)[: len(x)].float() - 127).exp2()
    _expect((y,), (wanted,))
    _expect((values.float() * scales.repeat_interleave(32, 1),), (wanted,), 0.05)


def backward(function: Function, *tensors: Tensor) -> None:
    """The input's gradient alone."""
    d_out, d_residual_out, saved, weight, rstd, d_x = tensors
    dy, dr, u, scale = map(_last, (d_out, d_residual_out, saved, rstd[:, None]))
    dn, n = dy * weight.float(), u * scale
    wanted = (dn - n * (dn * n).mean(-1, keepdim=True)) * scale + dr
    _expect(outputs(function(*tensors), (d_x,)), (wanted,))


def all_reduced(ranks: Sequence[Sequence[Tensor]]) -> None:
    """After the call. Each rank has (x, residual, weight, out, residual_out)."""
    all_reduced_sources([(x, residual, None, *rest) for x, residual, *rest in ranks])


def all_reduced_sources(ranks: Sequence[Sequence[Any]]) -> None:
    """The same, with a post_weight or None after the residual, and an x that may be Experts."""
    reduced = torch.stack([_last_of_source(x) for x, *_ in ranks]).sum(0)
    for _, residual, post_weight, weight, out, residual_out in ranks:
        added = reduced if post_weight is None else _normed(reduced, post_weight)
        total = added + _last(residual)
        _expect((out, residual_out), (_normed(total, weight), total))
