"""Drive several ranks: as streams on a GPU, as threads on the simulator, or as processes."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from normfuse.testing import local_ranks

ALGORITHMS = {"few rows": 1 << 40, "many rows": 0}  # the push_limit that forces each


class Ranks:
    def __init__(self, n, **settings):
        self.comms = local_ranks(n, **settings)
        self.n, self.device = n, self.comms[0].device
        self.on_gpu = self.device.type == "cuda"
        self.streams = [torch.cuda.Stream() if self.on_gpu else None for _ in range(n)]

    def _on_stream(self, step, rank):
        if not self.on_gpu:
            return step(self.comms[rank], rank)
        with torch.cuda.stream(self.streams[rank]):
            return step(self.comms[rank], rank)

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

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def check(self):
        for comm in self.comms:
            comm.check()

    def close(self):
        for comm in self.comms:
            comm.close()


def _process_main(function, rank, n, port, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=n, timeout=timedelta(seconds=120)
    )
    function(rank, n, *arguments)


def spawn(function, n, *arguments, dead=(), timeout=300):
    """Run function(rank, n, *arguments) in n processes that share a gloo group.

    It must be a module's top-level function. All must succeed, but for the `dead` ranks.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "normfuse"])
    processes = [
        context.Process(target=_process_main, args=(function, rank, n, store.port, arguments))
        for rank in range(n)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [rank for rank, code in enumerate(codes) if code != 0] == list(dead), codes
