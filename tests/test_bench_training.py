"""The training suites of `normfuse bench`, at sizes that a CPU can run."""

import json
from functools import partial

import pytest
import torch

from normfuse.cli import main
from normfuse.cli.bench import training
from normfuse.cli.bench.timing import Context


def figures(tmp_path, *arguments):
    assert main(["bench", *arguments, "--json", str(tmp_path / "figures.json")]) == 0
    results = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert all(time > 0 for each in results for time in each["times"].values())
    return {each["label"]: list(each["times"]) for each in results}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "head_dim": 16}
    for family, config in training.MODELS.items():
        monkeypatch.setitem(training.MODELS, family, config | sizes)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def test_the_host_suites(tmp_path):
    found = figures(tmp_path, "autograd")
    assert list(found.values()) == [["normfuse", "F.rms_norm"]] * 3
    found = figures(tmp_path, "compiled")
    assert list(found.values()) == [["normfuse", "eager"]] * 6


@pytest.mark.parametrize("family", training.MODELS)
def test_a_training_step(tmp_path, family):
    found = figures(tmp_path, f"train-{family}", "--rows", "8", "--widths", "64")
    assert list(found) == ["1 x 8 eager", "1 x 8 compiled"]
    assert all(names[:2] == ["normfuse", "unswapped"] for names in found.values())


def test_a_contender_with_another_loss_is_not_timed():
    context = Context(torch.device("cpu"), None, None, None, [], set())
    with pytest.raises(RuntimeError, match="losses differ"):
        training.time_in_turns(context, {"normfuse": lambda: 1.0, "other": lambda: 1.1}, 1)
