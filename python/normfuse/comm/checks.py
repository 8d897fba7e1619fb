"""The checks of a collective. csrc/collective/request.cc raises the same errors, word for word."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torch import SymInt, Tensor

from normfuse.comm.call import Call, Settings, balanced_split
from normfuse.runtime import checks
from normfuse.runtime.expect import (
    expect,
    expect_absent,
    expect_dtype,
    expect_tensor,
    expect_two_dimensions,
)
from normfuse.runtime.operands import read_tensor
from normfuse.runtime.overlap import Use, check_overlaps, same_view
from normfuse.runtime.request import Request
from normfuse.spec import constants, flags


def check_input(x: Tensor, settings: Settings) -> None:
    expect_tensor("x", x)
    expect_dtype("x", x.dtype, [settings.dtype])
    expect_two_dimensions("x", x)
    if x.shape[1] > settings.hidden:
        raise ValueError(
            f"x has width {x.shape[1]}, but the communicator was made for hidden={settings.hidden}"
        )


def read_tag(tag: Any) -> Any:
    if not isinstance(tag, int | SymInt | Integral):
        raise TypeError("tag must be an integer")
    value: Any = tag if isinstance(tag, SymInt) else int(tag)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"tag is {tag}, but must fit in 64 bits")
    return value


def split_rows(
    op: int, x: Tensor, r: Request, counts: Sequence[int] | None, settings: Settings
) -> list[int]:
    """Each rank's rows, checked against x and the communicator."""
    check_input(x, settings)
    ranks, given = settings.ranks, x.shape[0]
    if r.expert_index is not None:
        expect_two_dimensions("expert_index", r.expert_index)
        given = r.expert_index.shape[0]
    if counts is None:
        counts = [given] * ranks if op == constants.ALL_GATHER else balanced_split(given, ranks)
    else:
        try:
            counts = [c if isinstance(c, int | SymInt) else operator.index(c) for c in counts]
        except TypeError:
            raise TypeError("counts must be a sequence of integers") from None
        if len(counts) != ranks:
            raise ValueError(f"counts has {len(counts)} entries, but there are {ranks} ranks")
        for count in counts:
            if not 0 <= count <= 1 << 30:
                raise ValueError(f"a count is {count}, but must be from 0 to {1 << 30}")
    rows = sum(counts)
    expected = counts[settings.rank] if op == constants.ALL_GATHER else rows
    if given != expected:
        raise ValueError(f"x has {given} rows, but counts {counts} needs {expected}")
    if op == constants.ALL_TO_ALL and rows % ranks:
        raise ValueError(f"x has {rows} rows, but needs a multiple of the {ranks} ranks")
    if rows > settings.max_tokens:
        raise ValueError(
            f"the call has {rows} rows, but the communicator was made for "
            f"max_tokens={settings.max_tokens}"
        )
    return counts


def expect_covered(columns: int, x: Tensor) -> None:
    if columns > x.shape[1]:
        raise ValueError(f"the weights cover {columns} columns, but x has width {x.shape[1]}")


def _dual_uses(call: Call) -> list[Use]:
    uses, column = [Use("gathered", call.gathered, True)], 0
    for suffix, request in (("1", call.first), ("2", call.second)):
        width = expect_tensor(f"weight{suffix}", request.weight).numel()
        column += width
        expect_covered(column, call.x)
        checks.check_request(
            request, call.x, (call.rows, width), (call.rows, width), "collective", suffix
        )
    for suffix, (part, request) in zip("12", call.dual_parts(), strict=True):
        in_gathered = request.out is not None and same_view(request.out, part)
        uses += checks.uses_of(request._replace(out=None) if in_gathered else request, suffix, None)
    return uses


def check_call(call: Call, settings: Settings) -> Call:
    """Check what split_rows has not, and return the call as `read_request` does a request."""
    x, suffix = call.x, "" if call.gathered is None else "1"
    for name in ("x", "add_in", "gathered"):
        if getattr(call, name) is not None:
            read_tensor(name, getattr(call, name), is_real=True)
    call = call._replace(
        first=checks.read_request(x, call.first, suffix, flags.COLLECTIVE_OPTIONS),
        second=checks.read_request(x, call.second, "2", flags.COLLECTIVE_OPTIONS),
    )
    if call.op not in (constants.ALL_REDUCE, constants.REDUCE_SCATTER):
        because = "except in an all-reduce or a reduce-scatter"
        expect_absent(f"expert_index{suffix}", call.first.expert_index, because)
    own, whole = (call.counts[settings.rank], x.shape[1]), (call.rows, x.shape[1])
    shape = own if call.op == constants.REDUCE_SCATTER else whole
    uses = [Use("x", x), Use("add_in", call.add_in)]
    if call.gathered is not None:
        expect("gathered", call.gathered, x.device, [x.dtype], shape)
        uses += _dual_uses(call)
    else:
        expect("add_in", call.add_in, x.device, [x.dtype], shape)
        checks.check_request(call.first, x, shape, own if call.is_sharded else shape, "collective")
        # In an all-to-all, one program writes a row that another has yet to send.
        uses += checks.uses_of(call.first, "", None if call.op == constants.ALL_TO_ALL else "x")
    check_overlaps(uses)
    return call
