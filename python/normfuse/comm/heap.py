"""Peer memory: one slab on each rank, which every rank can address."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse._torch import symmetric_memory
from normfuse.comm.backends import backends_of

ALIGNMENT = 128
IRIS, SYMMETRIC = "iris", "torch symmetric memory"
OLDEST_IRIS = "tokenspeed-iris>=0.0.0.post20261013"


class PeerFailed(Exception):
    """A mapping failed only because another rank's did."""


@dataclass
class Slab:
    source: str
    local: Tensor  # this rank's bytes
    addresses: list[int]  # of every rank's, as this rank sees them
    release: Callable[[], object]


# torch numbers its exchanges of symmetric memory by process, not by group. Ranks that have had
# different numbers of them wait for each other under different keys, until the store times out.
symmetric_slabs_made = 0
# The heaps whose mapping a thread never left, since a peer failed in it.
stranded: set[str] = set()


@cache
def iris_problem() -> str | None:
    """Why Iris cannot be imported, or None if it can."""
    try:
        import iris
    except Exception as error:  # it loads a GPU runtime on import, and fails in many ways
        if "libamdhip64" in str(error) and not torch.version.hip:  # which it tries last
            return (
                "Iris cannot open libcudart.so; link that name to CUDA's libcudart.so.N, in a "
                "folder on LD_LIBRARY_PATH"
            )
        return f"Iris cannot be imported ({error}); pip install tokenspeed-iris"
    if not hasattr(iris, "iris"):
        return "the installed `iris` is an unrelated project; pip install tokenspeed-iris"
    return None


def iris_heap_problem(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """Why Iris cannot give this rank its slab, or None if it can."""
    if dist.get_process_group_ranks(group) != list(range(dist.get_world_size())):
        return "it serves only the whole world"
    if (device.index or 0) != dist.get_rank() % torch.cuda.device_count():
        return "it needs rank r on GPU r % device_count"
    if dist.get_backend() != "nccl" and "cpu" not in backends_of(group):
        return 'it needs init_process_group("nccl"), or a backend for the CPU'
    if problem := iris_problem():
        return problem
    import iris

    if not hasattr(iris.Iris, "allocate_symmetric"):
        return f"this Iris is too old; pip install '{OLDEST_IRIS}'"
    return None


def symmetric_memory_problem(device: torch.device) -> str | None:
    try:
        backend = symmetric_memory().get_backend(device)
    except (ImportError, AttributeError) as error:
        return f"this torch lacks it ({error})"
    if backend in ("CUDA", None):
        return None
    # Only the whole world could then make a communicator, and no rank could close one alone.
    return f"its backend is {backend}, whose allocations are collectives; choose its CUDA backend"


def bytes_taken(source: str, size: int) -> int:
    """Iris's allocator works in powers of two."""
    return 1 << (size - 1).bit_length() if source == IRIS else size


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextmanager
def _releasing_peers() -> Iterator[None]:
    """Iris allocates, and then waits in the store for each rank's socket path, with the store
    locked. A rank that fails before then gives a path that is not text, so that its peers raise."""
    from iris.host.distributed.fd_passing import _allgather_paths_store as exchange_paths

    before = getattr(exchange_paths, "_call_count", 0)
    try:
        yield
    except Exception as error:
        if getattr(exchange_paths, "_call_count", 0) == before:
            exchange_paths(b"\xff", num_ranks=0)
        elif isinstance(error, UnicodeDecodeError):
            raise PeerFailed("a peer failed in Iris") from None
        raise


def from_iris(size: int) -> Slab:
    """It makes its own choice of GPU the thread's current one."""
    import iris

    with _releasing_peers(), ExitStack() as stack:
        if "IRIS_LOG_LEVEL" not in os.environ:  # it reports each step of each heap, on every rank
            stack.callback(iris.logger.setLevel, iris.logger.level)
            iris.logger.setLevel(logging.ERROR)
        # One slab to a heap keeps every rank's offset equal.
        context = iris.iris(heap_size=bytes_taken(IRIS, size), allocator_type="vmem_chunked")
        local, addresses = context.allocate_symmetric(size, dtype=torch.uint8)

    def release() -> None:  # it holds the context, which frees the heap if it is collected
        context.heap.close()
        # The collector would close it again, and the wait in that would ruin a graph capture.
        context.heap.close = lambda: None

    return Slab(IRIS, local, addresses.tolist(), release)


def allocate_symmetric(size: int, device: torch.device) -> Tensor:
    """The first half of a slab. It needs no other rank, so a failure here strands none."""
    with torch.cuda.device(device):
        local: Tensor = symmetric_memory().empty_strided((size,), (1,), torch.uint8, device)
    return local


def map_symmetric(local: Tensor, group: dist.ProcessGroup, indices_repeat: bool) -> Slab:
    """torch tells GPUs apart by index, which is 0 for all if each rank sees only its own."""
    global symmetric_slabs_made
    with ExitStack() as stack:
        if indices_repeat:  # only for now: while it is set, torch gives nobody multicast
            stack.enter_context(_variable("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1"))
        symmetric_slabs_made += 1
        held = [symmetric_memory().rendezvous(local, group)]
    return Slab(SYMMETRIC, local, list(held[0].buffer_ptrs), held.clear)


def on_one_device(size: int, device: torch.device, ranks: int) -> list[Slab]:
    """Slabs for ranks that share a process. Each keeps all alive, as its kernels address all."""
    padded = [torch.empty(size + ALIGNMENT, dtype=torch.uint8, device=device) for _ in range(ranks)]
    slabs = [memory[-memory.data_ptr() % ALIGNMENT :][:size] for memory in padded]
    addresses = [slab.data_ptr() for slab in slabs]
    return [Slab("one device", slab, addresses, slabs.copy().clear) for slab in slabs]
