"""normfuse leaves its host's process usable: for a fork, and for other threads."""

import subprocess
import sys
import threading
import time

import pytest
import torch

import normfuse
from normfuse.runtime import objects
from normfuse.runtime.backends import BACKENDS
from oracle import randn

# With no GPU nothing would fail, so each of torch's ways to start CUDA is made to.
ON_THE_CPU = """
import os, pkgutil, sys
import torch, torch.distributed as dist

def trap(*_):
    os._exit(3)

names = "is_available", "_lazy_init", "current_device"
ways = {name: getattr(torch.cuda, name) for name in names}
vars(torch.cuda).update(dict.fromkeys(ways, trap))

import normfuse, normfuse.compat
for module in pkgutil.walk_packages(normfuse.compat.__path__, "normfuse.compat."):
    __import__(module.name)
x = torch.ones(2, 128, dtype=torch.bfloat16)
normfuse.add_rms_norm_fp8(x, x)
normfuse.nn.RMSNorm(128)(x.float())
assert normfuse.supports(128, device="cpu")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with normfuse.Communicator(max_tokens=2, hidden=128, device="cpu") as comm:
    comm.all_reduce_rms_norm(x, x, None)
    comm.check()
assert "tvm_ffi" not in sys.modules

vars(torch.cuda).update(ways)
if os.fork() == 0:
    y = normfuse.rms_norm(x.to(sys.argv[1]))
    os._exit(0 if y.eq(1).all() else 4)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_use_on_the_cpu_leaves_cuda_to_a_forked_child():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    subprocess.run([sys.executable, "-c", ON_THE_CPU, device], check=True, timeout=300)


def test_the_objects_functions_hand_over_the_gil(use_backend, monkeypatch, library):
    module = objects.load()
    device = use_backend("aot")
    monkeypatch.setattr(objects, "require", lambda: module)  # not the simulator's wrapper
    assert all(function.release_gil for function in BACKENDS[device])


def longest_pause_of_another_thread(work):
    times, is_done = [time.monotonic()], threading.Event()

    def tick():
        while not is_done.wait(0.001):
            times.append(time.monotonic())

    thread = threading.Thread(target=tick)
    thread.start()
    try:
        work()
    finally:
        is_done.set()
        thread.join()
    return torch.tensor([*times, time.monotonic()], dtype=torch.float64).diff().max().item()


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("call", ["in place", "allocating", "collective"])
def test_other_threads_run_while_the_launch_queue_is_full(kernel_device, call):
    x, residual = randn(2, 1, 4096, device=kernel_device)
    (comm,) = normfuse.testing.local_ranks(1, max_tokens=1, hidden=4096)
    step = {
        "in place": lambda: normfuse.add_rms_norm(x, residual, out=x, residual_out=residual),
        "allocating": lambda: normfuse.add_rms_norm(x, residual),
        "collective": lambda: comm.all_reduce(x, out=x),
    }[call]
    step()

    def behind_a_long_kernel():
        torch.cuda._sleep(2_000_000_000)
        for _ in range(3000):
            step()
        comm.close()

    assert longest_pause_of_another_thread(behind_a_long_kernel) < 0.3
