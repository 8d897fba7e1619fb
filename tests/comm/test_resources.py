"""What a communicator and its calls cost in memory and launches."""

import ctypes
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from collective_cases import KINDS, Case
from heaps import communicator, set_up
from normfuse.comm import connect, connection, opener
from normfuse.compat.comm_ops import workspaces
from normfuse.runtime import devices
from oracle import DTYPES
from ranks import captured, spawn

pytestmark = pytest.mark.alone


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_workspace_is_at_most_four_tensors_and_64_mib(make_ranks, transport, dtype):
    device = make_ranks(1).device
    for n in (1, 3, 8, 16):
        for tokens, hidden in [(1, 1), (64, 111), (16384, 7168), (4, 2**20), (2**24, 25)]:
            config = connect.Config(tokens, hidden, dtype, transport, None, None, False)
            size = opener.WORKSPACE_BYTES[transport](
                connect.make_settings(config, 0, n, device, 1, 1)
            )
            assert size <= 4 * tokens * hidden * dtype.itemsize + (64 << 20)


def test_close_returns_the_workspace(make_ranks):
    ranks = make_ranks(2)
    ranks.run(Case("all_reduce", 2, 1, 128, ranks.device))
    storages = [
        weakref.ref(c._endpoint._connection.slab.local.untyped_storage()) for c in ranks.comms
    ]
    assert all(0 <= s().nbytes() - ranks.comms[0].workspace_bytes <= 128 for s in storages)

    with ranks.comms[0]:
        pass
    assert all(storage() is not None for storage in storages)  # rank 1 may still address both
    ranks.close()
    assert all(storage() is None for storage in storages)
    for use in (ranks.comms[0].check, lambda: ranks.comms[0].all_reduce(torch.ones(1).bfloat16())):
        with pytest.raises(RuntimeError, match="the communicator is closed"):
            use()


def with_a_busy_device(rank, n, folder):
    device = set_up(folder)
    comm = communicator()
    cached = workspaces.communicator((0,), torch.ones(1, 8, device=device), 1)
    slab = weakref.ref(comm._endpoint._connection.slab)
    holder_of_the_group = weakref.ref(comm._endpoint._connection.for_cpu)
    devices.synchronize = lambda device: time.sleep(0.3)

    del comm
    assert slab() and not holder_of_the_group()
    if os.fork() == 0:  # the parent's memory is not the child's to free
        os._exit(0 if slab() and not connection._OPEN else 1)
    assert os.wait()[1] == 0

    assert cached.transport == "native"
    dist.destroy_process_group()
    assert not slab() and not connection._OPEN


def test_a_dropped_workspace_outlasts_a_fork_but_not_the_world(tmp_path):
    spawn(with_a_busy_device, 1, tmp_path)


def test_too_many_tokens_is_an_error_that_leaves_the_communicator_usable(make_ranks, push_limit):
    ranks = make_ranks(2, max_tokens=4, push_limit=push_limit)
    for kind in KINDS:
        with pytest.raises(ValueError, match=r"the call has 6 rows, but .* max_tokens=4"):
            Case(kind, 2, 6, 128, ranks.device)(ranks.comms[0], 0)
    case = Case("all_reduce", 2, 4, 1024, ranks.device)
    ranks.run(case)
    ranks.check()
    case.verify()


def test_the_first_communicator_does_not_size_the_next(make_ranks):
    tiny = make_ranks(2, max_tokens=1, hidden=8)
    large = make_ranks(2, max_tokens=16384, hidden=7168)
    x = torch.randn(2, 16384 if large.on_gpu else 2, 7168, device=large.device).bfloat16()
    outs, expected = torch.empty_like(x), (x[0].float() + x[1].float()).bfloat16()
    for _ in range(2):  # once in each slot
        outs.zero_()
        large.run(lambda comm, r: comm.all_reduce(x[r], out=outs[r]))
        assert (outs == expected).all()
    case = Case("all_reduce", 2, 1, 8, tiny.device)
    tiny.run(case)
    case.verify()


def count_nodes(graph):
    count, driver = ctypes.c_size_t(), ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    assert driver.cuGraphGetNodes(handle, None, ctypes.byref(count)) == 0
    return count.value


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="counts nodes through the CUDA driver")
def test_a_call_is_one_launch(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit)
    for kind in KINDS:
        case = Case(kind, 2, 4, 256, ranks.device)
        with torch.cuda.stream(ranks.streams[0]):
            graph = captured(lambda case=case: case(ranks.comms[0], 0), keep_graph=True)
        assert count_nodes(graph) == 1, kind
