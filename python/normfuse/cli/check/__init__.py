"""Verify the kernels and collectives on this machine, alone or under torchrun."""

import argparse
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch.distributed as dist

from normfuse import CollectiveError
from normfuse.cli import torchrun
from normfuse.cli.check import collectives, fusions, kernels, local, report
from normfuse.cli.check.exact import Mismatch
from normfuse.cli.check.machine import Machine, NotApplicable
from normfuse.cli.check.report import Result
from normfuse.cli.check.world import NotRun, World
from normfuse.runtime import devices

CHECKS: dict[str, Callable[[Machine], str]] = {
    "forward": local.forward,
    "dual": local.dual,
    "fp8": local.fp8,
    "formats": local.formats,
    "backward": local.backward,
    "weight-gradient": local.weight_gradient,
    "sandwich": fusions.sandwich,
    "gate": fusions.gate,
    "rope": fusions.rope,
    "experts": fusions.experts,
    "fusion-gradients": fusions.gradients,
    "triton": kernels.triton,
    "native": kernels.native,
    "batch-invariance": local.batch_invariance,
    "fused-norms": local.fused_norms,
    "transport": collectives.transport,
    "push": collectives.push,
    "pull": collectives.pull,
    "fused-collectives": collectives.fused_collectives,
    "soak": collectives.soak,
    "lost-peer": collectives.lost_peer,
}
STUCK_SECONDS = 300.0


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1e6")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checks", nargs="*", metavar="check", help=f"of {', '.join(CHECKS)} (default: all)"
    )
    parser.add_argument("--seconds", type=_seconds, default=10.0, help="of the soak (default: 10)")
    parser.epilog = (
        "The exit status is 0 if every check passed, 1 if one failed, "
        f"and {report.INCOMPLETE} if none failed but one could not run."
    )


def _give_up(name: str, seconds: float) -> None:
    """Nothing can take the main thread out of its wait for a kernel that never ends."""
    rank = f" on rank {dist.get_rank()}" if dist.is_initialized() else ""
    print(f"{report.FAILED}: {name} is still running{rank} after {seconds:g} s.", flush=True)
    os._exit(1)


def _attempt(name: str, machine: Machine) -> Result:
    limit = STUCK_SECONDS + machine.soak_seconds
    watchdog = threading.Timer(limit, _give_up, (name, limit))
    watchdog.start()
    try:
        machine.generator.manual_seed(0)  # so that a check by itself gets the same inputs
        return Result(report.PASSED, CHECKS[name](machine))
    except NotRun as reason:
        return Result(report.NOT_RUN, str(reason))
    except NotApplicable as reason:
        return Result(report.NOT_APPLICABLE, str(reason))
    except Mismatch as mismatch:
        return Result(report.FAILED, str(mismatch))
    except Exception as error:  # a broken machine fails in any way, and the report goes on
        return Result(report.FAILED, " ".join(f"{type(error).__name__}: {error}".split()))
    finally:
        watchdog.cancel()


def _check(machine: Machine, names: Sequence[str]) -> int:
    world, gather = machine.world, machine.world.gather

    def say(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    how = "in one process" if world.size == 1 else f"on {world.size} ranks ({dist.get_backend()})"
    say(f"normfuse check, {how}")
    everyones = gather(report.facts(machine))
    for title in everyones[0]:
        for text in report.by_rank([facts[title] for facts in everyones]):
            say(f"{title}: {text}")
    say("")
    states = {}
    for name in names:
        start = time.monotonic()
        results = [Result(*each) for each in gather(_attempt(name, machine))]
        states[name] = report.worst(results)
        for line in report.lines(name, results, time.monotonic() - start):
            say(line)
    verdict, status = report.verdict(states, any(gather(machine.backend != "torch")))
    say(f"\n{verdict}")
    # torchrun kills every rank as soon as one fails, so none leaves before the report is out.
    with suppress(CollectiveError):  # the store's host may be the first to go
        gather(None)
    return status


def run(arguments: argparse.Namespace) -> int:
    for name in arguments.checks:
        if name not in CHECKS:
            raise ValueError(f"there is no check {name!r}; choose from {', '.join(CHECKS)}")
    names = [name for name in CHECKS if name in arguments.checks or not arguments.checks]
    if not dist.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        # Ranks that are streams must not queue behind one another. CUDA reads this as it starts.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        return _check(Machine(devices.resolve(None), World(), arguments.seconds), names)

    torchrun.take_gpu()
    device = devices.resolve(None)
    torchrun.join_world(device)
    status = _check(Machine(device, World(dist.group.WORLD), arguments.seconds), names)
    dist.destroy_process_group()
    return status
