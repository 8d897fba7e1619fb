"""The torch transport, and how a communicator is made, in real processes over gloo.

Processes are slow to start, so each test makes many checks.
"""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from collective_cases import KINDS, PLAIN, Case
from normfuse import CollectiveError, Communicator
from normfuse.comm import connect
from oracle import DTYPES, assert_same_bits
from ranks import spawn

LIMITS = {"max_tokens": 16, "hidden": 256, "timeout": 60.0, "device": "cpu"}


def communicator(group=None, **settings):
    return Communicator(group, **LIMITS | settings)


def run_and_verify(comm, kind, rows=5, width=256, **options):
    case = Case(kind, comm.world_size, rows, width, comm.device, dtype=comm.dtype, **options)
    case(comm, comm.rank)
    comm.check()
    case.verify(comm.rank)


def every_operation(rank, n):
    for dtype in DTYPES:
        with communicator(dtype=dtype) as comm:
            assert (comm.rank, comm.world_size, comm.workspace_bytes) == (rank, n, 0)
            for kind in KINDS:
                run_and_verify(comm, kind)
                run_and_verify(comm, kind, 4, 111, counts=[3, 0, 1])
                run_and_verify(comm, kind, 0, 128)
            for kind in PLAIN:
                run_and_verify(comm, kind, 1, 1)

    comm = communicator()
    assert comm.transport == "torch"
    assert "not native: on rank 0, the kernels do not run on cpu tensors" in comm.transport_reason
    assert communicator(transport="torch").transport_reason == "it was asked for"

    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.bfloat16)

    assert comm.all_reduce(full([256, 1, -256][rank], 2, 3, 8)).unique().tolist() == [1]
    _, total = comm.all_reduce_rms_norm(full([1, 2**-8, 0][rank], 1, 8), full(2**-8, 1, 8), None)
    assert total.unique().tolist() == [1]
    assert_same_bits(comm.all_reduce(full(-0.0, 1, 8)), full(-0.0, 1, 8))
    nans = torch.arange(0x7F80, 0x8010).short().view(torch.bfloat16).view(n, -1)
    assert_same_bits(comm.all_gather(nans[rank : rank + 1]), nans)
    for strided in (full(rank, 4, 8).t(), full(rank, 2, 2)[::2, ::2]):
        assert comm.all_reduce(strided, out=strided).unique().tolist() == [3]
    assert len(comm.reduce_scatter(full(1, 4, 8))) == [2, 1, 1][rank]

    with pytest.raises(ValueError, match="max_tokens=16"):
        comm.all_reduce(full(1, 17, 8))
    run_and_verify(comm, "norm")


def test_every_operation_on_three_ranks():
    spawn(every_operation, 3)


def sub_groups(rank, n):
    x = torch.full((2, 8), rank + 1, dtype=torch.bfloat16)
    for groups, sums in [([[0, 1], [2, 3]], [3, 3, 7, 7]), ([[0, 2], [1, 3]], [4, 6, 4, 6])]:
        group, _ = dist.new_subgroups_by_enumeration(groups)
        if rank in groups[1]:  # it starts only when the other group has finished
            dist.barrier()
        with communicator(group) as comm:
            assert comm.world_size == 2
            assert comm.all_reduce(x).unique().tolist() == [sums[rank]]
        if rank in groups[0]:
            dist.barrier()

    group = dist.new_group([0, 1])
    if rank > 1:
        with pytest.raises(TypeError, match="a process group that this process belongs to"):
            communicator(group)
    dist.barrier()  # or rank 0 may exit while rank 1 is still connecting to it


def test_a_sub_group_is_not_taken_for_the_world():
    spawn(sub_groups, 4)


def disagreements(rank, n):
    odd = {"max_tokens": 8, "hidden": 8, "dtype": torch.float16, "transport": "torch"}
    for name, value in (odd | {"push_limit": 1, "max_sms": 1, "persistent": True}).items():
        with pytest.raises(ValueError, match=f"the ranks must agree on {name}, but gave"):
            communicator(**({name: value} if rank == 1 else {}))
    blame = "^" if rank == 2 else "rank 2 could not make its communicator: "
    with pytest.raises(ValueError, match=blame + "hidden is 0"):
        communicator(hidden=0 if rank == 2 else 256)
    for transport in ("native", "iris"):
        with pytest.raises(RuntimeError, match=f"the {transport} transport cannot serve .* cpu"):
            communicator(transport=transport)

    usual = {"kind": "reduce_scatter", "rows": 3, "width": 128, "counts": [1, 1, 1]}
    for odd in [
        {"kind": "all_to_all"},
        {"kind": "scattered norm"},
        {"rows": 4, "counts": [2, 1, 1]},
        {"width": 64},
        {"counts": [2, 0, 1]},
    ]:
        comm, case = communicator(), Case(n=n, device="cpu", **usual | (odd if rank == 1 else {}))
        with pytest.raises(CollectiveError, match="made a different call") as caught:
            case(comm, rank)
        assert caught.value.ranks == ((0, 2) if rank == 1 else (1,))
        assert case.is_all_nan(rank)
    run_and_verify(communicator(), "norm")


def test_ranks_that_disagree_all_raise():
    spawn(disagreements, 3)


def expect_blame(ranks, work, *arguments):
    with pytest.raises(CollectiveError, match="did not arrive in time") as caught:
        work(*arguments)
    assert caught.value.ranks == ranks


def lost_ranks(rank, n):
    # Rank 2 comes after rank 0 has given up, but while rank 1 still waits. All must blame it.
    comm, case = communicator(timeout=[1, 60, 60][rank]), Case("fp8 norm", n, 2, 128, "cpu")
    pair = dist.new_group([0, 2])
    if rank == 2:
        dist.barrier(pair)
    expect_blame((2,), case, comm, rank)
    if rank == 0:
        dist.barrier(pair)
    assert case.is_all_nan(rank)
    expect_blame((2,), comm.check)
    expect_blame((2,), case, comm, rank)

    # Rank 1 misses a communicator altogether, and joins the next.
    dist.barrier()
    connect.LEAST_SETUP_TIMEOUT = 1
    if rank != 1:
        expect_blame((1,), lambda: communicator(timeout=1))
    connect.LEAST_SETUP_TIMEOUT = 30
    dist.barrier()
    run_and_verify(communicator(), "norm")

    comm, survivors = communicator(timeout=2), dist.new_group([0, 1])
    dist.barrier()
    if rank == 2:  # it dies after it has agreed to the call, and before it sends its rows
        dist.all_to_all_single = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    expect_blame((2,), case, comm, rank)
    assert time.monotonic() - start < 10
    run_and_verify(communicator(survivors), "norm")


def test_a_late_absent_or_killed_rank_is_named():
    spawn(lost_ranks, 3, dead=[2])
