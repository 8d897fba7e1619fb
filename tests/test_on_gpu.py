"""What only a real GPU can show of the local norms: streams, graphs, PDL and memory."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from normfuse import Fp8, add_rms_norm, add_rms_norm_fp8, dual_rms_norm, rms_norm
from oracle import assert_norm, assert_same_bits, randn

pytestmark = pytest.mark.gpu


def test_offsets_beyond_32_bits(kernel_device):
    x = torch.ones(1048577, 4096, dtype=torch.bfloat16, device=kernel_device)
    last = x[-1:].normal_().clone()
    rms_norm(x, out=x)
    assert_norm(x[-1:], last)
    assert_same_bits(x[-1:], rms_norm(last))
    assert x[:-1:4097].eq(1).all()


def test_more_rows_than_one_launch_takes(kernel_device):
    x = randn((1 << 23) + 5, 8, device=kernel_device)
    assert_norm(rms_norm(x), x)


def test_runs_on_the_callers_stream(kernel_device):
    x, source = randn(2, 4, 4096, device=kernel_device)
    rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = rms_norm(x.copy_(source))
    torch.cuda.synchronize()
    assert_norm(y, source)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(kernel_device):
    x = randn(4, 4096, device="cuda:1")
    assert_norm(rms_norm(x), x)
    assert torch.cuda.current_device() == 0


def test_a_cpu_weight_is_refused(device):
    with pytest.raises(ValueError, match="weight is on cpu, but must be on cuda:0"):
        rms_norm(randn(2, 64, device=device), randn(64))


@triton.jit
def slow_copy(source, target, count):
    gdc_wait()
    gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < 200_000:
        now = globaltimer()
    for first in range(0, count, 4096):
        index = first + tl.arange(0, 4096)
        tl.store(target + index, tl.load(source + index, index < count), index < count)


@pytest.mark.parametrize(
    ("rows", "width"), [(1, 2048), (7, 7168), (64, 4096), (2000, 4096), (3, 769)]
)
def test_pdl_never_reads_early(kernel_device, rows, width):
    """A slow PDL producer writes x, the residual and the weight; a PDL consumer follows."""
    if torch.cuda.get_device_capability() < (9, 0) or torch.version.hip:
        pytest.skip("needs programmatic dependent launch")
    source = randn(2 * rows + 1, width, device=kernel_device)
    inputs = torch.empty_like(source)

    def chain(pdl):
        inputs.fill_(float("nan"))
        slow_copy[(1,)](source, inputs, source.numel(), launch_pdl=True)
        y, total = add_rms_norm(inputs[:rows], inputs[rows:-1], inputs[-1], pdl=pdl)
        return y, *dual_rms_norm(y, None, total, inputs[-1], pdl=pdl)

    expected = chain(False)
    assert_norm(expected[0], source[:rows], source[rows:-1], source[-1])
    for _ in range(3):
        for actual, wanted in zip(chain(True), expected, strict=True):
            assert_same_bits(actual, wanted)


def test_calls_allocate_their_outputs_and_nothing_else(kernel_device):
    x, residual = randn(2, 4, 6, 5, 256, device=kernel_device)[:, :3, :4, :3, :128]

    def allocations(call):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        call()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    quantized, _ = add_rms_norm_fp8(x, residual, quant=Fp8("row"))
    assert allocations(lambda: rms_norm(x.transpose(0, 3))) == 1
    assert allocations(lambda: add_rms_norm(x, residual)) == 2
    assert allocations(lambda: add_rms_norm(x, residual, out=x, residual_out=residual)) == 0
    assert allocations(lambda: dual_rms_norm(x, None, residual, None, out1=x, out2=residual)) == 0
    outputs = {"out": quantized, "residual_out": residual}
    assert allocations(lambda: add_rms_norm_fp8(x, residual, quant=Fp8("row"), **outputs)) == 0


FIRST_USE = """
import os, sys, torch, normfuse
inputs = [torch.randn(rows, width, device="cuda").bfloat16()
          for rows, width in [(3, 1000), (3000, 5120), (2, 33333)]]

def forbid(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    assert not writes and event not in ("subprocess.Popen", "os.mkdir", "os.system"), event

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    if os.environ["NORMFUSE_BACKEND"] == "aot":
        sys.addaudithook(forbid)
    outputs = [normfuse.rms_norm(x) for x in inputs]
for x in inputs:
    x.normal_()
graph.replay()
for x, y in zip(inputs, outputs):
    exact = x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    assert ((y - exact).abs() <= exact.abs() / 128).all()
assert ("triton" in sys.modules) == (os.environ["NORMFUSE_BACKEND"] == "jit")
"""


@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_a_first_call_can_be_captured_and_the_object_needs_no_compiler(backend, tmp_path):
    environment = os.environ | {"NORMFUSE_BACKEND": backend, "PYTHONDONTWRITEBYTECODE": "1"}
    if backend == "aot":
        environment |= {"HOME": str(tmp_path), "PATH": ""}
    subprocess.run([sys.executable, "-c", FIRST_USE], env=environment, check=True, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.name != ".nv"] == []  # the driver's
