"""How a lost rank becomes an engine's error.

A graph's replay cannot raise, and an engine's own collectives wait for ever. So each step begins
with a call of ours, which times out, and is checked before its tokens leave.
"""

import os
import time
from collections.abc import Callable
from logging import Logger
from threading import Event, Thread
from typing import Any

import torch
from torch import Tensor

import normfuse

POLL_SECONDS, GRACE_SECONDS = 1.0, 10.0

_WATCHED: list[tuple["EngineCommunicator", Tensor]] = []
_RAISED = Event()


class EngineCommunicator(normfuse.Communicator):
    """As an engine starts, one rank may compile for longer than a step may last. So until the first
    step, the hosts meet before each call, under their process group's own timeout."""

    def __init__(self, group: Any, **options: Any) -> None:
        super().__init__(group, **options)
        self.group, self.is_starting = group, True

    def _meet_if_starting(self) -> None:
        if self.is_starting and not torch.compiler.is_compiling():
            torch.distributed.barrier(self.group)

    def all_reduce(self, *args: Any, **kwargs: Any) -> Tensor:
        self._meet_if_starting()
        return super().all_reduce(*args, **kwargs)

    def all_reduce_rms_norm(self, *args: Any, **kwargs: Any) -> Any:
        self._meet_if_starting()
        return super().all_reduce_rms_norm(*args, **kwargs)


def watch(comm: EngineCommunicator, log: Logger) -> None:
    with torch.inference_mode(False):
        _WATCHED.append((comm, torch.zeros(1, 8, dtype=comm.dtype, device=comm.device)))
    Thread(target=_end_if_stuck, args=(comm, log), name="normfuse watchdog", daemon=True).start()


def _end_if_stuck(comm: normfuse.Communicator, log: Logger) -> None:
    """The engine may be held up in a collective of its own. It does notice a process that ends."""
    try:
        while True:
            time.sleep(POLL_SECONDS)
            comm.check(wait=False)
    except normfuse.CollectiveError as error:
        if not _RAISED.wait(GRACE_SECONDS):
            log.critical("normfuse ends this process, which is stuck after %s", error)
            os._exit(1)


def check(wait: bool = False) -> None:
    try:
        for comm, _ in _WATCHED:
            comm.check(wait=wait)
    except normfuse.CollectiveError:
        _RAISED.set()
        raise


def checked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The hook of a function that gives out a step's results."""
    try:
        return original(*args, **kwargs)
    finally:  # NaNs may have made it raise something less clear
        check()


def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The hook of a function that every rank calls to run a step."""

    def run() -> Any:
        for comm, zeros in _WATCHED:
            comm.all_reduce(zeros, out=zeros)
            comm.is_starting = False
        return original(*args, **kwargs)

    return checked(run)
