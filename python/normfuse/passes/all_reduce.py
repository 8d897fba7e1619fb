"""Finds the all-reduce before a norm, and runs the graph's own for a call too large for ours."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from normfuse.passes.nodes import RESHAPES, args, both_orders, equal, op, value
from normfuse.passes.site import Site

FUNCTIONAL, WAIT = "_c10d_functional.all_reduce", "_c10d_functional.wait_tensor"


class Limits(NamedTuple):
    """A communicator's. A pass holds these alone, since Inductor may copy and pickle it."""

    hidden: int
    dtype: torch.dtype


def run_original(name: str, x: Tensor, group: str) -> Tensor:
    reduce, wait = attrgetter(name, WAIT)(torch.ops)
    total: Tensor = wait(reduce(x, "sum", group)) if name == FUNCTIONAL else reduce(x, group)
    return total


def _reduced(node: Any, name: str) -> tuple[Node, str] | None:
    """(a rank's term, the group), if the node is their sum and alone reads it."""
    while op(node) in RESHAPES | {WAIT}:
        node = node.args[0]
        if len(node.users) != 1:
            return None
    if op(node) != name or (name == FUNCTIONAL and args(node, name)[1:2] != ("sum",)):
        return None
    given = [*node.args, *node.kwargs.values()]
    return (given[0], given[-1]) if isinstance(given[-1], str) else None


def join_all_reduce(site: Site, name: str, groups: dict[str, Limits]) -> None:
    inputs = site.inputs
    if inputs.keys() & {"gate", "cos_sin"} or site.form.group_size:
        return
    x, residual = inputs["x"], inputs.get("residual")
    can_swap = residual is not None and "post_weight" not in inputs
    for total, other in both_orders((x, residual)) if can_swap else [(x, residual)]:
        term, group = _reduced(total, name) or (x, "")
        if group not in groups or not value(term).dtype == value(x).dtype == groups[group].dtype:
            continue
        width = value(total).shape[-1]
        if not equal(value(term).shape[-1], width) or width > groups[group].hidden:
            continue
        if other is None:
            site.outputs["total"] = total
        elif len(total.users) == 1:
            inputs["residual"] = other
        else:
            continue
        inputs["x"] = term
        site.form = site.form._replace(all_reduce=name, group=group)
        return
