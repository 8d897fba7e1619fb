"""The native transport: the precompiled kernels of csrc/collective/."""

from typing import Any

import torch

from normfuse.comm.call import Call, Settings
from normfuse.comm.checks import check_call
from normfuse.comm.heap import Slab
from normfuse.comm.status import Status
from normfuse.runtime import backends, devices, objects
from normfuse.runtime.hints import hint_tail
from normfuse.runtime.request import POSITIONAL, tail_of
from normfuse.spec import constants


def problem(device: torch.device) -> str | None:
    """Why this transport cannot serve the device, or None if it can."""
    choice, target = backends.choose(device), devices.target_of(device)
    if choice.backend != "aot" or target is None:
        return choice.reason
    if not objects.manifest()[target.name]["collectives"]:
        return "this install of normfuse was built with NORMFUSE_NATIVE=OFF"
    return objects.driver_problem(device)


def _limits(s: Settings) -> tuple[Any, ...]:
    return s.ranks, s.max_tokens, s.hidden, objects.ffi_dtype(s.dtype)


def workspace_bytes(settings: Settings) -> int:
    return int(objects.require().workspace_bytes(*_limits(settings)))


class NativeTransport:
    def __init__(self, settings: Settings, slab: Slab) -> None:
        module, status = objects.require(), Status(settings)
        self._settings = settings
        self.failures, self.abort, self.leaving = status.failures, status.abort, status.leaving
        module.init_workspace(slab.local, *_limits(settings))
        self.launch = module.make_communicator(
            objects.ffi_device(settings.device),
            *_limits(settings),
            settings.rank,
            settings.timeout,
            settings.max_blocks,
            settings.push_limit_on("native"),
            status.address,
            *slab.addresses,
            "sms",
            settings.max_sms,
        )

    def run(self, call: Call) -> None:
        counts = () if call.op == constants.ALL_TO_ALL else call.counts
        requests = call.first[:POSITIONAL] + call.second[:POSITIONAL]
        tail = tail_of(call.first, "1")
        if call.gathered is not None:
            tail += tail_of(call.second, "2")
        if call.tag:
            tail += "tag", call.tag
        if call.prefetch is not None:
            tail += hint_tail(call.prefetch, call.x)
        try:
            self.launch(*call[:5], *requests, *counts, *tail)
        except Exception:
            check_call(call, self._settings)  # some bad input fails on its way into the FFI
            raise
