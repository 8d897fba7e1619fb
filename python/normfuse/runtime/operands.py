"""Interprets a table in spec/operands.py: reads a call's arguments, and checks each by its row.

csrc/launch/operands.h is the other interpreter. Both make the same checks in the same order, and
raise the same errors, word for word.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.devices import DTYPES
from normfuse.runtime.expect import (
    expect_absent,
    expect_device,
    expect_dtype,
    expect_integer,
    expect_memory,
    expect_number,
    expect_one_element,
    expect_shape,
    expect_tensor,
)
from normfuse.spec.constants import MAX_WIDTH
from normfuse.spec.operands import BACKWARD, FORWARD
from normfuse.spec.stages import FAMILIES
from normfuse.spec.table import Function, Operand, Scalar, Table
from normfuse.spec.table import Tensor as Row

FP32_MAX = torch.finfo(torch.float32).max
REFUSALS = {"dual": "in a dual norm", "collective": "in a collective"}
# Taken now, since torch.compile cannot trace the first use of a cached property.
_READING_ORDER = {table.name: table.in_reading_order for table in (FORWARD, BACKWARD)}


def given(table: Table, r: Any) -> list[tuple[Row, Tensor]]:
    return [(row, t) for row in table.tensors if (t := getattr(r, row.name)) is not None]


def read_tensor(name: str, value: object, is_real: bool) -> None:
    tensor = expect_tensor(name, value)
    if is_real:
        expect_memory(name, tensor)


def _read_scalar(row: Scalar, value: Any, suffix: str) -> Any:
    if value is None and not row.positional:
        return row.default
    if not row.is_integer:
        return expect_number(row.label(suffix), value)
    value = int(value) if isinstance(value, bool) else value
    expect_integer(row.label(suffix), value, 0, 1 if row.domain == "switch" else MAX_WIDTH)
    return bool(value) if row.domain == "switch" else value


def read_operands(table: Table, r: Any, suffix: str = "", is_real: bool = False) -> Any:
    """Check each argument's type, as the FFI does in reading it. Returns r with plain scalars."""
    converted = {}
    for row in _READING_ORDER[table.name]:
        value = getattr(r, row.name)
        if not isinstance(row, Row):
            if row.domain == "count" or type(value) is not type(row.default):
                converted[row.name] = _read_scalar(row, value, suffix)
        elif value is not None or row.required:
            read_tensor(row.name + suffix, value, is_real)
    return r._replace(**converted)


def _check_company(table: Table, r: Any, function: Function, suffix: str) -> None:
    """May these operands be given to this function, and together?"""
    operands: list[tuple[Operand, str]] = [(row, row.name + suffix) for row, _ in given(table, r)]
    for scalar in table.scalars:
        if not scalar.positional and getattr(r, scalar.name) != scalar.default:
            operands.append((scalar, scalar.label(suffix)))
    families, narrowest = frozenset(FAMILIES), ""
    for row, name in operands:
        if function in row.refused_by:
            expect_absent(name, row, REFUSALS[function])
        if row.needs and getattr(r, row.needs) is None:
            expect_absent(name, row, f"when there is no {row.needs}")
        if not families & row.families:
            raise ValueError(f"{name} cannot be combined with {narrowest}")
        if families - row.families:
            families, narrowest = families & row.families, name


def _weight_width(r: Any, width: int, suffix: str) -> int:
    """With groups, a weight may have the width of one."""
    group = r.group_size or width
    if group == width:
        return width
    if width % group:
        raise ValueError(f"group_size is {group}, but must divide the width, which is {width}")
    if r.rstd is not None:
        raise ValueError(f"rstd{suffix} cannot be combined with group_size")
    if r.weight is None:
        return width
    if tuple(r.weight.shape) not in ((width,), (group,)):
        raise ValueError(
            f"weight{suffix} has shape {list(r.weight.shape)}, "
            f"but must have shape [{width}] or [{group}]"
        )
    columns: int = r.weight.shape[0]
    return columns


def check_operands(
    table: Table,
    r: Any,
    source: Tensor,
    shapes: tuple[Sequence[int], Sequence[int]],
    function: Function,
    suffix: str,
) -> None:
    """The caller checks the tensors that a format describes, scratch space, and the shapes of the
    experts and of a rotation. An owner's tensors have the second of the shapes."""
    _check_company(table, r, function, suffix)
    columns = _weight_width(r, shapes[0][-1], suffix)
    # Others may take their dtype from a required tensor, so those come first.
    for row, tensor in sorted(given(table, r), key=lambda pair: not pair[0].required):
        if row.shape in ("values", "scales", "scratch"):
            continue
        name, rows = row.name + suffix, shapes[row.by_owner]
        dtypes = [DTYPES[dtype] for dtype in row.dtypes]
        if row.like:
            like = source if row.like == table.source else getattr(r, row.like)
            dtypes.insert(0, source.dtype if like is None else like.dtype)
        expect_device(name, tensor, source.device)
        expect_dtype(name, tensor.dtype, dtypes)
        shape = {"rows": rows, "columns": [columns], "per_row": rows[:-1]}.get(row.shape)
        if shape is not None:
            expect_shape(name, tensor, shape)
        if row.shape == "one":
            expect_one_element(name, tensor)
    for scalar in table.scalars:
        value = getattr(r, scalar.name)
        if scalar.domain == "not_negative" and not 0 <= value <= FP32_MAX:
            name = scalar.label(suffix)
            raise ValueError(f"{name} is {value:g}, but must be finite and not negative")
        if scalar.domain == "finite" and not abs(value) <= FP32_MAX:
            raise ValueError(f"{scalar.label(suffix)} is {value:g}, but must be finite")
