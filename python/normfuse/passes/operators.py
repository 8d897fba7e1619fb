"""The two operators that stand for sites. They write nothing but their results, so they can join a
graph that is functional already. Each runs a public function."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import normfuse
from normfuse.passes.all_reduce import run_original
from normfuse.passes.quantize import E4M3
from normfuse.passes.site import Form, decoded

# By the group's name, which is the same in the next process, where a cached graph may run.
COMMUNICATORS: WeakValueDictionary[str, normfuse.Communicator] = WeakValueDictionary()

NORM_INPUTS = "x", "residual", "weight", "post_weight", "gate", "scale", "prefetch"
ROPE_INPUTS = "q", "k", "q_weight", "k_weight", "cos_sin", "positions"


def _reduced_norm(
    form: Form, x: Tensor, residual: Tensor | None, weight: Tensor | None,
    post_weight: Tensor | None, options: dict[str, Any],
) -> tuple[Any, Any]:  # fmt: skip
    if form.group not in COMMUNICATORS:
        raise RuntimeError(f"the communicator for the group {form.group!r} no longer exists")
    comm, rows = COMMUNICATORS[form.group], x.shape[:-1].numel()
    shaped = x if residual is None else x.reshape(residual.shape)
    if not 0 < rows <= comm.max_tokens:
        total = run_original(form.all_reduce or "", x, form.group).reshape(shaped.shape)
        y, new = _local_norm(form, total, residual, weight, post_weight, None, options)
        return y, total.contiguous() if residual is None else new
    results: tuple[Any, Any] = comm.all_reduce_rms_norm(
        shaped, residual, weight, form.eps, post_weight=post_weight, post_eps=form.post_eps,
        round_sum=form.round_sum, unrounded_sum=not form.round_sum, **options,
    )  # fmt: skip
    return results


def _local_norm(
    form: Form, x: Tensor, residual: Tensor | None, weight: Tensor | None,
    post_weight: Tensor | None, gate: Tensor | None, options: dict[str, Any],
) -> tuple[Any, Any]:  # fmt: skip
    if gate is not None:
        return normfuse.gated_rms_norm(
            x, gate, weight, form.eps, activation=form.activation, gate_first=form.gate_first,
            group_size=form.group_size, **options,
        ), None  # fmt: skip
    if residual is None:
        return normfuse.rms_norm(x, weight, form.eps, group_size=form.group_size, **options), None
    results: tuple[Any, Any]
    if post_weight is None:
        results = normfuse.add_rms_norm(
            x, residual, weight, form.eps, round_sum=form.round_sum, **options
        )
    else:
        results = normfuse.sandwich_rms_norm(
            x, residual, post_weight, weight, form.eps, post_eps=form.post_eps,
            unrounded_sum=not form.round_sum, **options,
        )  # fmt: skip
    return results


def _norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, post_weight: Tensor | None,
    gate: Tensor | None, scale: Tensor | None, prefetch: Tensor | None, text: str,
) -> list[Tensor]:  # fmt: skip
    form = decoded(text)
    options: dict[str, Any] = {
        "weight_offset": form.weight_offset,
        "round_before_weight": form.round_before_weight,
        "prefetch": prefetch,
    }
    if form.scale:
        options["quant"] = normfuse.Fp8(
            form.scale if scale is None else scale, row_major=True,
            keep_unquantized="y" in form.outputs, least_scale=form.least_scale,
            group_size=form.block,
        )  # fmt: skip
    if form.all_reduce:
        y, total = _reduced_norm(form, x, residual, weight, post_weight, options)
    else:
        y, total = _local_norm(form, x, residual, weight, post_weight, gate, options)
    made = {"y": y, "total": total}
    if form.scale:
        made |= {"y": y.unquantized, "values": y.values, "scales": y.scales}
    return [made[name] for name in form.outputs]


def _fake_norm(x: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    form, like = decoded(rest[-1]), x if residual is None else residual
    groups = like.shape[-1] // form.block if form.scale == "block" else 1
    made = {
        "y": (like.shape, x.dtype),
        "total": (like.shape, like.dtype),
        "values": (like.shape, E4M3),
        "scales": ((like.numel() // like.shape[-1], groups), torch.float32),
    }
    return [x.new_empty(made[name][0], dtype=made[name][1]) for name in form.outputs]


def _rope(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos_sin: Tensor,
    positions: Tensor, text: str,
) -> list[Tensor]:  # fmt: skip
    form = decoded(text)
    return list(normfuse.qk_rms_norm_rope(
        q, k, q_weight, k_weight, cos_sin, positions, form.eps, interleaved=form.interleaved,
        weight_offset=form.weight_offset, round_before_weight=form.round_before_weight,
    ))  # fmt: skip


def _fake_rope(q: Tensor, k: Tensor, *rest: Any) -> list[Tensor]:
    return [q.new_empty(q.shape), k.new_empty(k.shape)]


_LIBRARY = torch.library.Library("normfuse_passes", "DEF")


def _define(name: str, inputs: tuple[str, ...], real: Any, fake: Any) -> Any:
    tensors = ", ".join(f"Tensor? {each}" for each in inputs)
    _LIBRARY.define(f"{name}({tensors}, str form) -> Tensor[]")
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normfuse_passes::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.normfuse_passes, name).default


norm = _define("norm", NORM_INPUTS, _norm, _fake_norm)
rope = _define("rope", ROPE_INPUTS, _rope, _fake_rope)
