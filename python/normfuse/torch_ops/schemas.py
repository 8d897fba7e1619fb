"""A request as an operator's arguments.

Exported programs hold these schemas, so an operand of the named tail goes at the very end of its
operator's, with a default.
"""

from collections.abc import Sequence
from typing import Any

from normfuse.runtime.request import POSITIONAL, Request, computes_scales
from normfuse.spec.operands import FORWARD
from normfuse.spec.table import Scalar, Tensor

REQUEST_ARGUMENTS = POSITIONAL + 1
_MUTATED = [row.name for row in FORWARD.tensors if row.written or row.shape == "scales"]


def _argument(row: Tensor | Scalar, suffix: str) -> str:
    if isinstance(row, Scalar):
        return f"float {row.name}{suffix}" + ("" if row.positional else f"={row.default}")
    letter = chr(ord("a") + _MUTATED.index(row.name)) if row.name in _MUTATED else None
    alias = f"({letter}{suffix}!)" if letter else ""
    return f"Tensor{alias}? {row.name}{suffix}" + ("" if row.positional else "=None")


def request(suffix: str) -> str:
    """A static scale is only read, so it has a place of its own."""
    fields = [_argument(row, suffix) for row in FORWARD.rows if row.positional]
    return ", ".join([*fields, f"int flags{suffix}", f"Tensor? scale{suffix}"])


def tail(*suffixes: str) -> str:
    return "".join(f", {_argument(row, suffix)}" for row in FORWARD.named for suffix in suffixes)


def parameters(schema: str) -> list[tuple[str, bool]]:
    """The name of each of an operator's parameters, and whether it is written."""
    declarations = schema[schema.index("(") + 1 : schema.index(") ->")].split(", ")
    return [(one.split()[-1].partition("=")[0], "!" in one) for one in declarations]


def arguments(r: Request) -> tuple[Any, ...]:
    if computes_scales(r):
        return (*r[:POSITIONAL], None)
    return (*r._replace(scales=None)[:POSITIONAL], r.scales)


def tail_arguments(*requests: Request) -> list[Any]:
    return [getattr(r, row.name) for row in FORWARD.named for r in requests]


def requests_from(fixed: Sequence[Sequence[Any]], given_tail: Sequence[Any]) -> list[Request]:
    """The dispatcher leaves off the last arguments, where they have their defaults."""
    names, requests = [row.name for row in FORWARD.named], []
    for index, (*fields, scale) in enumerate(fixed):
        r = Request(*fields, **dict(zip(names, given_tail[index :: len(fixed)], strict=False)))
        requests.append(r if scale is None else r._replace(scales=scale))
    return requests
