"""The suites of the norms that models fuse with a neighbour: sandwich, gate, rotation, experts."""

from collections.abc import Callable, Iterator
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import normfuse
from normfuse import Experts
from normfuse.cli.bench import local, verify
from normfuse.cli.bench.peers import EPS
from normfuse.cli.bench.timing import OURS, UNFUSED, Case, Context
from normfuse.runtime.eager import run_backward
from normfuse.runtime.request import Backward

TOKENS = 1, 16, 64, 8000
HEADS, KEY_HEADS, GROUP, TOP_K = 32, 8, 512, 8
LEAST_POSITIONS = 4096
TURNS = 3  # for few rows, where a drift of the clocks would decide the order

Contenders = list[tuple[str, Callable[..., Any]]]


def _case(context: Context, *arguments: Any) -> Case:
    case = partial(local.make_case, checks_all=True)(context, *arguments)
    turns = TURNS if context.on_gpu and case.group == local.FEW else 1
    return case._replace(contenders=case.contenders * turns)


def _our_sandwich(
    x: Tensor, residual: Tensor, post_weight: Tensor, weight: Tensor, prefetch: Tensor | None = None
) -> None:
    normfuse.sandwich_rms_norm(
        x, residual, post_weight, weight, EPS, out=x, residual_out=residual, prefetch=prefetch
    )


def _two_norms(x: Tensor, residual: Tensor, post_weight: Tensor, weight: Tensor) -> None:
    normfuse.rms_norm(x, post_weight, EPS, out=x)
    normfuse.add_rms_norm(x, residual, weight, EPS, round_sum=True, out=x, residual_out=residual)


def sandwich_contenders(context: Context, width: int) -> Contenders:
    """Each takes (x, residual, post_weight, weight), and works in place or returns both results."""
    return [(OURS, _our_sandwich), *context.peers.sandwich(), (UNFUSED, _two_norms)]


def sandwich(context: Context) -> Iterator[Case]:
    def case(rows: int, width: int) -> Case:
        weights = context.random(2, width)

        def buffers() -> tuple[Tensor, ...]:
            return *context.random(2, rows, width), *weights

        contenders = sandwich_contenders(context, width)
        return _case(context, (rows, width), 8, buffers, contenders, verify.sandwich)

    return (case(*shape) for shape in context.shapes({4096: TOKENS}))


def gate(context: Context, activation: Any) -> Iterator[Case]:
    """After the norm of each of 32 heads. The width is a head's."""
    activate = torch.sigmoid if activation == "sigmoid" else functional.silu

    def ours(x: Tensor, z: Tensor, weight: Tensor, out: Tensor) -> None:
        normfuse.gated_rms_norm(x, z, weight, EPS, activation=activation, out=out)

    def unfused(x: Tensor, z: Tensor, weight: Tensor, out: Tensor) -> None:
        normfuse.rms_norm(x, weight, EPS, out=out).mul_(activate(z))

    def case(rows: int, width: int) -> Case:
        weight = context.random(width)

        def buffers() -> tuple[Tensor, ...]:
            x, z, out = context.random(3, rows, HEADS, width)
            return x, z, weight, out

        peers = context.peers.gate(activation, HEADS, width)
        contenders = [(OURS, ours), *peers, (UNFUSED, unfused)]
        check = partial(verify.gate, activate)
        return _case(context, (rows, width), 6 * HEADS, buffers, contenders, check)

    return (case(*shape) for shape in context.shapes({128: TOKENS}))


def gate_first(context: Context) -> Iterator[Case]:
    """Mamba2's: SiLU, and then a norm of each 512 columns with their own weights."""

    def case(rows: int, width: int) -> Case:
        weight, group = context.random(width), gcd(width, GROUP)

        def buffers() -> tuple[Tensor, ...]:
            x, z, out = context.random(3, rows, width)
            return x, z, weight, out

        def ours(x: Tensor, z: Tensor, w: Tensor, out: Tensor) -> None:
            normfuse.gated_rms_norm(x, z, w, EPS, gate_first=True, group_size=group, out=out)

        def unfused(x: Tensor, z: Tensor, w: Tensor, out: Tensor) -> None:
            normfuse.rms_norm(x * functional.silu(z), w, EPS, group_size=group, out=out)

        contenders = [(OURS, ours), *context.peers.gate_first(group), (UNFUSED, unfused)]
        check = partial(verify.gate_first, group)
        return _case(context, (rows, width), 6, buffers, contenders, check)

    return (case(*shape) for shape in context.shapes({4096: TOKENS}))


def _torch_gate(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    u = x.float()
    n = u * torch.rsqrt(u.square().mean(-1, keepdim=True) + EPS)
    return (n * weight * functional.silu(z.float())).to(x.dtype)


def _torch_gate_gradients(d_out: Tensor, x: Tensor, z: Tensor, weight: Tensor, *_: Tensor) -> Any:
    """The compiler drops the forward pass's output, and so computes what our kernel does."""
    return torch.func.vjp(_torch_gate, x, z, weight)[1](d_out)


def gate_backward(context: Context) -> Iterator[Case]:
    """Of the SiLU gate, with the gradients of x, the gate and the weight."""

    def case(rows: int, width: int) -> Case:
        weight, d_weight = context.random(2, width)

        def buffers() -> tuple[Tensor, ...]:
            d_out, x, z, d_x, d_gate = context.random(5, rows, HEADS, width)
            return d_out, x, z, weight, d_x, d_gate

        def ours(dy: Tensor, x: Tensor, z: Tensor, w: Tensor, d_x: Tensor, d_gate: Tensor) -> None:
            written = {"d_x": d_x, "d_gate": d_gate, "d_weight": d_weight}
            run_backward(Backward(dy, None, x, w, gate=z, eps=EPS, pdl=True, **written))

        _, *compiled = local.torch_contenders(context, _torch_gate_gradients)
        contenders = [(OURS, ours), *compiled]
        return _case(context, (rows, width), 10 * HEADS, buffers, contenders, verify.gate_backward)

    return (case(*shape) for shape in context.shapes({128: TOKENS[-1:]}))


def rope(context: Context) -> Iterator[Case]:
    """In place, on the 32 query and 8 key heads of a packed projection. The width is a head's.

    The copy moves the bytes of q and k, and of each token's row of the fp32 table.
    """

    def ours(q: Tensor, k: Tensor, *tensors: Tensor) -> None:
        q_weight, k_weight, table, positions, _ = tensors
        normfuse.qk_rms_norm_rope(q, k, q_weight, k_weight, table, positions, EPS, q_out=q, k_out=k)

    def unfused(q: Tensor, k: Tensor, *tensors: Tensor) -> None:
        q_weight, k_weight, table, positions, _ = tensors
        normfuse.dual_rms_norm(q, q_weight, k, k_weight, EPS, out1=q, out2=k)
        cos, sin = table[positions, None].chunk(2, -1)
        for heads in (q, k):
            a, b = heads.chunk(2, -1)
            heads.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))

    def case(rows: int, width: int) -> Case:
        weights, length = context.random(2, width), max(rows, LEAST_POSITIONS)
        angles = context.random(length, width // 2).float()
        table = torch.cat([angles.cos(), angles.sin()], 1)
        positions = torch.randperm(length, device=context.device)[:rows]

        def buffers() -> tuple[Tensor, ...]:
            heads = [HEADS, KEY_HEADS, KEY_HEADS]
            q, k, _ = context.random(rows, sum(heads), width).split(heads, 1)
            return q, k, *weights, table, positions, q.new_empty(q.shape)

        contenders = [(OURS, ours), *context.peers.rope(width), (UNFUSED, unfused)]
        moved = 4 * (HEADS + KEY_HEADS) + 4
        return _case(context, (rows, width), moved, buffers, contenders, verify.rope)

    return (case(*shape) for shape in context.shapes({128: TOKENS}))


def draw_experts(context: Context, rows: int, width: int) -> Experts:
    """Eight for each token, in a random order, with fp32 gates and a shared expert."""
    order = torch.randperm(rows * TOP_K, device=context.device).int().view(rows, TOP_K)
    gates = context.random(rows, TOP_K).float().softmax(1)
    return Experts(context.random(rows * TOP_K, width), order, gates, context.random(rows, width))


def experts(context: Context) -> Iterator[Case]:
    def ours(source: Any, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        normfuse.add_rms_norm(source, residual, weight, EPS, out=out, residual_out=residual)

    def unfused(source: Any, *tensors: Tensor) -> None:
        routed = (source.rows[source.index] * source.gates[..., None]).sum(1)
        ours(routed.add_(source.shared).to(source.rows.dtype), *tensors)

    def case(rows: int, width: int) -> Case:
        weight = context.random(width)

        def buffers() -> tuple[Any, ...]:
            residual, out = context.random(2, rows, width)
            return draw_experts(context, rows, width), residual, weight, out

        contenders: Contenders = [(OURS, ours), (UNFUSED, unfused)]
        return _case(context, (rows, width), 2 * (TOP_K + 4), buffers, contenders, verify.experts)

    return (case(*shape) for shape in context.shapes({4096: TOKENS}))


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    "sandwich": sandwich,
    "silu-gate": partial(gate, activation="silu"),
    "sigmoid-gate": partial(gate, activation="sigmoid"),
    "rope": rope,
    "gate-first": gate_first,
    "experts": experts,
    "gate-backward": gate_backward,
}
