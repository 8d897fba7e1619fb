"""How Inductor's code calls the plain norm and its backward pass: as it does its own kernels.

It allocates the outputs, or reuses dead buffers, and then makes one call with the FFI's arguments.
Those were checked as the graph was traced.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from normfuse import _torch
from normfuse.runtime import eager
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.request import POSITIONAL
from normfuse.spec import constants
from normfuse.spec.operands import BACKWARD
from normfuse.torch_ops import folding, library, schemas
from normfuse.torch_ops.registry import LIBRARY, ONCE_IMPORTED, PARAMETERS

FP32 = torch.float32


def _define(schema: str, kernel: Callable[..., Any]) -> Any:
    """An operator that only Inductor's code calls, and so with plain tensors once it is traced."""

    def unless_traced(dispatch: Any) -> Any:
        def call(*arguments: Any, **named: Any) -> Any:
            if type(arguments[0]) is not Tensor or named:
                return dispatch(*arguments, **named)
            return kernel(arguments)

        return call

    def dispatched(*arguments: Any) -> None:
        kernel(arguments)

    name = LIBRARY.define(f"{schema} -> ()")
    operator = getattr(torch.ops.normfuse, name).default
    _torch.intercept(operator, unless_traced)
    LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, lambda *_: None, lib=LIBRARY)
    return operator


_launch_norm = _define(
    f"launch_norm(Tensor x, {schemas.positional()}, int flags)",
    lambda arguments: BACKENDS[arguments[0].device].norm(*arguments),
)
_launch_backward = _define(
    f"launch_backward(Tensor d_out, {schemas.positional(BACKWARD)}, bool pdl)",
    lambda arguments: BACKENDS[arguments[0].device].backward(*arguments),
)
_launch_addmm = _define(
    "launch_addmm(Tensor(a!) total, Tensor a, Tensor b)",
    lambda arguments: Tensor.addmm_(*arguments),
)


def _new(like: Any, shape: Any = None, dtype: torch.dtype | None = None) -> Any:
    shape = like.get_size() if shape is None else shape
    return _torch.inductor_buffer(shape, dtype or like.get_dtype(), like.get_device())


def _or_empty(like: Any, *results: Any) -> list[Any]:
    return [_new(like, [0]) if each is None else each for each in results]


def _norm(x: Any, residual: Any, weight: Any, *scalars: Any) -> Any:
    eps, multiplier, weight_offset, flags, save_rstd = scalars
    y, total = _new(x), None if residual is None else _new(residual)
    rstd = _new(x, x.get_size()[:-1], FP32) if save_rstd else None
    tensors = x, residual, weight, y, total, rstd, None, None
    _torch.inductor_call(_launch_norm, *tensors, eps, multiplier, weight_offset, 1.0, flags)
    return _or_empty(x, y, total, rstd)


def _norm_into(x: Any, *request: Any) -> Any:
    if request[POSITIONAL] is not None:  # a static scale, which must not count as written
        return NotImplemented
    return _torch.inductor_call(_launch_norm, x, *request[:POSITIONAL])


def _norm_backward(d_out: Any, d_total: Any, saved: Any, weight: Any, rstd: Any, *rest: Any) -> Any:
    (*scalars, wanted), (*leading, width) = rest, d_out.get_size()
    if len(leading) > 2 or not width.is_number:  # the operator may have to fold those dimensions
        return NotImplemented
    d_x = _new(d_out) if wanted & constants.WANT_X else None
    d_residual = _new(saved) if wanted & constants.WANT_RESIDUAL else None
    d_weight = partials = None
    if wanted & constants.WANT_WEIGHT and weight is not None:
        rows = prod(leading)
        most = constants.MAX_LAUNCH_ROWS if getattr(rows, "free_symbols", None) else int(rows)
        shape = eager.partials_shape(d_out.get_device(), (most, int(width)))
        d_weight, partials = _new(weight), _new(weight, shape, FP32)
    tensors = d_out, d_total, saved, weight, rstd, d_x, d_residual, d_weight, partials
    _torch.inductor_call(_launch_backward, *tensors, *scalars)
    return _or_empty(d_out, d_x, d_residual, d_weight)


def _accumulate(total: Any, a: Any, b: Any) -> Any:
    source = _torch.inductor_node().args[0]
    if len(source.users) > 1 or source.target not in folding.PRODUCTS:
        return NotImplemented
    _torch.inductor_call(_launch_addmm, total, a, b)
    return total


def _lower(operator: Any, lowering: Any) -> None:
    def by_name(*arguments: Any, **named: Any) -> Any:
        """A call that gives any optional argument stays a call of the operator."""
        parameters = PARAMETERS[operator]
        named |= {each.name: value for each, value in zip(parameters, arguments, strict=False)}
        if any(named.get(p.name, p.default) != p.default for p in parameters if p.is_optional):
            return NotImplemented
        return lowering(*(named[each.name] for each in parameters if not each.is_optional))

    _torch.lower_in_inductor(operator, by_name)


def _register() -> None:
    _lower(folding.accumulate, _accumulate)
    _lower(library.norm, _norm)
    _lower(library.norm_into, _norm_into)
    _lower(library.norm_backward, _norm_backward)


ONCE_IMPORTED[_torch.LOWERINGS] = _register
