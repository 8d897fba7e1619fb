"""The torch.library operators, for autograd and for whatever traces a model.

Eager inference never comes here. `norm`, `dual_norm` and `norm_backward` are functional, and give
an empty tensor for a result that was not asked for. The `_into` operators write given outputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normfuse import abi, checks
from normfuse.request import Backward, Request
from normfuse.runtime import eager

LIBRARY = torch.library.Library("normfuse", "DEF")

_is_compiling = torch.compiler.is_dynamo_compiling  # other tracers show as dispatch modes
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


def needs_operator(*tensors: object) -> bool:
    """Must this call be seen by a compiler, a dispatch mode or autograd?"""
    return (
        _is_compiling()
        or type(tensors[0]) is not Tensor
        or (_is_grad_enabled() and _any_requires_grad(*tensors))
        or _dispatch_modes() > 0
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in given
    ):
        raise NotImplementedError("normfuse has no forward-mode derivatives")
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)


def expect_types(x: Tensor, request: Request, suffix: str = "") -> None:
    """Name an argument of the wrong type, before the dispatcher refuses it less clearly."""
    checks.expect_tensor(f"x{suffix}", x)
    for index, (name, value) in enumerate(zip(Request._fields, request, strict=True)):
        if index >= len(request.tensors()):
            checks.expect_number("eps2" if (name, suffix) == ("eps", "2") else name, value)
        elif value is not None:
            checks.expect_tensor(f"{name}{suffix}", value)


def refuse_gradients(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"{what} don't support automatic differentiation, but one of the arguments requires "
            "grad. Detach it, or use torch.no_grad()."
        )


def define(schema: str, real: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normfuse::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.normfuse, name).default


def request_schema(n: str) -> str:
    """A Request in an operator's schema. A static scale is only read, so it has its own place."""
    outputs = ("out", "residual_out", "rstd", "values", "scales")
    fields = [f"Tensor? residual{n}", f"Tensor? weight{n}"]
    fields += [f"Tensor({chr(ord('a') + i)}{n}!)? {name}{n}" for i, name in enumerate(outputs)]
    fields += [f"float {name}{n}" for name in Request._fields[7:-1]]
    return ", ".join([*fields, f"int flags{n}", f"Tensor? scale{n}"])


def request_arguments(r: Request) -> tuple[Any, ...]:
    if r.has_dynamic_scales:
        return (*r, None)
    return (*r._replace(scales=None), r.scales)


def request_from(arguments: tuple[Any, ...]) -> Request:
    request = Request(*arguments[:-1])
    return request if arguments[-1] is None else request._replace(scales=arguments[-1])


def _check_fakes(*norms: tuple[Tensor, Request]) -> None:
    checks.check_norms(norms, overlaps=False)


def _into(run: Any) -> Any:
    step = 2 + len(Request._fields)

    def kernel(*flat: Any) -> None:
        run(*((flat[i], request_from(flat[i + 1 : i + step])) for i in range(0, len(flat), step)))

    return kernel


def _with_new_outputs(x: Tensor, request: Request, save_rstd: bool) -> tuple[Tensor, Request]:
    residual = request.residual
    return x, request._replace(
        out=x.new_empty(x.shape),
        residual_out=None if residual is None else residual.new_empty(residual.shape),
        rstd=x.new_empty(x.shape[:-1], dtype=torch.float32) if save_rstd else None,
    )


def _or_empty(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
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
    ) -> tuple[Tensor, ...]:
        request = Request(residual, weight, eps=eps, multiplier=multiplier, flags=flags)
        x, r = _with_new_outputs(x, request._replace(weight_offset=weight_offset), save_rstd)
        run((x, r))
        return _or_empty(x, r.out, r.residual_out, r.rstd)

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
    ) -> tuple[Tensor, ...]:
        shared = Request(weight_offset=weight_offset, flags=flags)
        _, r1 = _with_new_outputs(x1, shared._replace(weight=weight1, eps=eps1), save_rstd1)
        _, r2 = _with_new_outputs(x2, shared._replace(weight=weight2, eps=eps2), save_rstd2)
        run((x1, r1), (x2, r2))
        return _or_empty(x1, r1.out, r2.out, r1.rstd, r2.rstd)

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
        likes = {abi.WANT_X: d_out, abi.WANT_RESIDUAL: saved, abi.WANT_WEIGHT: weight}
        outputs = [
            like.new_empty(like.shape) if wanted & bit and like is not None else None
            for bit, like in likes.items()
        ]
        inputs = d_out, d_residual_out, saved, weight, rstd
        run(
            Backward._make(
                (*inputs, *outputs, None, eps, multiplier, weight_offset, saved_scale, pdl)
            )
        )
        return _or_empty(d_out, *outputs)

    return kernel


norm = define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, float eps, float multiplier, "
    "float weight_offset, int flags, bool save_rstd) -> (Tensor, Tensor, Tensor)",
    _norm(eager.run_norms),
    _norm(_check_fakes),
)
dual_norm = define(
    "dual_norm(Tensor x1, Tensor? weight1, Tensor x2, Tensor? weight2, float eps1, float eps2, "
    "float weight_offset, int flags, bool save_rstd1, bool save_rstd2) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _dual_norm(eager.run_norms),
    _dual_norm(_check_fakes),
)
norm_backward = define(
    "norm_backward(Tensor d_out, Tensor? d_residual_out, Tensor saved, Tensor? weight, "
    "Tensor? rstd, float eps, float multiplier, float weight_offset, float saved_scale, bool pdl, "
    "int wanted) -> (Tensor, Tensor, Tensor)",
    _norm_backward(eager.run_backward),
    _norm_backward(checks.check_backward),
)
norm_into = define(
    f"norm_into(Tensor x, {request_schema('')}) -> ()",
    _into(eager.run_norms),
    _into(_check_fakes),
)
dual_norm_into = define(
    f"dual_norm_into(Tensor x1, {request_schema('1')}, Tensor x2, {request_schema('2')}) -> ()",
    _into(eager.run_norms),
    _into(_check_fakes),
)


def run_into(what: str, *norms: tuple[Tensor, Request]) -> None:
    """Run one or two norms that have their outputs and no gradient. `what` names them in errors."""
    tensors = [tensor for x, request in norms for tensor in (x, *request.tensors())]
    if not needs_operator(*tensors):
        eager.run_norms(*norms)
        return
    for index, (x, request) in enumerate(norms):
        expect_types(x, request, str(index + 1) if len(norms) > 1 else "")
    refuse_gradients(what, *tensors)
    operator = norm_into if len(norms) == 1 else dual_norm_into
    operator(*(field for x, request in norms for field in (x, *request_arguments(request))))
