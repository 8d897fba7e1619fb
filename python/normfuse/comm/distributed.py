"""The torch transport: torch.distributed moves the rows, and the local norm finishes them.

The library only moves bytes. Each owner sums in fp32 in rank order, so the bits equal those of the
other transports, and the traffic equals a ring all-reduce's.
"""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.comm import nccl
from normfuse.comm.backends import backends_of, bytes_of, carrier
from normfuse.comm.call import Call, Settings
from normfuse.comm.checks import check_call
from normfuse.comm.errors import CollectiveError
from normfuse.comm.rendezvous import Rendezvous
from normfuse.comm.waiting import poll
from normfuse.runtime.eager import run_norms
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.request import every_ranks_half, local, owners_half, source_alone
from normfuse.spec import constants


def _spoil(output: Tensor) -> None:
    """As a kernel quantises NaN: FP4 and INT8 have none, and leave it to their scales."""
    if output.dtype in (torch.int8, torch.float4_e2m1fn_x2):
        output.view(torch.uint8).zero_()
    elif output.dtype in (torch.int32, torch.float8_e8m0fnu, torch.uint8):
        output.view(torch.int32 if output.itemsize == 4 else torch.int8).fill_(-1)
    else:
        output.fill_(float("nan"))


class TorchTransport:
    def __init__(self, settings: Settings, group: dist.ProcessGroup, meeting: Rendezvous) -> None:
        self._settings, self._group, self._meeting = settings, group, meeting
        self._backends = backends_of(group)
        self._failures: dict[int, int] = {}
        self._nccl = nccl.Queue(group)

    def failures(self) -> dict[int, int]:
        if self._failures or not self._nccl.was_aborted:
            return self._failures
        return {self._settings.rank: constants.ABORTED}

    def abort(self) -> None:
        self._failures = self._failures or {self._settings.rank: constants.ABORTED}
        self._meeting.is_aborted = True
        self._nccl.abort()

    def leaving(self) -> AbstractContextManager[None]:
        """It has no kernel to tell. `nccl.end_stuck` serves every transport at once."""
        return nullcontext()

    def run(self, call: Call) -> None:
        call = check_call(call, self._settings)
        try:
            self._agree(call)
            self._run(call)
        except BaseException as error:  # whatever it is, the ranks are now out of step
            if isinstance(error, CollectiveError):
                self._failures = error.args[0]
            else:
                self._meeting.leave()
                self.abort()
            for output in call.outputs():
                _spoil(output)
            raise

    def _agree(self, call: Call) -> None:
        """Given different sizes, gloo aborts the process and NCCL hangs or corrupts."""
        own = call.signature(call.x.device.type)
        signatures = self._meeting.exchange(own, self._settings.timeout)
        others = [rank for rank, theirs in enumerate(signatures) if theirs != own]
        if others:
            raise CollectiveError(dict.fromkeys(others, constants.RANK_DISAGREES))

    def _exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send sent[r] consecutive rows to each rank r, and return what arrives in rank order."""
        outgoing = rows.to(carrier(self._backends, rows.device, self._settings.device)).contiguous()
        incoming = outgoing.new_empty(sum(received), rows.shape[1])
        row_bytes = rows.shape[1] * rows.element_size()
        ins, outs = ([count * row_bytes for count in counts] for counts in (received, sent))
        tracks = outgoing.is_cuda and not torch.cuda.is_current_stream_capturing()
        started = torch.cuda.current_stream(outgoing.device).record_event() if tracks else None
        try:
            work = dist.all_to_all_single(
                bytes_of(incoming), bytes_of(outgoing), ins, outs, self._group, async_op=True
            )
            if started is not None:
                self._nccl.add(started, work)
            if outgoing.is_cpu or rows.is_cpu:
                self._await(work)
            work.wait()  # NCCL only makes the stream wait, which its own watchdog bounds
        except RuntimeError as error:
            # This raises, with their names, if any ranks are gone or have aborted.
            self._meeting.exchange("still here", 2 * self._settings.timeout)
            raise CollectiveError({self._settings.rank: constants.RANK_MISSING}) from error
        return incoming.to(rows.device)

    def _await(self, work: dist.Work) -> None:
        """The work's own wait could be neither interrupted nor aborted."""
        try:
            poll(lambda: self._meeting.is_aborted or work.is_completed(), self._settings.timeout)
        finally:
            if is_stuck := not work.is_completed():
                # Gloo cannot cancel it, and would wait for it as the group is freed, at exit too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        if is_stuck:
            raise RuntimeError("the rows did not arrive")

    def _scatter_sum(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        ranks, own = len(counts), counts[self._settings.rank]
        terms = self._exchange(x, counts, [own] * ranks).view(ranks, own, x.shape[1])
        total = terms[0].float()
        for term in terms[1:]:
            total = total + term
        return total.to(x.dtype)

    def _gather(self, own: Tensor, counts: Sequence[int]) -> Tensor:
        return self._exchange(own.repeat(len(counts), 1), [len(own)] * len(counts), counts)

    def _run(self, call: Call) -> None:
        x, counts, request = call.x, call.counts, call.first
        if call.rows == 0 or x.shape[1] == 0:
            return
        if request.expert_index is not None:
            x = x.new_empty(call.rows, x.shape[1])
            run_norms((call.x, source_alone(request, x)))
        if call.op == constants.ALL_TO_ALL:
            rows = self._exchange(x, counts, counts)
        elif call.op == constants.ALL_GATHER:
            rows = self._gather(x, counts)
        else:
            rows = self._scatter_sum(x, counts)
            if call.add_in is not None:
                rows += call.add_in
            if call.is_sharded:
                run_norms((rows, owners_half(request, rows)))
                request = every_ranks_half(request)
            if call.op == constants.ALL_REDUCE:
                rows = self._gather(rows, counts)

        if call.gathered is not None:
            call.gathered.copy_(rows)
            run_norms(*((part, local(r)) for part, r in call.dual_parts()))
        elif call.is_plain:
            expect_tensor("out", request.out).copy_(rows)
        else:
            run_norms((rows, local(request)))
