"""The tuner, with a clock that favours what the test tells it to."""

import subprocess
import sys

import pytest
import torch
import tune

from normfuse.cli.bench.peers import Peers
from normfuse.cli.bench.timing import Context
from normfuse.spec import rules

INCUMBENT = rules.read(rules.path_for("sm_90"))
FAVOURITE = tune.Choice("add_2_clustered", 2, "loaded")


def on_cpu():
    device = torch.device("cpu")
    return Context(device, Peers(None, device), None, None, [], set())


def tuned(simulator, incumbent, favourite, time):
    def timer(steps, is_few):
        return time if steps[0].args[1] == favourite else 1.0

    return tune.tuned(incumbent, ["add"], [1024], ["1/16", "1/8"], on_cpu(), timer)


def test_a_clear_winner_takes_its_width_and_band_alone(simulator):
    found = tuned(simulator, INCUMBENT, FAVOURITE, 0.9)
    bands = [("1/8", "1/16"), ("1/16", "0")]
    new = [rules.Rule("add_2_clustered", (1024, 1024), *b, None, 2, "loaded") for b in bands]
    assert found == INCUMBENT | {"add": new + INCUMBENT["add"]}

    again = tuned(simulator, found, tune.Choice("triton"), 0.9)["add"]
    assert again[2:] == INCUMBENT["add"]
    assert [rule.kernel for rule in again[:2]] == ["triton"] * 2


def test_the_incumbent_stays_unless_it_loses_by_three_percent(simulator):
    assert tuned(simulator, INCUMBENT, FAVOURITE, 0.975) == INCUMBENT


def test_a_kernel_that_cannot_serve_the_shape_never_wins(simulator):
    assert tuned(simulator, INCUMBENT, tune.Choice("add_1_clustered", 3), 0.1) == INCUMBENT


def test_it_skips_only_the_widths_that_a_format_cannot_have(simulator, monkeypatch):
    timed = []
    monkeypatch.setattr(tune, "better_choice", lambda *shape: timed.append(shape[0]))
    tune.tuned(INCUMBENT, list(tune.QUANT), [1040], ["1/8"], on_cpu(), None)
    assert timed == ["row_fp8", "static_fp8", "microscaled"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="AMD has no native local kernels")
def test_the_command_writes_rules_that_the_build_takes(tmp_path):
    options = "--widths", "4096", "--rows-per-sm", "1/16", "--output", tmp_path / "rules.json"
    output = subprocess.check_output([sys.executable, tune.__file__, *options], text=True)
    print(output)
    assert output.count(" x 4096: ") == len(rules.RECIPES)
    assert set(rules.read(tmp_path / "rules.json")) == set(rules.RECIPES)
