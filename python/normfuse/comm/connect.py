"""Make a communicator's ranks agree on their settings and a transport."""

from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from normfuse.comm import iris, native, survey
from normfuse.comm.call import Settings
from normfuse.comm.connection import Connection, new_order
from normfuse.comm.distributed import TorchTransport
from normfuse.comm.errors import CollectiveError
from normfuse.comm.opener import KERNEL_TRANSPORTS, Opener
from normfuse.comm.rendezvous import Rendezvous
from normfuse.runtime import backends, devices
from normfuse.runtime.expect import FLOATS, expect_dtype, expect_integer, expect_number
from normfuse.runtime.log import warn_once
from normfuse.spec import constants

TRANSPORTS = ("auto", "native", "iris", "torch")
# Ranks reach a constructor at very different times, so a shorter timeout applies only to calls.
LEAST_SETUP_TIMEOUT = 30.0
COSTS = {"iris": "compiles kernels on first use", "torch": "is many times slower"}


class Config(NamedTuple):
    """The arguments of a communicator that its ranks must agree on."""

    max_tokens: int
    hidden: int
    dtype: torch.dtype
    transport: str
    push_limit: int | None
    max_sms: int | None
    persistent: bool


def check_config(config: Config, timeout: float) -> None:
    expect_integer("max_tokens", config.max_tokens, 1, 1 << 30)
    expect_integer("hidden", config.hidden, 1, constants.MAX_WIDTH)
    expect_dtype("the communicator", config.dtype, FLOATS)
    if config.transport not in TRANSPORTS:
        raise ValueError(f"transport is {config.transport!r}, but must be one of {TRANSPORTS}")
    if config.push_limit is not None:
        expect_integer("push_limit", config.push_limit, 0, 1 << 56)
    if config.max_sms is not None:
        expect_integer("max_sms", config.max_sms, 1, 2**31 - 1)
    if not 0 < expect_number("timeout", timeout) <= 1e9:
        raise ValueError(f"timeout is {timeout:g}, but must be above 0 and at most 1e9 seconds")


def make_settings(
    c: Config, rank: int, ranks: int, device: torch.device, timeout: float, sms: int
) -> Settings:
    limits = c.max_tokens, c.hidden, c.dtype
    sms = min(c.max_sms or sms, sms)
    max_blocks = sms if c.persistent else c.max_sms or 0
    return Settings(rank, ranks, *limits, device, timeout, c.push_limit, sms, max_blocks)


def problems(transport: str, device: torch.device) -> dict[str, str | None]:
    """What keeps this rank from each kernel transport that it might use, best first."""
    found = {"native": native.problem(device)} if transport in ("auto", "native") else {}
    if transport == "iris" or (transport == "auto" and iris.is_allowed()):
        found["iris"] = iris.problem(device)
    return found


def _expect_agreement(reports: list[survey.Report]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"rank {rank} could not make its communicator: {report['error']}")
    for name in Config._fields:
        values = [report["config"][name] for report in reports]
        if len(set(values)) > 1:
            raise ValueError(f"the ranks must agree on {name}, but gave {', '.join(values)}")


def _warn_if_slow(config: Config, connection: Connection, reports: list[survey.Report]) -> None:
    settings, name = connection.settings, connection.name
    asked_for = {"jit": "iris", "torch": "torch"}.get(backends.forced_backend(), "native")
    on_gpu = devices.target_of(settings.device) is not None
    if config.transport == "auto" and on_gpu and name not in ("native", asked_for):
        warn_once(
            f"Falling back to the {name} transport, which {COSTS[name]}: {connection.reason}. "
            f'To accept that, pass transport="{name}"'
        )
    if crowding := survey.crowding(reports, settings.rank):
        warn_once(crowding)


def _connect(
    group: dist.ProcessGroup,
    meeting: Rendezvous,
    config: Config,
    device: torch.device | str | int | None,
    timeout: float,
) -> tuple[Connection, list[survey.Report]]:
    setup_timeout = LEAST_SETUP_TIMEOUT
    try:
        check_config(config, timeout)
        setup_timeout = max(timeout, setup_timeout)
        device = devices.resolve(device)
        order = new_order(device)
        report = survey.report(group, device, problems(config.transport, device))
        report["config"] = {name: str(value) for name, value in config._asdict().items()}
    except Exception as error:
        with suppress(CollectiveError):  # this rank's own fault is the better report
            meeting.exchange({"error": str(error)}, setup_timeout)
        raise
    reports = meeting.exchange(report, setup_timeout)
    _expect_agreement(reports)

    sms = min(report["sms"] for report in reports)
    settings = make_settings(config, group.rank(), group.size(), device, timeout, sms)
    fallback = TorchTransport(settings, group, meeting)
    opener = Opener(settings, group, meeting, reports, setup_timeout)
    for name in [name for name in KERNEL_TRANSPORTS if config.transport in ("auto", name)]:
        if opened := opener.open(name):
            transport, slab = opened
            reason = "; ".join([*opener.reasons, f"peer memory from {slab.source}"])
            return Connection(settings, name, reason, transport, slab, fallback, order), reports
    reason = "; ".join(opener.reasons) or "it was asked for"
    if config.transport in KERNEL_TRANSPORTS:
        raise RuntimeError(f"the {config.transport} transport cannot serve this group; {reason}")
    is_fallback = config.transport == "auto"
    return Connection(settings, "torch", reason, fallback, None, None, order, is_fallback), reports


def connect(
    group: dist.ProcessGroup | None,
    config: Config,
    device: torch.device | str | int | None,
    timeout: float,
) -> Connection:
    if not dist.is_initialized():
        raise RuntimeError("a Communicator needs torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError("group must be a process group that this process belongs to")
    meeting = Rendezvous(group)
    try:
        connection, reports = _connect(group, meeting, config, device, timeout)
    except (KeyboardInterrupt, SystemExit):
        meeting.leave()
        raise
    try:
        _warn_if_slow(config, connection, reports)
    except Warning:  # the host has made warnings errors
        connection.close()
        raise
    return connection
