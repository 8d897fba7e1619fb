"""The Iris transport: one JIT Triton kernel, for when the compiled object is absent."""

from importlib.util import find_spec

import torch
from torch import Tensor

from normfuse.comm import heap
from normfuse.comm.call import Call, Settings
from normfuse.comm.checks import check_call
from normfuse.comm.status import Status
from normfuse.kernels.iris import layout
from normfuse.runtime import backends, devices, rows
from normfuse.runtime.expect import expect_device, expect_tensor
from normfuse.runtime.request import (
    Request,
    every_ranks_half,
    local,
    needs_any_format,
    optional_stages,
    owners_half,
    shape_of,
    source_alone,
)
from normfuse.runtime.rows import matrix_view
from normfuse.spec import constants
from normfuse.spec.jobs import Job, View
from normfuse.spec.operands import FORWARD

SLOTS = 3  # two that calls stage their rows in by turns, and one for rows about to be normalised


def problem(device: torch.device) -> str | None:
    """Why this transport cannot serve the device, or None if it can."""
    if devices.target_of(device) is None:
        return f"the kernels do not run on {device.type} tensors"
    if find_spec("triton") is None:
        return "Triton is not installed; pip install triton"
    return heap.iris_problem()


def is_allowed() -> bool:
    """May `transport="auto"` choose it?"""
    return backends.forced_backend() in ("auto", "jit")


def _pitch(width: int) -> int:
    return -(-width // constants.VECTOR) * constants.VECTOR


def workspace_bytes(s: Settings) -> int:
    return layout.CONTROL_BYTES + SLOTS * s.max_tokens * _pitch(s.hidden) * s.dtype.itemsize


def _job(x: Tensor, request: Request) -> Job:
    views = {field: matrix_view(t) for field, t in rows.followers(FORWARD, x, request).items()}
    count = shape_of(x, request)[0]
    return rows.make_job(x, request, rows.Launch(count, count, views))


class IrisTransport:
    def __init__(self, settings: Settings, slab: heap.Slab) -> None:
        self._settings, self._status = settings, Status(settings)
        self.failures, self.abort = self._status.failures, self._status.abort
        self.leaving = self._status.leaving
        self._control = slab.local[: layout.CONTROL_BYTES].zero_()
        slots = slab.local[layout.CONTROL_BYTES : workspace_bytes(settings)]
        self._slots = slots.view(settings.dtype).view(SLOTS, -1)
        padded = slab.addresses + slab.addresses[:1] * (constants.MAX_RANKS - settings.ranks)
        self._bases = torch.tensor(padded, dtype=torch.int64, device=settings.device)

    def _programs(self, call: Call) -> int:
        s = self._settings
        limit = min(call.max_sms, s.max_sms) or s.max_blocks or layout.MAX_PROGRAMS
        return max(1, min(call.rows, limit, layout.MAX_PROGRAMS))

    def _jobs(self, call: Call, staging: Tensor) -> tuple[Tensor, list[Job], Job | None]:
        """(the tensor that takes the arriving rows, the jobs to run on it, an owner's job)"""
        first, rank = call.first, self._settings.rank
        if call.gathered is not None:
            parts = call.dual_parts()
            return call.gathered, [_job(x, r) for x, r in parts if x.shape[1]], None
        if call.is_plain:
            return expect_tensor("out", first.out), [], None
        arrived = staging[
            2, : call.counts[rank] if call.op == constants.REDUCE_SCATTER else call.rows
        ]
        if not call.is_sharded:
            return arrived, [_job(arrived, local(first))], None

        # The owner normalises in place in whichever slot the call has, and then relays y.
        start = call.first_rows()[rank]
        own = staging[0, start : start + call.counts[rank]]
        owner = _job(own, owners_half(first, own))
        by_slot = owner.x._replace(outer=staging.stride(0))
        return (
            arrived,
            [_job(arrived, every_ranks_half(first))],
            owner._replace(x=by_slot, out=by_slot),
        )

    def run(self, call: Call) -> None:
        from normfuse.kernels.iris import collectives, signals  # only now: they import Triton
        from normfuse.runtime import jit

        s = self._settings
        expect_device("x", call.x, s.device)
        call = check_call(call, s)
        x, first = call.x, call.first
        width, pitch = x.shape[1], _pitch(x.shape[1])
        staging = self._slots[:, : call.rows * pitch].view(SLOTS, call.rows, pitch)[..., :width]
        result, jobs, owner = self._jobs(call, staging)

        first_rows = call.first_rows()
        own, whole = first_rows[s.rank : s.rank + 2], [0, call.rows]
        large = call.rows * pitch * x.element_size() > s.push_limit_on("iris")
        relays = call.op == constants.ALL_REDUCE and (large or call.is_sharded)
        transfer = (
            matrix_view(call.add_in),
            matrix_view(result),
            View(self._slots.data_ptr(), self._slots.stride(0), pitch, 1),
            tuple(first_rows + first_rows[-1:] * (constants.MAX_RANKS - s.ranks)),
            width,
            *(own if call.op == constants.ALL_GATHER else whole),
            *own,
            *(own if call.op in (constants.REDUCE_SCATTER, constants.ALL_TO_ALL) else whole),
            int(relays),
            int(call.op in (constants.ALL_REDUCE, constants.REDUCE_SCATTER) and not relays),
            int(call.op == constants.ALL_TO_ALL),
            int(call.add_in is not None),
            int(owner is not None),
            len(jobs),
        )
        programs = self._programs(call)
        pointers = self._control.data_ptr(), self._bases.data_ptr(), self._status.address
        signature = call.signature(programs, relays)
        group = signals.Group(*pointers, int(s.timeout * 1e9), signature, s.rank, s.ranks)

        tensors = [x, call.add_in, result, *(part for part, _ in call.dual_parts())]
        requests = first, call.second
        aligned = rows.is_aligned(*tensors) and all(map(rows.request_is_aligned, requests))
        columns = min(max(1024, 1 << (width - 1).bit_length()), 8192 if aligned else 2048)
        kernel = collectives.specialize(
            jit.dtype_name(x),
            jit.dtype_name(first.residual),
            columns,
            width > columns,
            aligned,
            optional_stages(*requests),
            needs_any_format(*requests),
        )
        idle = _job(x[:0], Request())
        all_jobs = _job(x, source_alone(first)), *[*jobs, idle, idle][:2], owner or idle
        jit.launch(
            kernel,
            s.device,
            programs,
            False,
            (call.rows, width),
            group,
            collectives.Transfer._make(transfer),
            *all_jobs,
        )
