"""The gated norm of linear attention and of state-space layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from normfuse.ops import direct, general
from normfuse.ops.direct import spell
from normfuse.ops.general import Asked
from normfuse.ops.options import GateOptions, option_flags, read_group_size
from normfuse.ops.outputs import Output
from normfuse.ops.quant import Quant, Quantized
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.request import Request
from normfuse.spec.flags import PDL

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
    quant: Quant, out: Quantized | None = ..., **options: Unpack[GateOptions],
) -> Quantized: ...  # fmt: skip
@overload
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    quant: Quant | None = ..., out: Tensor | Quantized | None = ..., **options: Unpack[GateOptions],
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
    quant: Quant | None = None,
    out: Output | Quantized = None,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> Any:
    """`rms_norm(x) * activation(gate)`, or with `gate_first` `rms_norm(x * activation(gate))`.

    `round_before_weight` also rounds before a gate that comes after, as Hugging Face does.
    `group_size` and the other options are as in `rms_norm`.
    """
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f'activation is {activation!r}, but must be "silu" or "sigmoid"')
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    sigmoid = activation == "sigmoid"
    group = 0 if group_size is None else read_group_size(group_size)
    # A scale that spans groups needs a y, which the general way makes.
    if gate is not None and (quant is None or not group) and (
        spelled := spell(x, None, weight, quant, out, False, None,
                         eps, 1.0, weight_offset, flags, gate)
    ):  # fmt: skip
        tail: direct.Flat = "gate", gate
        if sigmoid:
            tail += "sigmoid", True
        if gate_first:
            tail += "gate_first", True
        if group:
            tail += "group_size", group
        return direct.run(x, spelled, tail, prefetch)[0]

    request = Request(
        weight=weight, eps=eps, weight_offset=weight_offset, flags=flags,
        gate=expect_tensor("gate", gate), gate_first=bool(gate_first), sigmoid=sigmoid,
        group_size=group,
    )  # fmt: skip
    return general.run(Asked(x, request, quant, out), prefetch=prefetch)[0][0]
