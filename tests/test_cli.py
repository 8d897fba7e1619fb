"""The `normfuse` command. Whatever is timed or spawned stays on the CPU, even beside a GPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import normfuse
from normfuse.cli import main
from normfuse.cli.bench import report
from normfuse.cli.bench.timing import Case, Context, Result
from normfuse.runtime import devices, objects

SMALL = ["--rows", "2", "--widths", "128", "--skip", "torch.compile"]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(devices, "resolve", lambda device: torch.device("cpu"))
    monkeypatch.delenv("RANK", raising=False)


def python(*arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | hidden, capture_output=True, text=True, timeout=300
    )


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"normfuse {normfuse.__version__}, python" in output
    assert f"Object: {objects.find()}" in output
    arch, entry = next(iter(objects.manifest().items()))
    assert f"{arch}: {entry['images']} images" in output
    assert "cpu: torch, as the kernels do not run on cpu tensors" in output
    assert ("no GPU found" in output) != torch.cuda.is_available()


def test_cmake_dir(capsys):
    assert main(["info", "--cmake-dir"]) == 0
    assert Path(capsys.readouterr().out.strip(), "normfuse-config.cmake").is_file()


def test_info_with_no_object(monkeypatch, capsys):
    monkeypatch.setattr(objects, "find", lambda: None)
    monkeypatch.setattr(objects, "load", lambda: None)
    assert main(["info"]) == 0
    assert "Object: none in this install" in capsys.readouterr().out
    assert main(["info", "--cmake-dir"]) == 1
    assert "no CMake package" in capsys.readouterr().err


def test_demo():
    result = python("-m", "normfuse", "demo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": ok") == 7
    assert "transport: torch" in result.stdout
    assert result.stdout.endswith("Every check passed.\n")


@pytest.mark.parametrize("factor", [1 + 2**-6, float("nan")])
def test_demo_notices_one_wrong_element(on_cpu, monkeypatch, capsys, factor):
    def wrong(*arguments, right=normfuse.rms_norm):
        y = right(*arguments)
        y[-1, -1] *= factor
        return y

    monkeypatch.setattr(normfuse, "rms_norm", wrong)
    assert main(["demo", "--local"]) == 1
    output = capsys.readouterr().out
    assert output.count("WRONG") == 1 and output.endswith("A check FAILED.\n")


# The ranks import this script again as they start, and so get the fault too.
NO_SUM = """
import sys, normfuse.cli
normfuse.Communicator.all_reduce_rms_norm = lambda _, *arguments: normfuse.add_rms_norm(*arguments)
if __name__ == "__main__":
    sys.exit(normfuse.cli.main(["demo"]))
"""


def test_demo_notices_ranks_that_do_not_sum(tmp_path):
    (tmp_path / "no_sum.py").write_text(NO_SUM)
    result = python(tmp_path / "no_sum.py")
    assert result.returncode == 1
    assert "of a row's RMS, limit 0.05: WRONG" in result.stdout, result.stderr
    assert result.stdout.endswith("A check FAILED.\n")


def test_bench_prints_writes_and_plots_the_same_figures(on_cpu, tmp_path, capsys):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    shapes = ["--rows", "1", "3", "--widths", "64", "--skip", "torch.compile"]
    assert main(["bench", *shapes, "--json", str(figures), "--plot", str(plot)]) == 0
    output, progress = capsys.readouterr()
    saved = json.loads(figures.read_text())
    assert (saved["device"], saved["backend"], saved["unit"]) == ("cpu", "torch", "us")
    assert [result["label"] for result in saved["results"]] == ["1 x 64", "3 x 64"]
    for result in saved["results"]:
        assert list(result["times"]) == ["normfuse", "torch", "copy"]
        cells = [f"{time:.2f}" for time in result["times"].values()]
        assert [*result["label"].split(), *cells] in map(str.split, output.splitlines())
        assert f"add: timing {result['label']}" in progress
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("suite", ["norm", "dual", "qk", "fp8", "mxfp8", "backward"])
def test_bench_suites(on_cpu, capsys, suite):
    assert main(["bench", suite, *SMALL]) == 0
    output = capsys.readouterr().out
    assert "2 x 128" in output and "x copy" in output and "did not run" not in output


def test_bench_sets_each_format_beside_a_copy(on_cpu, capsys):
    assert main(["bench", "formats", *SMALL]) == 0
    output = capsys.readouterr().out
    assert "add + norm, NVFP4, 2 x 128" in output and "x copy (geometric mean of 11" in output


def test_bench_sets_each_variant_beside_the_plain_call(on_cpu, capsys):
    assert main(["bench", "variants", *SMALL]) == 0
    output = capsys.readouterr().out
    assert all(f"x {name} (" in output for name in ("rstd", "fp32 residual", "row FP8"))


@pytest.mark.parametrize(
    ("suite", "reason"),
    [("all-reduce", "need a GPU"), ("gemms", "need a GPU"), ("growth", "too large for a CPU")],
)
def test_bench_says_why_it_has_no_figures(on_cpu, capsys, suite, reason):
    assert main(["bench", suite]) == 0
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [[], ["nothing"], ["bench", "--rows", "0"], ["bench", "--widths", "1.5"]], ids=str
)
def test_bad_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: normfuse" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "there is no suite 'nothing'"),
        (["link"], "torchrun --nproc-per-node"),
        (["--json", "absent/figures.json"], "there is no folder absent"),
        (["--json", "."], "it is a folder"),
        (["--plot", "plot.doc"], "cannot draw plot.doc"),
        (["--peers", "absent.so"], "absent.so, which is not a file"),
    ],
    ids=str,
)
def test_bench_refuses_before_it_times_anything(
    on_cpu, monkeypatch, tmp_path, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments, *SMALL]) == 1
    error = capsys.readouterr().err
    assert message in error and "timing" not in error


def test_a_named_suite_runs_though_a_scheduler_has_set_rank(on_cpu, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    assert main(["bench", "dual", *SMALL]) == 0
    assert "dual: microseconds" in capsys.readouterr().out


def test_the_summary_is_a_geometric_mean_over_the_faster_rival():
    results = [
        Result("add", "a", "few", {"normfuse": 1.0, "FlashInfer": 2.0, "Quack": 3.0}),
        Result("add", "b", "few", {"normfuse": 2.0, "FlashInfer": 36.0, "Quack": 16.0}),
        Result("add", "c", "many", {"normfuse": 10.0, "Quack": 5.0}),
    ]
    lines = report.table(results).splitlines()
    assert lines[3].split() == ["c", "10.00", "-", "5.00"]
    assert lines[4:] == [
        "few: 4.000x FlashInfer or Quack (geometric mean of 2; least 2.000x)",
        "few: 6.000x FlashInfer (geometric mean of 2; least 2.000x)",
        "few: 4.899x Quack (geometric mean of 2; least 3.000x)",
        "many: 0.500x Quack (geometric mean of 1; least 0.500x)",
    ]


def test_a_peer_keeps_its_best_time_and_only_our_own_failure_ends_the_run():
    context = Context(torch.device("cpu"), None, None, None, [], set())
    peers = [("a", lambda: 3.0), ("a", lambda: 2.0), ("a", lambda: 4.0), ("b", lambda: 1 / 0)]
    assert context.measure(Case("", "", peers)) == {"a": 2.0}
    assert context.problems == {"b": "ZeroDivisionError: division by zero"}
    with pytest.raises(ZeroDivisionError):
        context.measure(Case("", "", [("normfuse", lambda: 1 / 0)]))


def test_bench_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    figures = tmp_path / "figures.json"
    shapes = ["--rows", 1, 3, "--widths", 64]
    result = python(*torchrun, "-m", "normfuse", "bench", *shapes, "--json", figures)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("link: microseconds") == 1
    # The torch transport has neither algorithm, so figures under their names would mislead.
    assert "the torch transport has no algorithm to choose" in result.stdout
    found = {r["label"]: list(r["times"]) for r in json.loads(figures.read_text())["results"]}
    names = ["normfuse", "gloo + norm"]
    assert found == {"1 x 64 (128 bytes)": names, "3 x 64 (384 bytes)": names}
