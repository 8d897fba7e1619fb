"""Call an object's FFI functions on a mock driver, with made-up addresses. Nothing is executed.

It uses ctypes alone, so that neither torch nor a real driver enters the process.
"""

import ctypes
import os
import re
import struct
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from simulator import build

NONE, INT, FLOAT, DATA_TYPE, DEVICE, TENSOR = 0, 1, 3, 5, 6, 7  # TVMFFITypeIndex
CUDA, ROCM = 2, 10
DTYPES = {"bf16": (4, 16), "fp16": (2, 16), "fp32": (2, 32), "e4m3": (10, 8), "e5m2": (12, 8)}
FNUZ = {"e4m3": (11, 8), "e5m2": (13, 8)}

# The kernels whose parameters start with a CompactJob, and where that has its flags.
COMPACT = re.compile("normfuse_(norm|add|dual|static_fp8|row_fp8|direct|streaming).*_(Bf16|Fp16)")
FLAGS_AT = 44
# Release 0.1 left padding unset: where that lies, by the size of a launch's parameters.
PADDING_AT = {168: [164], 336: [164, 332], 344: [164], 1600: [1268]}  # the last is Plan

# The host reads a communicator's status, so this one address is real, and differs between runs.
STATUS = (ctypes.c_uint32 * 16)()
STATUS_BYTES = struct.pack("<Q", ctypes.addressof(STATUS))

LAUNCH = struct.Struct("<QQQ8x3II4xII")  # simulator/mock_launch.h, less what is not recorded


class Unavailable(Exception):
    """This machine or this object cannot stand in for the GPU."""


class Launch(NamedTuple):
    kernel: str
    threads: int
    cluster: int
    pdl: int
    timing: int | None  # a CompactJob's flags from bit 26 up
    grid: tuple
    parameters: bytes


class Dtype(NamedTuple):
    name: str


class Tensor(NamedTuple):
    """The first size may be a function of the row count."""

    dtype: str
    shape: tuple
    strides: tuple | None = None
    offset: int = 0


def package_folder(name):
    spec = find_spec(name)
    if spec is None:
        raise Unavailable(f"the package {name}")
    return Path(spec.origin).parent


def _driver(arch, sms):
    if arch.startswith("sm_"):
        os.environ.update(MOCK_SM_COUNT=str(sms), MOCK_CAPABILITY=arch.removeprefix("sm_"))
        return build.mock_driver()
    headers = package_folder("triton") / "backends/amd/include"
    if not (headers / "hip/hip_runtime_api.h").exists():
        raise Unavailable("the HIP headers that Triton carries")
    return build.mock_hip()


def _load(library, arch):
    contents = library.read_bytes()
    if arch != "sm_89" or "sm_89" in Path(library).with_name("normfuse.json").read_text():
        return ctypes.CDLL(str(library))
    # Few builds have images for an NVIDIA GPU with no clusters. The mock reads only the kernels'
    # names, so a copy that calls its sm_90 images sm_89's does as well.
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        Path(copy.name).write_bytes(contents.replace(b"sm_90\0", b"sm_89\0"))
        return ctypes.CDLL(copy.name)


class MockGpu:
    """One to a process: the object asks a GPU for its facts only once."""

    def __init__(self, library, arch, sms):
        self._driver = ctypes.CDLL(str(_driver(arch, sms)))
        self._ffi = ctypes.CDLL(str(package_folder("tvm_ffi") / "lib/libtvm_ffi.so"))
        self._object = _load(library, arch)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._on_launch)
        self._driver.mock_on_launch(self._callback)
        self._device = CUDA if arch.startswith("sm_") else ROCM
        self._dtypes = DTYPES | (FNUZ if arch == "gfx942" else {})
        self._launches, self._result = [], (ctypes.c_int64 * 2)()
        if not self.result_of("has_kernels", [self]):
            raise Unavailable(f"an object with images for {arch}")

    def _on_launch(self, address):
        name, at, size, *grid, threads, cluster, pdl = LAUNCH.unpack(
            ctypes.string_at(address, LAUNCH.size)
        )
        given = bytearray(ctypes.string_at(at, size).replace(STATUS_BYTES, b"(status)"))
        for padding in PADDING_AT.get(size, ()):
            given[padding : padding + 4] = bytes(4)
        kernel = ctypes.string_at(name).decode()
        timing = given[FLAGS_AT + 3] >> 2 if COMPACT.fullmatch(kernel) else None
        self._launches.append(Launch(kernel, threads, cluster, pdl, timing, (*grid,), given))
        return 0

    def _pack(self, place, value, shapes):
        """A TVMFFIAny. `shapes` keeps what it points to alive."""
        if value is None:
            return struct.pack("<qq", NONE, 0)
        if value is self:
            return struct.pack("<qii", DEVICE, self._device, 0)
        if isinstance(value, Dtype):
            return struct.pack("<qBBH4x", DATA_TYPE, *self._dtypes[value.name], 1)
        if isinstance(value, float):
            return struct.pack("<qd", FLOAT, value)
        if isinstance(value, int):
            return struct.pack("<qq", INT, value)
        sizes = ctypes.c_int64 * len(value.shape)
        shape = sizes(*(0 if callable(size) else size for size in value.shape))
        strides = sizes(*value.strides or ())
        fields = (place + 1 << 52) + value.offset, self._device, 0, len(shape)
        fields += *self._dtypes[value.dtype], 1, ctypes.addressof(shape)
        fields += ctypes.addressof(strides) if value.strides else 0, 0
        tensor = (ctypes.c_int64 * 6).from_buffer_copy(struct.pack("<QiiiBBHQQQ", *fields))
        shapes.append((shape, value.shape[0], strides, tensor))
        return struct.pack("<qQ", TENSOR, ctypes.addressof(tensor))

    def _error(self):
        error = ctypes.c_void_p()
        self._ffi.TVMFFIErrorMoveFromRaised(ctypes.byref(error))
        cell = struct.unpack("<4Q", ctypes.string_at(error.value + 24, 32))  # after its header
        return f"{ctypes.string_at(*cell[:2]).decode()}: {ctypes.string_at(*cell[2:]).decode()}"

    def prepare(self, function, arguments):
        """call(rows) -> its launches. `function` is an export's name, or a communicator."""
        shapes = []
        packed = b"".join(self._pack(*each, shapes) for each in enumerate(arguments))
        values = (ctypes.c_int64 * (2 * len(arguments))).from_buffer_copy(packed)
        if isinstance(function, str):
            entry, handle = self._object[f"__tvm_ffi_{function}"], None
        else:
            entry, handle = self._ffi.TVMFFIFunctionCall, ctypes.c_void_p(function)

        def call(rows):
            for shape, first, _, _ in shapes:
                if callable(first):
                    shape[0] = first(rows)
            self._launches, self._result[0] = [], NONE
            if entry(handle, values, len(arguments), self._result):
                raise RuntimeError(f"at {rows} rows: {self._error()}")
            return self._launches

        return call

    def result_of(self, function, arguments):
        self.prepare(function, arguments)(0)
        return self._result[1]

    def communicator(self, ranks, max_tokens, hidden, dtype, rank, max_sms, push_limit):
        limits = ranks, max_tokens, hidden, Dtype(dtype)
        options = rank, 2.5, max_sms, push_limit, ctypes.addressof(STATUS)
        workspaces = [peer + 64 << 52 for peer in range(ranks)]
        return self.result_of("make_communicator", [self, *limits, *options, *workspaces])
