"""What normfuse needs to know of a torch device."""

from functools import cache

import torch

from normfuse.catalog import Target

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@cache
def target_of(device: torch.device) -> Target | None:
    """The architecture of a GPU, or None for any other device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(properties.gcnArchName.split(":")[0])
    return Target(f"sm_{properties.major}{properties.minor}")


def sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def fp8_dtypes(device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The device's own e4m3 and e5m2. It avoids target_of's cache, which dynamo warns of."""
    on_amd = torch.version.hip is not None and device.type == "cuda"
    if on_amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942"):
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


def resolve(device: torch.device | str | int | None) -> torch.device:
    """The device with its index filled in. None means the current GPU, or the CPU if none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
