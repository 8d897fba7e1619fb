"""Check protocol.pml with spin, and check that it fails without any one slot or wait."""

import re
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("protocol.pml")
WRONG_DATA, DEADLOCK = "assertion violated", "invalid end state"


@pytest.fixture(autouse=True)
def tools(tool):
    for name in ("spin", "cc"):
        tool(name)


def search(folder, optimization="-O0", **settings):
    """The verifier's report."""
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["spin", *defines, "-a", MODEL], cwd=folder, check=True)
    build = ["cc", optimization, "-w", "-DSAFETY", "-DCOLLAPSE", "pan.c", "-o", "pan"]
    subprocess.run(build, cwd=folder, check=True)
    return subprocess.run(["./pan", "-n"], cwd=folder, capture_output=True, text=True).stdout


def expect_no_fault(report):
    assert "errors: 0" in report, report
    assert not re.search("Search not completed|depth too small|out of memory", report), report


@pytest.mark.parametrize(("ranks", "blocks"), [(3, 1), (2, 2)])
def test_no_interleaving_reads_wrong_data_or_deadlocks(tmp_path, ranks, blocks):
    expect_no_fault(search(tmp_path, "-O1", RANKS=ranks, BLOCKS=blocks))


@pytest.mark.parametrize(("ranks", "blocks"), [(3, 1), (2, 2)])
def test_a_rank_that_gives_up_at_any_wait_never_makes_another_read_wrong_data(
    tmp_path, ranks, blocks
):
    """Three calls are enough to come back to a slot."""
    expect_no_fault(search(tmp_path, "-O1", RANKS=ranks, BLOCKS=blocks, CALLS=3, FAILURES="true"))


@pytest.mark.parametrize("failures", ["false", "true"])
def test_ranks_may_stream_rows_while_others_do_not(tmp_path, failures):
    """From three rows on, a streaming block waits before it has sent them all."""
    settings = {"ROWS": 3, "CALLS": 3, "STREAMS": "true", "FAILURES": failures}
    expect_no_fault(search(tmp_path, "-O1", **settings))


@pytest.mark.parametrize("fault", ["SEND_WHEN_BROKEN", "READ_WHEN_FAILED"])
def test_a_rank_that_has_given_up_must_neither_send_nor_read(tmp_path, fault):
    report = search(tmp_path, RANKS=2, CALLS=3, FAILURES="true", **{fault: "true"})
    assert f"pan:1: {WRONG_DATA}" in report and "array index" not in report, report


@pytest.mark.parametrize(
    ("setting", "value", "faults"),
    [
        ("INBOX_SLOTS", 1, [WRONG_DATA, DEADLOCK]),  # the next call's packet takes a live place
        ("SKIP_EMPTYING", "true", [WRONG_DATA]),
        ("STAGING_SLOTS", 1, [WRONG_DATA]),
        ("HEADER_SLOTS", 1, [DEADLOCK]),
        ("SIGNAL_SLOTS", 1, [DEADLOCK]),
        ("SKIP_HEADERS", "true", [WRONG_DATA, DEADLOCK]),
        ("SKIP_SIGNALS", 0, [WRONG_DATA]),
        ("SKIP_SIGNALS", 1, [WRONG_DATA]),
        ("SKIP_POLLS", "true", [WRONG_DATA]),
    ],
    ids=str,
)
def test_every_slot_and_every_wait_is_needed(tmp_path, setting, value, faults):
    report = search(tmp_path, RANKS=2, **{setting: value})
    assert re.search(r"pan:1: (assertion violated|invalid end state)", report)[1] in faults, report
    assert "array index" not in report
