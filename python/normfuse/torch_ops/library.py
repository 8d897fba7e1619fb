"""The torch.library operators, for autograd and for whatever traces a model.

Eager inference never comes here. `norm`, `dual_norm` and `norm_backward` are functional, and give
an empty tensor for a result that was not asked for. The `_into` operators write given outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse._torch import has_tangent, needs_operator
from normfuse.runtime import checks, eager
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.hints import for_operator
from normfuse.runtime.operands import read_operands, read_tensor
from normfuse.runtime.request import Backward, Norm, Request, suffixes, tensors_of
from normfuse.spec import constants
from normfuse.spec.operands import FORWARD
from normfuse.torch_ops import schemas

LIBRARY = torch.library.Library("normfuse", "DEF")
_HAVE_DATA = {Tensor, torch.nn.Parameter}


def needs_gradient(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if has_tangent(given):
        raise NotImplementedError("normfuse has no forward-mode derivatives")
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


def _on_plain_memory(schema: str, real: Any) -> Any:
    """`real`, given only tensors whose memory holds their values, which is all that DLPack sees."""
    parameters = schemas.parameters(schema)
    hint_at = next((i for i, (name, _) in enumerate(parameters) if name == "prefetch"), None)

    def plain(index: int, arguments: Sequence[Any]) -> Tensor:
        tensor: Tensor = arguments[index]
        name, is_written = parameters[index]
        if not any(
            isinstance(value, Tensor) and other.endswith("2")
            for (other, _), value in zip(parameters, arguments, strict=False)
        ):
            name = name.removesuffix("1")  # a collective with one request
        read_tensor(name, tensor, is_real=True)
        if is_written and tensor.is_neg():
            raise ValueError(
                f"{name} is a lazily negated view, such as z.conj().imag, but an output cannot be"
            )
        return tensor.resolve_neg()

    def kernel(*arguments: Any, **hint: Tensor | None) -> Any:
        given = list(arguments)
        for index, value in enumerate(arguments[:hint_at]):
            if isinstance(value, Tensor) and (type(value) not in _HAVE_DATA or value.is_neg()):
                given[index] = plain(index, arguments)
        return real(*given, **hint)

    return kernel


def define(schema: str, real: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, _on_plain_memory(schema, real), "CompositeExplicitAutograd")
    # torch's own handling takes an operator that writes a tensor to return it, which ours do not.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(f"normfuse::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.normfuse, name).default


def check_fakes(*norms: Norm, prefetch: Tensor | None = None) -> None:
    try:
        checks.check_norms(norms, is_real=False)
    except (TypeError, ValueError) as error:
        if len(norms) == 2 and all(request.cos_sin is not None for _, request in norms):
            checks.name_as_rope(error)  # the compiler wraps it before the function could
        raise


def check_fake_backward(b: Backward) -> None:
    checks.check_backward(b, is_real=False)


def _into(run: Any, count: int) -> Any:
    step, tail = 1 + schemas.REQUEST_ARGUMENTS, schemas.NORM if count == 1 else schemas.DUAL

    def kernel(*flat: Any, prefetch: Tensor | None = None) -> None:
        fixed = [flat[start + 1 : start + step] for start in range(0, count * step, step)]
        requests = schemas.requests_from(fixed, tail, flat[count * step :])
        norms = [(flat[index * step], request) for index, request in enumerate(requests)]
        run(*norms, prefetch=prefetch)

    return kernel


def _with_new_outputs(x: Tensor, request: Request, save_rstd: bool) -> Norm:
    residual = request.residual
    return x, request._replace(
        out=x.new_empty(x.shape),
        residual_out=None if residual is None else residual.new_empty(residual.shape),
        rstd=x.new_empty(x.shape[:-1], dtype=torch.float32) if save_rstd else None,
    )


def or_empty(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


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
        request = Request(
            residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset,
            flags=flags,
        )  # fmt: skip
        x, r = _with_new_outputs(x, request, save_rstd)
        run((x, r), prefetch=prefetch)
        return or_empty(x, r.out, r.residual_out, r.rstd)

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
        _, r1 = _with_new_outputs(x1, shared._replace(weight=weight1, eps=eps1), save_rstd1)
        _, r2 = _with_new_outputs(x2, shared._replace(weight=weight2, eps=eps2), save_rstd2)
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
        likes = {
            constants.WANT_X: d_out,
            constants.WANT_RESIDUAL: saved,
            constants.WANT_WEIGHT: weight,
        }
        outputs = [
            like.new_empty(like.shape) if wanted & bit and like is not None else None
            for bit, like in likes.items()
        ]
        inputs = d_out, d_residual_out, saved, weight, rstd
        run(Backward(*inputs, *outputs, None, eps, multiplier, weight_offset, saved_scale, pdl))
        return or_empty(d_out, *outputs)

    return kernel


norm = define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, float eps, float multiplier, "
    f"float weight_offset, int flags, bool save_rstd, {schemas.HINT}) -> (Tensor, Tensor, Tensor)",
    _norm(eager.run_norms),
    _norm(check_fakes),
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
    _into(eager.run_norms, 1),
    _into(check_fakes, 1),
)
dual_norm_into = define(
    f"dual_norm_into(Tensor x1, {schemas.request('1')}, Tensor x2, {schemas.request('2')}"
    f"{schemas.declared(schemas.DUAL, '1', '2')}{schemas.HINT_AFTER_TAIL}) -> ()",
    _into(eager.run_norms, 2),
    _into(check_fakes, 2),
)


def run_into(what: str, *norms: Norm, prefetch: Tensor | None = None) -> None:
    """Run one or two norms that have their outputs and no gradient. `what` names them in errors."""
    tensors = [tensor for x, request in norms for tensor in (x, *tensors_of(request))]
    if not needs_operator(*tensors):
        eager.run_norms(*norms, prefetch=prefetch)
        return
    checked = typed(norms)
    refuse_gradients(what, *tensors)
    operator, tail = (
        (norm_into, schemas.NORM) if len(norms) == 1 else (dual_norm_into, schemas.DUAL)
    )
    fixed = [field for x, request in checked for field in (x, *schemas.arguments(request))]
    named = schemas.tail_arguments(tail, *(request for _, request in checked))
    operator(*fixed, *named, prefetch=for_operator(prefetch, norms[0][0]))
