"""Signals must be ordered across GPUs. One GPU cannot show too narrow a scope, but the PTX can."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from normfuse.kernels.iris import layout
from simulator import build

KINDS = "push|pull|direct|streaming|gather"


def native_ptx(folder):
    """None if there is no nvcc."""
    import native

    from normfuse.spec.targets import target

    try:
        command = native.command("collectives", "bf16", target("sm_90"), build.generated())
    except SystemExit:
        return None
    subprocess.run([*command, "-ptx", "-o", folder / "ptx"], check=True)
    return (folder / "ptx").read_text()


def iris_ptx():
    """From another process, since this one's Triton may only interpret."""
    script = """
from normfuse.spec.targets import target
from normfuse.kernels.iris.collectives import specialize
print(specialize("bf16", None, 1024, False, True, frozenset()).compile(target("sm_90")).asm["ptx"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


class Kernel:
    """A kernel's control-flow graph. Its nodes are indices into `lines`."""

    def __init__(self, ptx):
        self.name = re.match(r"\w+", ptx)[0]
        body = re.sub(r"//.*|\.loc\s.*|[{}]", "", ptx[ptx.index("{") : ptx.index("\n}\n")])
        body = re.sub(r"(?<!\S)([$\w]+:)(?=\s)", r"\1;", body)  # a label is a line of its own
        self.lines = [" ".join(line.split()) for line in body.split(";") if line.strip()]
        # Each instruction as the set of its dotted words.
        self.words = [set(re.match(r"(?:@\S+ )?(\S+)", line)[1].split(".")) for line in self.lines]
        assert not self.having("call"), "a callee's accesses would go unseen"

        self.after, self.before = defaultdict(set), defaultdict(set)
        for node in range(len(self.lines)):
            for successor in self._successors(node):
                self.after[node].add(successor)
                self.before[successor].add(node)

    def _successors(self, node):
        line, words = self.lines[node], self.words[node]
        jumps = words & {"bra", "brx", "branchtargets"}
        for label in re.findall(r"(?<= )[$\w]+(?=,|$)", line) if jumps else []:
            # Inline assembly repeats its labels, and means the nearest.
            places = [index for index, other in enumerate(self.lines) if other == f"{label}:"]
            yield min(places, key=lambda place: abs(place - node))
        leaves = (jumps or words & {"ret", "exit", "trap"}) and not line.startswith("@")
        if not leaves and node + 1 < len(self.lines):
            yield node + 1

    def having(self, *words):
        return {node for node, own in enumerate(self.words) if own >= set(words)}

    def data(self, access):
        """Plain accesses to global memory. A generic address may point there too."""
        others = {"param", "const", "local", "shared", "relaxed", "acquire", "release", "volatile"}
        return {
            node
            for node in self.having(access)
            if not others & {word.split("::")[0] for word in self.words[node]}
        }

    def barriers(self):
        """Those that always hold the whole block.

        One just before a load from shared memory is left out. Triton adds it to hand a value round,
        and would not in another layout, so the protocol must not lean on it.
        """
        whole_block = r"(bar|barrier)(\.cta)?\.(sync\S* 0|red\S* \S+, 0, \S+)"
        found = {node for node, line in enumerate(self.lines) if re.fullmatch(whole_block, line)}
        return found - {node - 1 for node in self.having("ld", "shared")}

    def signals(self, order):
        return self.having("global", order)

    def reach(self, order):
        """All that runs before a release, or after an acquire, as far as the nearest barriers."""
        edges, barriers = self.before if order == "release" else self.after, self.barriers()
        seen, frontier = set(), self.signals(order)
        while frontier:
            frontier = {other for node in frontier - barriers for other in edges[node]} - seen
            seen |= frontier
        return seen

    def unordered(self, order):
        """Stores that a release may miss, or loads that may not follow an acquire.

        One thread signals for its block, so only a barrier ties the others' accesses to the signal.
        """
        accesses = self.data("st" if order == "release" else "ld")
        return [self.lines[node] for node in sorted(accesses & self.reach(order))]

    def without(self, nodes):
        lines = (line for node, line in enumerate(self.lines) if node not in nodes)
        return Kernel(f"{self.name} {{\n{'; '.join(lines)}\n}}\n")


def kernels_in(ptx):
    return [Kernel(text) for text in ptx.split(".entry ")[1:]]


@pytest.fixture(scope="module")
def native_kernels(need, tmp_path_factory):
    return kernels_in(need(native_ptx(tmp_path_factory.mktemp("ptx")), "nvcc 12.4 or later"))


@pytest.fixture(scope="module")
def iris_kernels():
    return kernels_in(iris_ptx())


@pytest.fixture
def kernels(request, transport):
    found = request.getfixturevalue(f"{transport}_kernels")
    assert found
    return found


@pytest.fixture
def pulling_kernels(kernels, transport):
    found = [kernel for kernel in kernels if transport == "iris" or "pull" in kernel.name]
    assert found
    return found


def test_kernels_read_the_clock_and_nothing_through_an_incoherent_cache(kernels):
    for kernel in kernels:
        assert any("%globaltimer" in line for line in kernel.lines), kernel.name
        assert not kernel.having("nc"), kernel.name


def test_native_packets_are_whole_and_have_system_scope(native_kernels):
    assert {re.search(KINDS, kernel.name)[0] for kernel in native_kernels} == set(KINDS.split("|"))
    for kernel in native_kernels:
        assert not kernel.having("volatile"), kernel.name
        for access in ("ld", "st"):
            relaxed = [kernel.words[node] for node in kernel.having(access, "global", "relaxed")]
            assert relaxed and all("sys" in words for words in relaxed), kernel.name
            # A packet is its own signal, so it must be one 64-bit element.
            packets = [words for words in relaxed if words & {"v2", "v4"}]
            assert packets and all(packet & {"u64", "b64"} for packet in packets), kernel.name


def test_signals_are_stores_and_not_remote_atomics(pulling_kernels):
    for kernel in pulling_kernels:
        assert kernel.signals("release") == kernel.having("st", "sys", "release") != set()
        assert not kernel.having("exch") and not kernel.having("cas"), kernel.name


def test_the_iris_kernel_aims_no_atomic_at_a_peer():
    """Only Iris's functions, and `raise_signals`, make a peer's address."""
    folder = Path(layout.__file__).parent
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    assert set(re.findall(r"\biris\.(\w+)\(", source)) == {"load", "store"}


@pytest.mark.parametrize("order", ["release", "acquire"])
def test_a_barrier_lies_on_every_path_between_data_and_a_signal(pulling_kernels, order):
    for kernel in pulling_kernels:
        assert set() != kernel.signals(order) <= kernel.having("sys"), kernel.name
        assert kernel.unordered(order) == [], kernel.name


@pytest.mark.parametrize("order", ["release", "acquire"])
def test_a_missing_barrier_is_noticed(pulling_kernels, transport, order):
    if transport == "iris" and torch.cuda.is_available():
        pytest.skip("only the simulator's Triton is known to add no spare barrier")
    for kernel in pulling_kernels:
        assert not kernel.without(set()).unordered(order), kernel.name
        nearest = kernel.reach(order) & kernel.barriers()
        assert kernel.without(nearest).unordered(order), kernel.name
