"""Jobs: the parameter blocks that kernels take. Each is a C++ struct and a Python named tuple.

The fields listed here have fixed places. Any other operand gets a field at the end.
"""

from collections import namedtuple
from typing import Any, NamedTuple

from normfuse.spec.operands import BACKWARD, FORWARD
from normfuse.spec.table import Scalar, Table, Tensor

BYTES = {"i32": 4, "u32": 4, "fp32": 4, "i64": 8, "pointer": 8, "strides": 8, "view": 32}

Layout = dict[str, str]  # each field's name, and its type among those in BYTES


# Typed Any, since the same tuple carries values, Triton's type names and Triton's tensors.
class View(NamedTuple):
    """A tensor seen as [outer, inner, column], with strides in elements."""

    data: Any
    outer: Any
    inner: Any
    column: Any


def _all(kind: str, names: str) -> Layout:
    return dict.fromkeys(names.split(), kind)


# What a launcher works out when an operand is given.
_DERIVED = {
    "post_weight": {"post_offset": "fp32"},  # weight_offset itself is 1 when there is no weight
    "cos_sin": _all("i32", "table_rows pairs"),
    "expert_index": _all("i32", "expert_rows top_k"),
    # The scales in a whole row, and log2 of the columns that share one.
    "scale_group": _all("i32", "row_scales scale_shift"),
    "pad_values": _all("i64", "all_rows values_stride"),  # of the call, and not of one launch
}


def _words(row: Tensor | Scalar) -> Layout:
    own = {row.name: "fp32"} if isinstance(row, Scalar) and not row.is_integer else {}
    return own | _DERIVED.get(row.name, {})


def _grown(table: Table, layout: Layout, *left_out: str, **more: str) -> Layout:
    known = {*layout, *left_out}
    layout = layout | {row.field: "view" for row in table.tensors if row.field not in known}
    for row in table.named:
        layout |= _words(row)
    layout |= more | {"high_flags": "u32"}
    # Triton flattens a job into its fields, so it would not align a second job as C++ does.
    return layout | ({"padding": "u32"} if sum(BYTES[kind] for kind in layout.values()) % 8 else {})


# `place` is no tensor: its addresses are the places of the rows' first scales.
# Row r is at outer = r / heads, inner = r % heads.
_HEADER = (
    _all("i32", "rows heads width")
    | {"flags": "u32"}
    | _all("fp32", "eps inverse_width multiplier weight_offset")
)
JOB = _grown(
    FORWARD,
    _HEADER
    | _all("view", "x residual weight out residual_out rstd quantized scales place")
    | _DERIVED["pad_values"]  # here, where they need no padding
    | _all("fp32", "static_scale largest"),
)
BACKWARD_JOB = _grown(
    BACKWARD,
    _HEADER
    | _all("view", "saved weight rstd d_out d_residual_out d_x d_residual")
    | {"partials": "pointer", "saved_scale": "fp32", "wanted": "u32"},
    "d_weight",
    groups="i32",  # in a row; `width` is then one group's
)
# The sum of a backward pass's shares of the weight's gradient.
WEIGHT_GRADIENT_JOB = (
    _all("pointer", "partials d_weight") | {"stride": "i64"} | _all("i32", "count width")
)


def _compact() -> Layout:
    """A Job for the native kernels, where latency is all. Each 64 bytes of parameters that a kernel
    reads cost it a cache miss, so what every call needs comes first, and strides have 32 bits."""
    layout = (
        _all("pointer", "x residual weight out residual_out")
        | {"width": "i32", "flags": "u32"}
        | _all("fp32", "eps inverse_width multiplier weight_offset")
        | _all("strides", "x_strides residual_strides out_strides residual_out_strides")
        | _all("i32", "outers heads")
        | {"high_flags": "u32"}
        | {"others_share": "u32"}  # the second job's part of a linear grid's CTAs, times 2^32
        | _all("pointer", "quantized scales rstd")
        | _all("strides", "quantized_strides scales_strides rstd_strides")
        | {"scales_column": "i32"}
        | _all("fp32", "static_scale largest least_scale")
        | _all("i32", "ctas")  # of a persistent kernel
        | {"place": "pointer", "place_strides": "strides"}
        | _DERIVED["pad_values"]
        | _DERIVED["scale_group"]
        | {"weight_strides": "strides"}
    )
    for row in FORWARD.named:  # in the table's order, so that a stage's fields lie together
        if isinstance(row, Tensor):
            layout[row.field] = "pointer"
            if row.shape not in ("columns", "one", "pairs"):
                layout[f"{row.field}_strides"] = "strides"
            if not row.is_vectorized and row.shape != "one":
                layout[f"{row.field}_column"] = "i32"
        layout |= _words(row)
    return layout


COMPACT_JOB = _compact()


def _tuple_type(name: str, layout: Layout) -> Any:
    return namedtuple(name, layout)


Job: Any = _tuple_type("Job", JOB)
BackwardJob: Any = _tuple_type("BackwardJob", BACKWARD_JOB)
WeightGradientJob: Any = _tuple_type("WeightGradientJob", WEIGHT_GRADIENT_JOB)
