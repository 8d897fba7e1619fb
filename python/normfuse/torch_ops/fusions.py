"""The functional operators of the sandwich, the gate and the rotation, and their gradients.

None saves an rstd: the backward kernel has the row in registers, and works it out again.
"""

from functools import partial
from typing import Any

from torch import Tensor

from normfuse.runtime import eager
from normfuse.runtime.request import Backward, Norm, Request
from normfuse.spec import constants
from normfuse.spec.flags import PASS_THROUGH, PDL
from normfuse.torch_ops import autograd, library
from normfuse.torch_ops.library import new
from normfuse.torch_ops.registry import define, register_gradients
from normfuse.torch_ops.schemas import HINT

STAGES: tuple[str, ...] = "post_norm", "scale", "group", "gate", "rotate"
Gradients = tuple[Tensor | None, ...]


def _define(schema: str, body: Any) -> Any:
    return define(schema, partial(body, eager.run_norms), partial(body, library.check_fakes))


def _sandwich(
    run: Any, x: Tensor, residual: Tensor, post_weight: Tensor, weight: Tensor | None,
    residual_scale: Tensor | None, eps: float, post_eps: float, multiplier: float,
    residual_multiplier: float, weight_offset: float, flags: int, normalizes: bool,
    prefetch: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    r = Request(
        residual, weight, new(x) if normalizes else None, new(residual), eps=eps,
        weight_offset=weight_offset, flags=flags, post_weight=post_weight, post_eps=post_eps,
        multiplier=multiplier, residual_scale=residual_scale,
        residual_multiplier=residual_multiplier,
    )  # fmt: skip
    run((x, r), prefetch=prefetch)
    return library.or_empty(x, r.out, r.residual_out)


sandwich_norm = _define(
    "sandwich_norm(Tensor x, Tensor residual, Tensor post_weight, Tensor? weight, "
    "Tensor? residual_scale, float eps, float post_eps, float multiplier, "
    "float residual_multiplier, float weight_offset, int flags, bool normalizes, "
    f"{HINT}) -> (Tensor, Tensor)",
    _sandwich,
)


def _save_sandwich(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, post_weight, weight, scale, *ctx.scalars, normalizes, _ = inputs
    learns_scale = scale is not None and scale.requires_grad
    total = output[1] if normalizes else None
    ctx.save_for_backward(x, residual if learns_scale else None, post_weight, weight, scale, total)
    if not normalizes:
        ctx.mark_non_differentiable(output[0])
    if not (learns_scale or any(t.requires_grad for t in (x, residual, post_weight))):
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _sandwich_gradients(ctx: Any, d_out: Tensor | None, d_total: Tensor | None) -> Gradients:
    x, residual, post_weight, weight, scale, total = ctx.saved_tensors
    eps, post_eps, x_multiplier, multiplier, offset, flags = ctx.scalars
    needs_x, needs_residual, needs_post_weight, needs_weight, needs_scale = ctx.needs_input_grad[:5]
    second = autograd.Forward(x.dtype, True, eps, 1.0, offset, bool(flags & PDL))
    d_x = d_post_weight = d_weight = d_scale = None
    if total is not None:
        needs = False, needs_x or needs_residual or needs_post_weight or needs_scale, needs_weight
        _, d_total, d_weight = autograd.gradients(
            second, total, weight, None, d_out, d_total, needs
        )
    if d_total is not None and needs_scale:
        unscaled = None, None, eps, post_eps, x_multiplier, 1.0, offset, flags, False
        _, before = sandwich_norm(x, residual, post_weight, *unscaled)
        d_scale = ((d_total.float() * before).sum() * multiplier).to(scale.dtype).view(scale.shape)
    if d_total is not None and scale is not None:
        d_total = (d_total.float() * (scale.float().view(()) * multiplier)).to(d_total.dtype)
    elif d_total is not None and multiplier != 1:
        d_total = d_total * multiplier
    if d_total is not None and (needs_x or needs_post_weight):
        first = second._replace(has_residual=False, eps=post_eps)
        d_first = d_total if x_multiplier == 1 else d_total * x_multiplier
        d_x, _, d_post_weight = autograd.gradients(
            first, x, post_weight, None, d_first.to(x.dtype), None,
            (needs_x, False, needs_post_weight),
        )  # fmt: skip
    return d_x, d_total if needs_residual else None, d_post_weight, d_weight, d_scale, *[None] * 8


def _gated(
    run: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, multiplier: float,
    weight_offset: float, flags: int, gate_first: bool, sigmoid: bool, group_size: int,
    prefetch: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = new(x)
    r = Request(
        None, weight, y, eps=eps, multiplier=multiplier, weight_offset=weight_offset, flags=flags,
        gate=gate, gate_first=gate_first, sigmoid=sigmoid, group_size=group_size,
    )  # fmt: skip
    run((x, r), prefetch=prefetch)
    return y


def _gated_backward(
    run: Any, d_out: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float,
    multiplier: float, weight_offset: float, flags: int, gate_first: bool, sigmoid: bool,
    group_size: int, wanted: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    d_x, d_gate, d_weight = (
        new(like) if wanted & bit and like is not None else None
        for bit, like in zip(_WANTS, (x, gate, weight), strict=True)
    )
    b = Backward(
        d_out, None, x, weight, d_x=d_x, d_weight=d_weight, eps=eps, multiplier=multiplier,
        weight_offset=weight_offset, saved_scale=multiplier, pdl=bool(flags & PDL), gate=gate,
        d_gate=d_gate, gate_first=gate_first, sigmoid=sigmoid, group_size=group_size,
    )  # fmt: skip
    run(b)
    return library.or_empty(d_out, d_x, d_gate, d_weight)


_WANTS = constants.WANT_X, constants.WANT_GATE, constants.WANT_WEIGHT
_GATED = (
    "Tensor x, Tensor? gate, Tensor? weight, float eps, float multiplier, float weight_offset, "
    "int flags, bool gate_first, bool sigmoid, int group_size"
)
gated_norm = _define(f"gated_norm({_GATED}, {HINT}) -> Tensor", _gated)
gated_norm_backward = define(
    f"gated_norm_backward(Tensor d_out, {_GATED}, int wanted) -> (Tensor, Tensor, Tensor)",
    partial(_gated_backward, eager.run_backward),
    partial(_gated_backward, library.check_fake_backward),
)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.scalars = inputs[3:-1]


def _gated_gradients(ctx: Any, d_out: Tensor) -> Gradients:
    needs = ctx.needs_input_grad[:3]
    wanted = sum(bit for bit, needed in zip(_WANTS, needs, strict=True) if needed)
    made = gated_norm_backward(d_out, *ctx.saved_tensors, *ctx.scalars, wanted)
    return *(d if needed else None for d, needed in zip(made, needs, strict=True)), *[None] * 8


def _rope(
    run: Any, q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None,
    cos_sin: Tensor, positions: Tensor, axes: Tensor | None, eps: float, weight_offset: float,
    flags: int, interleaved: bool, prefetch: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    first = Request(
        None, q_weight, new(q), eps=eps, weight_offset=weight_offset, flags=flags,
        cos_sin=cos_sin, positions=positions, axes=axes, interleaved=interleaved,
    )  # fmt: skip
    second = first._replace(weight=k_weight, out=new(k))
    run((q, first), (k, second), prefetch=prefetch)
    return first.out, second.out


qk_norm_rope = _define(
    "qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos_sin, "
    "Tensor positions, Tensor? axes, float eps, float weight_offset, int flags, bool interleaved, "
    f"{HINT}) -> (Tensor, Tensor)",
    _rope,
)


def _rotate_back(
    run: Any, d_out1: Tensor, d_out2: Tensor | None, cos_sin: Tensor, positions: Tensor,
    axes: Tensor | None, flags: int, interleaved: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    back = Request(
        flags=PASS_THROUGH | flags & PDL, cos_sin=cos_sin, positions=positions, axes=axes,
        interleaved=interleaved, rotate_back=True,
    )  # fmt: skip
    turned = new(d_out1), None if d_out2 is None else new(d_out2)
    pairs = zip((d_out1, d_out2), turned, strict=True)
    run(*((d_out, back._replace(out=out)) for d_out, out in pairs if d_out is not None))
    return library.or_empty(d_out1, *turned)


rotate_back = _define(
    "rotate_back(Tensor d_out1, Tensor? d_out2, Tensor cos_sin, Tensor positions, Tensor? axes, "
    "int flags, bool interleaved) -> (Tensor, Tensor)",
    _rotate_back,
)


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.scalars = inputs[7:-1]
    pairs = zip(output, inputs[:2], inputs[2:4], strict=True)
    ctx.mark_non_differentiable(
        *(y for y, x, w in pairs if not x.requires_grad and (w is None or not w.requires_grad))
    )
    ctx.set_materialize_grads(False)


def _rope_gradients(ctx: Any, *incoming: Tensor | None) -> Gradients:
    """A rotation's gradient is the rotation back, and the rest is a norm's."""
    *saved, cos_sin, positions, axes = ctx.saved_tensors
    eps, weight_offset, flags, interleaved = ctx.scalars
    needed = [any(ctx.needs_input_grad[half:4:2]) for half in (0, 1)]
    halves = [half for half in (0, 1) if needed[half] and incoming[half] is not None]
    results: list[Tensor | None] = [None] * 12
    if not halves:
        return tuple(results)
    d_outs = incoming[halves[0]], incoming[1] if len(halves) == 2 else None
    turned = rotate_back(*d_outs, cos_sin, positions, axes, flags, interleaved)
    for half, d_norm in zip(halves, turned, strict=False):
        forward = autograd.Forward(d_norm.dtype, False, eps, 1.0, weight_offset, bool(flags & PDL))
        needs = ctx.needs_input_grad[half], False, ctx.needs_input_grad[2 + half]
        results[half], _, results[2 + half] = autograd.gradients(
            forward, saved[half], saved[2 + half], None, d_norm, None, needs
        )
    return tuple(results)


register_gradients(sandwich_norm, _sandwich_gradients, _save_sandwich)
register_gradients(gated_norm, _gated_gradients, _save_gated)
register_gradients(gated_norm_backward, autograd.refuse_second_derivative)
register_gradients(rotate_back, autograd.refuse_second_derivative)
register_gradients(qk_norm_rope, _rope_gradients, _save_rope)


def differentiable(
    norms: list[Norm], wants_y: bool, prefetch: Tensor | None
) -> list[tuple[Any, Any]] | None:
    """Each norm's (y, residual_out), new, or None if the call is none of these fusions."""
    (x, r), (x2, r2) = norms[0], norms[-1]
    if r.post_weight is not None:
        scalars = r.eps, r.post_eps, r.multiplier, r.residual_multiplier, r.weight_offset, r.flags
        operands = x, r.residual, r.post_weight, r.weight, r.residual_scale
        return [sandwich_norm(*operands, *scalars, wants_y, prefetch)]
    if r.gate is not None or r.group_size:
        options = r.weight_offset, r.flags, r.gate_first, r.sigmoid, r.group_size, prefetch
        return [(gated_norm(x, r.gate, r.weight, r.eps, r.multiplier, *options), None)]
    if r.cos_sin is not None:
        library.refuse_gradients("tables of cos_sin", r.cos_sin)
        tensors = x, x2, r.weight, r2.weight, r.cos_sin, r.positions, r.axes
        q, k = qk_norm_rope(*tensors, r.eps, r.weight_offset, r.flags, r.interleaved, prefetch)
        return [(q, None), (k, None)]
    return None
