"""examples/decode_loop.py, at a tiny size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "decode_loop.py"
TINY = ["--tiny", "--tokens", "4"]
HAS_GPU = torch.cuda.is_available()


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def assert_succeeded(result, ranks):
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ranks: {ranks}," in result.stdout
    assert re.findall(r"(\w+): [\d.]+ ms per token", result.stdout) == ["fused", "unfused"]


def test_in_one_process():
    assert_succeeded(python(EXAMPLE, *TINY, "--ranks", "4"), 4 if HAS_GPU else 1)


def test_under_torchrun():
    ranks = min(2, torch.cuda.device_count()) if HAS_GPU else 2
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting
    assert_succeeded(python(*launcher, "--", EXAMPLE, *TINY), ranks)


def test_its_check_notices_a_lost_term():
    script = (
        "import runpy, sys, normfuse\n"
        "right = normfuse.Communicator.all_reduce_rms_norm\n"
        "normfuse.Communicator.all_reduce_rms_norm = (\n"
        "    lambda *arguments, **options: right(*arguments, multiplier=0.5, **options))\n"
        "runpy.run_path(sys.argv[1])['main'](sys.argv[2:])"
    )
    result = python("-c", script, EXAMPLE, *TINY)
    assert result.returncode == 1 and "the fused logits are off by" in result.stderr, result.stderr


def test_bad_counts_are_refused(capsys):
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLE))["main"](["--batch", "0"])
    assert "counts must be positive" in capsys.readouterr().err
