"""A process group's backends, and the device on which they can exchange bytes."""

import torch
import torch.distributed as dist


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The group's backend for each type of device."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, backend in pairs}


def carrier(backends: dict[str, str], device: torch.device, own: torch.device) -> torch.device:
    """Where a group can exchange the device's rows: gloo on the CPU, and NCCL on a GPU.

    That GPU is `own` if it is one, and else the current one.
    """
    if backends.get(device.type, "gloo") != "gloo":
        return device
    if "cpu" in backends:
        return torch.device("cpu")
    return own if own.type == "cuda" else torch.device("cuda")
