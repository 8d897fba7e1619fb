"""What the launchers hand to the driver."""

import os
import subprocess
import sys

import pytest
import torch
import tvm_ffi

import normfuse
from normfuse.runtime import devices
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.request import Request, to_ffi
from normfuse.spec import constants, flags, variants
from oracle import assert_norm, randn

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture
def launches_of(simulator, use_backend):
    def record(call, backend="aot"):
        use_backend(backend)
        simulator.executes, simulator.launches = False, []
        call()
        return simulator.launches

    return record


@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_rows_past_2_to_the_32_elements_are_reached(launches_of, use_backend, simulator, backend):
    """Only the pages that are touched take memory."""
    memory = torch.empty(2**32 + 2**20, dtype=BF16)
    x = memory.as_strided((3, 769), (2**31 + 8, 1)).copy_(randn(3, 769))
    use_backend(backend)
    assert_norm(normfuse.rms_norm(x), x)
    aligned = memory.as_strided((3, 768), (2**31 - 8, 1)).copy_(randn(3, 768))
    assert_norm(normfuse.rms_norm(aligned), aligned)


@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_long_batches_are_split_into_launches_that_cover_them(launches_of, backend):
    x = torch.empty(2 * constants.MAX_LAUNCH_ROWS + 5, 4)  # fp32, so that Triton takes them all
    jobs = [
        launch.arguments[0] for launch in launches_of(lambda: normfuse.rms_norm(x, out=x), backend)
    ]
    assert [job.rows for job in jobs] == [constants.MAX_LAUNCH_ROWS] * 2 + [5]
    assert [job.x.data for job in jobs] == [
        x[i * constants.MAX_LAUNCH_ROWS].data_ptr() for i in range(3)
    ]


@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_one_launch_with_pdl_as_asked_and_none_for_no_rows(launches_of, backend):
    packed, weight = torch.empty(5, 12, 128, dtype=BF16), torch.empty(128, dtype=BF16)
    q, k = packed[:, :8], packed[:, 8:10]
    for pdl in (False, True):
        (launch,) = launches_of(
            lambda pdl=pdl: normfuse.dual_rms_norm(q, weight, k, weight, pdl=pdl), backend
        )
        assert launch.pdl == pdl
    assert launches_of(lambda: normfuse.rms_norm(packed[:0]), backend) == []


def test_the_callers_stream_and_the_tensors_device_are_used_and_the_device_restored(simulator):
    from simulator.gpu import on_gpu

    x = on_gpu(randn(2, 64), index=1)
    simulator.driver.cuCtxPushCurrent_v2(1)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 0x1230):
        simulator.module.norm(*to_ffi((x, Request(flags=flags.OUT_IS_X))))
    current = simulator.driver.mock_current_device()
    simulator.driver.cuCtxPopCurrent_v2(None)
    assert [(launch.device, launch.stream) for launch in simulator.launches] == [(1, 0x1230)]
    assert current == 0
    with pytest.raises(ValueError, match="weight is on cpu, but must be on cuda:1"):
        simulator.module.norm(*to_ffi((x, Request(weight=randn(64), flags=flags.OUT_IS_X))))


@pytest.mark.parametrize(
    "width", [8, 512, 2048, 2304, 4096, 5376, 7168, 8192, 8200, 16384, 40000, 65536]
)
@pytest.mark.parametrize("count", [1, 3, 9, 17, 100])
def test_every_choice_of_kernel_covers_its_rows(use_backend, width, count):
    """The CUDA kernels' grid follows the row count, so each count is another launch shape."""
    device = use_backend("aot")
    count = count * devices.sm_count(device) // 16 if count > 1 else 1
    count = min(count, (1 << 26 if device.type == "cuda" else 1 << 18) // width)
    x, residual = randn(2, count, width, device=device)
    weight = randn(width, device=device)
    y, total = normfuse.add_rms_norm(x, residual, weight)
    assert_norm(y, x, residual, weight, residual_out=total)
    assert_norm(normfuse.rms_norm(x, weight), x, None, weight)
    y = normfuse.rms_norm(x, weight.float(), round_before_weight=True)
    assert_norm(y, x, None, weight, round_before_weight=True)


def test_no_tile_lets_threads_share_an_element():
    for variant in variants.VARIANTS:
        assert variant.tile.rows * variant.tile.columns >= variant.tile.threads * constants.VECTOR


def test_an_unknown_backend_is_named(monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", "fast")
    BACKENDS.clear()
    with pytest.raises(ValueError, match="NORMFUSE_BACKEND is 'fast'"):
        normfuse.rms_norm(torch.ones(2))


def test_supports_names_the_path_or_the_obstacle_without_launching(simulator, monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    assert normfuse.supports(4096, quant=normfuse.Fp8()).backend == "aot"
    assert normfuse.supports(4096, device="meta").backend == "torch"
    refusals = {
        "multiple of 128": {"width": 100, "quant": normfuse.Fp8()},
        "at most 1048576": {"width": 2**21},
        "x has dtype float64": {"width": 8, "dtype": torch.float64},
        "weight has dtype float16": {"width": 8, "weight_dtype": torch.float16},
    }
    for reason, question in refusals.items():
        answer = normfuse.supports(**question)
        assert not answer and reason in answer.reason
    assert simulator.launches == []


def test_a_driver_too_old_for_the_cuda_kernels_gets_the_triton_ones_and_one_warning(simulator):
    script = """
import pytest, torch, normfuse
from simulator.gpu import simulated_gpu
gpu, x = simulated_gpu(), torch.ones(2, 64, dtype=torch.bfloat16)
gpu.install(pytest.MonkeyPatch())
cause = "the driver runs only CUDA 11; update the driver"
with pytest.warns(RuntimeWarning, match=f"Triton kernels: .*{cause}") as caught:
    for _ in range(2):
        normfuse.rms_norm(x, x[0])
assert len(caught) == 1
with pytest.raises(RuntimeError, match=f"not native: .*{cause}"):
    normfuse.testing.local_ranks(1, max_tokens=1, hidden=8, transport="native")
print(gpu.launches[0].name)
"""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "MOCK_DRIVER_VERSION": "11080",
    }
    name = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert name.startswith("normfuse_forward_bf16")
