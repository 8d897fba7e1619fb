"""A request as an operator's arguments.

Exported programs hold these schemas, so an operand of the named tail goes at the very end of its
operator's, with a default. An operator may have only 64 arguments, so each lists just the operands
that it takes.
"""

from ast import literal_eval
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from normfuse.runtime.request import POSITIONAL, Request, computes_scales
from normfuse.spec.flags import OUT_IS_X, RESIDUAL_OUT_IS_RESIDUAL
from normfuse.spec.formats import COMPUTED_SCALE_FLAGS
from normfuse.spec.operands import FORWARD
from normfuse.spec.table import Function, Scalar, Table, Tensor

Tail = tuple[tuple[str, int], ...]  # each argument's operand, and which request it belongs to

REQUEST_ARGUMENTS = POSITIONAL + 1
HINT = "Tensor? prefetch=None"
# By keyword after a tail, which can then still grow. An operator with a gradient may not do that.
HINT_AFTER_TAIL = f", *, {HINT}"


def _mutated(table: Table) -> list[str]:
    return [row.name for row in table.tensors if row.written or row.shape == "scales"]


def _argument(row: Tensor | Scalar, suffix: str, table: Table = FORWARD) -> str:
    mutated = _mutated(table)
    if isinstance(row, Scalar):
        return f"{type(row.default).__name__} {row.name}{suffix}" + (
            "" if row.positional else f"={row.default}"
        )
    letter = chr(ord("a") + mutated.index(row.name)) if row.name in mutated else None
    alias = f"({letter}{suffix}!)" if letter else ""
    return f"Tensor{alias}? {row.name}{suffix}" + ("" if row.positional else "=None")


def positional(table: Table = FORWARD, suffix: str = "") -> str:
    """The operands that the FFI takes by position."""
    return ", ".join(_argument(row, suffix, table) for row in table.rows if row.positional)


def request(suffix: str) -> str:
    """A static scale is only read, so it has a place of its own."""
    return f"{positional(FORWARD, suffix)}, int flags{suffix}, Tensor? scale{suffix}"


def _takes(row: Tensor | Scalar, functions: Sequence[Function]) -> bool:
    rows = [row, *(other for other in FORWARD.rows if other.name == row.needs)]
    return not any(function in each.refused_by for each in rows for function in functions)


def _tail(*requests: Sequence[Function]) -> Tail:
    """Each request is given as the functions whose refusals hold for it."""
    pairs = product(FORWARD.named, enumerate(requests))
    return tuple((row.name, index) for row, (index, its) in pairs if _takes(row, its))


NORM = _tail(["norm"])
DUAL = _tail(["dual"], ["dual"])
COLLECTIVE = _tail(["collective"], ["collective", "dual"])


def declared(tail: Tail, *suffixes: str) -> str:
    rows = {row.name: row for row in FORWARD.named}
    return "".join(f", {_argument(rows[name], suffixes[index])}" for name, index in tail)


class Parameter(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool
    is_optional: bool
    default: Any


def parameters(schema: str) -> list[Parameter]:
    found = []
    for one in schema[schema.index("(") + 1 : schema.index(") ->")].split(", "):
        if one != "*":
            name, is_optional, default = one.split()[-1].partition("=")
            facts = one.startswith("Tensor"), "!" in one, bool(is_optional)
            found.append(Parameter(name, *facts, literal_eval(default or "None")))
    return found


def arguments(r: Request) -> tuple[Any, ...]:
    if computes_scales(r):
        return (*r[:POSITIONAL], None)
    return (*r._replace(scales=None)[:POSITIONAL], r.scales)


def tail_arguments(tail: Tail, *requests: Request) -> list[Any]:
    return [getattr(requests[index], name) for name, index in tail]


def spell(x: Any, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
    """From a request's `arguments` straight to the FFI's, and the tensors that it writes."""
    residual, weight, out, total, rstd, values, scales, *numbers, flags, scale = given
    written = [tensor for tensor in (out, total, rstd, values) if tensor is not None]
    if scale is not None:
        scales = scale
    elif scales is not None and flags & COMPUTED_SCALE_FLAGS:
        written.append(scales)
    # A flag is cheaper than handing the same tensor over twice.
    if out is x:
        out, flags = None, flags | OUT_IS_X
    if total is residual and total is not None:
        total, flags = None, flags | RESIDUAL_OUT_IS_RESIDUAL
    return (residual, weight, out, total, rstd, values, scales, *numbers, flags), written


def tail_speller(tail: Tail, *suffixes: str) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function from an operator's tail to the FFI's, which names only what is given."""
    defaults = Request._field_defaults
    rows = [(name + suffixes[index], defaults[name]) for name, index in tail]

    def spell_tail(given: Sequence[Any]) -> tuple[Any, ...]:
        named: tuple[Any, ...] = ()
        for (name, default), value in zip(rows, given, strict=False):
            if value is not default and (default is None or value != default):
                named += name, value
        return named

    return spell_tail


def requests_from(
    fixed: Sequence[Sequence[Any]], tail: Tail, given: Sequence[Any]
) -> list[Request]:
    """The dispatcher leaves off the last arguments, where they have their defaults."""
    named: list[dict[str, Any]] = [{} for _ in fixed]
    for (name, index), value in zip(tail, given, strict=False):
        named[index][name] = value
    requests = []
    for (*fields, scale), its in zip(fixed, named, strict=True):
        r = Request(*fields, **its)
        requests.append(r if scale is None else r._replace(scales=scale))
    return requests
