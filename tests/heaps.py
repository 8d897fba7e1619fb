"""Communicators in real processes. With no GPU they run on the simulator, over mock allocators.

The mocks map files, and otherwise follow the source of torch's symmetric memory and of Iris.
"""

import os
import pickle
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from normfuse import Communicator
from normfuse.comm import heap
from normfuse.runtime import devices

IRIS_HEAP, TORCH_HEAP = "peer memory from iris", "peer memory from torch symmetric memory"
LIMITS = {"max_tokens": 32, "hidden": 1024, "timeout": 60.0, "push_limit": 1024}
IRIS_ALLOCATOR = "iris.host.memory.symmetric_heap.VMemChunkedAllocator"
IRIS_BARRIER = "iris.host.distributed.helpers.distributed_barrier"
OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


class MockHeaps:
    def __init__(self, folder):
        self._paths = (f"{folder}/{os.getpid()}-{number}" for number in count())
        self._exchanges = count()  # torch counts them by process

    def empty_strided(self, shape, strides=None, dtype=None, device=None):
        return torch.from_file(next(self._paths), True, *shape, dtype=torch.uint8)

    def _map(self, local, paths):
        slabs = [torch.from_file(path, True, len(local), dtype=torch.uint8) for path in paths]
        return SimpleNamespace(slabs=slabs, buffer_ptrs=[slab.data_ptr() for slab in slabs])

    def rendezvous(self, local, group):
        """Through the store. Every rank's GPU has index 0, as if each could see only its own."""
        store, number = group.get_group_store(), next(self._exchanges)
        store.set(f"symm/{number}/{group.rank()}", pickle.dumps(local.untyped_storage().filename))
        paths = [pickle.loads(store.get(f"symm/{number}/{rank}")) for rank in range(group.size())]
        if os.environ.get(OVERLAP) != "1":
            raise RuntimeError("detected allocations from overlapping devices")
        return self._map(local, paths)

    def get_backend(self, device):
        return "CUDA"

    def iris(self, heap_size, allocator_type):
        """It allocates and maps in one go, with the world's own store and collectives."""
        from iris.host.distributed import fd_passing, helpers
        from iris.host.memory import symmetric_heap

        ranks = dist.get_world_size()
        symmetric_heap._hostnames_by_rank(ranks)
        local = symmetric_heap.VMemChunkedAllocator((heap_size,))
        paths = fd_passing._allgather_paths_store(local.untyped_storage().filename, ranks)
        helpers.distributed_barrier()
        mapped = self._map(local, paths.values())
        own, addresses = mapped.slabs[dist.get_rank()], torch.tensor(mapped.buffer_ptrs)
        return SimpleNamespace(
            heap=SimpleNamespace(close=mapped.slabs.clear),
            allocate_symmetric=lambda size, dtype: (own[:size], addresses),
        )


def set_up(folder):
    """This process's device."""
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    import iris

    from simulator.gpu import simulated_gpu

    simulated_gpu().install(pytest.MonkeyPatch())
    simulated_gpu().install_iris(pytest.MonkeyPatch())
    mocks = MockHeaps(folder)
    heap.symmetric_memory, iris.iris = lambda: mocks, mocks.iris
    pytest.MonkeyPatch().setattr(IRIS_ALLOCATOR, mocks.empty_strided)
    torch.cuda.device, torch.cuda.device_count = nullcontext, lambda: 1
    devices.free_bytes = lambda device: 80 << 30
    return torch.device("cpu")


def communicator(group=None, **settings):
    return Communicator(group, **LIMITS | settings)


def run_and_verify(comm, cases):
    for case in cases:
        case.clear()
    for case in cases:
        case(comm, comm.rank)
    comm.check()
    for case in cases:
        case.verify(comm.rank)
