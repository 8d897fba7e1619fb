"""The functions of calls.py, for when autograd may be watching.

Each rank gets the gradient of the sum of all ranks' losses. So a collective's gradient is its
transpose, and a weight's is this rank's share.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse._torch import is_compiling
from normfuse.comm import calls
from normfuse.comm.checks import expect_covered, read_tag, split_rows
from normfuse.comm.endpoint import Endpoint, Traced, endpoint_numbered
from normfuse.comm.options import Counts
from normfuse.ops import general
from normfuse.ops.outputs import Output
from normfuse.ops.quant import Quant, Quantized
from normfuse.ops.sandwich import with_post_norm
from normfuse.runtime.expect import expect, expect_tensor
from normfuse.runtime.hints import for_operator
from normfuse.runtime.operands import read_operands
from normfuse.runtime.request import Request, local
from normfuse.spec.constants import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from normfuse.spec.flags import PDL, ROUND_SUM, SHARDED_RESIDUAL
from normfuse.spec.operands import FORWARD
from normfuse.torch_ops import autograd, library
from normfuse.torch_ops.registry import LIBRARY

_TRANSPOSE = {
    ALL_REDUCE: ALL_REDUCE,
    REDUCE_SCATTER: ALL_GATHER,
    ALL_GATHER: REDUCE_SCATTER,
    ALL_TO_ALL: ALL_TO_ALL,
}
_NOTHING = Request()


def _is_recorded(x: Any, *others: Any) -> bool:
    """What is not, such as a sum of experts, goes on to calls.py, which refuses its gradient."""
    for each in x, *others:
        if isinstance(each, Tensor) and each.requires_grad:
            library.refuse_transforms("collectives")
            return isinstance(x, Tensor)
    return False


def _transposed(ctx: Any, op: int, gradient: Tensor) -> Tensor:
    """Its tag differs from the forward pass's, so that neither can be matched with the other."""
    end: Any = ctx.end.for_backward(gradient) if isinstance(ctx.end, Traced) else ctx.end
    return plain(end, _TRANSPOSE[op], gradient, ctx.counts, None, -1 - ctx.tag, None, ctx.sms)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, end: Endpoint, op: int, counts: list[int], tag: int, sms: int,
        prefetch: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.end, ctx.op, ctx.counts, ctx.tag, ctx.sms = end, op, counts, tag, sms
        return calls.plain(end, op, x, counts, None, tag, prefetch, sms)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _transposed(ctx, ctx.op, gradient), *[None] * 6


class _AddNorm(torch.autograd.Function):
    """One kernel forward. Backward is the local norm's, and then the collective's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, add_in: Tensor | None, residual: Tensor | None, weight: Tensor | None,
        eps: float, multiplier: float, weight_offset: float, flags: int,
        end: Endpoint, op: int, counts: list[int], tag: int, sms: int, prefetch: Tensor | None,
    ) -> Any:  # fmt: skip
        y, total = calls.add_norm(
            end, op, x, add_in, residual, weight, None, None, None, eps, multiplier, weight_offset,
            flags, None, None, None, counts, sms or None, tag, prefetch,
        )  # fmt: skip
        ctx.end, ctx.op, ctx.counts, ctx.tag, ctx.sms = end, op, counts, tag, sms
        scalars = eps, multiplier, weight_offset, bool(flags & PDL)
        ctx.norm = autograd.Forward(x.dtype, True, *scalars)
        ctx.is_sharded = bool(flags & SHARDED_RESIDUAL)
        ctx.save_for_backward(total, weight)
        # A rank that does not use a sharded call's y must still send its gradient.
        ctx.set_materialize_grads(ctx.is_sharded)
        return y, total

    @staticmethod
    def backward(ctx: Any, d_y: Any, d_total: Tensor | None) -> Any:
        total, weight = ctx.saved_tensors
        needs_x, needs_add_in, needs_residual, needs_weight = ctx.needs_input_grad[:4]
        op = ctx.op
        if ctx.is_sharded:  # it is a reduce-scatter, the norm, and a gather
            d_y, op = _transposed(ctx, ALL_GATHER, d_y), REDUCE_SCATTER
        needs = needs_x or needs_add_in, needs_residual, needs_weight
        d_sum, d_residual, d_weight = autograd.gradients(
            ctx.norm, total, weight, None, d_y, d_total, needs
        )
        d_x = None
        if needs_x:
            if d_sum is None:  # peers wait for this rank all the same
                d_sum = torch.zeros_like(total, dtype=ctx.norm.dtype)
            d_x = _transposed(ctx, op, d_sum)
        return d_x, d_sum if needs_add_in else None, d_residual, d_weight, *[None] * 10


def _recorder(function: Any, name: str, first: str, results: str) -> Any:
    """Applies the function. Dynamo gets it as one operator, which AOTAutograd then looks into."""
    LIBRARY.define(
        f"{name}(Tensor(o!) order, int channel, {first}, int op, SymInt[] counts, SymInt tag, "
        f"int max_sms, Tensor? prefetch) -> {results}",
        tags=[torch.Tag.pt2_compliant_tag],
    )

    def traced(order: Tensor, number: int, *given: Any) -> Any:
        return function.apply(*given[:-5], Traced(endpoint_numbered(number), order), *given[-5:])

    LIBRARY.impl(name, traced, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.normfuse, name).default

    def record(
        given: tuple[Any, ...], end: Endpoint, op: int, counts: Counts, tag: int, sms: int,
        prefetch: Tensor | None,
    ) -> Any:  # fmt: skip
        x = given[0]
        counts = split_rows(op, x, _NOTHING, counts, end.settings)
        call = op, counts, read_tag(tag), sms, for_operator(prefetch, x)
        if is_compiling():
            return operator(end.order, end.number, *given, *call)
        return function.apply(*given, end, *call)

    return record


_record_plain = _recorder(_Plain, "recorded_collective", "Tensor x", "Tensor")
_record_add_norm = _recorder(
    _AddNorm,
    "recorded_collective_norm",
    "Tensor x, Tensor? add_in, Tensor? residual, Tensor? weight, float eps, float multiplier, "
    "float weight_offset, int flags",
    "(Tensor, Tensor)",
)


def plain(
    end: Endpoint, op: int, x: Any, counts: Counts, out: Any, tag: int, prefetch: Tensor | None,
    sms: int = 0,
) -> Tensor:  # fmt: skip
    if out is None and torch.is_grad_enabled() and _is_recorded(x):
        result: Tensor = _record_plain((x,), end, op, counts, tag, sms, prefetch)
        return result
    return calls.plain(end, op, x, counts, out, tag, prefetch, sms)


def _sandwich(
    end: Endpoint, op: int, x: Tensor, add_in: Tensor | None, request: Request, counts: Counts,
    sms: int, tag: int, prefetch: Tensor | None,
) -> tuple[Any, Any]:  # fmt: skip
    """In parts, which give the same bits, since its gradient needs the sum over ranks itself."""
    is_sharded = request.flags & SHARDED_RESIDUAL
    counts = split_rows(op, x, _NOTHING, counts, end.settings)
    rows = plain(end, REDUCE_SCATTER if is_sharded else op, x, counts, None, tag, None, sms)
    if add_in is not None:
        expect("add_in", expect_tensor("add_in", add_in), x.device, [x.dtype], rows.shape)
        rows = rows + add_in
    if request.residual is None:
        request = request._replace(residual=torch.full_like(rows, -0.0))  # which changes no bit
    y, total = general.run(
        general.Asked(rows, local(request), None, None, None), prefetch=prefetch
    )[0]
    return plain(end, ALL_GATHER, y, counts, None, tag, None, sms) if is_sharded else y, total


def add_norm(
    end: Endpoint, op: int, x: Any, add_in: Tensor | None, residual: Any, weight: Tensor | None,
    quant: Quant | None, out: Output | Quantized, total: Any, eps: float, multiplier: float,
    weight_offset: float, flags: int, post_weight: Tensor | None, post_eps: float | None,
    scale: object, counts: Counts, max_sms: int | None, tag: int, prefetch: Tensor | None,
) -> tuple[Any, Any]:  # fmt: skip
    keeps_y = out is None or (out is False and total is None and not flags & SHARDED_RESIDUAL)
    allocates = quant is None and keeps_y and (total is None or total is False)
    if not (allocates and _is_recorded(x, add_in, residual, weight, post_weight, scale)):
        return calls.add_norm(
            end, op, x, add_in, residual, weight, quant, out, total, eps, multiplier, weight_offset,
            flags, post_weight, post_eps, scale, counts, max_sms, tag, prefetch,
        )  # fmt: skip

    calls.check_fusion(op, add_in, residual, total, flags)
    if residual is None and total is False:
        flags &= ~ROUND_SUM  # a sum that is not written is not rounded
    request = Request(
        residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset, flags=flags
    )
    r = read_operands(FORWARD, with_post_norm(request, post_weight, post_eps, scale))
    sms = calls.read_max_sms(max_sms)
    if r.post_weight is None:
        given = x, add_in, residual, weight, r.eps, r.multiplier, r.weight_offset, flags
        y, new_total = _record_add_norm(given, end, op, counts, tag, sms, prefetch)
    else:
        y, new_total = _sandwich(end, op, x, add_in, r, counts, sms, tag, prefetch)
    return None if out is False else y, None if total is False else new_total


def gather_dual(
    end: Endpoint, x: Tensor, out: Any, weight1: Tensor, weight2: Tensor, quant1: Quant | None,
    quant2: Quant | None, out1: Any, out2: Any, eps1: float, eps2: float, weight_offset: float,
    flags: int, counts: Counts, max_sms: int | None, tag: int, prefetch: Tensor | None,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    allocates = all([each is None for each in (out, quant1, quant2, out1, out2)])
    if not (allocates and _is_recorded(x, weight1, weight2)):
        return calls.gather_dual(
            end, x, out, weight1, weight2, quant1, quant2, out1, out2, eps1, eps2, weight_offset,
            flags, counts, max_sms, tag, prefetch,
        )  # fmt: skip

    split_rows(ALL_GATHER, x, _NOTHING, counts, end.settings)
    widths = expect_tensor("weight1", weight1).numel(), expect_tensor("weight2", weight2).numel()
    expect_covered(sum(widths), x)
    gathered = plain(end, ALL_GATHER, x, counts, None, tag, None, calls.read_max_sms(max_sms))
    x1, x2, _ = gathered.split([*widths, x.shape[1] - sum(widths)], 1)
    first = local(Request(weight=weight1, eps=eps1, weight_offset=weight_offset, flags=flags))
    second = first._replace(weight=weight2, eps=eps2)
    asked = general.Asked(x1, first, None, None), general.Asked(x2, second, None, None)
    (y1, _), (y2, _) = general.run(*asked, prefetch=prefetch)
    return gathered, y1, y2
