"""The dtypes that kernels read and write, and the quantised formats."""

from typing import Literal, NamedTuple

from normfuse.spec import constants, flags


class Dtype(NamedTuple):
    name: str
    in_torch: str  # errors spell it this way too
    in_dlpack: str
    bits: int
    largest: float = 0.0  # of a quantised element
    fnuz: str | None = None  # what a target with the fnuz formats has in its place
    flag: int = 0  # tells a kernel that quantised values have this dtype


DTYPES = (
    Dtype("bf16", "bfloat16", "kDLBfloat", 16),
    Dtype("fp16", "float16", "kDLFloat", 16),
    Dtype("fp32", "float32", "kDLFloat", 32),
    Dtype("e4m3", "float8_e4m3fn", "kDLFloat8_e4m3fn", 8, 448.0, "e4m3_fnuz"),
    Dtype("e5m2", "float8_e5m2", "kDLFloat8_e5m2", 8, 57344.0, "e5m2_fnuz", flags.FP8_E5M2),
    Dtype("e4m3_fnuz", "float8_e4m3fnuz", "kDLFloat8_e4m3fnuz", 8, 240.0),
    Dtype("e5m2_fnuz", "float8_e5m2fnuz", "kDLFloat8_e5m2fnuz", 8, 57344.0, flag=flags.FP8_E5M2),
    Dtype("i32", "int32", "kDLInt", 32),
    Dtype("i64", "int64", "kDLInt", 64),
)
DTYPE = {dtype.name: dtype for dtype in DTYPES}
HALVES = ("bf16", "fp16")
FLOATS = (*HALVES, "fp32")  # what rows can be


class Format(NamedTuple):
    """One way to quantise a row."""

    name: str
    flag: int  # the option that asks for it
    elements: tuple[str, ...]  # the dtypes that the values may have
    rule: Literal["given", "amax"]  # "amax": a scale is max(amax, 1e-10) / the largest element
    group: int = 0  # the columns that share a computed scale; 0 for the whole row
    scale: str = "fp32"
    # Of the scales that Python allocates. Kernels take any strides. A column-major layout has its
    # rows rounded up to 4, as GEMMs need.
    layout: Literal["row-major", "column-major"] = "row-major"

    def groups_in(self, width: int) -> int:
        return width // self.group if self.group else 1


FORMATS = (
    Format("static", 0, ("e4m3", "e5m2"), "given"),
    Format("row", flags.SCALE_PER_ROW, ("e4m3",), "amax"),
    Format(
        "block",
        flags.SCALE_PER_BLOCK,
        ("e4m3",),
        "amax",
        constants.SCALE_BLOCK,
        layout="column-major",
    ),
)
FORMAT = {format.name: format for format in FORMATS}
BY_FLAG = {format.flag: format for format in FORMATS}
FORMAT_FLAGS = sum(BY_FLAG)
COMPUTED_SCALE_FLAGS = sum(format.flag for format in FORMATS if format.rule != "given")
