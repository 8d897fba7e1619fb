"""abort(), Ctrl-C, an exception and exit each end a wait for a peer that will never come."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from collective_cases import Case
from heaps import communicator, run_and_verify, set_up
from normfuse import CollectiveError
from normfuse.comm import connection, waiting
from normfuse.runtime import devices
from ranks import spawn

pytestmark = pytest.mark.alone
LONG, DELAY, PROMISE = 120.0, 0.3, 2.0


@contextmanager
def ended_by(action, *arguments):
    """The block must last until the action, and end within the promised time of it."""
    timer, start = threading.Timer(DELAY, action, arguments), time.monotonic()
    timer.start()
    yield
    assert DELAY <= time.monotonic() - start < DELAY + PROMISE
    timer.join()


def ctrl_c():
    return ended_by(os.kill, os.getpid(), signal.SIGINT)


def starter(comm, patch):
    """start(work) queues kernels. The simulator would run them at once, so a thread does."""
    if comm.device.type == "cuda":
        return lambda work: work()
    threads = []
    patch.setattr(devices, "synchronize", lambda device: [each.exception() for each in threads])
    return lambda work: threads.append(waiting.in_thread(work))


def test_abort_ends_a_wait_and_breaks_the_communicator(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit, timeout=LONG)
    comm, case = ranks.comms[0], Case("norm", 2, 2, 128, ranks.device)
    ranks.run(case)
    with ended_by(comm.abort):
        ranks.run(case, ranks=[0])
    assert case.is_all_nan(0)
    for use in (comm.check, lambda: case(comm, 0)):
        with pytest.raises(CollectiveError, match="failed: rank 0 aborted; make a new") as caught:
            use()
        assert caught.value.ranks == (0,)
    ranks.comms[1].check()
    ranks.close()
    comm.abort()


def test_abort_keeps_an_earlier_failure_as_the_report(make_ranks):
    ranks = make_ranks(2, timeout=0.05)
    ranks.run(Case("all_reduce", 2, 1, 128, ranks.device), ranks=[0])
    ranks.comms[0].abort()
    with pytest.raises(CollectiveError, match="failed: rank 1 did not arrive in time; make"):
        ranks.comms[0].check()


def test_leaving_spares_calls_whose_peers_come(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit, timeout=LONG)
    case = Case("all_reduce", 2, 1, 128, ranks.device)
    ranks.run(case)
    case.clear()
    with connection.leaving():
        ranks.run_in_turn([case], delay=lambda index, rank: 0.05 * rank)
    ranks.check()
    case.verify()
    ranks.run_in_turn([case], delay=lambda index, rank: 1.0 * rank)  # the timeout is long again
    ranks.check()


def stuck_kernels(rank, n, folder):
    device = set_up(folder)
    case = Case("norm", n, 2, 128, device)
    signal.siginterrupt(signal.SIGINT, False)  # as a library that restores the handler leaves it

    @contextmanager
    def stuck(transport):
        """A list that holds a communicator, on which rank 0 alone has made a call."""
        comms = [communicator(transport=transport, timeout=30.0)]
        run_and_verify(comms[0], [case])
        dist.barrier()
        with pytest.MonkeyPatch.context() as patch:
            if rank == 0:
                endpoint = comms[0]._endpoint
                calls = []
                endpoint.serves, endpoint.submit = lambda *_: False, calls.append
                case(comms[0], 0)
                run = endpoint._connection.transport.run
                del endpoint.serves, endpoint.submit
                starter(comms[0], patch)(lambda: run(*calls))
                del endpoint
            yield comms if rank == 0 else None
            devices.synchronize(device)
        assert rank == 1 or case.is_all_nan(0)
        dist.barrier()

    for transport in ("native", "iris"):
        for wait in ("check", "close"):
            with stuck(transport) as comms:
                if comms:
                    with ctrl_c():
                        with pytest.raises(KeyboardInterrupt):
                            getattr(comms[0], wait)()
                        devices.synchronize(device)
        with stuck(transport) as comms:
            if comms:
                with ended_by(comms[0].abort):
                    comms[0].close()
        with stuck(transport) as comms:
            start = time.monotonic()
            if comms:
                with pytest.raises(ZeroDivisionError), comms[0]:
                    raise ZeroDivisionError
            assert time.monotonic() - start < PROMISE
        with stuck(transport) as comms:  # as when an exception's frames are freed
            start = time.monotonic()
            if comms:
                comms.clear()
                assert len(connection._DROPPED) == 1
                with connection.leaving():
                    connection.release_dropped()
            assert time.monotonic() - start < PROMISE
    with communicator() as comm:
        assert comm.transport == "native"
        run_and_verify(comm, [case])


def test_ctrl_c_and_exceptions_end_a_kernels_wait(tmp_path):
    spawn(stuck_kernels, 2, tmp_path)


def stuck_hosts(rank, n):
    device = devices.resolve(None)
    case, meeting_place = Case("norm", n, 2, 128, device), dist.new_group()
    for peer_agrees in (False, True):
        for error in (KeyboardInterrupt, CollectiveError):
            comm = communicator(dist.new_group(), transport="torch", timeout=LONG)
            run_and_verify(comm, [case])
            if rank == 0:
                ending = ctrl_c() if error is KeyboardInterrupt else ended_by(comm.abort)
                with ending, pytest.raises(error):
                    case(comm, 0)
                assert case.is_all_nan(0)
            elif peer_agrees:  # and then sends no rows
                comm._endpoint._connection.transport._run = lambda call: None
                case(comm, 1)
            dist.barrier(meeting_place)
            with pytest.raises(CollectiveError, match="failed: rank 0 aborted; make a new"):
                case(comm, rank)


def test_ctrl_c_and_abort_end_the_torch_transports_waits():
    spawn(stuck_hosts, 2)


PRELUDE = """
import os, signal, sys, time
import pytest, torch, torch.distributed as dist
import normfuse
from comm.test_abort import LONG, starter
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
"""
KERNELS = """
if not torch.cuda.is_available():
    from simulator.gpu import simulated_gpu
    simulated_gpu().install(pytest.MonkeyPatch())
    simulated_gpu().install_iris(pytest.MonkeyPatch())
comm, _ = normfuse.testing.local_ranks(
    2, max_tokens=1, hidden=8, timeout=LONG, transport=sys.argv[1]
)
x = torch.ones(1, 8, dtype=comm.dtype, device=comm.device)
starter(comm, pytest.MonkeyPatch())(lambda: comm.all_reduce(x))
time.sleep(0.2)
print(time.time(), flush=True)
raise ZeroDivisionError
"""
GLOO = """
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
comm = normfuse.Communicator(max_tokens=1, hidden=8, timeout=LONG, device="cpu")
if rank == 1:  # it agrees to the call, and sends nothing
    dist.all_to_all_single = lambda *_, **__: (print(time.time(), flush=True), time.sleep(LONG))
try:
    comm.all_reduce(torch.ones(1, 8, dtype=comm.dtype))
finally:
    dist.destroy_process_group()
"""
# Python takes a while to unload torch, stuck or not, and far longer on a busy machine.
EXIT = PROMISE if torch.cuda.is_available() else 10


@contextmanager
def python(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=environment, cwd=Path(__file__).parents[1], **pipes
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def test_a_process_with_a_stuck_kernel_exits(transport):
    with python(KERNELS, transport) as child:
        out, errors = child.communicate(timeout=LONG * 0.75)
    assert "ZeroDivisionError" in errors and child.returncode == 1, errors
    assert "At exit, rank 1 did not arrive in time" in errors
    print(f"exit took {time.time() - float(out):.2f} s")
    assert time.time() - float(out) < EXIT


def test_a_process_that_was_interrupted_in_gloo_exits(tmp_path):
    store = f"file://{tmp_path}/store"
    with python(GLOO, "0", store) as child, python(GLOO, "1", store) as peer:
        assert peer.stdout.readline(), peer.stderr.read()
        time.sleep(DELAY)
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=EXIT)
    assert "KeyboardInterrupt" in errors and child.returncode == -signal.SIGINT
