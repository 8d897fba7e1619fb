"""Every tensor and scalar that a norm takes. table.py explains the columns.

A new row reaches the checks, the jobs, the FFI's named tail, the C++ header, the torch operators
and every transport. docs/architecture.md walks through one.
"""

from collections import Counter

from normfuse.spec import flags
from normfuse.spec.stages import STAGES
from normfuse.spec.table import Function, Scalar, Table, Tensor

FP32, INTEGERS = ("fp32",), ("i32", "i64")
ONE_LOCAL_NORM: tuple[Function, ...] = "dual", "collective"  # what refuses an operand of just that

# Both passes take these.
# fmt: off
_GATE_OPTIONS = (
    Scalar("gate_first", False, "switch", doc="gate x, and not its norm", stage="gate",
           needs="gate", bit=38),
    Scalar("sigmoid", False, "switch", doc="in place of SiLU", stage="gate", needs="gate", bit=39),
    Scalar("group_size", 0, "count", doc="each run of this many columns has a norm of its own",
           stage="group", refused_by=ONE_LOCAL_NORM, bit=40),
)

FORWARD = Table("forward", source="x", second_dtype="residual", last="flags", rows=(
    Tensor("residual", "rows", like="x", dtypes=FP32, stage="add", refused_by=("dual",),
           bit=16, fp32_bit=24, positional=True),
    Tensor("weight", "columns", like="x", dtypes=FP32, stage="weight",
           bit=17, fp32_bit=23, positional=True),
    Tensor("out", "rows", doc="may be x", like="x", stage="round", written=True, replaces="x",
           bit=18, positional=True),
    Tensor("residual_out", "rows", doc="u; may be residual", like="residual", stage="add",
           written=True, replaces="residual", refused_by=("dual",), bit=19, positional=True),
    Tensor("rstd", "per_row", doc="each row's rsqrt, for the backward pass", dtypes=FP32,
           stage="norm", written=True, refused_by=("collective",), bit=20, positional=True),
    # A tuple in Triton has an attribute `values` of its own.
    Tensor("values", "values", doc="out, quantised", stage="quantize", written=True,
           bit=21, positional=True, alias="quantized"),
    Tensor("scales", "scales", doc="written with kScalePerRow or kScalePerBlock, else read",
           dtypes=FP32, stage="quantize", bit=22, positional=True),
    Scalar("eps", 1e-6, domain="not_negative", positional=True, suffixes="2"),
    Scalar("multiplier", 1.0, positional=True, suffixes=""),
    Scalar("weight_offset", 0.0, positional=True, suffixes=""),
    Scalar("static_scale", 1.0, doc="a static or a global scale, if no tensor gives it",
           domain="static_scale", positional=True, alias="scale"),

    Tensor("post_weight", "columns", doc="x is first normalised with this; see kUnroundedSum",
           like="x", dtypes=FP32, stage="post_norm", refused_by=("dual",), bit=32, fp32_bit=33),
    Scalar("post_eps", 1e-6, "not_negative", stage="post_norm", needs="post_weight"),
    Tensor("residual_scale", "one", doc="multiplies the rounded u", like="x", dtypes=FP32,
           stage="scale", needs="post_weight", bit=34, fp32_bit=35),
    Scalar("residual_multiplier", 1.0, doc="the same, as a number", stage="scale",
           needs="post_weight", bit=36, alias="residual_scale"),

    Tensor("gate", "rows", doc="its activation multiplies the norm", like="x", stage="gate",
           refused_by=ONE_LOCAL_NORM, bit=37),
    *_GATE_OPTIONS,

    Tensor("cos_sin", "table", doc="[P, R]: rotates the first R columns of out", like="x",
           dtypes=FP32, stage="rotate", needs="positions", refused_by=("collective",),
           bit=41, fp32_bit=42),
    Tensor("positions", "positions", doc="[tokens], for x of [tokens, heads, width]",
           dtypes=INTEGERS, stage="rotate", needs="cos_sin", int64_bit=43),
    Tensor("axes", "pairs", doc="[R / 2]: each pair's row of positions, which is [3, tokens]",
           dtypes=INTEGERS, stage="rotate", needs="cos_sin", bit=44, int64_bit=45),
    Scalar("interleaved", False, "switch", doc="pair neighbours, and not the two halves",
           stage="rotate", needs="cos_sin", bit=46),
    Scalar("rotate_back", False, "switch", doc="for a gradient", stage="rotate", needs="cos_sin",
           bit=47),

    Tensor("expert_index", "choices", doc="[tokens, k]: each token sums these rows of x",
           dtypes=("i32",), stage="experts", needs="expert_gates", refused_by=("dual",), bit=48),
    Tensor("expert_gates", "choices", doc="[tokens, k]: their factors", like="x", dtypes=FP32,
           stage="experts", needs="expert_index", fp32_bit=49),
    Tensor("expert_shared", "tokens", doc="added to the sum; out may be this", like="x",
           stage="experts", needs="expert_index", bit=50),
    Scalar("expert_factor", 1.0, doc="multiplies the sum", stage="experts", needs="expert_index"),

    Scalar("least_scale", 0.0, "not_negative", doc="no computed scale is smaller",
           stage="quantize", needs="values"),
    Scalar("scale_group", 0, "count", doc="the columns that share a scale, if not the default",
           stage="quantize", needs="values", bit=51),
    Scalar("amax_limit", 0.0, "not_negative", doc="caps the amax of a scale; 0 for no cap",
           stage="quantize", needs="values", bit=52),
    Tensor("global_scale", "one", doc="NVFP4's multiplier, in place of `scale`", dtypes=FP32,
           stage="quantize", needs="values", bit=53),
    Scalar("swizzled", False, "switch", doc="scales is flat, in tiles of 128 x 4",
           stage="quantize", needs="values", bit=54),
    Scalar("pad_scales", False, "switch", doc="scales has its rows rounded up to 4",
           stage="quantize", needs="values", bit=55),
    Scalar("pad_values", False, "switch", doc="values is 2-D, with its rows rounded up to 4",
           stage="quantize", needs="values", bit=56),
))

BACKWARD = Table("backward", source="d_out", second_dtype="saved", last="pdl", rows=(
    Tensor("d_residual_out", "rows", like="saved", stage="add", bit=19, positional=True),
    Tensor("saved", "rows", like="d_out", dtypes=FP32, required=True, positional=True),
    Tensor("weight", "columns", like="d_out", dtypes=FP32, bit=17, fp32_bit=23, positional=True),
    Tensor("rstd", "per_row", doc="computed again if null", dtypes=FP32, bit=20, positional=True),
    Tensor("d_x", "rows", like="d_out", written=True, positional=True),
    Tensor("d_residual", "rows", like="saved", stage="add", written=True, positional=True),
    Tensor("d_weight", "columns", like="weight", written=True, needs="weight", positional=True),
    Tensor("partials", "scratch", doc="scratch for d_weight: fp32 [up to 4 for each SM, width]",
           dtypes=FP32, written=True, needs="d_weight", positional=True),
    Scalar("eps", 1e-6, domain="not_negative", positional=True),
    Scalar("multiplier", 1.0, positional=True),
    Scalar("weight_offset", 0.0, positional=True),
    Scalar("saved_scale", 1.0, doc="saved_scale * saved is u", positional=True),

    Tensor("gate", "rows", like="d_out", stage="gate", bit=37),
    Tensor("d_gate", "rows", like="d_out", stage="gate", written=True, needs="gate"),
    *_GATE_OPTIONS,
))
# fmt: on

HAS, IS_FP32, IS_INT64 = FORWARD.has, FORWARD.is_fp32, FORWARD.is_int64
BACKWARD_HAS = BACKWARD.has


def _own_flags(row: Tensor | Scalar) -> list[int]:
    return [f for f in (row.given_flag, row.wide_flag if isinstance(row, Tensor) else 0) if f]


def flags_of(table: Table) -> list[int]:
    return [*flags.BITS.values(), *(flag for row in table.rows for flag in _own_flags(row))]


for _table in (FORWARD, BACKWARD):
    for _flag, _uses in Counter(flags_of(_table)).items():
        # Triton takes the flags as two signed words.
        if _uses > 1 or _flag == 1 << 31 or _flag >> 63:
            raise ValueError(f"bit {_flag.bit_length() - 1} of the flags is taken, 31, or past 62")

# A job needs a stage if it has any of these flags: the stage's options, and its operands'.
STAGE_FLAGS = {
    stage.name: stage.options
    + sum(sum(_own_flags(row)) for row in FORWARD.rows if row.stage == stage.name)
    for stage in STAGES
}
# Those of the stages that every rank applies under a sharded residual.
EVERY_RANK_FLAGS = sum(STAGE_FLAGS[stage.name] for stage in STAGES if not stage.by_owner)
# Those that make a kernel reduce over a row more than once.
REDUCING_FLAGS = sum(STAGE_FLAGS[s.name] if s.reduces else s.reduces_with for s in STAGES)

# The named operands that a format may take.
FORMAT_OPERANDS = tuple(row for row in FORWARD.named if row.stage == "quantize")
# A Triton kernel serves a job with one of these only if it has `any_format`.
ANY_FORMAT_FLAGS = (
    flags.PACKED_SCALES | flags.MX_SCALES | flags.FP4 | flags.INT8
    | HAS.scale_group | HAS.amax_limit | HAS.pad_values
)  # fmt: skip

# They force a local norm onto one kernel, for the tuner and the tests.
CHOICE = {"kernel": str, "cluster": int, "release": str}


def _named(table: Table, *suffixes: str) -> tuple[str, ...]:
    return tuple(row.name + suffix for suffix in suffixes for row in table.named)


# What each FFI function takes in its named tail.
TAILS = {
    "abi_version": (),
    "version": (),
    "source_digest": (),
    "has_kernels": (),
    "driver_problem": (),
    "named_arguments": (),
    "norm": (*_named(FORWARD, ""), "prefetch", *CHOICE),
    "dual_norm": (*_named(FORWARD, "1", "2"), "prefetch", *CHOICE),
    "rmsnorm_fused_parallel": (*CHOICE,),
    "norm_backward": _named(BACKWARD, ""),
    "workspace_bytes": (),
    "init_workspace": (),
    "make_communicator": ("sms",),
    "collective": ("tag", "prefetch", *_named(FORWARD, "1", "2")),
}
