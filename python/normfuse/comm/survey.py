"""What each rank knows of its machine, and what that rules out for the group."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from normfuse.comm import heap
from normfuse.runtime import devices
from normfuse.spec import constants

Report = dict[str, Any]


def _host() -> str:
    with suppress(OSError):  # containers on different machines can share a name
        return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def report(
    group: dist.ProcessGroup, device: torch.device, problems: dict[str, str | None]
) -> Report:
    """`problems` has what keeps this rank from each kernel transport."""
    target, wants_memory = devices.target_of(device), None in problems.values()
    heaps = {}
    if wants_memory and group.size() > 1:
        heaps[heap.IRIS] = heap.iris_heap_problem(group, device)
        heaps[heap.SYMMETRIC] = heap.symmetric_memory_problem(device)
        heaps |= dict.fromkeys(heap.stranded, "an earlier communicator is stuck in it")
    return {
        "problems": problems,
        "heaps": heaps,
        "machine": [_host(), target and target.name],
        "sms": devices.sm_count(device),
        "index": device.index,
        "gpu": devices.uuid(device),
        "peers": devices.peer_access(device),
        "symmetric_slabs": heap.symmetric_slabs_made,
    }


def _first(problems: list[str | None]) -> str | None:
    return next((f"on rank {rank}, {text}" for rank, text in enumerate(problems) if text), None)


def transport_problem(name: str, reports: list[Report]) -> str | None:
    absent = "it was not asked for, or NORMFUSE_BACKEND rules it out"
    if problem := _first([each["problems"].get(name, absent) for each in reports]):
        return problem
    if len(reports) > constants.MAX_RANKS:
        return f"it serves at most {constants.MAX_RANKS} ranks; split the group"
    if any(each["machine"] != reports[0]["machine"] for each in reports):
        return "it needs one host and one kind of GPU; make a group of each host's ranks"
    for rank, own in enumerate(reports):
        for peer, theirs in enumerate(reports):
            # Of a GPU that the rank cannot see, only the trial exchange can tell.
            if not own["peers"].get(theirs["gpu"], True):
                return (
                    f"rank {rank}'s GPU has no peer access to rank {peer}'s; group GPUs that "
                    "have it (nvidia-smi topo -p2p w)"
                )
    return None


def heap_problem(source: str, reports: list[Report]) -> str | None:
    if problem := _first([each["heaps"][source] for each in reports]):
        return problem
    if source == heap.SYMMETRIC and len({each["symmetric_slabs"] for each in reports}) > 1:
        return "it needs ranks that have used it equally often; make the groups in step"
    return None


def ranks_on_gpu_of(reports: list[Report], rank: int) -> list[int]:
    return [other for other, each in enumerate(reports) if each["gpu"] == reports[rank]["gpu"]]


def crowding(reports: list[Report], rank: int) -> str | None:
    """A warning, if this rank shares its GPU while it can see one that the group leaves idle."""
    own, used = reports[rank], {each["gpu"] for each in reports}
    sharers = ranks_on_gpu_of(reports, rank)
    if len(sharers) == 1 or own["peers"].keys() <= used:
        return None
    return (
        f"Ranks {', '.join(map(str, sharers))} share one GPU, by turns, while others are visible. "
        "Call torch.cuda.set_device with each process's LOCAL_RANK, or pass device="
    )
