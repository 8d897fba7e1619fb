"""Make normfuse take CPU tensors for those of a small Hopper GPU."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
import tvm_ffi

from normfuse.kernels.compiler import specialize
from normfuse.runtime import devices, jit, objects
from normfuse.spec import variants
from simulator import build, interpreter

SMS = 16  # as in mock_cuda.cc
VARIANTS = {variant.name: variant for variant in variants.VARIANTS}


class RawLaunch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        *((field, ctypes.c_uint) for field in ("threads", "shared_bytes", "cluster", "pdl")),
        ("device", ctypes.c_int),
    )


class Launch(NamedTuple):
    name: str
    grid: tuple
    threads: int
    cluster: int
    pdl: bool
    arguments: Any  # a Triton kernel's, decoded; a CUDA kernel's, as bytes
    stream: int = 0
    device: int = 0


def on_gpu(value, device_type=2, index=0):
    """A CPU tensor's memory, labelled for DLPack as a GPU's. Other values are left alone."""
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = device_type, index
    return tvm_ffi.from_dlpack(capsule)


def _relabelling(function):
    def call(*arguments):
        result = function(*map(on_gpu, arguments))
        return _relabelling(result) if isinstance(result, tvm_ffi.Function) else result

    return call


class RelabellingModule:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return _relabelling(getattr(self._module, name))


class SimulatedGpu:
    """`launches` records every launch. With `executes` off, it does nothing else."""

    def __init__(self):
        self.launches, self.executes, self.errors = [], True, []
        self.driver = ctypes.CDLL(str(build.mock_driver()))
        self._emulator = ctypes.CDLL(str(build.emulator()))
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(RawLaunch))(self._on_launch)
        self.driver.mock_on_launch(self._callback)
        self.module = objects.require()

    def _on_launch(self, pointer):
        try:
            self._run(pointer.contents)
        except BaseException as error:  # it cannot cross the C frames above
            self.errors.append(error)
            return 719
        return 0

    def _run(self, raw):
        name, arguments = raw.name.decode(), ctypes.string_at(raw.parameters, raw.bytes)
        if name in VARIANTS:
            arguments = interpreter.unpack(specialize(VARIANTS[name]).parameters, arguments)
        shape = tuple(raw.grid), raw.threads, raw.cluster, bool(raw.pdl)
        self.launches.append(Launch(name, *shape, arguments, raw.stream or 0, raw.device))
        if self.executes and name in VARIANTS:
            interpreter.run(specialize(VARIANTS[name]), raw.grid[0], arguments)
        elif self.executes:
            kernel, parameters = self._emulator[name], ctypes.c_void_p(raw.parameters)
            self._emulator.emulate(kernel, parameters, *raw.grid, raw.threads, raw.cluster)

    def fetched_lines(self):
        """The addresses that this thread's last native launch prefetched for its hint."""
        lines = ctypes.POINTER(ctypes.c_uint64)()
        count = self._emulator.fetched_lines(ctypes.byref(lines))
        return lines[:count]

    def _jit_launch(self, kernel, device, programs, pdl, *arguments):
        shape = (programs, 1, 1), kernel.variant.tile.threads, 1, pdl
        self.launches.append(Launch(kernel.variant.name, *shape, arguments))
        if self.executes:
            interpreter.run(kernel, programs, arguments)

    def install(self, monkeypatch):
        self.launches, self.executes, self.errors = [], True, []
        module = RelabellingModule(self.module)
        targets = {"cpu": interpreter.TARGET}
        monkeypatch.setattr(devices, "target_of", lambda device: targets.get(device.type))
        monkeypatch.setattr(devices, "sm_count", lambda device: SMS)
        monkeypatch.setattr(objects, "load", lambda: module)
        monkeypatch.setattr(objects, "ffi_device", lambda device: tvm_ffi.device("cuda", 0))
        monkeypatch.setattr(jit, "start", self._jit_launch)

    def install_iris(self, monkeypatch):
        from normfuse.kernels.iris import signals

        monkeypatch.setattr(signals, "globaltimer", interpreter.nanoseconds)
        monkeypatch.setattr(signals, "store_release", interpreter.store_release)


@cache
def simulated_gpu():
    return SimulatedGpu()
