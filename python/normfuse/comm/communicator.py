"""The public collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.comm.call import Call
from normfuse.comm.checks import split_rows
from normfuse.comm.connect import Config, connect
from normfuse.comm.connection import Connection
from normfuse.comm.endpoint import Endpoint
from normfuse.comm.options import AllReduceOptions, Counts, GatherOptions, ReduceScatterOptions
from normfuse.comm.shapes import as_given, as_rows, given_shape
from normfuse.ops.experts import Source, with_source
from normfuse.ops.options import option_flags
from normfuse.ops.outputs import Fp8, Output, Quantized, residual_out_for, with_out
from normfuse.ops.sandwich import with_post_norm
from normfuse.runtime.expect import expect_integer, expect_tensor
from normfuse.runtime.request import Request
from normfuse.spec import constants, flags

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

TransportName = Literal["auto", "native", "iris", "torch"]
_UNUSED = Request()
_COPY = Request(flags=flags.PASS_THROUGH | flags.PDL)


class Communicator:
    """One rank's end of a group's collectives. Every rank makes the same calls in the same order.

    The sum over ranks is taken in fp32 in rank order and rounded once, and a fused call equals the
    plain one followed by the local norm, bit for bit. A wait that outlasts `timeout` seconds fills
    the outputs with NaN; `check()` and every later call then raise CollectiveError.
    Calls are matched by position, so give each a `tag`, such as its step: ranks whose tags differ
    then get that error, and not a wrong sum.

    max_tokens, hidden: the most rows and columns, before a scatter or after a gather.
    device: where the tensors will be; by default the current GPU, or the CPU if there is none.
    push_limit: the largest all-reduce, in bytes, that takes the algorithm for few rows.
    max_sms: the most SMs that a call may occupy, and so the most blocks that it may launch.
    persistent: launch at most one block for each SM, and loop over rows.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        max_tokens: int,
        hidden: int,
        dtype: torch.dtype = torch.bfloat16,
        timeout: float = 600.0,
        transport: TransportName = "auto",
        device: torch.device | str | int | None = None,
        push_limit: int | None = None,
        max_sms: int | None = None,
        persistent: bool = False,
    ) -> None:
        config = Config(max_tokens, hidden, dtype, transport, push_limit, max_sms, persistent)
        self._attach(connect(group, config, device, timeout))

    def _attach(self, connection: Connection) -> None:
        settings = connection.settings
        self.rank, self.world_size = settings.rank, settings.ranks
        self.max_tokens, self.hidden = settings.max_tokens, settings.hidden
        self.dtype, self.device = settings.dtype, settings.device
        self.push_limit = settings.push_limit
        self.transport, self.transport_reason = connection.name, connection.reason
        self.workspace_bytes = 0 if connection.slab is None else connection.slab.local.numel()
        self._endpoint = Endpoint(connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if any(each is not None for each in exception):
            self._endpoint.leave()
        else:
            self.close()

    def abort(self) -> None:
        """End this rank's waits at once, and break the communicator. Any thread may call it."""
        self._endpoint.abort()

    def check(self) -> None:
        """Wait for the device, and raise CollectiveError if any call so far has failed."""
        self._endpoint.check()

    def close(self) -> None:
        """Wait for the device and return the workspace. Replay no graph of these calls after."""
        self._endpoint.close()

    def _split(
        self, op: int, x: Tensor, request: Request, counts: Counts
    ) -> tuple[list[int], tuple[int, int]]:
        """(each rank's rows, the shape of the result)"""
        counts = split_rows(op, x, request, counts, self._endpoint.settings)
        return counts, (
            counts[self.rank] if op == constants.REDUCE_SCATTER else sum(counts),
            x.shape[1],
        )

    def _plain(self, op: int, x: Any, counts: Counts, out: Tensor | None, tag: int) -> Tensor:
        sums = op in (constants.ALL_REDUCE, constants.REDUCE_SCATTER)
        x, request = with_source(x, _COPY) if sums else (x, _COPY)
        counts, shape = self._split(op, x, request, counts)
        request, result = with_out(request, x, shape, None, out)
        self._endpoint.submit(Call(op, x, None, None, 0, request, _UNUSED, counts, tag))
        return expect_tensor("out", result)

    def all_reduce(self, x: Source, *, out: Tensor | None = None, tag: int = 0) -> Tensor:
        """The sum of every rank's x. `out=x` works in place. x may be an `Experts`."""
        shape = given_shape(x)
        rows, target = as_rows("x", x, shape), as_rows("out", out, shape, True)
        rows = self._plain(constants.ALL_REDUCE, rows, None, target, tag)
        total: Tensor = as_given(rows, out, shape)
        return total

    def reduce_scatter(
        self, x: Source, *, counts: Counts = None, out: Tensor | None = None, tag: int = 0
    ) -> Tensor:
        """This rank's rows of the sum. `counts` gives each rank's; by default they are balanced."""
        return self._plain(constants.REDUCE_SCATTER, x, counts, out, tag)

    def all_gather(
        self, x: Tensor, *, counts: Counts = None, out: Tensor | None = None, tag: int = 0
    ) -> Tensor:
        """Every rank's rows, in rank order. `counts` gives each rank's; the default is equal."""
        return self._plain(constants.ALL_GATHER, x, counts, out, tag)

    def all_to_all(self, x: Tensor, *, out: Tensor | None = None, tag: int = 0) -> Tensor:
        """Send the r-th of equal chunks of rows to rank r, and return what arrives, in order."""
        return self._plain(constants.ALL_TO_ALL, x, None, out, tag)

    def _add_norm(
        self,
        op: int,
        x: Any,
        add_in: Tensor | None,
        request: Request,
        quant: Fp8 | None,
        out: Output | Quantized,
        total: Any,
        counts: Counts,
        max_sms: int | None,
        tag: int,
    ) -> tuple[Any, Any]:
        if add_in is not None and op != constants.REDUCE_SCATTER:
            raise ValueError("add_in must be None except in a reduce-scatter")
        is_sharded, residual = request.flags & flags.SHARDED_RESIDUAL, request.residual
        if is_sharded and (op != constants.ALL_REDUCE or (residual is None and total is False)):
            raise ValueError("a sharded residual needs an all-reduce and a residual")
        x, request = with_source(x, request)
        counts, shape = self._split(op, x, request, counts)
        if residual is None and total is None:
            total = x.new_empty(counts[self.rank] if is_sharded else shape[0], shape[1])
        else:
            total = residual_out_for(
                x if residual is None else expect_tensor("residual", residual), total
            )
        if out is False and quant is None and total is not None:
            request, y = request._replace(residual_out=total), None
        else:
            request, y = with_out(request, x, shape, quant, out, total)
        sms = _sms(max_sms)
        self._endpoint.submit(Call(op, x, add_in, None, sms, request, _UNUSED, counts, tag))
        return y, total

    @overload
    def all_reduce_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: None = None, out: Tensor | None = None, **options: Unpack[AllReduceOptions],
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    @overload
    def all_reduce_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: Fp8, out: Quantized | None = None, **options: Unpack[AllReduceOptions],
    ) -> tuple[Quantized, Tensor]: ...  # fmt: skip

    @overload
    def all_reduce_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        out: Literal[False], **options: Unpack[AllReduceOptions],
    ) -> tuple[None, Tensor]: ...  # fmt: skip

    def all_reduce_rms_norm(
        self,
        x: Source,
        residual: Tensor | None,
        weight: Tensor | None,
        eps: float = 1e-6,
        *,
        quant: Fp8 | None = None,
        out: Output | Quantized = None,
        residual_out: Output = None,
        multiplier: float = 1.0,
        weight_offset: float = 0.0,
        round_sum: bool = False,
        round_before_weight: bool = False,
        counts: Counts = None,
        sharded_residual: bool = False,
        add_in: None = None,
        pdl: bool = True,
        max_sms: int | None = None,
        hold_dependents: bool = False,
        tag: int = 0,
        post_weight: Tensor | None = None,
        post_eps: float | None = None,
        residual_scale: float | Tensor | None = None,
    ) -> tuple[Tensor | Quantized | None, Tensor]:
        """`add_rms_norm` of the sum of every rank's x: (y, residual_out).

        With a `post_weight` it is `sandwich_rms_norm` of that sum. With no residual, nothing is
        added. x may be an `Experts`, and `out=False` stops at residual_out.

        With `sharded_residual`, the residual and residual_out hold only this rank's rows (by
        `counts`), and y is still whole. `max_sms`, the same on every rank, bounds the call's share
        of the GPU. `hold_dependents` keeps PDL dependents back until the kernel ends. Only a
        reduce-scatter has an `add_in`.
        """
        shape, given = given_shape(x), residual_out
        if not sharded_residual:
            residual = as_rows("residual", residual, shape)
            residual_out = as_rows("residual_out", given, shape, True)
        options = _flags(round_sum, round_before_weight, pdl, hold_dependents, sharded_residual)
        request = Request(
            residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset,
            flags=options,
        )  # fmt: skip
        request = with_post_norm(request, post_weight, post_eps, residual_scale)
        rows, target = as_rows("x", x, shape), as_rows("out", out, shape, True)
        y, total = self._add_norm(
            constants.ALL_REDUCE, rows, add_in, request, quant, target, residual_out, counts,
            max_sms, tag,
        )  # fmt: skip
        return as_given(y, out, shape), total if sharded_residual else as_given(total, given, shape)

    @overload
    def reduce_scatter_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: None = None, out: Tensor | None = None, **options: Unpack[ReduceScatterOptions],
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    @overload
    def reduce_scatter_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: Fp8, out: Quantized | None = None, **options: Unpack[ReduceScatterOptions],
    ) -> tuple[Quantized, Tensor]: ...  # fmt: skip

    @overload
    def reduce_scatter_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        out: Literal[False], **options: Unpack[ReduceScatterOptions],
    ) -> tuple[None, Tensor]: ...  # fmt: skip

    def reduce_scatter_rms_norm(
        self,
        x: Source,
        residual: Tensor | None,
        weight: Tensor | None,
        eps: float = 1e-6,
        *,
        quant: Fp8 | None = None,
        out: Output | Quantized = None,
        residual_out: Output = None,
        multiplier: float = 1.0,
        weight_offset: float = 0.0,
        round_sum: bool = False,
        round_before_weight: bool = False,
        counts: Counts = None,
        add_in: Tensor | None = None,
        sharded_residual: Literal[False] = False,
        pdl: bool = True,
        max_sms: int | None = None,
        hold_dependents: bool = False,
        tag: int = 0,
        post_weight: Tensor | None = None,
        post_eps: float | None = None,
        residual_scale: float | Tensor | None = None,
    ) -> tuple[Tensor | Quantized | None, Tensor]:
        """`add_rms_norm` of this rank's rows of the sum, plus `add_in`: (y, residual_out).

        The options are those of `all_reduce_rms_norm`, which alone has a `sharded_residual`.
        """
        options = _flags(round_sum, round_before_weight, pdl, hold_dependents, sharded_residual)
        request = Request(
            residual, weight, eps=eps, multiplier=multiplier, weight_offset=weight_offset,
            flags=options,
        )  # fmt: skip
        request = with_post_norm(request, post_weight, post_eps, residual_scale)
        return self._add_norm(
            constants.REDUCE_SCATTER, x, add_in, request, quant, out, residual_out, counts,
            max_sms, tag,
        )  # fmt: skip

    @overload
    def all_gather_dual_rms_norm(
        self, x: Tensor, weight1: Tensor, weight2: Tensor, eps: float = ..., *,
        quant: None = None, quant2: None = None, out1: Tensor | None = None,
        out2: Tensor | None = None, **options: Unpack[GatherOptions],
    ) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip

    @overload
    def all_gather_dual_rms_norm(
        self, x: Tensor, weight1: Tensor, weight2: Tensor, eps: float = ..., *,
        quant: Fp8 | None = None, quant2: Fp8 | None = None, out1: Tensor | Quantized | None = None,
        out2: Tensor | Quantized | None = None, **options: Unpack[GatherOptions],
    ) -> tuple[Tensor, Tensor | Quantized, Tensor | Quantized]: ...  # fmt: skip

    def all_gather_dual_rms_norm(
        self,
        x: Tensor,
        weight1: Tensor,
        weight2: Tensor,
        eps: float = 1e-6,
        *,
        quant: Fp8 | None = None,
        quant2: Fp8 | None = None,
        out1: Tensor | Quantized | None = None,
        out2: Tensor | Quantized | None = None,
        out: Tensor | None = None,
        eps2: float | None = None,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
        counts: Counts = None,
        pdl: bool = True,
        max_sms: int | None = None,
        hold_dependents: bool = False,
        tag: int = 0,
    ) -> tuple[Tensor, Tensor | Quantized, Tensor | Quantized]:
        """Gather rows of [first | second | rest], and normalise the parts that the weights cover.

        Returns (gathered, y1, y2). `out1` or `out2` may be its own columns of `out`.
        """
        op, sms = constants.ALL_GATHER, _sms(max_sms)
        counts, shape = self._split(op, x, _UNUSED, counts)
        width1 = expect_tensor("weight1", weight1).numel()
        width2 = expect_tensor("weight2", weight2).numel()
        options = _flags(False, round_before_weight, pdl, hold_dependents, False)
        first = Request(weight=weight1, eps=eps, weight_offset=weight_offset, flags=options)
        second = first._replace(weight=weight2, eps=eps if eps2 is None else eps2)
        first, y1 = with_out(first, x, (shape[0], width1), quant, out1)
        second, y2 = with_out(second, x, (shape[0], width2), quant2, out2)
        gathered = x.new_empty(shape) if out is None else out
        self._endpoint.submit(Call(op, x, None, gathered, sms, first, second, counts, tag))
        return gathered, y1, y2


def _flags(round_sum: bool, round_before_weight: bool, pdl: bool, hold: bool, sharded: bool) -> int:
    own = (flags.HOLD_DEPENDENTS if hold else 0) | (flags.SHARDED_RESIDUAL if sharded else 0)
    return own | option_flags(round_sum, round_before_weight, pdl)


def _sms(max_sms: int | None) -> int:
    if max_sms is not None:
        expect_integer("max_sms", max_sms, 1, 2**31 - 1)
    return max_sms or 0
