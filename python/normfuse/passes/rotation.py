"""Finds the rotary embedding of two norms' results, by rows of a table of cosines and sines."""

from typing import Any, NamedTuple

from torch.fx import Node

from normfuse.passes.nodes import (
    RESHAPES,
    ancestors,
    args,
    before_reshapes,
    before_widening,
    both_orders,
    cast_source,
    cast_to,
    equal,
    is_last,
    is_tensor,
    only_user,
    op,
    padded,
    same_shape,
    value,
)
from normfuse.passes.site import Site

WIDEST_HEAD = 256  # that a native kernel rotates


class Rotation(NamedTuple):
    norm: Site
    result: Node
    cos_sin: Node
    positions: Node
    interleaved: bool
    positions_wrap: bool


def _columns(node: Any) -> tuple[Any, range | None]:
    """(a tensor, those of its columns that the node has)"""
    node = before_widening(node)
    if not is_tensor(node) or not value(node).ndim or type(value(node).shape[-1]) is not int:
        return None, None
    part = None
    if found := args(node, "aten.slice"):
        source, dim, start, stop, step = padded(found, None, 0, None, None, 1)
        if is_last(dim, source) and not any(isinstance(n, Node) for n in (start, stop)):
            part = slice(start, stop, step)
    elif op(node) == "getitem" and (
        found := args(node.args[0], "aten.split", "aten.split_with_sizes")
    ):
        (source, sizes, dim), index = padded(found, None, None, 0), node.args[1]
        before = sizes[:index] if isinstance(sizes, list | tuple) else [sizes] * index
        if is_last(dim, source) and all(type(size) is int for size in before):
            part = slice(sum(before), sum(before) + value(node).shape[-1])
    elif op(node) == "aten.unsqueeze" and not is_last(node.args[1], node):
        source, part = node.args[0], slice(None)
    if part is None:
        return node, range(value(node).shape[-1])
    base, columns = _columns(source)
    return base, None if columns is None else columns[part]


def _products(node: Any, name: str) -> list[set[tuple[Any, range | None]]]:
    """The factors of each of the two products that the operator combines."""
    terms = args(cast_source(node) or node, name)
    return [set(map(_columns, args(term, "aten.mul"))) for term in terms]


def _joined(node: Any) -> list[Any]:
    parts, dim = padded(args(node, "aten.cat"), (), 0)
    return list(parts) if len(parts) == 2 and is_last(dim, node) else []


def _looked_up(rows: Any) -> tuple[Any, ...]:
    """(the table, the positions)"""
    if (found := args(rows, "aten.index")) and len(found[1]) == 1:
        return found[0], found[1][0]
    if (found := args(rows, "aten.index_select")) and found[1] == 0:
        return found[0], found[2]
    return args(rows, "aten.embedding")[:2]


def _with_unrotated(result: Node, heads: Node, rotated: int) -> Node | None:
    width = value(heads).shape[-1]
    if rotated == width:
        return result
    whole = only_user(result)
    parts = _joined(whole)
    is_rest = parts and parts[0] is result and _columns(parts[1]) == (heads, range(rotated, width))
    return whole if is_rest else None


def find_rotation(node: Node, by_result: dict[Node, Site]) -> Rotation | None:
    """The rotation whose two halves this node joins, if it rotates a norm's result."""
    if not (halves := _joined(node)):
        return None
    interleaved = all(op(half) == "aten.unsqueeze" for half in halves)
    result: Any = only_user(node) if interleaved else node
    if interleaved:
        halves = [half.args[0] for half in halves if is_last(half.args[1], half)]
    if len(halves) != 2 or (interleaved and op(result) not in RESHAPES):
        return None
    left, right = _products(halves[0], "aten.sub"), _products(halves[1], "aten.add")
    pairs = value(halves[0]).shape[-1]
    if not left or type(pairs) is not int or any(None in factor for factor in left[0]):
        return None

    first, second = range(pairs), range(pairs, 2 * pairs)
    for heads, rows in both_orders(tuple(base for base, _ in left[0])):
        a = heads, range(0, 2 * pairs, 2) if interleaved else first
        b = heads, range(1, 2 * pairs, 2) if interleaved else second
        cos, sin = (rows, first), (rows, second)
        wanted = [{b, cos}, {a, sin}]
        norm = by_result.get(before_reshapes(heads))
        if norm and left == [{a, cos}, {b, sin}] and right in (wanted, wanted[::-1]):
            break
    else:
        return None

    y, look_up = norm.outputs["y"], _looked_up(rows)
    whole = _with_unrotated(result, heads, 2 * pairs)
    if whole and op(only_user(whole)) == "aten.clone":  # as a `cat` with an empty rest is traced
        whole = only_user(whole)
    result = whole and cast_to(whole, value(y).dtype)
    if not result or not look_up or not same_shape(result, y) or not same_shape(heads, y):
        return None
    table, positions = look_up
    # Each token has one position, which its heads share.
    tokens, broadcast = value(y).shape[:-2], value(_factor(halves[0], rows)).shape[:-1]
    if len(broadcast) != len(tokens) + 1 or not equal(broadcast[-1], 1):
        return None
    if value(table).ndim != 2 or value(table).shape[1] != 2 * pairs:
        return None
    if value(positions).ndim != len(tokens) or value(positions).dtype.itemsize < 4:
        return None
    if any(equal(p, 1) != equal(t, 1) for p, t in zip(broadcast, tokens, strict=False)):
        return None
    # index_select refuses a negative position, and is then traced as an index.
    wraps = str(rows.meta.get("original_aten") or rows.target) == "aten.index.Tensor"
    if wraps and type(value(table).shape[0]) is not int:
        return None
    return Rotation(norm, result, table, positions, interleaved, wraps)


def _factor(half: Node, rows: Node) -> Node:
    """The cosines, as they are broadcast."""
    product = (cast_source(half) or half).all_input_nodes[0]
    return next(each for each in product.all_input_nodes if _columns(each)[0] is rows)


def join_rotations(q: Rotation, k: Rotation) -> Site | None:
    """One site for both, if a native kernel can take them together."""
    first, second = q.norm, k.norm
    x, other = value(first.inputs["x"]), value(second.inputs["x"])
    is_plain = all(site.inputs.keys() <= {"x", "weight"} for site in (first, second))
    is_alike = q[2:] == k[2:] and first.form == second.form and x.dtype == other.dtype
    width = x.shape[-1]
    is_native = x.dtype.itemsize == 2 and width == other.shape[-1] <= WIDEST_HEAD and width % 8 == 0
    if not (is_plain and is_alike and is_native) or first.form.scale or first.form.group_size:
        return None
    if q.result in ancestors(second.inputs.values()):
        return None
    inputs = {"q": first.inputs["x"], "k": second.inputs["x"]}
    for name, site in ("q_weight", first), ("k_weight", second):
        inputs |= {name: site.inputs["weight"]} if "weight" in site.inputs else {}
    inputs |= {"cos_sin": q.cos_sin, "positions": q.positions}
    form = first.form._replace(interleaved=q.interleaved)
    return Site(form, inputs, {"q": q.result, "k": k.result}, q.positions_wrap)
