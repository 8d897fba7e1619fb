"""Runs a stand-in for a module on the CPU, and lets it do nothing but a norm's arithmetic.

Those operations are all smooth, so a module that agrees with a formula on random inputs computes
it. One that clamps, draws a random number or reads a value is stopped.
"""

import copy
import warnings
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from normfuse._torch import uncompiled

_ROOTS = {"rsqrt", "sqrt", "rms_norm", "norm", "linalg_norm", "linalg_vector_norm"}
_TAKE_NUMBERS = {"add", "radd", "iadd", "rms_norm"}
_SCALE = {"mul", "rmul", "imul", "multiply", "div", "idiv", "truediv", "itruediv", "true_divide"}
_ALLOWED = _ROOTS | _TAKE_NUMBERS | _SCALE | set("""
    rdiv rtruediv reciprocal neg pow ipow square mean sum exp sigmoid silu
    to type type_as float double half bfloat16 clone
    contiguous view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    size dim ndimension numel len is_contiguous is_floating_point promote_types
    shape ndim dtype device
""".split())  # fmt: skip  # noqa: SIM905


class Doubt(Exception):
    """Why a module is not taken for a norm."""


class Probe(TorchFunctionMode):
    """Calls `forward` of the module's class, so no hook runs, and notes what it sees."""

    def __init__(self, module: Module, weight_name: str | None) -> None:
        super().__init__()
        self._module, self._weight_name = module, weight_name
        held = *module.buffers(), *vars(module).values()
        self._others = {id(each) for each in held if isinstance(each, Tensor)}
        self.numbers: set[float] = set()  # that it adds: eps and the weight's offset are among them
        self.sizes: set[int] = set()  # of the last dimensions that it makes: so is its group's
        self.takes_a_root = False
        self._refused: str | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
        kwargs = kwargs or {}
        given = *args, *kwargs.values()
        if any(id(each) in self._others for each in given):
            name = "a tensor of its own besides the weight"
        elif name in _SCALE and any(type(each) in (int, float) and each == 1 for each in given):
            name = "a factor of 1, which may be a setting"
        if name not in _ALLOWED:
            self._refused = self._refused or name  # in case the module catches the error
            raise Doubt(name)
        if name in _TAKE_NUMBERS:
            self.numbers |= {float(each) for each in given if type(each) in (int, float)}
        self.takes_a_root |= name in _ROOTS or (name == "pow" and args[1:] in [(0.5,), (-0.5,)])
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.sizes.update(result.shape[-1:])
        return result

    def _stand_in(self, weight: Tensor | None, training: bool) -> Module:
        stand_in = object.__new__(type(self._module))
        for name, value in vars(self._module).items():
            vars(stand_in)[name] = copy.copy(value) if _is_container(value) else value
        stand_in.training = training
        if self._weight_name is not None:
            stand_in._parameters[self._weight_name] = weight  # type: ignore[assignment]
        return stand_in

    def __call__(self, weight: Tensor | None, *inputs: Tensor, training: bool = True) -> Any:
        """Its result, or None if it does not take such inputs."""
        stand_in = self._stand_in(weight, training)
        before = _state(stand_in)
        try:
            with uncompiled(), warnings.catch_warnings(), self:
                warnings.simplefilter("ignore")  # they would be of inputs that the user never gave
                result = type(stand_in).forward(stand_in, *inputs)
        except Exception:
            result = None
        if self._refused:
            raise Doubt(f"it uses {self._refused}")
        if _state(stand_in) != before:
            raise Doubt("a call changes its attributes")
        return result


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | set)


def _state(module: Module) -> dict[str, object]:
    def marks(value: Any) -> object:
        items = value.values() if isinstance(value, dict) else value
        return [*map(id, items)] if _is_container(value) else id(value)

    return {name: marks(value) for name, value in vars(module).items()}
