"""The report: what a bug needs to know of the machine, a line for each check, and the verdict."""

import ctypes
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from normfuse.cli import info
from normfuse.cli.check.machine import Machine
from normfuse.runtime import devices

FAILED, NOT_RUN, NOT_APPLICABLE, PASSED = STATES = "FAILED", "NOT RUN", "n/a", "ok"  # worst first
INCOMPLETE = 3  # an exit status; argparse has 2


class Result(NamedTuple):
    """Of one check in one process."""

    state: str
    detail: str


def _driver() -> str:
    files = (Path("/sys/module", name, "version") for name in ("nvidia", "amdgpu"))
    facts = [path.read_text().strip() for path in files if path.exists()]
    if torch.version.cuda:
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        facts.append(f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}")
    return " ".join(facts) or "unknown"


def facts(machine: Machine) -> dict[str, str]:
    versions = ", ".join(f"{name} {version}" for name, version in info.versions().items())
    device = f"{info.describe(machine.device)}, no GPU"
    if machine.device.type == "cuda":
        sms = devices.sm_count(machine.device)
        device = f"{info.describe(machine.device)}, {sms} SMs, driver {_driver()}"
    return {
        "Versions": versions,
        "System": f"{platform.platform()}, torch build {torch.__version__}",
        "Device": device,
        "Backend": f"{machine.backend}, as {machine.reason}",
    }


def by_rank(texts: Sequence[str]) -> Iterator[str]:
    """Each distinct text once, with its ranks unless all have it. Empty ones are left out."""
    ranks = defaultdict(list)
    for rank, text in enumerate(texts):
        ranks[text].append(str(rank))
    for text, some in ranks.items():
        names = f"[rank{'s' * (len(some) > 1)} {', '.join(some)}] "
        if text:
            yield names + text if len(ranks) > 1 else text


def worst(results: Sequence[Result]) -> str:
    return min((result.state for result in results), key=STATES.index)


def lines(name: str, results: Sequence[Result], seconds: float) -> Iterator[str]:
    """The worst state first. If any rank did not pass, those that did are left out."""
    for state in STATES if worst(results) == PASSED else STATES[:-1]:
        for text in by_rank([r.detail if r.state == state else "" for r in results]):
            yield f"{name:<17} {state:<7} {seconds:5.1f} s  {text}"


def verdict(states: dict[str, str], has_kernels: bool) -> tuple[str, int]:
    """(the last line, the exit status)"""
    names = {state: [name for name in states if states[name] == state] for state in STATES}
    parts = [f"{state}: {', '.join(names[state])}." for state in STATES[:-1] if names[state]]
    parts.append(f"{len(names[PASSED])} of {len(states)} checks passed.")
    if not has_kernels:
        parts.append("NO KERNEL WAS CHECKED.")
    is_incomplete = names[NOT_RUN] or not has_kernels or not names[PASSED]
    return " ".join(parts), 1 if names[FAILED] else INCOMPLETE if is_incomplete else 0
