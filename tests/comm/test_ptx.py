"""Signals must be ordered across GPUs. One GPU cannot show too narrow a scope, but the PTX can."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.catalog import Target

KINDS = "push|pull|one_shot"
TOOLS = Path(__file__).parents[2] / "tools"
PRINT_IRIS_PTX = """
from normfuse.catalog import Target
from normfuse.kernels.iris.collectives import specialize
print(specialize("bf16", None, 1024, False, True, False).compile(Target("sm_90")).asm["ptx"])
"""


def instructions(ptx):
    """Each memory access, barrier and read of the clock, as the set of its dotted words."""
    found = re.findall(r"\b(?:ld|st|atom|red|bar|barrier)\.[\w.:]+|%globaltimer", ptx)
    return [set(name.split(".")) for name in found]


def having(code, *words):
    return [index for index, instruction in enumerate(code) if instruction >= set(words)]


def assert_flags_order_data(code):
    """A barrier gathers the block's stores before a release, and passes an acquire on after it."""
    barriers = having(code, "bar") + having(code, "barrier")
    releases, acquires = having(code, "global", "release"), having(code, "global", "acquire")
    assert releases and acquires
    assert all("sys" in code[index] for index in releases + acquires)
    assert min(barriers) < min(releases) and max(acquires) < max(barriers)


def test_the_native_kernels(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(TOOLS)
    import native

    try:
        command = native.command("collectives", "bf16", Target("sm_90"))
    except SystemExit as missing:
        pytest.skip(str(missing))
    subprocess.run([*command, "-ptx", "-o", tmp_path / "ptx"], check=True)
    kernels = (tmp_path / "ptx").read_text().split(".entry ")[1:]
    assert {re.search(KINDS, kernel)[0] for kernel in kernels} == set(KINDS.split("|"))

    for kernel in kernels:
        code = instructions(kernel)
        assert having(code, "%globaltimer")
        assert not having(code, "volatile") and not having(code, "nc")
        for access in ("ld", "st"):
            relaxed = having(code, access, "global", "relaxed")
            assert relaxed and all("sys" in code[index] for index in relaxed)
            # Data and its stamp arrive together only if they share a 64-bit element.
            packets = [code[index] for index in relaxed if code[index] & {"v2", "v4"}]
            assert packets and all(packet & {"u64", "b64"} for packet in packets)
        if re.search(KINDS, kernel)[0] == "pull":
            assert_flags_order_data(code)


def test_the_iris_kernel():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", PRINT_IRIS_PTX]
    code = instructions(subprocess.check_output(command, env=environment, text=True))
    assert having(code, "%globaltimer") and not having(code, "nc")
    assert_flags_order_data(code)
    # Exchanges are the only atomics aimed at a peer.
    assert having(code, "exch") == having(code, "exch", "sys", "release") != []
