"""The kernel transports in real processes, which share one GPU by turns."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from collective_cases import KINDS, Case, mixed_cases
from heaps import IRIS_HEAP, TORCH_HEAP, communicator, run_and_verify, set_up
from normfuse import CollectiveError
from normfuse.comm import heap, iris, native, opener, survey
from ranks import captured, spawn


def replay_among_eager_calls(comm, cases):
    """The capture is the communicator's first call, and the process's first of its transport."""
    case = Case("norm", comm.world_size, 2, 256, comm.device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = captured(lambda: case(comm, comm.rank))
    for eager in cases:
        case.refill()
        graph.replay()
        run_and_verify(comm, [eager])
        case.verify(comm.rank)


def every_operation(rank, n, folder):
    device = set_up(folder)
    cases = mixed_cases(len(KINDS), n, device, most_rows=12 if device.type == "cuda" else 3)
    for asked, name in [("auto", "native"), ("iris", "iris")]:
        with communicator(transport=asked) as comm:
            assert (comm.transport, comm.transport_reason) == (name, IRIS_HEAP)
            if device.type == "cuda":
                replay_among_eager_calls(comm, cases[:2])
            run_and_verify(comm, cases)


@pytest.mark.parametrize("n", [2, *(pytest.param(n, marks=pytest.mark.gpu) for n in (4, 8))])
def test_both_transports_over_the_iris_heap(tmp_path, n):
    spawn(every_operation, n, tmp_path)


def choices(rank, n, folder):
    device = set_up(folder)
    x = torch.full((2, 8), rank + 1, dtype=torch.bfloat16, device=device)

    def expect(group, transport, reason, total=10):
        with communicator(group) as comm:
            assert comm.transport == transport and reason in comm.transport_reason, vars(comm)
            assert comm.all_reduce(x).unique().tolist() == [total]
            comm.check()

    for groups, sums in [([[0, 1], [2, 3]], [3, 3, 7, 7]), ([[0, 2], [1, 3]], [4, 6, 4, 6])]:
        group, _ = dist.new_subgroups_by_enumeration(groups)
        if rank in groups[1]:  # it starts only when the other group has finished
            dist.barrier()
        expect(group, "native", TORCH_HEAP, sums[rank])
        if rank in groups[0]:
            dist.barrier()

    def fail(*_):
        raise RuntimeError("no luck")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heap, "from_iris", fail)
        expect(None, "native", f"from iris: on rank 0, no luck; {TORCH_HEAP}")
    with pytest.MonkeyPatch.context() as patch:
        if rank == 3:
            patch.setattr(native, "problem", lambda device: "no object")
        expect(None, "iris", f"not native: on rank 3, no object; {IRIS_HEAP}")
        if rank == 1:
            patch.setattr(iris, "problem", lambda device: "no Triton")
        expect(None, "torch", "no object; not iris: on rank 1, no Triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "_host", lambda: f"host {rank // 2}")
        expect(None, "torch", "it needs one host")
    with pytest.MonkeyPatch.context() as patch:
        if rank == 2:
            patch.setitem(opener.KERNEL_TRANSPORTS, "native", fail)
        with pytest.raises(RuntimeError, match=r"cannot serve .* on rank 2, no luck"):
            communicator(transport="native")

    # Now ranks 0 and 1 use symmetric memory once more than the others, which torch cannot bear.
    pair = dist.new_group([0, 1])
    if rank < 2:
        expect(pair, "native", TORCH_HEAP, 3)
    expect(group, "torch", "have used it equally often", sums[rank])


def test_the_choice_of_transport_and_heap(tmp_path):
    spawn(choices, 4, tmp_path)


def other_devices_and_memory(rank, n, folder):
    device = set_up(folder)
    on_gpu, on_cpu = (mixed_cases(len(KINDS), n, d, most_rows=12) for d in (device, "cpu"))
    with communicator() as comm:
        assert comm.transport == "native"
        run_and_verify(comm, [*on_cpu[:4], on_gpu[0], *on_cpu[4:]])
    with communicator(transport="torch") as comm:
        run_and_verify(comm, on_gpu)

    def free_bytes():
        dist.barrier()
        free, _ = torch.cuda.mem_get_info()
        dist.barrier()
        return free

    for source in (IRIS_HEAP, TORCH_HEAP):
        if source == TORCH_HEAP:
            heap.iris_heap_problem = lambda group, device: "not now"
        before = free_bytes()
        comm = communicator(max_tokens=16384, hidden=7168)
        assert comm.transport_reason.endswith(source)
        assert before - free_bytes() >= comm.workspace_bytes
        run_and_verify(comm, on_gpu[:1])
        comm.close()
        assert before - free_bytes() < comm.workspace_bytes // 8


@pytest.mark.gpu
@pytest.mark.alone  # it reads the free memory of the whole GPU
def test_cpu_tensors_the_torch_transport_and_close(tmp_path):
    spawn(other_devices_and_memory, 2, tmp_path)


def killed_in_mid_run(rank, n, folder):
    device = set_up(folder)
    timeout = 1.0 if device.type == "cuda" else 3.0
    case, survivors = Case("norm", n, 1, 128, device), dist.new_group([0, 1])
    with communicator(transport="iris") as comm:
        run_and_verify(comm, [case])  # compiles while the timeout is long
    comms = [
        communicator(transport="native", timeout=timeout),
        communicator(transport="native", timeout=timeout, push_limit=0),
        communicator(transport="iris", timeout=timeout),
    ]
    dist.barrier()
    for comm in comms * 3:
        run_and_verify(comm, [case])
    if rank == 2:
        case(comms[0], rank)  # on a GPU it dies with this call in flight
        os.kill(os.getpid(), signal.SIGKILL)

    for comm in comms:
        start = time.monotonic()
        with pytest.raises(CollectiveError, match="rank 2 did not arrive in time") as caught:
            run_and_verify(comm, [case] * 20)
        assert time.monotonic() - start < timeout + 3
        assert rank not in caught.value.ranks and case.is_all_nan(rank)
        comm.close()
        dist.barrier(survivors)
    with communicator(survivors) as comm:
        assert comm.transport == "native"
        run_and_verify(comm, [Case("norm", 2, 1, 128, device)])


@pytest.mark.alone
def test_a_killed_process_is_named_within_the_timeout(tmp_path):
    spawn(killed_in_mid_run, 3, tmp_path, dead=[2])
