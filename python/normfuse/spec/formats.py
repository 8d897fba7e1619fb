"""The dtypes that kernels read and write, and the quantised formats."""

from typing import Literal, NamedTuple

from normfuse.spec import constants
from normfuse.spec.flags import (
    FP4,
    FP8_E5M2,
    INT8,
    MX_SCALES,
    PACKED_SCALES,
    SCALE_PER_BLOCK,
    SCALE_PER_ROW,
)


class Dtype(NamedTuple):
    name: str
    in_torch: str  # errors spell it this way too
    in_dlpack: str
    bits: int
    largest: float = 0.0  # of a quantised element
    fnuz: str | None = None  # what a target with the fnuz formats has in its place
    flag: int = 0  # tells a kernel that quantised values have this dtype
    lanes: int = 1  # the numbers in one element of a tensor


DTYPES = (
    Dtype("bf16", "bfloat16", "kDLBfloat", 16),
    Dtype("fp16", "float16", "kDLFloat", 16),
    Dtype("fp32", "float32", "kDLFloat", 32),
    Dtype("e4m3", "float8_e4m3fn", "kDLFloat8_e4m3fn", 8, 448.0, "e4m3_fnuz"),
    Dtype("e5m2", "float8_e5m2", "kDLFloat8_e5m2", 8, 57344.0, "e5m2_fnuz", FP8_E5M2),
    Dtype("e4m3_fnuz", "float8_e4m3fnuz", "kDLFloat8_e4m3fnuz", 8, 240.0),
    Dtype("e5m2_fnuz", "float8_e5m2fnuz", "kDLFloat8_e5m2fnuz", 8, 57344.0, flag=FP8_E5M2),
    Dtype("i32", "int32", "kDLInt", 32),
    Dtype("i64", "int64", "kDLInt", 64),
    Dtype("i8", "int8", "kDLInt", 8, 127.0),
    Dtype("e2m1", "float4_e2m1fn_x2", "kDLFloat4_e2m1fn", 4, 6.0, lanes=2),
    Dtype("e8m0", "float8_e8m0fnu", "kDLFloat8_e8m0fnu", 8),
    Dtype("u8", "uint8", "kDLUInt", 8),
)
DTYPE = {dtype.name: dtype for dtype in DTYPES}
HALVES = ("bf16", "fp16")
FLOATS = (*HALVES, "fp32")  # what rows can be


class Format(NamedTuple):
    """One way to quantise a row. docs/quantization.md has the arithmetic."""

    name: str
    flag: int  # the options that ask for it
    elements: tuple[str, ...]  # the dtypes that the values may have
    takes: tuple[str, ...] = ()  # the named operands of the stage that apply to it
    groups: tuple[int, ...] = ()  # the columns that may share a scale, the default first
    scale: str = "fp32"
    # Of the scales that Python allocates. Kernels take any strides. A column-major layout has its
    # rows rounded up to 4, as GEMMs need.
    layout: Literal["row-major", "column-major"] = "row-major"
    least_scale: float = 0.0

    @property
    def computes_scales(self) -> bool:
        return bool(self.flag & COMPUTED_SCALE_FLAGS)

    @property
    def scale_dtypes(self) -> tuple[str, ...]:
        """Inductor cannot have an operator write e8m0, so those may be plain bytes too."""
        return (self.scale, "u8") if self.scale == "e8m0" else (self.scale,)

    @property
    def takes_fnuz(self) -> bool:
        """MX is defined for OCP's dtypes alone, on any GPU."""
        return not self.flag & MX_SCALES


COMPUTED_SCALE_FLAGS = SCALE_PER_ROW | SCALE_PER_BLOCK
_FP8 = "least_scale", "amax_limit", "pad_scales", "pad_values"
_FP8_BLOCKS = ("e4m3",), (*_FP8, "scale_group"), (constants.SCALE_BLOCK, 64, 32)
_MX = ("swizzled",), (constants.MX_BLOCK,), "e8m0"

FORMATS = (
    Format("static", 0, ("e4m3", "e5m2"), ("pad_values",)),
    Format("row", SCALE_PER_ROW, ("e4m3",), _FP8),
    Format("block", SCALE_PER_BLOCK, *_FP8_BLOCKS, "fp32", "column-major"),
    Format("packed", SCALE_PER_BLOCK | PACKED_SCALES, *_FP8_BLOCKS, "i32", "column-major"),
    Format("MXFP8", SCALE_PER_BLOCK | MX_SCALES, ("e4m3",), *_MX),
    Format("MXFP4", SCALE_PER_BLOCK | MX_SCALES | FP4, ("e2m1",), *_MX),
    Format("NVFP4", SCALE_PER_BLOCK | FP4, ("e2m1",), ("swizzled", "global_scale"),
           (constants.NVFP4_BLOCK,), "e4m3"),
    Format("static INT8", INT8, ("i8",)),
    Format("INT8 row", INT8 | SCALE_PER_ROW, ("i8",), least_scale=2.0**-23),
)  # fmt: skip
FORMAT = {format.name: format for format in FORMATS}
BY_FLAG = {format.flag: format for format in FORMATS}
FORMAT_FLAGS = COMPUTED_SCALE_FLAGS | PACKED_SCALES | MX_SCALES | FP4 | INT8


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def scales_shape(
    format: Format, rows: int, count: int, swizzled: bool, padded: bool
) -> tuple[int, ...]:
    """Of computed scales, where a row has `count` of them."""
    if swizzled:
        return (round_up(rows, constants.SWIZZLE_ROWS) * round_up(count, 4),)
    columns = (count + 3) // 4 if format.flag & PACKED_SCALES else count
    return round_up(rows, constants.PADDED_ROWS) if padded else rows, columns
