"""Tell an integrator, without launching, whether a call will run and on which path."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from normfuse._torch import has_own_dispatch, is_compiling
from normfuse.ops.options import read_group_size
from normfuse.ops.outputs import with_out
from normfuse.ops.quant import Fp8, Int8, Mx, Nvfp4, Quant
from normfuse.runtime import backends, checks, devices
from normfuse.runtime.expect import expect_absent, expect_device, expect_integer
from normfuse.runtime.request import Request

Fusion = Literal["sandwich", "gate", "rope", "experts"]
MOST_ANSWERS = 1024


@dataclass(frozen=True)
class Support:
    """True if the call will run. `reason` says why it takes `backend`, or why it is refused."""

    backend: backends.BackendName | None
    reason: str

    def __bool__(self) -> bool:
        return self.backend is not None


def _read_rotary_width(rotary_width: int | None, width: int) -> int:
    rotary_width = width if rotary_width is None else rotary_width
    expect_integer("rotary_width", rotary_width, 0, width)
    if rotary_width % 2:
        raise ValueError(f"rotary_width is {rotary_width}, but must be even")
    return rotary_width


def supports(
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | int | None = None,
    *,
    weight_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    quant: Quant | None = None,
    fusion: Fusion | None = None,
    group_size: int | None = None,
    rotary_width: int | None = None,
) -> Support:
    """Will a norm of this kind run on `device` (by default the current GPU)?

    `fusion` asks about one of those in place of `add_rms_norm`. A "rope" has a head's `width`, and
    rotates all of it unless there is a `rotary_width`.

    The answer holds for any row count, strides and options. It touches no GPU memory, and is
    remembered, so asking on every step is cheap.
    """
    question = width, dtype, weight_dtype, residual_dtype, quant, fusion, group_size, rotary_width
    try:
        device = devices.resolve(device)
        key = None if is_compiling() else _key(device, *question)
        return _ask(device, *question) if key is None else _recall(key, device, question)
    # torch asserts when it is asked about a GPU that it has not got.
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        return Support(None, str(error))


def _key(
    device: torch.device, width: Any, dtype: Any, weight_dtype: Any, residual_dtype: Any,
    quant: Any, fusion: Any, group_size: Any, rotary_width: Any,
) -> Hashable:  # fmt: skip
    """All that an answer depends on, or None if it is not to be kept. 1, True and 1.0 are equal as
    keys, but do not get one answer."""
    format: list[Any] = []
    if quant is not None:
        if type(quant) not in (Fp8, Mx, Nvfp4, Int8):
            return None
        for value in (type(quant), *vars(quant).values()):
            if not isinstance(value, Tensor):
                format += value, type(value)
            elif has_own_dispatch(value):
                return None
            else:
                format += value.device, value.dtype, value.layout, value.numel(), value.ndim
    if type(width) is not int:
        return None
    key: tuple[Any, ...] = (
        os.environ.get("NORMFUSE_BACKEND"), device, width, dtype, weight_dtype, residual_dtype,
        tuple(format), fusion, group_size, type(group_size), rotary_width, type(rotary_width),
    )  # fmt: skip
    return key


def _recall(key: Hashable, device: torch.device, question: tuple[Any, ...]) -> Support:
    answers = backends.BACKENDS.answers
    try:
        answer: Support | None = answers.get(key)
    except TypeError:  # an argument is unhashable
        return _ask(device, *question)
    if answer is None:
        if len(answers) >= MOST_ANSWERS:
            answers.clear()
        answer = answers[key] = _ask(device, *question)
    return answer


def _ask(
    device: torch.device, width: int, dtype: torch.dtype, weight_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None, quant: Quant | None, fusion: Fusion | None,
    group_size: int | None, rotary_width: int | None,
) -> Support:  # fmt: skip
    """What is wrong with the machine is raised, and so not kept, since it may be mended."""

    def stand_in(of: torch.dtype | None, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=of or dtype, device="meta")

    choice = backends.choose(device)
    try:
        x = stand_in(dtype, 1, width)
        weight, one = stand_in(weight_dtype, width), stand_in(torch.int32, 1, 1)
        if fusion == "rope":
            expect_absent("quant", quant, 'when fusion is "rope"')
            rotary_width = _read_rotary_width(rotary_width, width)
        else:
            expect_absent("rotary_width", rotary_width, 'unless fusion is "rope"')
        table = stand_in(torch.float32, 1, rotary_width or 0)
        operands = {
            None: {},
            "sandwich": {"post_weight": weight},
            "gate": {"gate": x},
            "rope": {"cos_sin": table, "positions": one[0, 0]},
            "experts": {"expert_index": one, "expert_gates": stand_in(dtype, 1, 1)},
        }
        if fusion not in operands:
            names = ", ".join(filter(None, operands))
            raise ValueError(f"fusion is {fusion!r}, but must be None or one of {names}")
        adds = residual_dtype is not None or (fusion not in ("gate", "rope") and not group_size)
        request = Request(
            stand_in(residual_dtype, 1, width) if adds else None, weight, **operands[fusion],
            group_size=0 if group_size is None else read_group_size(group_size),
        )  # fmt: skip
        for name in "scale", "global_scale":
            if quant is not None and isinstance(scale := getattr(quant, name, None), Tensor):
                expect_device(name, scale, device)
                on_meta: dict[str, Any] = {name: scale.to("meta")}
                quant = replace(quant, **on_meta)
        request, _ = with_out(request, x, x.shape, quant, None)
        checks.check_norms([(x, request._replace(out=x))])
    except (TypeError, ValueError) as error:
        return Support(None, str(error))
    return Support(choice.backend, choice.reason)
