"""Turn tensors of any rank and strides into kernel parameters, with no copy.

csrc/norm/rows.h and Request::job are its twins.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse import abi, catalog
from normfuse.request import Request

MAX_LAUNCH_ROWS = 1 << 22  # HIP limits a grid to 2^32 threads
ABSENT = abi.Operand(0, 0, 0, 0)


def is_aligned(*tensors: Tensor | None) -> bool:
    """Can the aligned kernels, which move eight columns at once, serve these tensors?"""
    for tensor in tensors:
        if tensor is None:
            continue
        *steps, last = tensor.stride()
        multiples = [s for s, size in zip(steps, tensor.shape, strict=False) if size > 1]
        if last != 1 or any(value % catalog.VECTOR for value in (tensor.shape[-1], *multiples)):
            return False
        if tensor.data_ptr() % min(16, catalog.VECTOR * tensor.element_size()):
            return False
    return True


class Launch(NamedTuple):
    rows: int
    heads: int
    operands: list[abi.Operand]


def launches(shape: Sequence[int], tensors: Sequence[Tensor | None]) -> Iterator[Launch]:
    """Cover the rows of `shape`. Each tensor has its leading dimensions, and then columns."""
    axes: list[tuple[int, list[int]]] = []  # innermost first
    for dim in reversed(range(len(shape) - 1)):
        if shape[dim] == 1:
            continue
        strides = [0 if tensor is None else tensor.stride(dim) for tensor in tensors]
        if axes and strides == [stride * axes[-1][0] for stride in axes[-1][1]]:
            axes[-1] = axes[-1][0] * shape[dim], axes[-1][1]
        else:
            axes.append((shape[dim], strides))
    # The kernel takes the two longest axes, and the host loops over any others.
    if len(axes) > 2:
        axes.sort(key=lambda axis: -axis[0])
    axes += [(1, [0] * len(tensors))] * (2 - len(axes))

    (inner, inner_strides), (outer, outer_strides) = axes[:2]
    steps = [MAX_LAUNCH_ROWS, max(1, MAX_LAUNCH_ROWS // inner), *[1] * (len(axes) - 2)]
    starts = [range(0, size, step) for (size, _), step in zip(axes, steps, strict=True)]
    for start in product(*starts):
        operands = []
        for i, tensor in enumerate(tensors):
            if tensor is None:
                operands.append(ABSENT)
                continue
            offset = sum(at * strides[i] for at, (_, strides) in zip(start, axes, strict=True))
            address = tensor.data_ptr() + offset * tensor.element_size()
            column = tensor.stride(-1) if tensor.shape[-1] > 1 else 0
            operands.append(abi.Operand(address, outer_strides[i], inner_strides[i], column))
        heads = min(steps[0], inner - start[0])
        yield Launch(heads * min(steps[1], outer - start[1]), heads, operands)


def per_row(tensor: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """A view of one row, or one value, repeated for each row of `shape`."""
    if tensor is None:
        return None
    return tensor.view(-1).expand(*shape[:-1], tensor.numel())


def job_tensors(x: Tensor, r: Request) -> list[Tensor | None]:
    """A Job's operands, each with x's leading dimensions."""
    if r.scales is not None and r.has_dynamic_scales:
        scales: Tensor | None = r.scales.view(*x.shape[:-1], r.scales.shape[1])
    else:
        scales = per_row(r.scales, x.shape)
    rstd = None if r.rstd is None else r.rstd.unsqueeze(-1)
    return [
        x,
        r.residual,
        per_row(r.weight, x.shape),
        r.out,
        r.residual_out,
        rstd,
        r.values,
        scales,
    ]


def make_job(r: Request, width: int, launch: Launch) -> abi.Job:
    def is_of(tensor: Tensor | None, *dtypes: torch.dtype) -> bool:
        return tensor is not None and tensor.dtype in dtypes

    facts = {
        abi.HAS_RESIDUAL: r.residual is not None,
        abi.HAS_WEIGHT: r.weight is not None,
        abi.HAS_OUT: r.out is not None,
        abi.HAS_RESIDUAL_OUT: r.residual_out is not None,
        abi.HAS_RSTD: r.rstd is not None,
        abi.HAS_FP8: r.values is not None,
        abi.HAS_SCALES: r.scales is not None,
        abi.WEIGHT_FP32: is_of(r.weight, torch.float32),
        abi.RESIDUAL_FP32: is_of(r.residual, torch.float32),
        abi.FP8_E5M2: is_of(r.values, torch.float8_e5m2, torch.float8_e5m2fnuz),
    }
    flags = r.flags if r.residual is not None else r.flags & ~abi.ROUND_SUM
    scalars = (
        launch.rows,
        launch.heads,
        width,
        flags | sum(bit for bit, holds in facts.items() if holds),
        float(r.eps),
        1 / width,
        float(r.multiplier),
        1.0 if r.weight is None else float(r.weight_offset),
    )
    fp8_max = 0.0 if r.values is None else torch.finfo(r.values.dtype).max
    return abi.Job._make((*scalars, *launch.operands, float(r.static_scale), fp8_max))
