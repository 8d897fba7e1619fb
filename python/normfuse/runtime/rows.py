"""Turn tensors of any rank and strides into kernel parameters, with no copy.

csrc/launch/rows.h and Operands::job are its twins.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.runtime.formats import job_fields, scales_in_row
from normfuse.runtime.operands import given
from normfuse.runtime.request import (
    Backward,
    Request,
    computes_scales,
    given_flags,
    job_flags,
    shape_of,
    vectorized_tensors,
)
from normfuse.spec import constants, flags, formats, jobs
from normfuse.spec.constants import MAX_LAUNCH_ROWS
from normfuse.spec.jobs import View
from normfuse.spec.operands import BACKWARD, FORWARD
from normfuse.spec.table import Table

ABSENT = View(0, 0, 0, 0)
_UNSET = {"view": ABSENT, "fp32": 0.0}


def is_aligned(*tensors: Tensor | None) -> bool:
    """Can the aligned kernels, which move eight columns at once, serve these tensors?"""
    for tensor in tensors:
        if tensor is None:
            continue
        *steps, last = tensor.stride()
        multiples = [s for s, size in zip(steps, tensor.shape, strict=False) if size > 1]
        if last != 1 or any(value % constants.VECTOR for value in (tensor.shape[-1], *multiples)):
            return False
        if tensor.data_ptr() % min(16, constants.VECTOR * tensor.element_size()):
            return False
    return True


def request_is_aligned(r: Request) -> bool:
    """Groups, and the two halves of what rotates, must start at whole vectors too."""
    pairs = 0 if r.cos_sin is None else r.cos_sin.shape[1] // 2
    return not (r.group_size | pairs) % constants.VECTOR and is_aligned(*vectorized_tensors(r))


class Launch(NamedTuple):
    rows: int
    heads: int
    views: dict[str, View]


def launches(shape: Sequence[int], followers: dict[str, Tensor]) -> Iterator[Launch]:
    """Cover the rows of `shape`. Each follower has its leading dimensions, and then columns."""
    tensors = followers.values()
    axes: list[tuple[int, list[int]]] = []  # innermost first
    for dim in reversed(range(len(shape) - 1)):
        if shape[dim] == 1:
            continue
        strides = [tensor.stride(dim) for tensor in tensors]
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
    for outermost_first in product(*reversed(starts)):
        start = outermost_first[::-1]
        views = {}
        for i, (field, tensor) in enumerate(followers.items()):
            offset = sum(at * strides[i] for at, (_, strides) in zip(start, axes, strict=True))
            address = tensor.data_ptr() + offset * tensor.element_size()
            column = tensor.stride(-1) if tensor.shape[-1] > 1 else 0
            views[field] = View(address, outer_strides[i], inner_strides[i], column)
        heads = min(steps[0], inner - start[0])
        yield Launch(heads * min(steps[1], outer - start[1]), heads, views)


def followers(table: Table, source: Tensor, r: Any) -> dict[str, Tensor]:
    """By field, each tensor that a job views, given the rows' leading dimensions. Those whose rows
    a kernel looks up are left to make_job."""
    looks_up = table is FORWARD and r.expert_index is not None
    leading = (shape_of(source, r) if looks_up else source.shape)[:-1]
    views = {} if looks_up else {table.source: source}
    layout = jobs.JOB if table is FORWARD else jobs.BACKWARD_JOB
    for row, tensor in given(table, r):
        if layout.get(row.field) != "view" or row.shape == "table":
            continue
        if row.shape == "scales" and computes_scales(r):
            continue
        if row.shape == "per_row":
            tensor = tensor.unsqueeze(-1)
        elif row.shape == "values" and r.pad_values:
            tensor = tensor[: prod(leading)].view(*leading, tensor.shape[1])
        elif row.shape in ("columns", "scales", "one", "pairs"):
            tensor = tensor.flatten().expand(*leading, -1)
        elif row.shape == "positions":
            tensor = tensor.unsqueeze(-1) if r.axes is None else tensor.movedim(0, -1)
            tensor = tensor.unsqueeze(-2).expand(*leading, -1)
        views[row.field] = tensor
    if table is FORWARD and (computes_scales(r) or r.pad_values):
        places = torch.empty(*leading, 1 << constants.PLACE_SHIFT, dtype=torch.uint8, device="meta")
        views["place"] = places[..., : scales_in_row(r, source.shape[-1])]
    return views


def forward_launches(x: Tensor, r: Request) -> Iterator[Launch]:
    """Each group is a row to the kernel. One group's weight, or a static scale, serves them all."""
    shape, views = shape_of(x, r), followers(FORWARD, x, r)
    group = r.group_size or shape[-1]
    groups, by_block = shape[-1] // group, computes_scales(r)
    for field, tensor in views.items() if groups > 1 else []:
        if tensor.shape[-1] > group or field == "quantized" or (field == "place" and by_block):
            views[field] = tensor.unflatten(-1, (groups, -1))
        else:
            views[field] = tensor.unsqueeze(-2).expand(*shape[:-1], groups, -1)
    return launches((*shape[:-1], groups, group) if groups > 1 else shape, views)


def matrix_view(tensor: Tensor | None) -> View:
    if tensor is None:
        return ABSENT
    steps = [s if n > 1 else 0 for s, n in zip(tensor.stride(), tensor.shape, strict=True)]
    return View(tensor.data_ptr(), 0, steps[0], steps[-1])


def _looked_up(x: Tensor, r: Request) -> dict[str, Any]:
    """An index has 32 bits, so it can reach no further."""
    fields: dict[str, Any] = {}
    if r.cos_sin is not None:
        rows, columns = r.cos_sin.shape
        fields |= {"cos_sin": matrix_view(r.cos_sin), "table_rows": min(rows, 2**31 - 1)}
        fields |= {"pairs": columns // 2}
    if r.expert_index is not None:
        fields |= {"x": matrix_view(x), "expert_rows": min(len(x), 2**31 - 1)}
        fields |= {"top_k": r.expert_index.shape[-1]}
    if computes_scales(r):
        fields["scales"] = matrix_view(r.scales)
    return fields


def _fields(table: Table, r: Any, width: int, options: int, launch: Launch) -> dict[str, Any]:
    return {
        "rows": launch.rows,
        "heads": launch.heads,
        "width": width,
        "flags": options & 0xFFFFFFFF,
        "high_flags": options >> 32,
        "inverse_width": 1 / width,
        **{row.name: float(getattr(r, row.name)) for row in table.scalars},
        # The kernels read no weight as zeros.
        **({"weight_offset": 1.0} if r.weight is None else {}),
        **launch.views,
    }


def _filled(layout: jobs.Layout, fields: dict[str, Any]) -> list[Any]:
    return [fields.get(name, _UNSET.get(kind, 0)) for name, kind in layout.items()]


def make_job(x: Tensor, r: Request, launch: Launch) -> jobs.Job:
    width = r.group_size or max(x.shape[-1], 1)
    element = formats.DTYPE["e5m2" if r.values is None else DTYPE_NAMES[r.values.dtype]]
    options = job_flags(r) | (0 if r.values is None else element.flag)
    fields = _fields(FORWARD, r, width, options, launch)
    fields["largest"] = element.largest
    fields |= _looked_up(x, r)
    if r.post_weight is not None:
        fields["post_offset"] = float(r.weight_offset)
    if r.flags & flags.PASS_THROUGH:
        fields["multiplier"] = 1.0
    fields |= {"static_scale": 1.0} if r.values is None else job_fields(r, shape_of(x, r))
    if "place" in fields:
        fields["place"] = fields["place"]._replace(column=0)
    return jobs.Job._make(_filled(jobs.JOB, fields))


def make_backward_job(b: Backward, launch: Launch, partials: int) -> jobs.BackwardJob:
    outputs = {
        constants.WANT_X: b.d_x,
        constants.WANT_RESIDUAL: b.d_residual,
        constants.WANT_WEIGHT: b.d_weight,
        constants.WANT_GATE: b.d_gate,
    }
    wanted = sum(bit for bit, output in outputs.items() if output is not None)
    group = b.group_size or b.d_out.shape[-1]
    fields = _fields(BACKWARD, b, group, given_flags(BACKWARD, b), launch)
    fields |= {"partials": partials, "wanted": wanted, "groups": b.d_out.shape[-1] // group}
    return jobs.BackwardJob._make(_filled(jobs.BACKWARD_JOB, fields))
