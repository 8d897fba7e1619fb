"""Time the kernels in bf16 beside a copy of the same bytes, torch, and any peers at hand."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from normfuse.cli import info, torchrun
from normfuse.cli.bench import (
    collectives,
    formats,
    gemms,
    host,
    local,
    model_ranks,
    models,
    report,
    training,
    variants,
    widths,
)
from normfuse.cli.bench.peers import Peers
from normfuse.cli.bench.timing import Case, Context, Result
from normfuse.runtime import backends, devices

SUITES = {
    name: suite
    for module in (
        local, variants, formats, widths, models, host, training, gemms, collectives, model_ranks,
    )
    for name, suite in module.SUITES.items()
}  # fmt: skip
# What `models` stands for. The gate's backward pass is left out, as it waits for torch.compile.
MODELS = [
    name
    for name in (*models.SUITES, "sandwich-gemms", *model_ranks.SUITES)
    if name != "gate-backward"
]


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(SUITES)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="suite",
        help=f"of {names}; or all; or models, for {', '.join(MODELS)} "
        "(default: add, or link under torchrun)",
    )
    parser.add_argument("--rows", type=_positive, nargs="+", help="in place of a suite's own")
    parser.add_argument("--widths", type=_positive, nargs="+", help="in place of a suite's own")
    parser.add_argument("--ranks", type=_positive, nargs="+", default=[2, 4, 8], help="as streams")
    parser.add_argument(
        "--peers",
        type=Path,
        help="FlashInfer's, Quack's and SGLang's kernels, from tools/peers/build",
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="NAME", help="contenders, such as torch.compile"
    )
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--plot", type=Path, help="draw the first suite in this image file")


def _suites(arguments: argparse.Namespace) -> list[str]:
    under_torchrun = "RANK" in os.environ
    names: list[str] = arguments.suites or ["link" if under_torchrun else "add"]
    if "link" in names and not under_torchrun:
        raise ValueError("link needs processes: torchrun --nproc-per-node N -m normfuse bench link")
    if names == ["all"]:
        return [name for name in SUITES if name != "link"]
    names = [each for name in names for each in (MODELS if name == "models" else [name])]
    for name in names:
        if name not in SUITES:
            raise ValueError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return names


def _check_files(arguments: argparse.Namespace) -> None:
    """Now, and not after minutes of timing."""
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
    if arguments.plot:
        report.check_plot(arguments.plot)


def _measure(suite: str, cases: Iterator[Case], context: Context, speaks: bool) -> list[Result]:
    results = []
    for case in cases:
        if speaks:
            print(f"{suite}: timing {case.label}", file=sys.stderr, flush=True)
        results.append(Result(suite, case.label, case.group, context.measure(case)))
    return results


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # for ranks that are streams
    suites, speaks = _suites(arguments), os.environ.get("RANK", "0") == "0"
    _check_files(arguments)
    torchrun.take_gpu()
    device = devices.resolve(None)
    shapes = arguments.rows, arguments.widths, arguments.ranks
    context = Context(device, Peers(arguments.peers, device), *shapes, set(arguments.skip))
    backend = backends.choose(device).backend

    results: list[Result] = []
    with torch.no_grad():
        for suite in suites:
            measured = _measure(suite, SUITES[suite](context), context, speaks)
            results += measured
            if speaks:
                print(f"\n{suite}: microseconds a call on {info.describe(device)}, path {backend}")
                print(report.table(measured), flush=True)
    if not speaks:
        return 0
    for name, problem in context.problems.items():
        print(f"{name} did not run everywhere: {problem}")
    if arguments.json:
        run_facts = {
            "device": info.describe(device),
            "backend": backend,
            "versions": info.versions(),
        }
        figures = {"unit": "us", "results": [result._asdict() for result in results]}
        arguments.json.write_text(json.dumps(run_facts | figures, indent=1) + "\n")
    if arguments.plot:
        first = [result for result in results if result.suite == suites[0]]
        report.plot(first, info.describe(device), arguments.plot)
    return 0
