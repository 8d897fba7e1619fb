"""Drive several ranks: as streams on a GPU, as threads on the simulator, or as processes."""

import gc
import multiprocessing
import os
import runpy
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from normfuse import CollectiveError
from normfuse.kernels.iris import layout
from normfuse.testing import local_ranks

ALGORITHMS = {"few rows": 1 << 40, "many rows": 0}  # the push_limit that forces each
EVEN_SPLIT = 2**31 - 1  # the max_sms that reaches the most kernels and grids
CYCLES_PER_SECOND = 1.7e9  # roughly; nothing depends on a delay's exact length


def workspace(comm):
    """A rank's workspace, as int64 words."""
    return comm._endpoint._connection.slab.local.view(torch.int64)


def calls_made(comm):
    """(started, finished). Both kernel transports keep these counters in the same two words."""
    words = workspace(comm)[[layout.TICKETS, layout.FINISHED]].tolist()
    return tuple((word % 2**64) >> layout.TICKET_BITS for word in words)


def failures(comms):
    """{rank: (the call that failed, the ranks it blames)}, on the native transport."""
    found = {}
    for comm in comms:
        try:
            comm.check()
        except CollectiveError as error:
            epoch = workspace(comm)[layout.BROKEN].item()
            found[comm.rank] = epoch % 2**31, error.ranks
    return found


def set_calls_made(comm, number):
    signed = ((number << layout.TICKET_BITS) + 2**63) % 2**64 - 2**63
    workspace(comm)[[layout.TICKETS, layout.FINISHED]] = signed


@contextmanager
def without_gc():
    """Freeing an earlier test's graph ruins a capture. Freeing its communicator waits for the GPU,
    and so for ranks whose peers the host has yet to launch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Ranks:
    def __init__(self, n, **settings):
        self.comms = local_ranks(n, **{"max_sms": EVEN_SPLIT} | settings)
        self.n, self.device = n, self.comms[0].device
        self.on_gpu = self.device.type == "cuda"
        self.streams = [torch.cuda.Stream() if self.on_gpu else None for _ in range(n)]
        self.delay(0)  # loads its kernel while no rank waits

    def delay(self, seconds):
        """Hold up the calling rank, and no other."""
        if self.on_gpu:
            torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))
        else:
            time.sleep(seconds)

    def _on_stream(self, step, rank):
        if not self.on_gpu:
            return step(self.comms[rank], rank)
        with torch.cuda.stream(self.streams[rank]):
            return step(self.comms[rank], rank)

    @without_gc()
    def run(self, step, ranks=None, threads=False):
        """Every rank's step(comm, rank), once all have finished.

        The simulator runs a kernel as it is launched, so there the ranks are always threads.
        """
        ranks = range(self.n) if ranks is None else ranks
        self.synchronize()
        if self.on_gpu and not threads:
            results = [self._on_stream(step, rank) for rank in ranks]
        else:
            with ThreadPoolExecutor(self.n) as pool:
                results = list(pool.map(lambda rank: self._on_stream(step, rank), ranks))
        self.synchronize()
        return results

    @without_gc()
    def run_in_turn(self, steps, delay=lambda index, rank: 0):
        """Every rank's steps, back to back, each after delay(index, rank) seconds.

        On a GPU all ranks queue a step before any queues the next. A full queue, or a kernel that
        has yet to load, then blocks the host only on work that can finish.
        """

        def run(indices):
            def run_rank(comm, rank):
                for index in indices:
                    if seconds := delay(index, rank):
                        self.delay(seconds)
                    steps[index](comm, rank)

            return run_rank

        if not self.on_gpu:
            self.run(run(range(len(steps))))
            return
        self.synchronize()
        for index in range(len(steps)):
            for rank in range(self.n):
                self._on_stream(run([index]), rank)
        self.synchronize()

    def capture(self, step, ranks=None):
        """A step that replays a CUDA graph of `step`."""
        ranks = range(self.n) if ranks is None else ranks
        graphs = self.run(lambda comm, rank: captured(lambda: step(comm, rank)), ranks)
        by_rank = dict(zip(ranks, graphs, strict=True))
        return lambda comm, rank: by_rank[rank].replay()

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def check(self):
        for comm in self.comms:
            comm.check()

    def close(self):
        for comm in self.comms:
            comm.close()


@without_gc()
def captured(work, **options):
    """A graph of work() on the current stream, without torch.cuda.graph's garbage collection."""
    graph = torch.cuda.CUDAGraph(**options)
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def _process_main(path, name, environment, rank, n, port, arguments):
    os.environ.clear()  # the fork server has that of whichever test started it
    os.environ.update(environment)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "2"  # a GPU runs out of them with 32 a process
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    torch.set_num_threads(1)
    torch.manual_seed(0)
    function = runpy.run_path(path)[name]
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=n, timeout=timedelta(seconds=120)
    )
    function(rank, n, *arguments)


def spawn(function, n, *arguments, dead=(), timeout=300):
    """Run function(rank, n, *arguments) in n processes that share a gloo group.

    It must be a module's top-level function. All must succeed, but the `dead` ranks must be killed.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest"])  # nothing that might start CUDA
    # By path, since pytest's name for a test module need not be importable.
    source = function.__code__.co_filename, function.__name__, dict(os.environ)
    processes = [
        context.Process(target=_process_main, args=(*source, rank, n, store.port, arguments))
        for rank in range(n)
    ]
    for process in processes:
        process.start()
    expected = [-signal.SIGKILL if rank in dead else 0 for rank in range(n)]
    deadline = time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            went_wrong = any(c not in (None, e) for c, e in zip(codes, expected, strict=True))
            if went_wrong or None not in codes:
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert codes == expected
