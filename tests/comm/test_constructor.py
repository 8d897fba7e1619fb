"""On an unexpected machine, a constructor gives the kernels or tells every rank why not.

Processes are slow to start, so each test makes many checks.
"""

import builtins
import os
import signal
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from collective_cases import Case
from heaps import (
    IRIS_ALLOCATOR,
    IRIS_BARRIER,
    IRIS_HEAP,
    OVERLAP,
    TORCH_HEAP,
    communicator,
    run_and_verify,
    set_up,
)
from normfuse import CollectiveError
from normfuse.comm import heap, native, opener, trial
from normfuse.runtime import devices
from ranks import spawn

patching = pytest.MonkeyPatch.context


@contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


def expect(transport, *reasons, warns=None, **settings):
    """The communicator works, and has given that warning and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=RuntimeWarning)
        comm = communicator(**settings)
    with comm:
        assert comm.transport == transport, comm.transport_reason
        assert all(reason in comm.transport_reason for reason in reasons), comm.transport_reason
        run_and_verify(comm, [Case("norm", comm.world_size, 2, 128, comm.device)])
    said = [str(warning.message) for warning in caught]
    assert [warns in text for text in said] == [True] * bool(warns), said


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def without_iris_heap(patch):
    patch.setattr(heap, "iris_heap_problem", lambda group, device: "not now")


def short_of_memory(rank, n, folder):
    device = set_up(folder)
    expect("native", IRIS_HEAP)
    driver_error = raising(RuntimeError("CUDA driver error: out of memory"))
    for module, name, broken, said in [
        (devices, "free_bytes", lambda device: 1000, r"the workspace needs [\d,]+ bytes.* 1,000 a"),
        (heap, "allocate_symmetric", driver_error, "CUDA driver error"),
    ]:
        with patching() as patch, within(10):
            without_iris_heap(patch)
            if rank == 1:
                patch.setattr(module, name, broken)
            with pytest.raises(torch.OutOfMemoryError, match=f"out of memory on rank 1, {said}"):
                communicator()
        with patching() as patch:
            without_iris_heap(patch)
            expect("native", TORCH_HEAP)

    if device.type == "cuda":  # and with no mock
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0 if rank == 1 else 1.0)
        held = []
        with suppress(torch.OutOfMemoryError):  # the limit applies only once the pool is used up
            while rank == 1:
                held.append(torch.empty(1, device=device))
        blame = "rank 1.*" if rank == 0 else ""
        with within(10), pytest.raises((RuntimeError, ValueError), match=f"{blame}out of memory"):
            communicator()
        torch.cuda.set_per_process_memory_fraction(1.0)
        expect("native", IRIS_HEAP)

    huge = {"max_tokens": 40_000_000, "hidden": 7168}
    with within(30):
        expect("torch", warns="the workspace needs 1,149,", **huge)
    with pytest.raises(RuntimeError, match=r"needs 1,149,.* lower max_tokens"):
        communicator(transport="native", **huge)

    with patching() as patch:  # there is room for the workspace, but not for Iris's power of two
        size = communicator().workspace_bytes * (n if torch.cuda.device_count() == 1 else 1)
        patch.setattr(devices, "free_bytes", lambda device: size if rank == 1 else 1 << 40)
        expect("native", "from iris: on rank 1, the workspace needs", TORCH_HEAP)


def test_a_rank_that_lacks_memory_is_named_to_all_and_the_next_communicator_works(tmp_path):
    spawn(short_of_memory, 2, tmp_path)


def bad_links(rank, n, folder):
    device = set_up(folder)
    trial.TIMEOUT = 2.0
    nowhere = torch.zeros(16 << 20, dtype=torch.uint8, device=device)

    def losing(channel, sources):
        """Rank 1's mapping of rank 0 leads to other memory."""

        def make(settings, slab):
            is_lost = settings.push_limit == trial.PUSH_LIMITS[channel] and slab.source in sources
            if is_lost and rank == 1:
                addresses = [nowhere.data_ptr() + -nowhere.data_ptr() % 128, slab.addresses[1]]
                slab = heap.Slab(slab.source, slab.local, addresses, slab.release)
            return native.NativeTransport(settings, slab)

        return make

    expect("native", IRIS_HEAP)
    for channel in trial.PUSH_LIMITS:
        with patching() as patch, within(15):
            patch.setitem(opener.KERNEL_TRANSPORTS, "native", losing(channel, [heap.IRIS]))
            said = f"from iris: on rank 0, in a trial of {channel}, rank 1 did not arrive"
            expect("native", said, TORCH_HEAP)
    with patching() as patch:
        patch.setitem(
            opener.KERNEL_TRANSPORTS, "native", losing(channel, [heap.IRIS, heap.SYMMETRIC])
        )
        expect("torch", warns="check the GPUs' links")
        expect("torch")  # it warns only once

    class Corrupting(native.NativeTransport):
        def run(self, call):
            super().run(call)
            if rank == 1 and len(call.counts) > 1:
                call.first.out[-1, -1] += 1

    with patching() as patch:
        patch.setitem(opener.KERNEL_TRANSPORTS, "native", Corrupting)
        with pytest.raises(RuntimeError, match="on rank 1, a trial of few rows gave a wrong sum"):
            communicator(transport="native")

    with patching() as patch:
        patch.setattr(devices, "uuid", lambda device: f"GPU {rank}")
        patch.setattr(devices, "peer_access", lambda device: {f"GPU {1 - rank}": True})
        expect("native")
        patch.setattr(devices, "peer_access", lambda device: {f"GPU {1 - rank}": rank == 0})
        expect("torch", warns="rank 1's GPU has no peer access to rank 0's")
        patch.setattr(devices, "uuid", lambda device: "GPU 0")
        patch.setattr(devices, "peer_access", lambda device: {"GPU 1": True})
        expect("native", warns="Ranks 0, 1 share one GPU, by turns, while others are visible")


def test_a_link_that_does_not_work_is_passed_over_with_a_warning(tmp_path):
    spawn(bad_links, 2, tmp_path)


def other_libraries(rank, n, folder):
    device = set_up(folder)
    import iris

    def host_settings():
        return dict(os.environ), iris.logger.level, torch.cuda.is_available() and device

    before = host_settings()
    expect("native", IRIS_HEAP)
    with patching() as patch:
        patch.delattr(iris.Iris, "allocate_symmetric")
        expect("native", "this Iris is too old; pip install", TORCH_HEAP)
        assert host_settings() == before
        patch.setenv(OVERLAP, "0")
        expect("native", TORCH_HEAP)
        assert os.environ[OVERLAP] == "0"

        collective = SimpleNamespace(get_backend=lambda device: "NVSHMEM")
        patch.setattr(heap, "symmetric_memory", lambda: collective)
        expect("torch", warns="its backend is NVSHMEM")

    def lacking_cudart(name, *arguments, real=builtins.__import__):
        if name == "iris":  # it tries CUDA's runtime, and then HIP's
            raise OSError("libamdhip64.so: cannot open shared object file")
        return real(name, *arguments)

    with patching() as patch:
        patch.setattr(heap, "iris_problem", heap.iris_problem.__wrapped__)
        patch.setattr(builtins, "__import__", lacking_cudart)
        patch.setattr(torch.version, "hip", None)
        assert "Iris cannot open libcudart.so" in heap.iris_heap_problem(dist.group.WORLD, device)

    with patching() as patch:
        patch.setattr(native, "problem", lambda device: "no object")
        expect("iris", warns="compiles kernels on first use: not native: on rank 0, no object")
        patch.setenv("NORMFUSE_BACKEND", "torch")
        expect("torch")

    # A bare init_process_group() gives a machine with GPUs NCCL alone, under another name.
    store = dist.PrefixStore("bare", dist.group.WORLD.get_group_store())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(store=store, rank=rank, world_size=n)
    if device.type == "cpu":
        heap.backends_of = lambda group: {"cuda": "nccl"}
    expect("native", 'it needs init_process_group("nccl")', TORCH_HEAP)


def test_other_versions_and_settings_of_torch_and_iris(tmp_path):
    spawn(other_libraries, 2, tmp_path)


def left_behind(rank, n, folder):
    set_up(folder)
    expect("native", IRIS_HEAP)

    # Rank 0 is interrupted while it waits for rank 1, which then hears of it at once.
    with patching() as patch, within(10):
        if rank == 0:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            patch.setattr(devices, "peer_access", lambda device: time.sleep(3) or {})
        with pytest.raises([KeyboardInterrupt, CollectiveError][rank]) as caught:
            communicator()
    assert rank == 0 or "rank 0 aborted" in str(caught.value)
    expect("native", IRIS_HEAP)

    # Rank 1 fails as Iris allocates, while rank 0 goes on to wait for it in the store.
    with patching() as patch, within(10):
        if rank == 1:
            patch.setattr(IRIS_ALLOCATOR, raising(OSError("no handles")))
        expect("native", "from iris: on rank 1, no handles", TORCH_HEAP)
        if rank == 1:
            patch.setattr(IRIS_ALLOCATOR, raising(RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")))
        with pytest.raises(torch.OutOfMemoryError, match="on rank 1, CUDA_ERROR_OUT_OF_MEMORY"):
            communicator()
    expect("native", IRIS_HEAP)

    # It fails later, while rank 0 goes on to the group's barrier.
    with patching() as patch, within(10):
        aborted = threading.Event()
        patch.setattr(dist.ProcessGroup, "abort", lambda group: aborted.set())
        if rank == 1:
            patch.setattr(IRIS_BARRIER, raising(OSError("no sockets")))
        with pytest.raises(RuntimeError, match=r"on rank 1, no sockets\. That left other ranks"):
            communicator()
        assert aborted.wait(1) == (rank == 0)
    expect("native", "an earlier communicator is stuck in it", TORCH_HEAP)


def test_a_rank_that_leaves_the_constructor_does_not_strand_the_others(tmp_path):
    spawn(left_behind, 2, tmp_path)
