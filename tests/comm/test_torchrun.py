"""The examples that torchrun starts. The docs give all_reduce.py as the way to start ranks."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

EXAMPLE = Path(__file__).parents[2] / "examples" / "all_reduce.py"


def output_of_two_ranks(script):
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, script
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "2"  # a GPU runs out of them with 32 a process
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_sequence_parallel_training_follows_one_process():
    output = output_of_two_ranks(EXAMPLE.with_name("sequence_parallel.py"))
    losses = [(float(a), float(b)) for a, b in re.findall(r"loss (\S+), and (\S+) in one", output)]
    assert len(losses) == 20 and losses[-1][0] < losses[0][0] / 4
    assert all(ours == pytest.approx(theirs, abs=1e-4) for ours, theirs in losses)
    assert output.count("has one process's parameters") == 2


def test_two_ranks_under_torchrun():
    output = output_of_two_ranks(EXAMPLE)
    gpus = torch.cuda.device_count()
    expected = [(str(rank), f"cuda:{rank % gpus}" if gpus else "cpu") for rank in range(2)]
    assert sorted(re.findall(r"rank (\d) on (\S+) has the right bits", output)) == expected


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(4, ["cuda:3", "nccl"]), (2, ["cuda:1", "gloo"]), (1, ["cuda:0", "gloo"]), (0, ["gloo"])],
    ids=str,
)
def test_the_last_of_four_ranks_sets_its_gpu_and_then_joins(monkeypatch, gpus, expected):
    """A real run cannot tell ranks' GPUs apart unless the machine has several."""
    join_group, steps = runpy.run_path(str(EXAMPLE))["join_group"], []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: gpus)
        patch.setattr(torch.cuda, "set_device", lambda device: steps.append(str(device)))
        patch.setattr(dist, "init_process_group", steps.append)
        device = join_group()
    assert steps == expected
    assert str(device) == (expected[0] if gpus else "cpu")
