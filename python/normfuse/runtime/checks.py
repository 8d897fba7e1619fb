"""The checks of a whole call. csrc/norm/request.cc raises the same errors, word for word."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normfuse.runtime.expect import (
    expect_absent,
    expect_device,
    expect_dtype,
    expect_rows,
    expect_shape,
    expect_tensor,
    expect_two_dimensions,
    expect_width,
)
from normfuse.runtime.formats import check_format, scale_spans_groups
from normfuse.runtime.operands import check_operands, given, read_operands, read_tensor
from normfuse.runtime.overlap import Use, check_overlaps
from normfuse.runtime.request import (
    Backward,
    Norm,
    Request,
    computes_scales,
    shape_of,
    suffixes,
)
from normfuse.spec import flags, formats
from normfuse.spec.constants import POSITION_AXES
from normfuse.spec.operands import BACKWARD, FORWARD
from normfuse.spec.table import Function, Table

_ROPE_NAMES = {
    "x1": "q", "weight1": "q_weight", "out1": "q_out",
    "x2": "k", "weight2": "k_weight", "out2": "k_out",
}  # fmt: skip
_NUMBERED = r"\b(x|weight|out|eps|cos_sin|positions|axes)[12]\b"


def name_as_rope(error: Exception) -> None:
    """qk_rms_norm_rope runs as a dual norm, whose errors number its arguments."""
    error.args = (re.sub(_NUMBERED, lambda name: _ROPE_NAMES.get(name[0], name[1]), str(error)),)


def read_request(x: Tensor, r: Request, suffix: str, allowed: int, is_real: bool = True) -> Request:
    """Returns it with the flags that stand for in-place outputs replaced by those tensors."""
    r = read_operands(FORWARD, r, suffix, is_real)
    if r.flags & ~allowed:
        raise ValueError(f"flags has bits {r.flags & ~allowed} that this call does not take")
    if r.flags & flags.OUT_IS_X:
        expect_absent(f"out{suffix}", r.out, "when the flags put it in place")
        r = r._replace(out=x, flags=r.flags & ~flags.OUT_IS_X)
    if r.flags & flags.RESIDUAL_OUT_IS_RESIDUAL:
        expect_absent(f"residual_out{suffix}", r.residual_out, "when the flags put it in place")
        residual = expect_tensor(f"residual{suffix}", r.residual)
        r = r._replace(residual_out=residual, flags=r.flags & ~flags.RESIDUAL_OUT_IS_RESIDUAL)
    return r


def source_shape(x: Tensor, r: Request) -> Sequence[int]:
    """`shape_of`, once the experts have been checked for what it reads."""
    if r.expert_index is not None:
        expect_two_dimensions("x", x)
        expect_width("expert_index", expect_tensor("expert_index", r.expert_index))
    return shape_of(x, r)


def _check_rotation(r: Request, x: Tensor, suffix: str) -> None:
    if x.dim() < 2:
        raise ValueError(f"x{suffix} has shape {list(x.shape)}, but must end in [heads, width]")
    table = r.cos_sin
    if table.dim() != 2 or table.shape[1] % 2 or table.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos_sin{suffix} has shape {list(table.shape)}, "
            f"but must be [positions, R] for an even R up to {x.shape[-1]}"
        )
    first = [] if r.axes is None else [POSITION_AXES]
    expect_shape(f"positions{suffix}", r.positions, [*first, *x.shape[:-2]])
    if r.axes is not None:
        expect_shape(f"axes{suffix}", r.axes, [table.shape[1] // 2])


def check_request(
    r: Request,
    x: Tensor,
    shape: Sequence[int],
    owner_shape: Sequence[int],
    function: Function,
    suffix: str = "",
) -> None:
    """`shape` is that of the rows that the epilogue sees. A sharded residual has its own."""
    has_other = r.residual_out is not None or r.rstd is not None
    if r.values is None and not (has_other and not r.flags & flags.SHARDED_RESIDUAL):
        expect_tensor(f"out{suffix}", r.out)
    check_operands(FORWARD, r, x, (shape, owner_shape), function, suffix)
    for row, tensor in given(FORWARD, r) if r.flags & flags.PASS_THROUGH else []:
        if row.by_owner:
            expect_absent(row.name + suffix, tensor, "when rows pass through")
    if r.expert_index is not None:
        expect_shape(f"expert_gates{suffix}", r.expert_gates, r.expert_index.shape)
    if r.expert_shared is not None:
        expect_shape(f"expert_shared{suffix}", r.expert_shared, shape_of(x, r))
    if r.cos_sin is not None:
        _check_rotation(r, x, suffix)
    asks = r.flags & (formats.FORMAT_FLAGS | flags.POWER_OF_TWO)
    if asks or r.values is not None or r.scales is not None:
        check_format(r, x.device, shape, suffix)
    if r.out is None and scale_spans_groups(r, x.shape[-1]):
        raise TypeError(f"out{suffix} must be a tensor when a scale covers more than one group")


def uses_of(r: Any, suffix: str, source: str | None, table: Table = FORWARD) -> list[Use]:
    """`source` names the source of rows, if an output may be exactly that. Any token may read any
    row of the experts, so there `out` may replace only the shared expert."""
    if source and r.expert_index is not None:
        source = f"expert_shared{suffix}"
    return [
        Use(
            row.name + suffix,
            tensor,
            row.written or (row.shape == "scales" and computes_scales(r)),
            source if row.replaces == table.source else row.replaces and row.replaces + suffix,
        )
        for row, tensor in given(table, r)
    ]


def check_norms(norms: Sequence[Norm], is_real: bool = True) -> list[Norm]:
    """Check one norm, or the two of a dual norm, and return them as `read_request` does."""
    function: Function = "norm" if len(norms) == 1 else "dual"
    first, read, uses = norms[0][0], [], []
    for (x, r), suffix in zip(norms, suffixes(len(norms)), strict=True):
        read_tensor(f"x{suffix}", x, is_real)
        read.append((x, read_request(x, r, suffix, flags.LOCAL_OPTIONS, is_real)))
    for (x, r), suffix in zip(read, suffixes(len(norms)), strict=True):
        name = f"x{suffix}"
        expect_rows(name, x)
        expect_device(name, x, first.device)
        expect_dtype(name, x.dtype, [first.dtype])
        shape = source_shape(x, r) if function == "norm" else x.shape
        check_request(r, x, shape, shape, function, suffix)
        uses += [Use(name, x), *uses_of(r, suffix, name)]
    if is_real:
        check_overlaps(uses)
    return read


def check_backward(b: Backward, is_real: bool = True) -> Backward:
    """All but the shape of `partials`, which the package makes itself."""
    read_tensor("d_out", b.d_out, is_real)
    b = read_operands(BACKWARD, b, "", is_real)
    expect_rows("d_out", b.d_out)
    check_operands(BACKWARD, b, b.d_out, (b.d_out.shape, b.d_out.shape), "norm", "")
    if b.gate is not None or b.group_size:
        expect_dtype("saved", b.saved.dtype, [b.d_out.dtype])
    if is_real:
        check_overlaps([Use("d_out", b.d_out), *uses_of(b, "", None, BACKWARD)])
    return b
