"""How an operator is defined, and what happens around its kernel.

Compiled code calls an operator from Python with plain tensors. The dispatcher would cost such a
call several times what its launch does, so it goes straight to the kernel.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from normfuse import _torch
from normfuse._torch import has_function_mode, has_tangent, is_transforming, needs_operator
from normfuse.runtime.operands import read_tensor
from normfuse.torch_ops import schemas

LIBRARY = torch.library.Library("normfuse", "DEF")
PARAMETERS: dict[Any, list[schemas.Parameter]] = {}  # by operator
# What to register with a part of torch that is slow to import, once a program has imported it.
ONCE_IMPORTED: dict[str, Callable[[], None]] = {}
_HAVE_DATA = {Tensor, torch.nn.Parameter}


def refuse_tangents(tensors: list[Tensor]) -> None:
    if has_tangent(tensors):
        raise NotImplementedError("normfuse has no forward-mode derivatives")


def _before_dispatch() -> None:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "normfuse's operators cannot be exported to ONNX. For a swapped model, first call "
            "normfuse.nn.restore_norms."
        )
    for name in [name for name in ONCE_IMPORTED if name in sys.modules]:
        if register := ONCE_IMPORTED.pop(name, None):
            register()


def _on_plain_memory(parameters: list[schemas.Parameter], real: Any) -> Any:
    """`real`, given only tensors whose memory holds their values, which is all that DLPack sees."""
    hint_at = next((i for i, each in enumerate(parameters) if each.name == "prefetch"), None)

    def plain(index: int, arguments: Sequence[Any]) -> Tensor:
        tensor: Tensor = arguments[index]
        name, is_written = parameters[index].name, parameters[index].is_written
        if not any(
            isinstance(value, Tensor) and other.name.endswith("2")
            for other, value in zip(parameters, arguments, strict=False)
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


def _past_the_dispatcher(
    parameters: list[schemas.Parameter], real: Any, dispatch: Any
) -> Callable[..., Any]:
    defaults = {each.name: each.default for each in parameters if each.is_optional}
    required = len(parameters) - len(defaults)
    optional = [name for name in defaults if name != "prefetch"]
    places = [i for i, each in enumerate(parameters) if each.is_tensor and each.name != "prefetch"]
    all_tensors, absent = itemgetter(*places), (None,) * len(optional)
    required_tensors = itemgetter(*(place for place in places if place < required))
    writes = any(each.is_written for each in parameters)

    def call(*arguments: Any, **named: Any) -> Any:
        if len(arguments) >= required and type(arguments[0]) is Tensor:
            given, hint = arguments, None
            # Inductor names every optional argument, and mostly they all have their defaults.
            if len(arguments) == required and (not named or named == defaults):
                tensors = required_tensors(arguments)
            else:
                if named:
                    rest = optional[len(arguments) - required :]
                    if named.keys() - {*rest, "prefetch"}:
                        return dispatch(*arguments, **named)  # which names the wrong keyword
                    given += tuple([named.get(name, defaults[name]) for name in rest])
                    hint = named.get("prefetch")
                tensors = all_tensors(given + absent)
            if not (needs_operator(*tensors) or has_function_mode()):
                try:
                    return real(*given) if hint is None else real(*given, prefetch=hint)
                except Exception:
                    # A batch of `is_grads_batched` looks plain, and the dispatcher can unpack it.
                    if writes:
                        raise
        _before_dispatch()
        return dispatch(*arguments, **named)

    return call


def define(schema: str, real: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    operator, parameters = getattr(torch.ops.normfuse, name).default, schemas.parameters(schema)
    _torch.intercept(operator, partial(_past_the_dispatcher, parameters, real))
    PARAMETERS[operator] = parameters
    LIBRARY.impl(name, _on_plain_memory(parameters, real), "CompositeExplicitAutograd")
    # torch's own handling takes an operator that writes a tensor to return it, which ours do not.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(f"normfuse::{name}", fake, lib=LIBRARY)
    return operator


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Its `apply`, less the Python that would hand the call to torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def register_gradients(operator: Any, backward: Any, save: Any = None) -> None:
    """As torch.library.register_autograd, whose operators torch.func.grad refuses."""
    below_autograd, one_level = _torch.below_autograd, _torch.one_level_of_autograd
    if below_autograd is None or one_level is None:
        torch.library.register_autograd(operator, backward, setup_context=save, lib=LIBRARY)
        return
    count = len(PARAMETERS[operator])

    def forward(ctx: Any, *arguments: Any) -> Any:
        # Each level of torch.func comes here in turn, and the next must record the call too.
        with torch.set_grad_enabled(is_transforming()), below_autograd():
            results = operator(*arguments)
        if save is not None:
            save(ctx, arguments, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = operator.name().replace("::", "_")
    apply = bare_apply(type(name, (torch.autograd.Function,), methods))

    def kernel(*arguments: Any) -> Any:
        _before_dispatch()
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        refuse_tangents(tensors)
        if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
            with one_level():  # the dispatcher leaves off a hint that is None
                return apply(*arguments, *[None] * (count - len(arguments)))
        with below_autograd():
            return operator(*arguments)

    LIBRARY.impl(operator, kernel, "Autograd")
