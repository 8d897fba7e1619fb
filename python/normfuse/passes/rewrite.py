"""Puts an operator in a site's place."""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from normfuse.passes import operators
from normfuse.passes.all_reduce import WAIT
from normfuse.passes.nodes import ancestors, args, equal, is_tensor, op, same_shape, value
from normfuse.passes.site import NearMiss, Site


def _inputs(graph: Graph) -> list[Node]:
    """Of the forward pass. A training graph also takes the gradients of its results."""
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" not in node.name]


def take_sizes_from_inputs(graph: Graph) -> None:
    """A question about a size would count as a use of the tensor that it happens to be put to."""
    inputs = filter(is_tensor, reversed(_inputs(graph)))
    sizes = {str(n): (node, dim) for node in inputs for dim, n in enumerate(value(node).shape)}
    for node in graph.nodes:
        if args(node, "aten.sym_size") and str(node.meta.get("val")) in sizes:
            node.args = sizes[str(node.meta["val"])]


def _sizes(node: Node) -> list[Any]:
    """Its shape, as a view's argument."""
    symbols = {str(n.meta.get("val")): n for n in _inputs(node.graph)}
    sizes = [n if type(n) is int else symbols.get(str(n), -1) for n in value(node).shape]
    if sizes.count(-1) > 1:
        raise NearMiss("the shape of its result cannot be expressed")
    return sizes


def _is_contiguous(node: Node) -> bool:
    step: Any = 1
    for size, stride in zip(value(node).shape[::-1], value(node).stride()[::-1], strict=True):
        if not equal(size, 1) and not equal(stride, step):
            return False
        step *= size
    return True


def _writes(node: Node) -> bool:
    has_effect = node.is_impure(impure_random=False) and op(node) != WAIT
    return has_effect and any(map(is_tensor, node.all_input_nodes))


def _gather_inputs(site: Site) -> Node:
    """Returns the site's first output, and moves all the inputs ahead of it."""
    inputs, outputs = site.inputs.values(), site.outputs.values()
    inside, first = ancestors(outputs, inputs), min(outputs)
    late = sorted(node for node in ancestors(inputs) if node >= first)
    if any(node in outputs for node in late):
        raise NearMiss("one of its inputs is made from its own sum")
    node = min(inside)
    while (node := node.next) < max(outputs):
        if _writes(node):
            raise NearMiss("a tensor is written in the middle of it")
    for node in late:
        first.prepend(node)
    return first


def _call(graph: Graph, like: Node, target: Any, *arguments: Any) -> Node:
    node = graph.call_function(target, arguments)
    node.meta = {k: v for k, v in like.meta.items() if k in ("stack_trace", "partitioner_tag")}
    with value(like).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = target(*map_arg(arguments, value))
    return node


def _from_the_end(site: Site, first: Node) -> Node:
    """Positions in which -1 is the table's last row, as indexing has it. Layers share these."""
    positions, rows = site.inputs["positions"], value(site.inputs["cos_sin"]).shape[0]
    for user in positions.users:
        if user < first and user.meta.get("normfuse_rows") == rows:
            return user
    call, aten = partial(_call, first.graph, first), torch.ops.aten
    is_negative, raised = call(aten.lt.Scalar, positions, 0), call(aten.add.Tensor, positions, rows)
    wrapped = call(aten.where.self, is_negative, raised, positions)
    wrapped.meta["normfuse_rows"] = rows
    return wrapped


def replace(graph: Graph, site: Site) -> dict[Node, Node]:
    """Returns the new node for each output."""
    if not all(map(_is_contiguous, site.outputs.values())):
        raise NearMiss("its result is not contiguous")
    is_rope = "q" in site.inputs
    sizes = {} if is_rope else {old: _sizes(old) for old in site.outputs.values()}
    first = _gather_inputs(site)
    target = operators.rope if is_rope else operators.norm
    names, inputs = operators.ROPE_INPUTS if is_rope else operators.NORM_INPUTS, dict(site.inputs)
    form = site.form._replace(outputs=tuple(site.outputs))
    made = {}
    with graph.inserting_before(first):
        if site.positions_wrap:
            inputs["positions"] = _from_the_end(site, first)
        call = _call(graph, first, target, *map(inputs.get, names), form.encoded())
        for index, old in enumerate(site.outputs.values()):
            new = _call(graph, old, operator.getitem, call, index)
            if not same_shape(new, old):
                new = _call(graph, old, torch.ops.aten.reshape.default, new, sizes[old])
            old.replace_all_uses_with(new)
            made[old] = new
    # Dead code elimination would keep a collective.
    for node in sorted(ancestors(site.outputs.values(), site.inputs.values()), reverse=True):
        if not node.users and node.op != "placeholder":
            graph.erase_node(node)
    return made
