"""What a rank of the command does first under torchrun."""

import os

import torch
import torch.distributed as dist


def take_gpu() -> None:
    """Every process starts on GPU 0. With too few GPUs, the ranks share them."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def join_world(device: torch.device) -> None:
    """NCCL refuses ranks that share a GPU."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_own_gpu = device.type == "cuda" and ranks_here <= torch.cuda.device_count()
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
