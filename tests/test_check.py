"""`normfuse check` passes on working kernels, and fails on a broken one of each kind."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from normfuse import CollectiveError, Communicator
from normfuse.cli import check, main
from normfuse.cli.check import cases, collectives, exact, machine
from normfuse.runtime import devices
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.request import POSITIONAL, Request, backward_from_ffi
from normfuse.spec import constants
from normfuse.spec.variants import VARIANTS
from oracle import INTEGERS

pytestmark = pytest.mark.alone

TINY = machine.Sizes([torch.bfloat16], [128], [1 / 4], 2, 60, [(3, 128)], [2], (1, 9), 2)
NATIVE_WIDTHS = [128, 512, 2048]  # each native kernel can take one of these


@pytest.fixture
def run(use_backend, monkeypatch, capsys):
    """run(*checks) gives (the exit status, the report), at the least sizes."""
    device = use_backend("aot")
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)

    def run(*names, **sizes):
        for backend in machine.SIZES:
            monkeypatch.setitem(machine.SIZES, backend, TINY._replace(**sizes))
        return main(["check", *names, "--seconds", "0.01"]), capsys.readouterr().out

    run.device = device
    return run


def lines_of(report):
    """[(the check, its state, the rest)]"""
    return re.findall(r"^(\S+) +(ok|FAILED|NOT RUN|n/a) +[\d.]+ s  (.*)$", report, re.MULTILINE)


def states_of(report):
    return {name: state for name, state, _ in lines_of(report)}


def test_working_kernels_pass(run):
    others = [name for name in check.CHECKS if name != "native"]
    status, report = run(*others)
    assert (status, states_of(report)) == (0, dict.fromkeys(others, "ok")), report
    assert "Versions: normfuse" in report and "Backend: aot, as the object has images" in report
    assert ("transport", "ok", "native (local ranks)") in lines_of(report)
    assert report.endswith(f"\n{len(others)} of {len(others)} checks passed.\n")
    status, report = run("native", widths=NATIVE_WIDTHS)
    assert status == 0, report


def test_the_triton_check_reaches_every_forward_kernel(simulator, run, monkeypatch):
    simulator.executes = False
    monkeypatch.setattr(cases.Case, "verify", lambda *arguments, label: None)
    assert run("triton", variant_step=1)[0] == 0
    names = [variant.name for variant in VARIANTS if variant.kernel in ("forward", "dual")]
    assert [launch.name for launch in simulator.launches] == names


def flip(tensor, bit):
    """That bit of the last element, on the current stream."""
    if tensor is not None and tensor.numel():
        last = tensor.view(INTEGERS[tensor.element_size()])[(slice(-1, None),) * tensor.dim()]
        last.bitwise_xor_(1 << bit)


def first(arguments):
    return Request(*arguments[1 : 1 + POSITIONAL])


def second(arguments):
    return Request(*arguments[2 + POSITIONAL : 2 + 2 * POSITIONAL])


def texts(arguments):
    return [value for value in arguments if isinstance(value, str)]


def forced(arguments):
    names = texts(arguments)
    return names[names.index("kernel") + 1] if "kernel" in names else ""


# The check, the FFI function, and what that gets wrong given its arguments.
BROKEN_KERNELS = [
    ("forward", "norm", lambda a: flip(first(a).out, 1)),
    ("forward", "norm", lambda a: flip(first(a).residual_out, 0)),
    ("forward", "norm", lambda a: first(a).out[0, 0].fill_(float("nan"))),
    ("dual", "dual_norm", lambda a: flip(second(a).out, 1)),
    ("fp8", "norm", lambda a: flip(first(a).values, 1)),
    ("fp8", "norm", lambda a: first(a).flags and flip(first(a).scales, 0)),
    ("formats", "norm", lambda a: flip(first(a).values, 1)),
    (
        "formats",
        "norm",
        lambda a: "swizzled" in texts(a) and first(a).scales.view(torch.uint8)[-1].fill_(1),
    ),
    ("backward", "backward", lambda a: flip(backward_from_ffi(a).d_x, 1)),
    ("weight-gradient", "backward", lambda a: flip(backward_from_ffi(a).d_weight, 1)),
    ("triton", "norm", lambda a: forced(a) == "triton" and flip(first(a).out, 1)),
    ("native", "norm", lambda a: forced(a) == "add_2" and flip(first(a).out, 0)),
    ("batch-invariance", "norm", lambda a: len(a[0]) > 1 and flip(first(a).out, 0)),
    ("fused-norms", "norm", lambda a: first(a).residual is None and flip(first(a).out, 0)),
    ("sandwich", "norm", lambda a: flip(first(a).out, 1)),
    ("sandwich", "norm", lambda a: first(a).out is None and flip(first(a).residual_out, 1)),
    ("sandwich", "norm", lambda a: flip(first(a).values, 1)),
    ("gate", "norm", lambda a: "gate_first" in texts(a) and flip(first(a).out, 1)),
    ("rope", "dual_norm", lambda a: flip(second(a).out, 1)),
    ("experts", "norm", lambda a: flip(first(a).residual_out, 1)),
    ("fusion-gradients", "backward", lambda a: flip(backward_from_ffi(a).d_gate, 1)),
    ("batch-invariance", "dual_norm", lambda a: len(a[0]) > 1 and flip(first(a).out, 0)),
    ("fused-norms", "norm", lambda a: "post_weight" in texts(a) and flip(first(a).out, 0)),
    ("fused-norms", "dual_norm", lambda a: flip(second(a).out, 0)),
]


def break_kernel(setitem, device, function, fault):
    backend = BACKENDS[device]

    def broken(*arguments):
        getattr(backend, function)(*arguments)
        fault(arguments)

    setitem(BACKENDS, device, backend._replace(**{function: broken}))


def assert_fails(name, status, report, words):
    assert (status, states_of(report)[name]) == (1, "FAILED"), report
    assert re.search(words, report) and f"\nFAILED: {name}." in report, report


@pytest.mark.parametrize(("name", "function", "fault"), BROKEN_KERNELS)
def test_a_broken_local_kernel_fails(run, monkeypatch, name, function, fault):
    break_kernel(monkeypatch.setitem, run.device, function, fault)
    assert_fails(name, *run(name), r"element \[[\d, ]+\] is \S+, not \S+ \(1 of \d+ are wrong\)")


def break_collective(setattr, method, is_broken, bit=0):
    right = getattr(Communicator, method)

    def broken(comm, *arguments, out, **options):
        right(comm, *arguments, out=out, **options)
        if comm.rank == 1 and is_broken(comm) and isinstance(out, torch.Tensor):
            flip(out, bit)

    setattr(Communicator, method, broken)


@pytest.mark.parametrize(
    ("name", "method", "bit", "words"),
    [
        ("push", "all_to_all", 0, "all_to_all of 4 x 128 in bf16, push, rank 1 of 2"),
        ("pull", "all_reduce_rms_norm", 1, "norm of 3 x 128 in bf16, pull, rank 1 of 2"),
    ],
)
def test_a_broken_channel_fails_and_the_other_passes(run, monkeypatch, name, method, bit, words):
    limit = collectives.PUSH_LIMITS[name]
    break_collective(monkeypatch.setattr, method, lambda comm: comm.push_limit == limit, bit)
    status, report = run("push", "pull")
    assert_fails(name, status, report, words)
    assert "1 of 2 checks passed" in report


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("fused-collectives", "rank 1 of 2 against all_reduce and then the norm, output 0"),
        ("soak", r"(norm|sandwich) of \d x 128 on rank 1: output 0, near element \d+"),
    ],
)
def test_one_wrong_bit_of_a_fused_collective_fails(run, monkeypatch, name, words):
    break_collective(monkeypatch.setattr, "all_reduce_rms_norm", lambda comm: True)
    assert_fails(name, *run(name), words)


@pytest.mark.parametrize("fault", ["no error", "another rank", "no NaN", "late", "early"])
def test_a_lost_peer_that_is_badly_reported_fails(run, monkeypatch, fault):
    right = Communicator.check

    def broken(comm):
        try:
            right(comm)
        except CollectiveError as error:
            if fault == "another rank":
                raise CollectiveError({0: constants.RANK_MISSING}) from error
            if fault != "no error":
                time.sleep(0.5 * (fault == "late"))
                raise

    def connect(machine, n, timeout, right=collectives._connect, **settings):
        return right(machine, n, timeout / 100, **settings)

    monkeypatch.setattr(Communicator, "check", broken)
    monkeypatch.setattr(collectives, "LOST_PEER_TIMEOUT", 1.0 if fault == "early" else 0.1)
    monkeypatch.setattr(collectives, "LOST_PEER_GRACE", 0.4)
    if fault == "early":
        monkeypatch.setattr(collectives, "_connect", connect)
    if fault == "no NaN":
        reduce = Communicator.all_reduce
        monkeypatch.setattr(Communicator, "all_reduce", lambda c, x, out: reduce(c, x, out=x))
    words = {"no NaN": "not filled with NaN", "late": "0.1 s took", "early": "1 s took"}
    assert_fails("lost-peer", *run("lost-peer"), words.get(fault, "it was not named"))


def test_an_error_fails_its_check_and_the_rest_still_run(run, monkeypatch):
    break_kernel(monkeypatch.setitem, run.device, "dual_norm", lambda arguments: 1 / 0)
    status, report = run("dual", "transport")
    assert_fails("dual", status, report, "ZeroDivisionError: division by zero")
    assert states_of(report)["transport"] == "ok"


def test_a_check_that_never_ends_ends_the_process(run, monkeypatch):
    statuses, ended = [], threading.Event()
    monkeypatch.setattr(check, "STUCK_SECONDS", 0.01)
    monkeypatch.setattr(os, "_exit", lambda status: (statuses.append(status), ended.set()))
    monkeypatch.setitem(check.CHECKS, "forward", lambda machine: ended.wait(10) and "")
    assert "FAILED: forward is still running after 0.02 s." in run("forward")[1]
    assert statuses == [1]


def test_what_could_not_run_is_no_pass(run, use_backend):
    status, report = run("transport", "native")
    assert (status, states_of(report)["native"]) == (3, "NOT RUN")
    assert "no call could take" in report and "\nNOT RUN: native. 1 of 2 checks passed" in report
    use_backend("jit")
    status, report = run("native")
    assert status == 3 and "they need the aot backend, and this is jit" in report


def test_with_no_gpu_it_says_that_no_kernel_was_checked(monkeypatch, capsys):
    monkeypatch.setattr(devices, "resolve", lambda device: torch.device("cpu"))
    assert main(["check"]) == 3
    report = capsys.readouterr().out
    assert states_of(report) == dict.fromkeys(check.CHECKS, "NOT RUN")
    assert "Device: cpu, no GPU" in report and report.endswith("NO KERNEL WAS CHECKED.\n")


def test_bad_usage(capsys):
    assert main(["check", "nothing"]) == 1
    assert "there is no check 'nothing'" in capsys.readouterr().err
    for seconds in ("0", "nan", "soon"):
        with pytest.raises(SystemExit, match="2"):
            main(["check", "--seconds", seconds])


def test_only_the_nearest_number_passes_unless_the_slack_reaches_another():
    def passes(found, value, slack):
        wanted = exact.Exact(torch.tensor([value], dtype=torch.float64), slack)
        try:
            exact.expect_rounded("", torch.tensor([found]).bfloat16(), wanted)
        except exact.Mismatch:
            return False
        return True

    near_a_tie, steps = 1 + 2**-8 - 1e-6, [1 - 2**-8, 1, 1 + 2**-7, 1 + 2**-6]
    assert [passes(one, near_a_tie, 0.0) for one in steps] == [False, True, False, False]
    assert [passes(one, near_a_tie, 2e-6) for one in steps] == [False, True, True, False]


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "2"  # a GPU runs out of them with 32 a process
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    print(result.stdout, result.stderr)
    return result


def test_importing_the_command_adds_nothing_that_starts_cuda():
    """CUDA reads the limit on streams that local ranks need only as it starts."""
    script = "import sys, normfuse; sys.modules['tvm_ffi'] = None; import normfuse.cli"
    assert python("-c", script).returncode == 0


@pytest.mark.gpu
def test_the_whole_command_on_a_gpu():
    result = python("-m", "normfuse", "check", "--seconds", "2")
    assert result.returncode == 0 and list(states_of(result.stdout)) == list(check.CHECKS)
    assert re.search(r"^Device: cuda:0 \(.+\), \d+ SMs, driver .*\d", result.stdout, re.MULTILINE)


# Each rank leaves its status in a file, and waits for the other's, lest torchrun kill that rank.
RANK = """
import operator, os, pathlib, sys, time
tests, folder, mode, *arguments = sys.argv[1:]
sys.path[:0] = tests, f"{tests}/comm", f"{tests}/../tools"
import torch, test_check as t
rank = os.environ["RANK"]
if not torch.cuda.is_available():
    import test_peer_memory
    test_peer_memory.set_up(folder)
if mode == "broken" or not torch.cuda.is_available():
    t.machine.SIZES["aot"] = t.TINY
if mode == "broken" and rank == "1":
    t.check.torchrun.take_gpu()
    fault = lambda arguments: t.flip(t.second(arguments).out, 1)
    t.break_kernel(operator.setitem, t.devices.resolve(None), "dual_norm", fault)
    t.break_collective(setattr, "all_reduce", lambda comm: comm.push_limit > 0)
    right, divisors = t.collectives.lay_out, iter([1, 0])
    t.collectives.lay_out = lambda calls: 1 / next(divisors) and right(calls)
pathlib.Path(folder, f"{rank}.status").write_text(str(status := t.main(["check", *arguments])))
while len(list(pathlib.Path(folder).glob("*.status"))) < 2:
    time.sleep(0.05)
sys.exit(status)
"""


def torchrun(folder, mode, *names):
    """(the report, each rank's status)"""
    (folder / "rank.py").write_text(RANK)
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = folder / "rank.py", Path(__file__).parent, folder, mode, *names, "--seconds", 1
    result = python("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *script)
    statuses = [int((folder / f"{rank}.status").read_text()) for rank in range(2)]
    assert result.stdout.count("normfuse check, on 2 ranks") == 1
    assert (result.returncode == 0) == (statuses == [0, 0])
    return result.stdout, statuses


def test_under_torchrun(tmp_path, library):
    names = ["forward", "transport", "push", "pull", "fused-collectives", "soak", "lost-peer"]
    report, statuses = torchrun(tmp_path, "working", *names)
    assert (statuses, states_of(report)) == ([0, 0], dict.fromkeys(names, "ok"))
    assert "native (" in report and "rank 1 was named" in report


def test_under_torchrun_one_ranks_faults_are_reported_and_fail_every_rank(tmp_path, library):
    """Rank 1 has a wrong dual norm and a wrong push, and raises in the midst of the pull check."""
    report, statuses = torchrun(tmp_path, "broken", "dual", "push", "pull", "soak", "lost-peer")
    assert statuses == [1, 1]
    expected = [
        ("dual", "FAILED", "[rank 1] the second norm"),
        ("push", "FAILED", "[rank 1] all_reduce of 3 x 128"),
        ("pull", "FAILED", "[rank 1] ZeroDivisionError"),
        ("pull", "NOT RUN", "[rank 0] rank 1 stopped early"),
        ("soak", "FAILED", "[rank 0] on another rank"),
        ("soak", "FAILED", ("[rank 1] all_reduce of", "[rank 1] experts' all_reduce of")),
        ("lost-peer", "ok", "rank 1 was named"),
    ]
    for found, wanted in zip(lines_of(report), expected, strict=True):
        assert found[:2] == wanted[:2] and found[2].startswith(wanted[2])
