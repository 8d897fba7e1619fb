"""Choose each device's backend: the compiled object, JIT Triton, or plain PyTorch."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from normfuse.runtime import checks, devices, objects, reference
from normfuse.runtime.log import log_choice, logs_choices, warn_once
from normfuse.runtime.request import Backward, Norm, backward_from_ffi, from_ffi
from normfuse.spec.targets import BUILDABLE

BackendName = Literal["aot", "jit", "torch"]
FALLBACKS = {"aot": "the object's Triton kernels", "jit": "JIT Triton", "torch": "plain PyTorch"}


class Choice(NamedTuple):
    backend: BackendName
    reason: str
    is_fallback: bool = False


class Backend(NamedTuple):
    """Three functions with the FFI's flat arguments. Each checks them before it writes."""

    norm: Callable[..., Any]
    dual_norm: Callable[..., Any]
    backward: Callable[..., Any]


def checked_backend(
    run_norms: Callable[[list[Norm]], None], run_backward: Callable[[Backward], None]
) -> Backend:
    def norms(count: int, *arguments: Any) -> None:
        run_norms(checks.check_norms(from_ffi(arguments, count)))

    def backward(*arguments: Any) -> None:
        run_backward(checks.check_backward(backward_from_ffi(arguments)))

    return Backend(partial(norms, 1), partial(norms, 2), backward)


def _log_reference(x: Tensor, kernel: str) -> None:
    if logs_choices():
        log_choice(prod(x.shape[:-1]), x.shape[-1], kernel)


def _reference_norms(norms: list[Norm]) -> None:
    for x, request in norms:
        _log_reference(x, "torch_forward")
        reference.norm(x, request)


def _reference_backward(b: Backward) -> None:
    _log_reference(b.d_out, "torch_backward")
    reference.backward(b)


TORCH = checked_backend(_reference_norms, _reference_backward)


def forced_backend() -> str:
    forced = os.environ.get("NORMFUSE_BACKEND") or "auto"
    if forced not in ("auto", "aot", "jit", "torch"):
        raise ValueError(f"NORMFUSE_BACKEND is {forced!r}, but must be auto, aot, jit or torch")
    return forced


def choose(device: torch.device) -> Choice:
    """Which backend serves the device, and why. It launches nothing."""
    forced = forced_backend()
    target = devices.target_of(device)
    if target is None:
        return Choice("torch", f"the kernels do not run on {device.type} tensors")
    if forced == "torch":
        return Choice("torch", "NORMFUSE_BACKEND=torch")
    if forced == "jit":
        if find_spec("triton") is None:
            raise RuntimeError("NORMFUSE_BACKEND=jit needs Triton: pip install triton")
        return Choice("jit", "NORMFUSE_BACKEND=jit")

    module = objects.load()
    if module is not None and module.has_kernels(objects.ffi_device(device)):
        problem = objects.driver_problem(device)
        return Choice("aot", problem or f"the object has images for {target.name}", bool(problem))
    problem = "no compiled object" if module is None else f"no images for {target.name}"
    reason = (
        f"this install of normfuse has {problem}; to build them, run "
        f"`NORMFUSE_ARCHS={target.name} pip install --force-reinstall --no-deps .` in its source"
    )
    if not target.is_prebuilt:
        reason = f"normfuse can be built only for {', '.join(BUILDABLE)}, and not {target.name}"
    if forced == "aot":
        raise RuntimeError(f"NORMFUSE_BACKEND=aot, but {reason}")
    return Choice("jit" if find_spec("triton") else "torch", reason, is_fallback=True)


def _make(name: BackendName) -> Backend:
    if name == "torch":
        return TORCH
    if name == "jit":
        from normfuse.runtime import jit  # only now, since it imports Triton

        return checked_backend(jit.norms, jit.backward)
    module = objects.require()
    # These hand over the GIL: a launch blocks while the queue is full, and so can a first load.
    return Backend(module.norm, module.dual_norm, module.norm_backward)


class _Backends(dict[torch.device, Backend]):
    """A dict, so that the lookup on every call runs no Python."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, Any] = {}  # what `supports` has said, which rests on a choice

    def clear(self) -> None:
        super().clear()
        self.answers.clear()

    def __missing__(self, device: torch.device) -> Backend:
        choice = choose(device)
        if choice.is_fallback:
            warn_once(f"Falling back to {FALLBACKS[choice.backend]}: {choice.reason}")
        self[device] = backend = _make(choice.backend)
        return backend


BACKENDS = _Backends()
