"""How a cache learns that a process group has been destroyed."""

import weakref
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist


def is_alive(pg: dist.ProcessGroup) -> bool:
    """False once the group, or the world that held it, has been destroyed."""
    try:
        dist.get_process_group_ranks(pg)
    except KeyError:
        return False
    return True


def when_destroyed(pg: dist.ProcessGroup, forget: Callable[[], object]) -> None:
    """Have a cache let go of the group as it is destroyed.

    A group that is still held keeps its store's server running, and a new world on the same port
    then reads the old one's addresses and hangs. torch has no hook for this, but it drops its own
    reference to the store. Someone else may hold another, so look-ups must still ask `is_alive`.
    """

    def check() -> None:
        with suppress(ValueError):
            dist.get_backend(pg)  # torch forgets this first, and the ranks only later
            return
        forget()  # outside the handler, so that it sees only the host's own exception

    weakref.finalize(pg.get_group_store(), check).atexit = False
