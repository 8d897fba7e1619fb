"""The columns of the tables in operands.py."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import ClassVar, Literal

from normfuse.spec.stages import FAMILIES, OPTIONAL, STAGE

Shape = Literal[
    "rows",  # the source's
    "columns",  # [width], or a group's
    "per_row",  # the source's, less the width
    "one",  # a single element
    "choices",  # [tokens, k]: the rows that each token sums
    "tokens",  # [tokens, width]
    "table",  # [positions, columns that rotate]
    "positions",  # the source's, less the heads and the width; with `axes`, three of those
    "pairs",  # one for each pair of columns that rotates
    "values",  # the source's, in the dtype that the format gives
    "scales",  # whatever the format gives; written if it computes them
    "scratch",  # whatever its function checks
]
Function = Literal["norm", "dual", "collective"]


@dataclass(frozen=True)
class Operand:
    name: str
    _: KW_ONLY
    doc: str = ""  # the comment on its field in the C++ header
    stage: str | None = None  # which also says which rank applies it under a sharded residual
    bit: int | None = None  # the flag that tells a kernel that it is given, or is not its default
    positional: bool = False  # ABI 1 fixes these; all later operands go in the named tail
    needs: str | None = None  # it must be left out unless this tensor is given
    refused_by: tuple[Function, ...] = ()

    def __post_init__(self) -> None:
        # Without one, a kernel that lacks its stage would take the call and ignore it.
        if not self.positional and self.bit is None and self.needs is None:
            raise ValueError(f"the operand {self.name} needs a bit")

    @property
    def given_flag(self) -> int:
        return 0 if self.bit is None else 1 << self.bit

    @property
    def field(self) -> str:
        """Its name in a job."""
        return self.name

    @property
    def by_owner(self) -> bool:
        return self.stage is not None and STAGE[self.stage].by_owner

    @property
    def is_source(self) -> bool:
        return self.stage is not None and STAGE[self.stage].is_source

    @cached_property
    def families(self) -> frozenset[str]:
        """Two operands of one request must share one."""
        stage = self.stage
        return frozenset(f for f in FAMILIES if stage in FAMILIES[f] or stage not in OPTIONAL)


@dataclass(frozen=True)
class Tensor(Operand):
    shape: Shape
    like: str | None = None  # it may have this operand's dtype; the source's, if that is absent
    dtypes: tuple[str, ...] = ()  # or one of these
    written: bool = False
    required: bool = False
    replaces: str | None = None  # the one input that it may alias, and then only exactly
    fp32_bit: int | None = None  # the flag that tells a kernel that it is fp32
    int64_bit: int | None = None  # or int64
    alias: str | None = None  # its name in a job, where that must differ
    default: ClassVar[None] = None

    @property
    def field(self) -> str:
        return self.alias or self.name

    @property
    def wide_flag(self) -> int:
        bit = self.fp32_bit or self.int64_bit
        return 0 if bit is None else 1 << bit

    @property
    def is_vectorized(self) -> bool:
        """Does an aligned kernel move eight of its columns at once?"""
        return self.shape in ("rows", "columns", "tokens", "table", "values")


@dataclass(frozen=True)
class Scalar(Operand):
    """A number that kernels take as fp32. A switch or a count reaches them as its flag alone."""

    default: float
    # "static_scale" is for that operand alone: its format checks it, and only where it is used.
    domain: Literal["finite", "not_negative", "static_scale", "switch", "count"] = "finite"
    alias: str | None = None  # its name in errors, and if positional in the FFI, where that differs
    suffixes: str = "12"  # those that errors give it, in a call with two requests

    @property
    def is_integer(self) -> bool:
        return self.domain in ("switch", "count")

    def label(self, suffix: str = "") -> str:
        return (self.alias or self.name) + (suffix if suffix in self.suffixes else "")


@dataclass(frozen=True)
class Table:
    """The arguments that follow a source of rows. In the FFI they are the positional tensors, the
    positional scalars and the integer `last`, and then the rest by name."""

    name: str
    source: str
    second_dtype: str  # the operand whose dtype a Triton variant fixes, besides the source's
    last: str
    rows: tuple[Tensor | Scalar, ...]  # a new one goes at the end, as operators' schemas follow it

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(row for row in self.rows if isinstance(row, Tensor))

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(row for row in self.rows if isinstance(row, Scalar))

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return *(row.name for row in self.rows if row.positional), self.last

    @cached_property
    def named(self) -> tuple[Tensor | Scalar, ...]:
        return tuple(row for row in self.rows if not row.positional)

    @cached_property
    def in_reading_order(self) -> tuple[Tensor | Scalar, ...]:
        return tuple(sorted(self.rows, key=lambda r: (not r.positional, isinstance(r, Scalar))))

    @cached_property
    def has(self) -> SimpleNamespace:
        """The flags that say which operands are given: `has.weight`."""
        return SimpleNamespace(**{row.field: row.given_flag for row in self.rows if row.bit})

    @cached_property
    def is_fp32(self) -> SimpleNamespace:
        return SimpleNamespace(**{row.field: row.wide_flag for row in self.tensors if row.fp32_bit})

    @cached_property
    def is_int64(self) -> SimpleNamespace:
        rows = [row for row in self.tensors if row.int64_bit]
        return SimpleNamespace(**{row.field: row.wide_flag for row in rows})
