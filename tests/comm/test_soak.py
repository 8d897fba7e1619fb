"""tools/soak.py, at a tiny size."""

import runpy
from pathlib import Path

import pytest
import torch

from normfuse import Communicator

SOAK = Path(__file__).parents[2] / "tools" / "soak.py"
TINY = "--ranks 3 --calls 100 --programs 2 --program-length 20 --max-rows 3 --widths 111 128"


@pytest.fixture
def soak(use_backend):
    use_backend("aot")
    main = runpy.run_path(str(SOAK))["main"]
    return lambda *more: main([*TINY.split(), "--push-limit", "300", "--timeout", "30", *more])


def test_the_soak_finds_no_wrong_bit(soak, capsys):
    assert soak() == 0
    assert capsys.readouterr().out.endswith(" 0 wrong words\n")


def test_the_soak_notices_one_wrong_bit(soak, capsys, monkeypatch):
    all_reduce = Communicator.all_reduce

    def faulty(comm, x, *, out):
        all_reduce(comm, x, out=out)
        if comm.rank == 2:
            out.view(torch.int16)[-1:, -1].bitwise_xor_(1)

    monkeypatch.setattr(Communicator, "all_reduce", faulty)
    assert soak("--calls", "600" if torch.cuda.is_available() else "60") == 1
    assert not capsys.readouterr().out.endswith(" 0 wrong words\n")


def test_the_soak_stops_at_its_time_limit(soak):
    assert soak("--calls", "1000000000", "--seconds", "0.01") == 0
