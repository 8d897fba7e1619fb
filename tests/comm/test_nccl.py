"""The torch transport over NCCL. That needs a GPU for each rank, so it has one rank, or mocks."""

import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from collective_cases import Case
from heaps import communicator, run_and_verify
from normfuse import CollectiveError
from normfuse.comm.backends import carrier
from normfuse.compat import comm_ops
from ranks import CYCLES_PER_SECOND, spawn

PROMISE, NEVER = 2.0, lambda: False


def after(seconds):
    start = time.monotonic()
    return lambda: time.monotonic() - start > seconds


@pytest.fixture
def queued(group):
    """queued(has_started, has_finished) gives a communicator with one such operation, and a list
    that is empty until its group is aborted."""
    queues = []

    def make(has_started, has_finished):
        comm, aborts = communicator(transport="torch", device="cpu"), []
        queues.append(comm._endpoint._connection.transport._nccl)
        queues[-1]._group = SimpleNamespace(abort=lambda: aborts.append(True))
        queues[-1].add(
            SimpleNamespace(query=has_started), SimpleNamespace(is_completed=has_finished)
        )
        return comm, aborts

    yield make
    for queue in queues:
        queue.operations.clear()


def leave(comm):
    is_late = after(PROMISE)
    with pytest.raises(ZeroDivisionError), comm:
        raise ZeroDivisionError
    assert not is_late()


@pytest.mark.parametrize("is_stuck", [False, True])
def test_only_a_stuck_operation_costs_the_process_group(queued, is_stuck):
    comm, aborts = queued(after(0.7), NEVER if is_stuck else after(0.8))
    leave(comm)
    assert aborts == [True] * is_stuck


def test_one_that_is_stuck_is_ended_before_those_behind_it(queued):
    first, aborts = queued(lambda: True, NEVER)
    behind = [queued(lambda: aborts, lambda: aborts) for _ in range(8)]
    leave(behind[-1][0])
    assert aborts == [True] and not any(others for _, others in behind)
    with pytest.raises(CollectiveError, match="rank 0 aborted"):
        first.check()


def test_one_behind_the_hosts_own_work_is_spared_until_its_communicator_aborts(queued):
    comm, aborts = queued(NEVER, NEVER)
    leave(communicator(transport="torch", device="cpu"))
    assert not aborts
    is_late = after(PROMISE)
    comm.abort()
    assert aborts == [True] and not is_late()


@pytest.mark.parametrize(
    ("backends", "rows", "own", "expected"),
    [
        ({"cuda": "nccl"}, "cuda:1", "cpu", "cuda:1"),
        ({"cuda": "nccl"}, "cpu", "cuda:1", "cuda:1"),
        ({"cuda": "nccl"}, "cpu", "cpu", "cuda"),
        ({"cpu": "gloo", "cuda": "nccl"}, "cpu", "cuda:1", "cpu"),
        ({"cpu": "gloo", "cuda": "gloo"}, "cuda:1", "cuda:1", "cpu"),
    ],
)
def test_rows_travel_where_the_group_has_a_backend(backends, rows, own, expected):
    assert carrier(backends, torch.device(rows), torch.device(own)) == torch.device(expected)


def one_rank(rank, n):
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    assert comm_ops.all_reduce(torch.ones(4), (0,)).tolist() == [1] * 4
    case = Case("norm", 1, 2, 128, torch.device("cuda", 0))
    comm = communicator(transport="torch")
    case(comm, 0)
    leave(comm)
    case.verify()

    comm = communicator(transport="torch")
    run_and_verify(comm, [case])
    torch.cuda._sleep(int(CYCLES_PER_SECOND))
    case(comm, 0)
    comm.abort()
    assert comm._endpoint._connection.transport._nccl.was_aborted
    with pytest.raises(CollectiveError, match="rank 0 aborted"):
        comm.check()


@pytest.mark.gpu
def test_with_real_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    spawn(one_rank, 1, timeout=90)
