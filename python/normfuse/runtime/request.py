"""What to do with a source of rows: the arguments that every backend and FFI function shares.

A request has a field for each row of its table in spec/operands.py: first the FFI's positional
arguments, in order, and then those of the named tail.
"""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from itertools import compress
from operator import is_not
from typing import Any

from torch import Tensor, float32, int64

from normfuse.spec import flags, formats
from normfuse.spec.operands import (
    ANY_FORMAT_FLAGS,
    BACKWARD,
    EVERY_RANK_FLAGS,
    FORWARD,
    HAS,
    STAGE_FLAGS,
)
from normfuse.spec.stages import OPTIONAL
from normfuse.spec.table import Scalar, Table


def _tuple_type(name: str, table: Table, *first: str) -> Any:
    tensors_first = sorted(table.named, key=lambda row: isinstance(row, Scalar))
    fields = *first, *table.positional, *(row.name for row in tensors_first)
    defaults = {row.name: row.default for row in table.rows} | {table.last: 0}
    return namedtuple(name, fields, defaults=[defaults.get(field) for field in fields])


Request: Any = _tuple_type("Request", FORWARD)
Backward: Any = _tuple_type("Backward", BACKWARD, BACKWARD.source)
Norm = tuple[Tensor, Request]

POSITIONAL = len(FORWARD.positional)
_POSITIONAL_TENSORS = sum(row.positional for row in FORWARD.tensors)
_NAMED_TENSORS_END = POSITIONAL + len(FORWARD.tensors) - _POSITIONAL_TENSORS
_FIELDS = tuple((row, Request._fields.index(row.name)) for row in FORWARD.tensors)
_WRITTEN = tuple(index for row, index in _FIELDS if row.written)
_SOURCE = {row.name: row.default for row in FORWARD.rows if row.is_source}
_QUANTIZER = {row.name: row.default for row in FORWARD.rows if row.stage == "quantize"}
_QUANTIZER["static_scale"] = 1.0


def tensors_of(r: Request) -> tuple[Tensor | None, ...]:
    tensors: tuple[Tensor | None, ...] = r[:_POSITIONAL_TENSORS] + r[POSITIONAL:_NAMED_TENSORS_END]
    return tensors


def computes_scales(r: Request) -> bool:
    return bool(r.flags & formats.COMPUTED_SCALE_FLAGS)


def outputs_of(r: Request) -> list[Tensor]:
    written = [r[index] for index in _WRITTEN if r[index] is not None]
    return [*written, r.scales] if r.scales is not None and computes_scales(r) else written


def vectorized_tensors(r: Request) -> list[Tensor | None]:
    return [r[index] for row, index in _FIELDS if row.is_vectorized]


def given_flags(table: Table, r: Any) -> int:
    """Those that say which operands the request has."""
    found = 0
    for row in table.rows:
        value = getattr(r, row.name)
        if isinstance(row, Scalar):
            found |= row.given_flag if value != row.default else 0
        elif value is not None:
            found |= row.given_flag | (row.wide_flag if value.dtype in (float32, int64) else 0)
    # Groups are just rows to a kernel, unless each has its own part of the weight.
    shares_weight = r.weight is None or r.weight.numel() <= r.group_size
    return found & ~HAS.group_size if shares_weight else found


def job_flags(r: Request) -> int:
    has_sum = r.residual is not None or r.residual_out is not None
    unused = flags.HOST_OPTIONS | (0 if has_sum else flags.ROUND_SUM)
    implied = 0 if r.post_weight is None or r.flags & flags.UNROUNDED_SUM else flags.ROUND_SUM
    return int(r.flags & ~unused | implied | given_flags(FORWARD, r))


def shape_of(x: Tensor, r: Request) -> Sequence[int]:
    """Of the rows that x stands for: its own, or with experts a row for each token."""
    return x.shape if r.expert_index is None else (*r.expert_index.shape[:-1], x.shape[-1])


def optional_stages(*requests: Request) -> frozenset[str]:
    """Those that a Triton kernel must have, to serve the requests."""
    asked = [job_flags(r) for r in requests]
    return frozenset(s for s in OPTIONAL if any(each & STAGE_FLAGS[s] for each in asked))


def needs_any_format(*requests: Request) -> bool:
    return any(job_flags(r) & ANY_FORMAT_FLAGS for r in requests)


@cache
def _tail_layout(is_forward: bool, suffix: str) -> tuple[int, tuple[str, ...], tuple[Any, ...]]:
    kind = Request if is_forward else Backward
    start = POSITIONAL if is_forward else 1 + len(BACKWARD.positional)
    return start, tuple(name + suffix for name in kind._fields[start:]), kind()[start:]


def tail_of(r: Any, suffix: str = "") -> list[Any]:
    """The name and the value of each operand in the named tail that is given.

    Every collective pays for this, so it runs no Python for an operand that was left alone.
    """
    start, names, defaults = _tail_layout(type(r) is Request, suffix)
    values = r[start:]
    if not any(map(is_not, values, defaults)):
        return []
    tail = []
    for index in compress(range(len(names)), map(is_not, values, defaults)):
        tail += [names[index], values[index]]
    return tail


def suffixes(count: int) -> tuple[str, ...]:
    return ("",) if count == 1 else ("1", "2")


def to_ffi(first: Norm, second: Norm | None = None) -> list[Any]:
    """The arguments of the FFI's `norm` or `dual_norm`."""
    x, r = first
    if second is None:
        return [x, *r[:POSITIONAL], *tail_of(r)]
    x2, r2 = second
    return [x, *r[:POSITIONAL], x2, *r2[:POSITIONAL], *tail_of(r, "1"), *tail_of(r2, "2")]


def from_ffi(arguments: Sequence[Any], count: int) -> list[Norm]:
    step = 1 + POSITIONAL
    tail = dict(zip(arguments[count * step :: 2], arguments[count * step + 1 :: 2], strict=True))
    norms = []
    for index, suffix in enumerate(suffixes(count)):
        x, *fields = arguments[index * step : (index + 1) * step]
        named = [row.name for row in FORWARD.named if row.name + suffix in tail]
        norms.append((x, Request(*fields, **{name: tail[name + suffix] for name in named})))
    return norms


def backward_to_ffi(b: Backward) -> list[Any]:
    return [*b[: 1 + len(BACKWARD.positional)], *tail_of(b)]


def backward_from_ffi(arguments: Sequence[Any]) -> Backward:
    count = 1 + len(BACKWARD.positional)
    tail = zip(arguments[count::2], arguments[count + 1 :: 2], strict=True)
    return Backward(*arguments[:count], **dict(tail))


def local(r: Request) -> Request:
    """What is left to do to rows that a collective has brought."""
    return r._replace(**_SOURCE, flags=r.flags & flags.LOCAL_OPTIONS)


def source_alone(r: Request, out: Tensor | None = None) -> Request:
    """What a rank does before it sends its rows."""
    kept = {name: getattr(r, name) for name in _SOURCE}
    return Request(out=out, flags=flags.PASS_THROUGH | r.flags & flags.PDL, **kept)


def owners_half(r: Request, rows: Tensor) -> Request:
    """What a row's owner does under a sharded residual: normalise into `rows`."""
    others = {row.name: row.default for row in FORWARD.rows if row.stage and not row.by_owner}
    return r._replace(**others | {"out": rows}, flags=local(r).flags & ~EVERY_RANK_FLAGS)


def every_ranks_half(r: Request) -> Request:
    """The rest: write, or quantise, rows that have been normalised already."""
    owners = {row.name: row.default for row in FORWARD.rows if row.by_owner}
    kept = r.flags & (EVERY_RANK_FLAGS | flags.PDL)
    return r._replace(**owners, **_SOURCE, flags=kept | flags.PASS_THROUGH)


def without_quantizer(r: Request) -> Request:
    return r._replace(**_QUANTIZER, flags=r.flags & ~EVERY_RANK_FLAGS)


def quantizer_alone(r: Request) -> Request:
    kept = {name: getattr(r, name) for name in _QUANTIZER}
    return Request(**kept, flags=every_ranks_half(r).flags)
