"""The collectives fused with a norm. They round the sum, and leave their inputs unchanged."""

from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Any

import torch.distributed as dist
from torch import Tensor

from normfuse import Fp8, Quantized
from normfuse.comm.call import balanced_split
from normfuse.compat.comm_ops import plain
from normfuse.compat.comm_ops.backend import CommBackend
from normfuse.compat.comm_ops.groups import Group
from normfuse.compat.comm_ops.workspaces import communicator
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_rows, expect_tensor


class FusionOp(IntEnum):
    NONE = 0
    RESIDUAL_RMS_NORM = 1
    RS_RESIDUAL_RMS_NORM = 2
    AG_DUAL_RMS_NORM = 3


@dataclass
class FusionParams:
    """Each function reads the fields of its own operation. Own rows follow the balanced split."""

    fusion_op: FusionOp = FusionOp.NONE
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    norm_weight_2: Tensor | None = None  # all-gather: the second norm's
    eps_2: float = 1e-6
    add_in: Tensor | None = None  # reduce-scatter: added to the own rows before the residual
    residual_reduce_scattered: bool = False  # all-reduce: the residual holds only the own rows
    has_partial_norm_out: bool = False  # all-reduce: also return the own rows of the 16-bit y
    max_token_num: int = 0  # size the workspace for this many rows
    block_quant_fp8: bool = False
    total_num_tokens: int = 0  # all-gather: the rows of all ranks; 0 means that all have as many
    trigger_completion_at_end: bool = False  # keep PDL dependents back until the kernel ends
    fp32_acc: bool = False  # sums are fp32 either way
    max_sm_to_use: int | None = None


def _check(p: FusionParams, op: FusionOp, tensor: Tensor, rank: int, group: Group) -> None:
    if p.fusion_op != op:
        given = FusionOp(p.fusion_op).name
        raise ValueError(f"fusion_op is {given}, but must be {op.name} or NONE")
    expect_rows("tensor", tensor)
    if not 0 <= rank < len(group) or group[rank] != dist.get_rank():
        raise ValueError(
            f"rank is {rank}, but must be the index of global rank {dist.get_rank()} in {group}"
        )


def _needed(p: FusionParams, field: str) -> Tensor:
    value = getattr(p, field)
    if value is None:
        raise ValueError(f"{field} is None, but {FusionOp(p.fusion_op).name} needs it")
    return detached(expect_tensor(field, value))


def _launch_options(p: FusionParams) -> dict[str, Any]:
    return {"max_sms": p.max_sm_to_use, "hold_dependents": p.trigger_completion_at_end}


def _parts(result: Tensor | Quantized) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(y or its FP8 values, the scales, the 16-bit y)"""
    return result if isinstance(result, Quantized) else (result, None, result)


def fused_all_reduce(
    tensor: Tensor,
    rank: int,
    group: Group,
    backend: CommBackend | None = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """(y or its FP8 values, residual_out, scales or None, own rows of y or None)"""
    p = fusion_params
    if p is None or p.fusion_op == FusionOp.NONE:
        return plain.all_reduce(tensor, group, backend)
    _check(p, FusionOp.RESIDUAL_RMS_NORM, tensor, rank, group)
    residual, weight = _needed(p, "residual"), _needed(p, "norm_weight")
    rows = prod(tensor.shape[:-1])
    result, residual_out = communicator(group, tensor, rows, p.max_token_num).all_reduce_rms_norm(
        detached(tensor),
        residual,
        weight,
        p.eps,
        quant=Fp8(keep_unquantized=p.has_partial_norm_out) if p.block_quant_fp8 else None,
        round_sum=True,
        sharded_residual=p.residual_reduce_scattered,
        **_launch_options(p),
    )
    first, scales, y = _parts(result)
    if y is None or not p.has_partial_norm_out:
        return first, residual_out, scales, None
    own = y.view(rows, y.shape[-1]).split(balanced_split(rows, len(group)))[rank]
    # The caller may overwrite y, and must not find its own rows changed.
    return first, residual_out, scales, own.clone() if y is first else own


def fused_reduce_scatter(
    tensor: Tensor,
    rank: int,
    group: Group,
    backend: CommBackend | None = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor | None]:
    """(y or its FP8 values, residual_out, scales or None), each of this rank's own rows."""
    p = fusion_params
    if p is None or p.fusion_op == FusionOp.NONE:
        return plain.reduce_scatter(tensor, group, backend)
    _check(p, FusionOp.RS_RESIDUAL_RMS_NORM, tensor, rank, group)
    residual, weight = _needed(p, "residual"), _needed(p, "norm_weight")
    comm = communicator(group, tensor, len(tensor), p.max_token_num)
    result, residual_out = comm.reduce_scatter_rms_norm(
        detached(tensor),
        residual,
        weight,
        p.eps,
        quant=Fp8() if p.block_quant_fp8 else None,
        round_sum=True,
        add_in=detached(p.add_in),
        **_launch_options(p),
    )
    first, scales, _ = _parts(result)
    return first, residual_out, scales


def fused_all_gather(
    tensor: Tensor,
    rank: int,
    group: Group,
    dim: int = -1,
    backend: CommBackend | None = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """(gathered, y1 or its FP8 values, y2, scales or None). y2 is its own columns of `gathered`.

    A fused call always gathers rows, whatever `dim` says.
    """
    p = fusion_params
    if p is None or p.fusion_op == FusionOp.NONE:
        return plain.all_gather(tensor, group, dim, backend)
    _check(p, FusionOp.AG_DUAL_RMS_NORM, tensor, rank, group)
    weight1, weight2 = _needed(p, "norm_weight"), _needed(p, "norm_weight_2")
    rows = p.total_num_tokens or len(tensor) * len(group)
    gathered = tensor.new_empty((rows, tensor.shape[-1]))
    y2 = gathered[:, weight1.numel() : weight1.numel() + weight2.numel()]
    _, result, _ = communicator(group, tensor, rows, p.max_token_num).all_gather_dual_rms_norm(
        detached(tensor),
        weight1,
        weight2,
        p.eps,
        eps2=p.eps_2,
        counts=balanced_split(rows, len(group)),
        quant=Fp8() if p.block_quant_fp8 else None,
        out=gathered,
        out2=y2,
        **_launch_options(p),
    )
    first, scales, _ = _parts(result)
    return gathered, first, y2, scales
