"""What normfuse needs to know of a torch device."""

import sys
from functools import cache

import torch

from normfuse.spec import formats
from normfuse.spec.targets import Target, target

DTYPES = {dtype.name: getattr(torch, dtype.in_torch) for dtype in formats.DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@cache
def target_of(device: torch.device) -> Target | None:
    """The architecture of a GPU, or None for any other device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return target(properties.gcnArchName.split(":")[0])
    return target(f"sm_{properties.major}{properties.minor}")


def sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def peer_access(device: torch.device) -> dict[str | None, bool]:
    """For the UUID of each other GPU that this process sees: can the device address its memory?"""
    visible = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    return {
        uuid(torch.device("cuda", index)): torch.cuda.can_device_access_peer(device, index)
        for index in visible
        if index != device.index
    }


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else sys.maxsize


def make_current(device: torch.device) -> None:
    """For a new thread. torch binds no context to one until it calls the runtime."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def element_dtype(name: str, device: torch.device) -> torch.dtype:
    """The device's own form of a quantised dtype. Dynamo would warn of target_of's cache."""
    if torch.version.hip is not None and device.type == "cuda":
        architecture = torch.cuda.get_device_properties(device).gcnArchName.split(":")[0]
        name = (target(architecture).fnuz and formats.DTYPE[name].fnuz) or name
    dtype: torch.dtype = DTYPES[name]
    return dtype


def resolve(device: torch.device | str | int | None) -> torch.device:
    """The device with its index filled in. None means the current GPU, or the CPU if none."""
    if device is None:
        # The first test is much the quicker.
        has_gpu = torch.cuda.is_initialized() or torch.cuda.is_available()
        return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    if not isinstance(device, torch.device):
        device = torch.device(device)
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device
