"""From a collective's arguments to its launch.

On the native transport each function first tries the short way of ops/direct.py. Whatever that or
the object turns down takes the general way, as a `Call`, which also finds the words for an error.
"""

from typing import Any

from torch import Tensor

from normfuse.comm.call import Call, Settings
from normfuse.comm.checks import split_rows
from normfuse.comm.endpoint import Endpoint
from normfuse.comm.options import Counts
from normfuse.ops.direct import spell
from normfuse.ops.experts import with_source
from normfuse.ops.outputs import Output, residual_out_for, with_out
from normfuse.ops.quant import Quant, Quantized
from normfuse.ops.sandwich import POST_NORM_NAMES, is_plain_scale, post_norm_tail, with_post_norm
from normfuse.runtime.expect import expect_integer, expect_tensor
from normfuse.runtime.request import POSITIONAL, Request
from normfuse.spec.constants import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from normfuse.spec.flags import PASS_THROUGH, PDL, SHARDED_RESIDUAL

_UNUSED = Request()
_NO_SECOND = _UNUSED[:POSITIONAL]
_COPIES = PASS_THROUGH | PDL
_COPY = Request(flags=_COPIES)
_POST_NORM_NAMES = tuple(f"{name}1" for name in POST_NORM_NAMES)


def _split(
    s: Settings, op: int, x: Tensor, request: Request, counts: Counts
) -> tuple[list[int], tuple[int, int]]:
    """(each rank's rows, the shape of the result)"""
    counts = split_rows(op, x, request, counts, s)
    return counts, (counts[s.rank] if op == REDUCE_SCATTER else sum(counts), x.shape[1])


def _shape(s: Settings, op: int, x: Any, counts: Any) -> tuple[int, int] | None:
    """That of a scatter's or a gather's result, with no checks but enough to allocate by."""
    try:
        rows, width = x.shape
        if op == ALL_GATHER:
            rows = rows * s.ranks if counts is None else sum(counts)
        else:
            rows = (rows + s.ranks - 1 - s.rank) // s.ranks if counts is None else counts[s.rank]
        return (rows, width) if rows <= s.max_tokens else None
    except Exception:
        return None


def read_max_sms(max_sms: int | None) -> int:
    if max_sms is not None:
        expect_integer("max_sms", max_sms, 1, 2**31 - 1)
    return max_sms or 0


def check_fusion(op: int, add_in: object, residual: object, total: object, flags: int) -> None:
    if add_in is not None and op != REDUCE_SCATTER:
        raise ValueError("add_in must be None except in a reduce-scatter")
    if flags & SHARDED_RESIDUAL and (op != ALL_REDUCE or (residual is None and total is False)):
        raise ValueError("a sharded residual needs an all-reduce and a residual")


def plain(
    end: Endpoint, op: int, x: Any, counts: Counts, out: Any, tag: int, prefetch: Tensor | None,
    sms: int = 0,
) -> Tensor:  # fmt: skip
    if end.serves(x, counts, tag):
        is_resized = out is None and op in (REDUCE_SCATTER, ALL_GATHER)
        shape = _shape(end.settings, op, x, counts) if is_resized else None
        one = spell(x, None, None, None, out, False, None, 1e-6, 1.0, 0.0, _COPIES, None, shape)
        head = op, x, None, None, sms
        if one and end.launch(head + one[0] + _NO_SECOND, one[1], counts, (), tag, prefetch):
            written: Tensor = one[2][0]
            return written

    x, request = with_source(x, _COPY) if op in (ALL_REDUCE, REDUCE_SCATTER) else (x, _COPY)
    counts, shape = _split(end.settings, op, x, request, counts)
    request, result = with_out(request, x, shape, None, out)
    end.submit(Call(op, x, None, None, sms, request, _UNUSED, counts, tag, prefetch))
    return expect_tensor("out", result)


def add_norm(
    end: Endpoint, op: int, x: Any, add_in: Tensor | None, residual: Any, weight: Tensor | None,
    quant: Quant | None, out: Output | Quantized, total: Any, eps: float, multiplier: float,
    weight_offset: float, flags: int, post_weight: Tensor | None, post_eps: float | None,
    scale: object, counts: Counts, max_sms: int | None, tag: int, prefetch: Tensor | None,
) -> tuple[Any, Any]:  # fmt: skip
    """An all-reduce or a reduce-scatter, with its norm: (y, residual_out)."""
    sms = 0 if max_sms is None else read_max_sms(max_sms)
    if end.serves(x, counts, tag) and (residual is not None or total is not None):
        if post_weight is None:
            tail: Any = () if post_eps is None and scale is None else None
        elif add_in is None and (scale is None or is_plain_scale(x, scale)):
            tail = post_norm_tail(_POST_NORM_NAMES, post_weight, eps, post_eps, scale)
        else:
            tail = None
        is_resized = op == REDUCE_SCATTER and type(out) is not Tensor
        shape = _shape(end.settings, op, x, counts) if is_resized else None
        one = tail is not None and spell(
            x, residual, weight, quant, out, total, None, eps, multiplier, weight_offset, flags,
            post_weight if add_in is None else add_in, shape, "1",
        )  # fmt: skip
        head = op, x, add_in, None, sms
        if one and end.launch(
            head + one[0] + _NO_SECOND, one[1], counts, tail + one[3], tag, prefetch
        ):
            return one[2]

    request = Request(
        residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset, flags=flags
    )
    request = with_post_norm(request, post_weight, post_eps, scale)
    check_fusion(op, add_in, residual, total, flags)
    is_sharded = flags & SHARDED_RESIDUAL
    x, request = with_source(x, request)
    counts, shape = _split(end.settings, op, x, request, counts)
    if residual is None and total is None:
        total = x.new_empty(counts[end.settings.rank] if is_sharded else shape[0], shape[1])
    else:
        like = x if residual is None else expect_tensor("residual", residual)
        total = residual_out_for(like, total)
    if out is False and quant is None and total is not None:
        request, y = request._replace(residual_out=total), None
    else:
        request, y = with_out(request, x, shape, quant, out, total)
    end.submit(Call(op, x, add_in, None, sms, request, _UNUSED, counts, tag, prefetch))
    return y, total


def gather_dual(
    end: Endpoint, x: Tensor, out: Any, weight1: Tensor, weight2: Tensor, quant1: Quant | None,
    quant2: Quant | None, out1: Any, out2: Any, eps1: float, eps2: float, weight_offset: float,
    flags: int, counts: Counts, max_sms: int | None, tag: int, prefetch: Tensor | None,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    """An all-gather with its two norms: (gathered, y1, y2)."""
    shape: tuple[int, int] | None
    sms = 0 if max_sms is None else read_max_sms(max_sms)
    if end.serves(x, counts, tag):
        shape1 = shape2 = shape = None
        if out is None or type(out1) is not Tensor or type(out2) is not Tensor:
            shape = _shape(end.settings, ALL_GATHER, x, counts)
            if shape and isinstance(weight1, Tensor) and isinstance(weight2, Tensor):
                shape1, shape2 = (shape[0], weight1.numel()), (shape[0], weight2.numel())
        one = spell(x, None, weight1, quant1, out1, False, None,
                    eps1, 1.0, weight_offset, flags, out, shape1, "1")  # fmt: skip
        two = one and spell(x, None, weight2, quant2, out2, False, None,
                            eps2, 1.0, weight_offset, flags, None, shape2, "2")  # fmt: skip
        if one and two and (out is not None or shape):
            gathered = x.new_empty(shape) if out is None and shape else out
            fixed = (ALL_GATHER, x, None, gathered, sms) + one[0] + two[0]
            written, tail = [gathered, *one[1], *two[1]], one[3] + two[3]
            if end.launch(fixed, written, counts, tail, tag, prefetch):
                return gathered, one[2][0], two[2][0]

    counts, shape = _split(end.settings, ALL_GATHER, x, _UNUSED, counts)
    width1 = expect_tensor("weight1", weight1).numel()
    width2 = expect_tensor("weight2", weight2).numel()
    first = Request(weight=weight1, eps=eps1, weight_offset=weight_offset, flags=flags)
    second = first._replace(weight=weight2, eps=eps2)
    first, y1 = with_out(first, x, (shape[0], width1), quant1, out1)
    second, y2 = with_out(second, x, (shape[0], width2), quant2, out2)
    gathered = x.new_empty(shape) if out is None else out
    end.submit(Call(ALL_GATHER, x, None, gathered, sms, first, second, counts, tag, prefetch))
    return gathered, y1, y2
