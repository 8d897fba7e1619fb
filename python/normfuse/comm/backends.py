"""A process group's backends, and where and how they can exchange bytes."""

import torch
import torch.distributed as dist
from torch import Tensor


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


def bytes_of(rows: Tensor) -> Tensor:
    """A contiguous tensor of one element or none may have any strides, which view() refuses."""
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8)
