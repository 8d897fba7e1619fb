"""The public collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled

from normfuse.comm import calls, gradients
from normfuse.comm.connect import Config, connect
from normfuse.comm.connection import Connection
from normfuse.comm.endpoint import Endpoint
from normfuse.comm.options import AllReduceOptions, Counts, GatherOptions, ReduceScatterOptions
from normfuse.comm.shapes import as_given, as_rows, given_shape
from normfuse.ops.experts import Source
from normfuse.ops.options import option_flags
from normfuse.ops.outputs import Output
from normfuse.ops.quant import Quant, Quantized
from normfuse.spec.constants import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from normfuse.spec.flags import HOLD_DEPENDENTS, PDL, SHARDED_RESIDUAL, UNROUNDED_SUM

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

TransportName = Literal["auto", "native", "iris", "torch"]


class Communicator:
    """One rank's end of a group's collectives. Every rank makes the same calls in the same order.

    The sum over ranks is taken in fp32 in rank order and rounded once, and a fused call equals the
    plain one followed by the local norm, bit for bit. A wait that outlasts `timeout` seconds fills
    the outputs with NaN; `check()` and every later call then raise CollectiveError.
    Calls are matched by position, so give each a `tag`, such as its step: ranks whose tags differ
    then get that error, and not a wrong sum. `prefetch` hints at what the next kernel will read.
    A call that allocates its results has gradients: those of the sum of all ranks' losses.

    max_tokens, hidden: the most rows and columns, before a scatter or after a gather.
    device: where the tensors will be; by default the current GPU, or the CPU if there is none.
    push_limit: the most bytes of a call that takes the algorithms for few rows.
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
        self.push_limit = settings.push_limit_on(connection.name)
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

    def check(self, *, wait: bool = True) -> None:
        """Wait for the device, and raise CollectiveError if any call so far has failed.

        With `wait=False` it answers only for the calls that have ended, such as those before an
        event that the host has waited for. Any thread may ask that way.
        """
        self._endpoint.check(wait)

    def close(self) -> None:
        """Wait for the device and return the workspace. Replay no graph of these calls after."""
        self._endpoint.close()

    def all_reduce(
        self, x: Source, *, out: Tensor | None = None, tag: int = 0, prefetch: Tensor | None = None
    ) -> Tensor:
        """The sum of every rank's x. `out=x` works in place. x may be an `Experts`."""
        plain = gradients.plain if is_grad_enabled() else calls.plain
        if type(x) is Tensor and x.ndim == 2:
            return plain(self._endpoint, ALL_REDUCE, x, None, out, tag, prefetch)
        shape = given_shape(x)
        rows, target = as_rows("x", x, shape), as_rows("out", out, shape, True)
        rows = plain(self._endpoint, ALL_REDUCE, rows, None, target, tag, prefetch)
        total: Tensor = as_given(rows, out, shape)
        return total

    def reduce_scatter(
        self, x: Source, *, counts: Counts = None, out: Tensor | None = None, tag: int = 0,
        prefetch: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """This rank's rows of the sum. `counts` gives each rank's; by default they are balanced."""
        plain = gradients.plain if is_grad_enabled() else calls.plain
        return plain(self._endpoint, REDUCE_SCATTER, x, counts, out, tag, prefetch)

    def all_gather(
        self, x: Tensor, *, counts: Counts = None, out: Tensor | None = None, tag: int = 0,
        prefetch: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Every rank's rows, in rank order. `counts` gives each rank's; the default is equal."""
        plain = gradients.plain if is_grad_enabled() else calls.plain
        return plain(self._endpoint, ALL_GATHER, x, counts, out, tag, prefetch)

    def all_to_all(
        self, x: Tensor, *, out: Tensor | None = None, tag: int = 0, prefetch: Tensor | None = None
    ) -> Tensor:
        """Send the r-th of equal chunks of rows to rank r, and return what arrives, in order."""
        plain = gradients.plain if is_grad_enabled() else calls.plain
        return plain(self._endpoint, ALL_TO_ALL, x, None, out, tag, prefetch)

    @overload
    def all_reduce_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: None = None, out: Tensor | None = None, **options: Unpack[AllReduceOptions],
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    @overload
    def all_reduce_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: Quant, out: Quantized | None = None, **options: Unpack[AllReduceOptions],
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
        quant: Quant | None = None,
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
        unrounded_sum: bool = False,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor | Quantized | None, Tensor]:
        """`add_rms_norm` of the sum of every rank's x: (y, residual_out).

        With a `post_weight` it is `sandwich_rms_norm` of that sum. With no residual, nothing is
        added. x may be an `Experts`, and `out=False` stops at residual_out.

        With `sharded_residual`, the residual and residual_out hold only this rank's rows (by
        `counts`), and y is still whole. `max_sms`, the same on every rank, bounds the call's share
        of the GPU. `hold_dependents` keeps PDL dependents back until the kernel ends. Only a
        reduce-scatter has an `add_in`.
        """
        options = PDL
        if round_sum or round_before_weight or not pdl or hold_dependents or sharded_residual:
            options = _flags(round_sum, round_before_weight, pdl, hold_dependents, sharded_residual)
        if unrounded_sum:
            options |= UNROUNDED_SUM
        shape: torch.Size | None = None
        target, total = out, residual_out
        if type(x) is not Tensor or x.ndim != 2:
            shape = given_shape(x)
            if not sharded_residual:
                residual = as_rows("residual", residual, shape)
                total = as_rows("residual_out", total, shape, True)
            x, target = as_rows("x", x, shape), as_rows("out", out, shape, True, quant)
        add_norm = gradients.add_norm if is_grad_enabled() else calls.add_norm
        results = add_norm(
            self._endpoint, ALL_REDUCE, x, add_in, residual, weight, quant, target, total, eps,
            multiplier, weight_offset, options, post_weight, post_eps, residual_scale, counts,
            max_sms, tag, prefetch,
        )  # fmt: skip
        if shape is None:
            return results
        y = as_given(results[0], out, shape, quant)
        return y, results[1] if sharded_residual else as_given(results[1], residual_out, shape)

    @overload
    def reduce_scatter_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: None = None, out: Tensor | None = None, **options: Unpack[ReduceScatterOptions],
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    @overload
    def reduce_scatter_rms_norm(
        self, x: Source, residual: Tensor | None, weight: Tensor | None, eps: float = ..., *,
        quant: Quant, out: Quantized | None = None, **options: Unpack[ReduceScatterOptions],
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
        quant: Quant | None = None,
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
        unrounded_sum: bool = False,
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor | Quantized | None, Tensor]:
        """`add_rms_norm` of this rank's rows of the sum, plus `add_in`: (y, residual_out).

        The options are those of `all_reduce_rms_norm`, which alone has a `sharded_residual`.
        """
        options = PDL
        if round_sum or round_before_weight or not pdl or hold_dependents or sharded_residual:
            options = _flags(round_sum, round_before_weight, pdl, hold_dependents, sharded_residual)
        if unrounded_sum:
            options |= UNROUNDED_SUM
        add_norm = gradients.add_norm if is_grad_enabled() else calls.add_norm
        return add_norm(
            self._endpoint, REDUCE_SCATTER, x, add_in, residual, weight, quant, out, residual_out,
            eps, multiplier, weight_offset, options, post_weight, post_eps, residual_scale, counts,
            max_sms, tag, prefetch,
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
        quant: Quant | None = None, quant2: Quant | None = None,
        out1: Tensor | Quantized | None = None, out2: Tensor | Quantized | None = None,
        **options: Unpack[GatherOptions],
    ) -> tuple[Tensor, Tensor | Quantized, Tensor | Quantized]: ...  # fmt: skip

    def all_gather_dual_rms_norm(
        self,
        x: Tensor,
        weight1: Tensor,
        weight2: Tensor,
        eps: float = 1e-6,
        *,
        quant: Quant | None = None,
        quant2: Quant | None = None,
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
        prefetch: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | Quantized, Tensor | Quantized]:
        """Gather rows of [first | second | rest], and normalise the parts that the weights cover.

        Returns (gathered, y1, y2). `out1` or `out2` may be its own columns of `out`.
        """
        options = PDL
        if round_before_weight or not pdl or hold_dependents:
            options = _flags(False, round_before_weight, pdl, hold_dependents, False)
        gather_dual = gradients.gather_dual if is_grad_enabled() else calls.gather_dual
        return gather_dual(
            self._endpoint, x, out, weight1, weight2, quant, quant2, out1, out2, eps,
            eps if eps2 is None else eps2, weight_offset, options, counts, max_sms, tag, prefetch,
        )  # fmt: skip


def _flags(round_sum: bool, round_before_weight: bool, pdl: bool, hold: bool, sharded: bool) -> int:
    own = (HOLD_DEPENDENTS if hold else 0) | (SHARDED_RESIDUAL if sharded else 0)
    return own | option_flags(round_sum, round_before_weight, pdl)
