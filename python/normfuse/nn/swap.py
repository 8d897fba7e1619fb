"""Puts a model's norms on our kernels, and takes them off again.

A norm stays the same object and only changes its class, so that its hooks, parameters and
attributes stay, and so does every reference to it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import prod
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from normfuse._torch import has_own_dispatch
from normfuse.nn.module import DEFAULT_EPS, RMSNorm, keep_second_input
from normfuse.nn.probe import Doubt, Probe
from normfuse.nn.recognize import Form, recognize
from normfuse.nn.swapped import Swapped, swapped_class
from normfuse.runtime.expect import FLOATS
from normfuse.spec.constants import MAX_WIDTH


@dataclass(frozen=True)
class SwapReport:
    """By module name: the class that each swapped norm had, and why each other norm was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"swapped {n} {kind}" for kind, n in Counter(self.swapped.values()).items()]
        by_reason = defaultdict(list)
        for name, reason in self.left.items():
            by_reason[reason].append(name or "the model")
        for reason, (first, *others) in by_reason.items():
            lines.append(f"left {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines) or "found no norms"


def _has_hooks(module: Module) -> bool:
    return "forward" in vars(module) or any(v for k, v in vars(module).items() if "_hooks" in k)


def _holders_of_forward(module: Module) -> list[str]:
    """Its attributes that keep its class's bound `forward`, as Accelerate's hooks do to call it."""
    bound = MethodType(type(module).forward, module)
    return [k for k, v in vars(module).items() if isinstance(v, MethodType) and v == bound]


def _change_class(module: Module, kind: type[Module]) -> None:
    holders = _holders_of_forward(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(holders, MethodType(kind.forward, module)))


def _weight_of(module: Module) -> tuple[str | None, tuple[int, ...]]:
    """Its one parameter's name, and the last dimensions of its input if those are fixed."""
    parameters = dict(module.named_parameters())
    # An activation may be a child. Its hooks would no longer run.
    has_parts = any([*each.children()] or _has_hooks(each) for each in module.children())
    if has_parts or len(parameters) > 1 or "." in "".join(parameters):
        raise Doubt("it has more parts than a weight")
    name = next(iter(parameters), None)
    if name not in ("weight", None) and hasattr(module, "weight"):
        raise Doubt("its `weight` is no parameter")
    shape = getattr(module, "normalized_shape", ()) if name is None else parameters[name].shape
    if not isinstance(shape, tuple) or (name and not shape) or prod(shape) > MAX_WIDTH:
        raise Doubt("its weight is no row")
    if 0 in shape or (1 in shape and shape != getattr(module, "normalized_shape", None)):
        raise Doubt("its weight broadcasts")
    return name, tuple(shape)


def _attributes(module: Module, form: Form, has_weight: bool) -> dict[str, Any]:
    """Those of an RMSNorm, but `memory_efficient`."""
    is_default = form.eps == DEFAULT_EPS and getattr(module, "eps", 0) is None
    return {
        "eps": None if is_default else form.eps,
        "normalized_shape": form.shape,
        "elementwise_affine": has_weight,
        "weight_offset": form.weight_offset,
        "round_sum": form.round_sum,
        "round_before_weight": form.round_before_weight,
    }


class _Swapper:
    def __init__(self, model: Module, memory_efficient: bool) -> None:
        self._memory_efficient = memory_efficient
        # A norm with no weight is taken to get the dtype of the model's first.
        self._dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        self._verdicts: dict[tuple[Any, ...], Form | Doubt] = {}
        self.take_roots: set[type] = set()

    def _form(self, module: Module, name: str | None, shape: tuple[int, ...]) -> Form:
        """A model's norms are mostly alike, and each kind is probed once."""
        settings = [
            (key, value if isinstance(value, int | float | str | None) else id(value))
            for key, value in (vars(module) | module._modules | module._buffers).items()
            if key not in vars(_BLANK) and key != "normalized_shape"
        ]
        key = type(module), name, shape, *settings
        if key not in self._verdicts:
            probe = Probe(module, name)
            try:
                self._verdicts[key] = recognize(module, probe, shape, name is not None)
            except Doubt as doubt:
                self._verdicts[key] = doubt
            if probe.takes_a_root:
                self.take_roots.add(type(module))
        if isinstance(verdict := self._verdicts[key], Doubt):
            raise verdict
        return verdict

    def swap(self, module: Module) -> str | None:
        """Returns why it must stay, having changed nothing, or None."""
        kind: Any = type(module)
        if isinstance(module, RMSNorm):
            return "it is normfuse's already"
        try:
            name, shape = _weight_of(module)
            form = self._form(module, name, shape)
        except Doubt as doubt:
            return f"the arithmetic of {kind.__name__} is not known to match, as {doubt}"
        weight = None if name is None else getattr(module, name)
        dtype = self._dtype if weight is None else weight.dtype
        if "forward" in vars(module) and not _holders_of_forward(module):
            return "its forward has been replaced"
        if weight is not None and has_own_dispatch(weight) and not hasattr(weight, "placements"):
            return f"its weight is a {type(weight).__name__}, which the kernels do not take"
        if weight is not None and dtype not in FLOATS:
            return f"its weight is {dtype}, which the kernels do not take"
        if not form.rounds_alike and dtype not in (None, torch.float32):
            return f"{kind.__name__} rounds 16-bit values where the kernels do not"

        wanted = _attributes(module, form, weight is not None)
        wanted["memory_efficient"] = self._memory_efficient
        if clashes := [k for k, v in wanted.items() if getattr(module, k, v) != v]:
            return f"its own {clashes[0]} means something else than RMSNorm's"
        if not hasattr(module, "weight") and name is None:
            wanted["weight"] = None
        added = {key: value for key, value in wanted.items() if key not in vars(module)}
        _change_class(module, swapped_class(kind, name, form))
        keep_second_input(module)
        vars(module).update(added, normfuse_added=(*added, "normfuse_added"))
        return None


_BLANK = Module()


def _expect_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def swap_norms(model: Module, *, memory_efficient: bool = False) -> SwapReport:
    """Put every RMSNorm of a model on normfuse's kernels, in place, whatever its class.

    A module counts as one if its results and gradients on trial inputs are one's: plain, gated or
    grouped. It keeps its rounding, parameters and hooks. `restore_norms` undoes this.
    """
    _expect_module(model)
    swapper, reasons, kinds = _Swapper(model, memory_efficient), {}, {}
    holds_norms: set[Module] = set()

    def visit(module: Module) -> None:
        if module in kinds:  # it has two parents
            return
        kinds[module] = kind = type(module)
        if holds_norms.intersection(module.children()):
            holds_norms.add(module)
            return
        reason = swapper.swap(module)
        is_named_so = any("Norm" in each.__name__ for each in kind.__mro__)
        if reason is None or is_named_so or kind in swapper.take_roots:
            reasons[module] = reason
            holds_norms.add(module)

    named = list(model.named_modules(remove_duplicate=False))
    for _, module in reversed(named):  # children first
        visit(module)
    report = SwapReport()
    for name, module in named:
        if module in reasons:
            side = report.left if reasons[module] else report.swapped
            side[name] = reasons[module] or kinds[module].__name__
    return report


def _without_swap(kind: Any) -> Any:
    """FSDP may since have derived a class of its own from ours."""
    if not issubclass(kind, Swapped):
        return kind
    if Swapped in kind.__bases__:
        return kind.normfuse_class
    name = kind.__name__.replace("Normfuse", "")
    return type(name, tuple(map(_without_swap, kind.__bases__)), dict(vars(kind)))


def restore_norms(model: Module) -> list[str]:
    """Give every norm that `swap_norms` took its own code back. Returns their names."""
    _expect_module(model)
    named = model.named_modules(remove_duplicate=False)
    swapped = {name: module for name, module in named if isinstance(module, Swapped)}
    for module in set(swapped.values()):
        _change_class(module, _without_swap(type(module)))
        for name in module.normfuse_added:
            vars(module).pop(name, None)
    return list(swapped)
