"""The gated norm of linear attention and of state-space layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from normfuse._torch import mark_written, needs_operator
from normfuse.ops import general
from normfuse.ops.general import Asked
from normfuse.ops.options import GateOptions, option_flags, read_group_size
from normfuse.ops.outputs import Fp8, Output, Quantized
from normfuse.runtime.eager import new_like, run_flat
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: None = ..., out: Tensor | None = ..., **options: Unpack[GateOptions],
) -> Tensor: ...  # fmt: skip
@overload
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Fp8, out: Quantized | None = ..., **options: Unpack[GateOptions],
) -> Quantized: ...  # fmt: skip
@overload
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Fp8 | None = ..., out: Tensor | Quantized | None = ..., **options: Unpack[GateOptions],
) -> Any: ...  # fmt: skip
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Fp8 | None = None,
    out: Output | Quantized = None,
    pdl: bool = True,
) -> Any:
    """`rms_norm(x) * activation(gate)`, or with `gate_first` `rms_norm(x * activation(gate))`.

    `round_before_weight` also rounds before a gate that comes after, as Hugging Face does.
    `group_size` and the other options are as in `rms_norm`.
    """
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f'activation is {activation!r}, but must be "silu" or "sigmoid"')
    flags, sigmoid = option_flags(False, round_before_weight, pdl), activation == "sigmoid"
    group = 0 if group_size is None else read_group_size(group_size)
    if quant is not None or gate is None or out is False or needs_operator(x, gate, weight, out):
        request = Request(
            weight=weight, eps=eps, weight_offset=weight_offset, flags=flags,
            gate=expect_tensor("gate", gate), gate_first=bool(gate_first), sigmoid=sigmoid,
            group_size=group,
        )  # fmt: skip
        return general.run(Asked(x, request, quant, out))[0][0]

    y = new_like(x) if out is None else out
    arguments: tuple[object, ...] = (
        x, None, weight, y, None, None, None, None, eps, 1.0, weight_offset, 1.0, flags,
        "gate", gate,
    )  # fmt: skip
    if sigmoid or gate_first or group:
        arguments += "sigmoid", sigmoid, "gate_first", bool(gate_first), "group_size", group
    run_flat(arguments)
    if out is not None:
        mark_written((out,))
    return y
