"""Every private name of torch's that normfuse uses, each with a public fallback.

Most save host time. A torch that drops one makes calls slower, or refused, and none wrong.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(path: str, fallback: Any, needs_gpu: bool = False) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        if not needs_gpu or torch.backends.cuda.is_built():
            message = f"This torch lacks torch.{path}, so normfuse's calls take more host time"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return fallback


_any_requires_grad = _private(
    "_C._any_requires_grad", lambda *all: any(getattr(t, "requires_grad", False) for t in all)
)
_is_jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
# Nothing public tells of a dispatch mode or of forward-mode autograd, so the fallbacks assume both.
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_forward_ad: Any = forward_ad
if _private("autograd.forward_ad._current_level", None) is None:
    _forward_ad = SimpleNamespace(_current_level=0)

# Is this inside torch.func.grad, vmap or the like? Their tensors have no data.
is_transforming = _private("_C._are_functorch_transforms_active", lambda: False)
# With both, an operator can record its own gradient, in half the time and under torch.func too.
below_autograd = _private("_C._AutoDispatchBelowAutograd", None)
one_level_of_autograd = _private("_functorch.utils.enable_single_level_autograd_function", None)

# The kernels write behind torch's back. Autograd needs to hear of it, to protect saved tensors.
mark_written = _private("_C._increment_version", torch.autograd.graph.increment_version)
_set_versions = _private("_C._autograd._unsafe_set_version_counter", lambda tensors, versions: None)
_backward_pass = _private("_C._current_graph_task_id", lambda: -1)


def forget_writes(tensor: Tensor) -> None:
    """For a tensor whose value means nothing, so that a backward pass may use it all the same."""
    if _backward_pass() == -1:
        _set_versions((tensor,), (0,))


current_raw_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream, True
)
# It holds up the current stream for that many cycles.
spin_gpu: Callable[[int], None] = _private("cuda._sleep", lambda cycles: None, True)

is_compiling = torch.compiler.is_dynamo_compiling  # other tracers show as dispatch modes
_is_grad_enabled = torch.is_grad_enabled
_USUAL: set[type] = {Tensor, torch.nn.Parameter}


def has_own_dispatch(value: object) -> bool:
    """Such a subclass may have no data. Engines make others just to label weights."""
    return getattr(type(value), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__


def _any_unusual(*values: Any) -> bool:
    """Might the memory of any of these not hold its values? DLPack drops a lazy negation."""
    for value in values:
        if value is None or value is False:  # False leaves an output out
            continue
        if type(value) not in _USUAL:
            if has_own_dispatch(value):
                return True
            _USUAL.add(type(value))
        if value.is_neg():
            return True
    return False


def needs_operator(
    x: Any, a: Any, b: Any, c: Any = None, d: Any = None, e: Any = None, f: Any = None,
    g: Any = None, h: Any = None, *more: Any,
) -> bool:  # fmt: skip
    """Must this call be seen by a compiler, an unusual tensor, a dispatch mode or autograd?

    The first tensors have names, since a loop over them would cost every call 0.2 us. In place,
    c is x and d is a, and neither needs a second look.
    """
    if is_compiling() or type(x) is not Tensor or x.is_neg():
        return True
    usual = (
        (a is None or (type(a) in _USUAL and not a.is_neg()))
        and (b is None or b is x or (type(b) in _USUAL and not b.is_neg()))
        and (c is None or c is x or (type(c) in _USUAL and not c.is_neg()))
        and (d is None or d is a or d is False or (type(d) in _USUAL and not d.is_neg()))
        and (e is None or (type(e) in _USUAL and not e.is_neg()))
        and (f is None or (type(f) in _USUAL and not f.is_neg()))
        and (g is None or (type(g) in _USUAL and not g.is_neg()))
        and (h is None or (type(h) in _USUAL and not h.is_neg()))
    )
    return (
        (not usual and _any_unusual(a, b, c, d, e, f, g, h))
        or (_any_unusual(*more) if more else False)
        or (_is_grad_enabled() and _any_requires_grad(x, a, b, c, d, e, f, g, h, *more))
        or _dispatch_modes() > 0
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
        or is_transforming()
    )


def needs_only_autograd(x: Any, residual: Any, weight: Any) -> bool:
    """Of a call that `needs_operator`: is its gradient the only reason?"""
    return not (
        is_compiling()
        or type(x) is not Tensor
        or x.is_nested
        or x.is_neg()
        or not x.ndim
        or (residual is not None and (type(residual) not in _USUAL or residual.is_neg()))
        or (weight is not None and (type(weight) not in _USUAL or weight.is_neg()))
        or _dispatch_modes() > 0
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
        or is_transforming()
    )


def intercept(operator: Any, wrap: Callable[[Any], Any]) -> None:
    """Have Python's calls of an operator go to wrap(the dispatcher). Compiled code's are such.

    This changes the operator's hash, so it must come before any other use.
    """
    if _private("ops.aten.abs.default._op", None):
        operator._op = wrap(operator._op)


has_function_mode = _private("_C._is_torch_function_mode_enabled", lambda: True)


def has_tangent(tensors: list[Tensor]) -> bool:
    """Under torch.func one may hide at any level, so there forward mode alone counts."""
    return _forward_ad._current_level >= 0 and (
        is_transforming() or any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    )


def uncompiled() -> AbstractContextManager[Any]:
    """A `forward` may carry torch.compile as a decorator, but only if that has been imported."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


def scaled_mm(a: Tensor, b: Tensor, scale: Tensor, out: Tensor) -> None:
    """An FP8 GEMM, for one benchmark alone. Its public form cannot write to `out`."""
    torch._scaled_mm(a, b, scale, scale, out_dtype=out.dtype, out=out)


def symmetric_memory() -> SimpleNamespace:
    """Without these, a communicator goes on to the public torch.distributed, and gives this error
    as its reason."""
    module = import_module("torch.distributed._symmetric_memory")
    # Unlike that module's `empty`, this bypasses torch's pool, so that close() frees the memory.
    empty_strided = torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p
    return SimpleNamespace(
        empty_strided=empty_strided, rendezvous=module.rendezvous, get_backend=module.get_backend
    )


JOINT_PASSES, LOWERINGS = "torch._inductor.fx_passes.joint_graph", "torch._inductor.lowering"


def rewrite_in_inductor(operator: Any, rewrite: Callable[[Any], None]) -> None:
    """Inductor will call `rewrite` on each node of the operator, before it splits off the backward
    pass. The public hooks are options of each `torch.compile`, and belong to the user."""
    matcher = _private("_inductor.pattern_matcher", None)
    passes = _private("_inductor.fx_passes.joint_graph.pass_patterns", None)
    if matcher and passes:
        pattern = matcher.CallFunctionVarArgs(operator)
        register = matcher.register_graph_pattern(pattern, pass_dict=passes[0])
        register(lambda match, *_, **__: rewrite(match.output_node()))


def lower_in_inductor(operator: Any, lowering: Callable[..., Any]) -> None:
    """`lowering` may use the functions below, or give NotImplemented for a plain call."""
    table = _private("_inductor.lowering.lowerings", None)
    compiler = _private("_inductor.virtualized.V", None)
    if not (table and compiler and _private("_inductor.lowering.fallback_handler", None)):
        return

    def lower(*arguments: Any, **named: Any) -> Any:
        # Only the operator resolves a lazy negation, and exported C++ names it in stored files.
        given = [each.meta.get("val") for each in inductor_node().all_input_nodes]
        is_negated = any(isinstance(each, Tensor) and each.is_neg() for each in given)
        if not (is_negated or compiler.graph.cpp_wrapper) and (
            (results := lowering(*arguments, **named)) is not NotImplemented
        ):
            return results
        return inductor_call(operator, *arguments, **named)

    table[operator] = lower


def inductor_node() -> Any:
    """The one that is being lowered."""
    return torch._inductor.virtualized.V.graph.current_node


def inductor_tunes_gemms() -> bool:
    config = import_module("torch._inductor.config")
    return bool(config.max_autotune or config.max_autotune_gemm)


def inductor_buffer(shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    empty = import_module(LOWERINGS).lowerings[torch.ops.aten.empty_strided.default]
    return empty(list(shape), None, dtype=dtype, device=device)


def inductor_call(operator: Any, /, *arguments: Any, **named: Any) -> Any:
    return import_module(LOWERINGS).fallback_handler(operator, False)(*arguments, **named)


def inductor_pass_base() -> Any:
    """Inductor caches a graph only if its custom passes have this base. It is slow to import."""
    return import_module("torch._inductor.custom_graph_pass").CustomGraphPass
