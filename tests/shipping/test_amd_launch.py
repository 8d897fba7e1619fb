"""The HIP launcher, on a mock runtime, against what each image says that it expects."""

import ctypes
import re
import struct
from types import SimpleNamespace

import pytest
import torch
import tvm_ffi

from normfuse.kernels.compiler import specialize
from normfuse.runtime import objects
from normfuse.runtime.request import POSITIONAL, Request, to_ffi
from normfuse.spec import constants, flags, variants
from simulator import build, interpreter
from simulator.gpu import VARIANTS, RawLaunch, on_gpu

ROCM, UNITS, STREAM = 10, 24, 0x5EED
DEVICES = {"gfx942": 0, "gfx950": 1}


@pytest.fixture(scope="session")
def runtime():
    if torch.version.hip:
        pytest.skip("the mock runtime cannot share a process with a real one")
    return ctypes.CDLL(str(build.mock_hip()))


@pytest.fixture
def hip(runtime, amd_arch, amd_kernels):
    """hip.call(function, ...) returns its launches, having checked what all must satisfy."""
    index, launches = DEVICES[amd_arch], []
    device = tvm_ffi.device("rocm", index)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(RawLaunch))
    def record(pointer):
        raw = pointer.contents
        launch = SimpleNamespace(**{field: getattr(raw, field) for field, _ in raw._fields_})
        launch.name, launch.grid = raw.name.decode(), tuple(raw.grid)
        launch.parameters = ctypes.string_at(raw.parameters, raw.bytes)
        launches.append(launch)
        return 0

    def call(function, *arguments):
        launches.clear()
        runtime.mock_on_launch(record)
        runtime.hipSetDevice(2)
        with tvm_ffi.use_raw_stream(device, STREAM):
            function(*(on_gpu(argument, ROCM, index) for argument in arguments))
        current = ctypes.c_int()
        runtime.hipGetDevice(ctypes.byref(current))
        assert current.value == 2
        assert runtime.mock_capture_mode_is_global() & 0xFF
        for launch in launches:
            kernel = amd_kernels[launch.name]
            assert (launch.device, launch.stream) == (index, STREAM)
            assert launch.bytes == kernel.parameter_bytes
            assert launch.threads % 64 == 0
            assert launch.threads <= kernel.facts["max_flat_workgroup_size"]
            if launch.name in VARIANTS:
                assert launch.threads == kernel.facts["max_flat_workgroup_size"]
                assert launch.shared_bytes or not kernel.count("ds_write")
        return list(launches)

    return SimpleNamespace(call=call, device=device, module=objects.require(), arch=amd_arch)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("width", [128, 1000, 4096, 4097, 20000])
def test_a_norm_gets_its_variant_and_its_own_tensors(hip, width):
    x, residual, out = halves(3, 37, width)
    request = Request(residual, halves(width), out, eps=0.25, flags=flags.PDL)
    (launch,) = hip.call(hip.module.norm, *to_ffi((x, request)))
    variant = variants.choose("forward", "bf16", "bf16", width, width % 8 == 0)
    assert launch.name == variant.name
    assert launch.grid == (-(-37 // variant.tile.rows), 1, 1)
    assert struct.unpack_from("<i4xi4xf12xQ", launch.parameters) == (37, width, 0.25, x.data_ptr())


def test_a_dual_norm_is_one_launch(hip):
    first, second = ((halves(4, n), Request(out=halves(4, n))) for n in (1536, 512))
    (launch,) = hip.call(hip.module.dual_norm, *to_ffi(first, second))
    assert VARIANTS[launch.name].kernel == "dual"


def test_the_backward_grid_follows_the_compute_units(hip):
    d_out, saved, d_x = halves(3, 1000, 2048)
    tensors = d_out, None, saved, halves(2048), None, d_x, None, halves(2048)
    scalars = 1e-6, 1.0, 0.0, 1.0, 1
    rows, total = hip.call(hip.module.norm_backward, *tensors, torch.zeros(500, 2048), *scalars)
    assert rows.grid == (UNITS * VARIANTS[rows.name].tile.programs_per_sm, 1, 1)
    assert VARIANTS[total.name].kernel == "weight_gradient"


def test_fp8_is_fnuz_on_gfx942_alone(hip):
    own, other, largest = torch.float8_e4m3fn, torch.float8_e4m3fnuz, 448
    if hip.arch == "gfx942":
        own, other, largest = other, own, 240

    def quantize(dtype):
        request = Request(values=torch.empty(4, 256, dtype=dtype))
        return hip.call(hip.module.norm, *to_ffi((halves(4, 256), request)))

    (launch,) = quantize(own)
    (job,) = interpreter.unpack(specialize(VARIANTS[launch.name]).parameters, launch.parameters)
    assert job.largest == largest
    with pytest.raises(TypeError, match=f"must be {str(own).removeprefix('torch.')} or"):
        quantize(other)


@pytest.mark.parametrize(
    ("push_limit", "kernel"), [(1 << 30, "push|direct|streaming|gather"), (0, "pull")]
)
@pytest.mark.parametrize("width", [8, 1001, 4096, 16384])
def test_a_collective_fits_the_gpu_with_no_clusters(hip, push_limit, kernel, width):
    limits = 2, 8, width, tvm_ffi.dtype("bfloat16")
    workspace = torch.ones(hip.module.workspace_bytes(*limits), dtype=torch.uint8)
    assert hip.call(hip.module.init_workspace, workspace, *limits) == []
    assert not workspace[:4096].any()
    status = torch.zeros(constants.MAX_RANKS, dtype=torch.int32)
    addresses = status.data_ptr(), 1 << 40, 2 << 40
    collective = hip.module.make_communicator(hip.device, *limits, 0, 1, 0, push_limit, *addresses)

    x, residual, out, total = halves(4, 8, width)
    request = Request(residual, halves(width), out, total, flags=flags.PDL)
    (launch,) = hip.call(
        collective,
        constants.ALL_REDUCE,
        x,
        None,
        None,
        0,
        *request[:POSITIONAL],
        *Request()[:POSITIONAL],
    )
    assert re.match(f"normfuse_({kernel})", launch.name)
    assert launch.grid == (8, 1, 1)


def test_another_amd_gpu_has_no_kernels(runtime, library):
    assert not objects.require().has_kernels(tvm_ffi.device("rocm", 2))
    with pytest.raises(RuntimeError, match="hipDeviceGetAttribute failed: the mock refused"):
        objects.require().has_kernels(tvm_ffi.device("rocm", 3))


def test_python_names_an_amd_gpu_as_torch_exports_it(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    tensor = SimpleNamespace(device=torch.device("cuda", 1), is_pinned=lambda: False)
    ours = objects.ffi_device(tensor.device)
    assert (ours.dlpack_device_type(), ours.index) == torch.Tensor.__dlpack_device__(tensor)
    assert ours.dlpack_device_type() == ROCM
