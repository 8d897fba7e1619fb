"""Waits that Ctrl-C can end. Python runs no signal handler while its main thread is in C code."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch

from normfuse.runtime import devices

T = TypeVar("T")
LONGEST_SLEEP = 0.01
SLICE = 0.05


def poll(is_done: Callable[[], object], timeout: float) -> bool:
    """False if the time ran out. Each sleep is short beside the wait so far."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(min(waited / 8, LONGEST_SLEEP))
    return True


def in_thread(work: Callable[[], T]) -> Future[T]:
    """An executor's threads are joined at exit, so one that is stuck would prevent it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="normfuse wait", daemon=True).start()
    return future


def synchronize(device: torch.device, timeout: float | None = None) -> None:
    """Wait for the device, or raise concurrent.futures.TimeoutError."""
    main = threading.main_thread()
    takes_signals = threading.current_thread() is main
    # Once the main thread has ended, Python starts no more.
    if main.is_alive() and (takes_signals or timeout is not None):
        idle = in_thread(lambda: devices.synchronize(device))
        # In slices, since a signal does not wake this thread if its handler restarts system calls.
        while timeout is None and not wait([idle], SLICE).done:
            pass
        idle.result(timeout)
    else:
        devices.synchronize(device)
