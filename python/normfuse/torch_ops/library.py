"""The torch.library operators, for autograd and for whatever traces a model.

Eager inference never comes here. `norm`, `dual_norm` and `norm_backward` are functional, and give
an empty tensor for a result that was not asked for. The `_into` operators write given outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse._torch import is_transforming, mark_written, needs_operator
from normfuse.runtime import checks, eager
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.hints import for_operator, hint_tail
from normfuse.runtime.operands import read_operands
from normfuse.runtime.request import Backward, Norm, Request, from_ffi, suffixes, tensors_of
from normfuse.spec import constants
from normfuse.spec.operands import FORWARD
from normfuse.torch_ops import schemas
from normfuse.torch_ops.registry import define, refuse_tangents


def needs_gradient(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    refuse_tangents(given)
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)


def typed(norms: Sequence[Norm]) -> list[Norm]:
    """Name an argument of the wrong type, before the dispatcher refuses it less clearly."""
    return [
        (expect_tensor(f"x{suffix}", x), read_operands(FORWARD, request, suffix))
        for (x, request), suffix in zip(norms, suffixes(len(norms)), strict=True)
    ]


def refuse_gradients(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"{what} don't support automatic differentiation, but one of the arguments requires "
            "grad. Detach it, or use torch.no_grad()."
        )


def refuse_transforms(what: str) -> None:
    if is_transforming():
        raise NotImplementedError(f"{what} don't support torch.func's transforms")


def check_fakes(*norms: Norm, prefetch: Tensor | None = None) -> None:
    try:
        checks.check_norms(norms, is_real=False)
    except (TypeError, ValueError) as error:
        if len(norms) == 2 and all(request.cos_sin is not None for _, request in norms):
            checks.name_as_rope(error)  # the compiler wraps it before the function could
        raise


def check_fake_backward(b: Backward) -> None:
    checks.check_backward(b, is_real=False)


def _check_flat_fakes(arguments: Sequence[Any], norms: int = 1) -> None:
    check_fakes(*from_ffi(arguments, norms))


def _into(run: Any, tail: schemas.Tail, *suffixes: str) -> Any:
    step, spell_tail = 1 + schemas.REQUEST_ARGUMENTS, schemas.tail_speller(tail, *suffixes)
    count, is_real = len(suffixes), run is eager.run_flat

    def kernel(*flat: Any, prefetch: Tensor | None = None) -> None:
        fields, written = schemas.spell(flat[0], flat[1:step])
        arguments = (flat[0], *fields)
        if count == 2:
            fields, more = schemas.spell(flat[step], flat[step + 1 : 2 * step])
            arguments, written = (*arguments, flat[step], *fields), written + more
        if len(flat) > count * step:
            arguments += spell_tail(flat[count * step :])
        if is_real and prefetch is not None:
            arguments += hint_tail(prefetch, flat[0])
        run(arguments, count)
        if is_real:
            mark_written(written)

    return kernel


def new(like: Tensor) -> Tensor:
    """Unlike `eager.new_like` it asks nothing of the strides, which would tie a graph to them."""
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _with_new_outputs(x: Tensor, request: Request, save_rstd: bool) -> Request:
    return request._replace(out=new(x), rstd=new_rstd(x) if save_rstd else None)


def new_rstd(x: Tensor) -> Tensor:
    return x.new_empty(tuple(x.shape)[:-1], dtype=torch.float32)  # torch reads a tuple faster


def or_empty(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in tensors])


def _norm(run: Any) -> Any:
    def kernel(
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        eps: float,
        multiplier: float,
        weight_offset: float,
        flags: int,
        save_rstd: bool,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        y, total = new(x), None if residual is None else new(residual)
        rstd = new_rstd(x) if save_rstd else None
        hint = () if prefetch is None or run is not eager.run_flat else hint_tail(prefetch, x)
        run((x, residual, weight, y, total, rstd, None, None,
             eps, multiplier, weight_offset, 1.0, flags, *hint))  # fmt: skip
        return or_empty(x, y, total, rstd)

    return kernel


def _dual_norm(run: Any) -> Any:
    def kernel(
        x1: Tensor,
        weight1: Tensor | None,
        x2: Tensor,
        weight2: Tensor | None,
        eps1: float,
        eps2: float,
        weight_offset: float,
        flags: int,
        save_rstd1: bool,
        save_rstd2: bool,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        shared = Request(weight_offset=weight_offset, flags=flags)
        r1 = _with_new_outputs(x1, shared._replace(weight=weight1, eps=eps1), save_rstd1)
        r2 = _with_new_outputs(x2, shared._replace(weight=weight2, eps=eps2), save_rstd2)
        run((x1, r1), (x2, r2), prefetch=prefetch)
        return or_empty(x1, r1.out, r2.out, r1.rstd, r2.rstd)

    return kernel


def _norm_backward(run: Any) -> Any:
    def kernel(
        d_out: Tensor,
        d_residual_out: Tensor | None,
        saved: Tensor,
        weight: Tensor | None,
        rstd: Tensor | None,
        eps: float,
        multiplier: float,
        weight_offset: float,
        saved_scale: float,
        pdl: bool,
        wanted: int,
    ) -> tuple[Tensor, ...]:
        d_x = new(d_out) if wanted & constants.WANT_X else None
        d_residual = new(saved) if wanted & constants.WANT_RESIDUAL else None
        d_weight = new(weight) if wanted & constants.WANT_WEIGHT and weight is not None else None
        run(Backward(d_out, d_residual_out, saved, weight, rstd, d_x, d_residual, d_weight, None,
                     eps, multiplier, weight_offset, saved_scale, pdl))  # fmt: skip
        return or_empty(d_out, d_x, d_residual, d_weight)

    return kernel


norm = define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, float eps, float multiplier, "
    f"float weight_offset, int flags, bool save_rstd, {schemas.HINT}) -> (Tensor, Tensor, Tensor)",
    _norm(eager.run_flat),
    _norm(_check_flat_fakes),
)
dual_norm = define(
    "dual_norm(Tensor x1, Tensor? weight1, Tensor x2, Tensor? weight2, float eps1, float eps2, "
    f"float weight_offset, int flags, bool save_rstd1, bool save_rstd2, {schemas.HINT}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _dual_norm(eager.run_norms),
    _dual_norm(check_fakes),
)
norm_backward = define(
    "norm_backward(Tensor d_out, Tensor? d_residual_out, Tensor saved, Tensor? weight, "
    "Tensor? rstd, float eps, float multiplier, float weight_offset, float saved_scale, bool pdl, "
    "int wanted) -> (Tensor, Tensor, Tensor)",
    _norm_backward(eager.run_backward),
    _norm_backward(check_fake_backward),
)
norm_into = define(
    f"norm_into(Tensor x, {schemas.request('')}{schemas.declared(schemas.NORM, '')}"
    f"{schemas.HINT_AFTER_TAIL}) -> ()",
    _into(eager.run_flat, schemas.NORM, ""),
    _into(_check_flat_fakes, schemas.NORM, ""),
)
dual_norm_into = define(
    f"dual_norm_into(Tensor x1, {schemas.request('1')}, Tensor x2, {schemas.request('2')}"
    f"{schemas.declared(schemas.DUAL, '1', '2')}{schemas.HINT_AFTER_TAIL}) -> ()",
    _into(eager.run_flat, schemas.DUAL, "1", "2"),
    _into(_check_flat_fakes, schemas.DUAL, "1", "2"),
)


def run_into(what: str, *norms: Norm, prefetch: Tensor | None = None) -> None:
    """Run one or two norms that have their outputs and no gradient. `what` names them in errors."""
    tensors = [tensor for x, request in norms for tensor in (x, *tensors_of(request))]
    if not needs_operator(*tensors):
        eager.run_norms(*norms, prefetch=prefetch)
        return
    checked = typed(norms)
    refuse_gradients(what, *tensors)
    refuse_transforms(what)
    operator, tail = (
        (norm_into, schemas.NORM) if len(norms) == 1 else (dual_norm_into, schemas.DUAL)
    )
    fixed = [field for x, request in checked for field in (x, *schemas.arguments(request))]
    named = schemas.tail_arguments(tail, *(request for _, request in checked))
    operator(*fixed, *named, prefetch=for_operator(prefetch, norms[0][0]))
