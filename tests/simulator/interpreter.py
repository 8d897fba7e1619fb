"""Run the Triton kernels' own source on the CPU, from the arguments of a real launch."""

import dataclasses
import struct
import threading
import time
from functools import cache, reduce
from operator import getitem

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from normfuse.kernels.compiler import Parameter, leaves
from normfuse.kernels.setup import setup
from normfuse.spec import targets
from simulator import shortcuts

TARGET = targets.target("sm_90")
BUILDER = interpreter.interpreter_builder
SCALARS = {"i32": ("i", tl.int32, np.int32), "i64": ("q", tl.int64, np.int64)}
SCALARS["fp32"] = "f", tl.float32, np.float32
FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}

# The interpreter is one global machine. A rank that waits lends it to the others.
_TURN = threading.Lock()


def _convert_float(data, source, target, rounding):
    """Triton's own truncates bf16 and misrounds FP8."""
    raw = torch.from_numpy(np.ascontiguousarray(data).reshape(-1).view(np.uint8).copy())
    values = raw.view(FLOATS[source]).float()
    if target.primitive_bitwidth == 8:
        largest = torch.finfo(FLOATS[target]).max
        values = values.clamp(-largest, largest)
    bits = values.to(FLOATS[target]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def _fma(x, y, z):
    """Triton's own rounds the product."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(np.float32), z.dtype.scalar)


_INSTRUCTIONS = {
    "ex2.approx.ftz.f32": np.exp2,
    "rcp.approx.ftz.f32": np.reciprocal,
    "cvt.rn.satfinite.e4m3x2.f32": lambda values: _convert_float(
        values.astype(np.float32), tl.float32, tl.float8e4nv, None
    ),
    "cvt.rni.sat.s8.f32": lambda values: np.nan_to_num(np.rint(values).clip(-128, 127)),
}


def _assembly(code, constraints, arguments, dtype, is_pure, pack, **_):
    """The interpreter runs no inline assembly. These round as emulator.h's do."""
    (instruction,) = (run for name, run in _INSTRUCTIONS.items() if name in str(code))
    exact = instruction(arguments[0].handle.data.astype(np.float64))
    handle = interpreter.TensorHandle(exact.astype(interpreter._get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, arguments[0].type.with_element_ty(dtype))


def _scalar(value, kind):
    _, dtype, array_type = SCALARS[kind]
    return tl.tensor(interpreter.TensorHandle(np.array([value], array_type), dtype), dtype)


def nanoseconds():
    place = BUILDER.grid_dim, BUILDER.grid_idx
    _TURN.release()
    time.sleep(0.002)
    _TURN.acquire()
    BUILDER.grid_dim, BUILDER.grid_idx = place
    return _scalar(time.monotonic_ns(), "i64")


def store_release(group, words, value, mask, setup):
    """The interpreter runs no inline assembly."""
    tl.store(words, value, mask)


@cache
def _prepare():
    interpreter._convert_float = _convert_float
    BUILDER.create_fma = _fma
    # Triton's own keep a NaN, which a GPU's drop.
    BUILDER.create_minnumf = lambda a, b: BUILDER.binary_op(a, b, np.fmin)
    BUILDER.create_maxnumf = lambda a, b: BUILDER.binary_op(a, b, np.fmax)
    interpreter._patch_lang(_scalar)  # it patches the modules that the function can see
    interpreter._patch_lang(tl.standard.sum.fn)
    tl.inline_asm_elementwise = _assembly
    shortcuts.install()


def _argument(parameter, value):
    if not isinstance(parameter, Parameter):
        parts = [_argument(*pair) for pair in zip(parameter, value, strict=True)]
        return getattr(type(parameter), "_make", tuple)(parts)
    # The compiler takes these promises on trust, so a launcher that breaks one corrupts data.
    assert parameter.multiple == 1 or value % parameter.multiple == 0, (parameter, value)
    if parameter.type in SCALARS:
        return _scalar(value, parameter.type)
    dtype = tl.str_to_ty(parameter.type, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], np.uint64), dtype), dtype)


def _layout(parameters):
    return "@" + "".join(SCALARS.get(leaf.type, "Q")[0] for _, leaf in leaves(parameters)) + "QQ"


def pack(parameters, arguments):
    """The bytes that a driver receives for a kernel's arguments."""
    flat = (reduce(getitem, path, arguments) for path, _ in leaves(parameters))
    return struct.pack(_layout(parameters), *flat, 0, 0)


def unpack(parameters, block):
    """The reverse."""
    *flat, first_scratch, second_scratch = struct.unpack(_layout(parameters), block)
    assert first_scratch == second_scratch == 0
    values = iter(flat)

    def build(tree):
        if isinstance(tree, Parameter):
            return next(values)
        return getattr(type(tree), "_make", tuple)([build(branch) for branch in tree])

    return build(parameters)


def run(kernel, programs, arguments):
    constant = dataclasses.replace(setup(kernel.variant, TARGET), pdl=False, prefetches=False)
    with _TURN, np.errstate(all="ignore"):
        _prepare()
        converted = _argument(kernel.parameters, arguments)
        for program in range(programs):
            BUILDER.set_grid_dim(programs, 1, 1)
            BUILDER.set_grid_idx(program, 0, 0)
            kernel.function(*converted, constant)
