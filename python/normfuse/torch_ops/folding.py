"""Under Inductor, a residual add folds into the norm after it, and so does its gradient's.

Inductor cannot see into our operators, and would give each add a kernel of its own. The forward
pass keeps its bits, as the sum is rounded where the add rounded it.
"""

from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from normfuse._torch import JOINT_PASSES, inductor_tunes_gemms, rewrite_in_inductor
from normfuse.spec.constants import WANT_RESIDUAL
from normfuse.spec.flags import ROUND_BEFORE_WEIGHT, ROUND_SUM
from normfuse.torch_ops import library
from normfuse.torch_ops.registry import ONCE_IMPORTED, PARAMETERS, define
from normfuse.torch_ops.roles import by_name

_HALVES = torch.bfloat16, torch.float16
_CAST = "prims.convert_element_type.default"

# An addmm that may overwrite its first argument, where torch's would copy it.
accumulate = define(
    "accumulate(Tensor total, Tensor a, Tensor b) -> Tensor",
    torch.addmm,
    torch.addmm,
)
PRODUCTS = torch.ops.aten.mm.default, accumulate


def _value(node: Node) -> Any:
    return node.meta["val"]


def _are_equal(first: Any, second: Any) -> bool:
    """A plain test of two shapes would tie the graph to its answer."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(tuple(first), tuple(second)))


def _terms(node: Node, like: Node) -> tuple[Node, Node] | None:
    """Those of a sum of two whole tensors, if it is laid out as our result `like` is."""
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or len(node.args) != 2:
        return None
    terms: Any = node.args
    total = _value(node)
    is_whole = all(
        isinstance(term, Node)
        and isinstance(_value(term), torch.Tensor)
        and _value(term).device == total.device
        and _are_equal(_value(term).shape, total.shape)
        for term in terms
    )
    ours = _value(like)[0]
    is_alike = _are_equal(total.shape, ours.shape) and _are_equal(total.stride(), ours.stride())
    return terms if is_whole and is_alike else None


def _is_only_for_the_sum(term: Node) -> bool:
    """Inductor computes such a term in the add's own kernel, and never stores it."""
    return torch.Tag.pointwise in getattr(term.target, "tags", ()) and len(term.users) == 1


def _result(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.args[1] == index), None)


def _change(node: Node, named: dict[str, Any]) -> None:
    node.args = tuple(named.values())
    values: list[Any] = [_value(each) if isinstance(each, Node) else each for each in node.args]
    with values[0].fake_mode:
        node.meta["val"] = node.target(*values)  # type: ignore[operator]
    node.meta["eager_input_vals"] = tuple(values), {}  # whose strides Inductor will keep
    for user in node.users:
        user.meta["val"] = _value(node)[user.args[1]]


def _fold_add(node: Node) -> None:
    named, y = by_name(library.norm, node.args), _result(node, 0)
    total = named["x"]
    if y is None or node.kwargs or named["residual"] is not None or named["multiplier"] != 1:
        return
    # Across the edge of an activation checkpoint, both terms would be saved in place of the sum.
    regions = {each.meta.get("ac_graph_id") for each in (total, node)}
    if min(total.users) is not node or len(regions) > 1:
        return
    terms = _terms(total, node)
    if terms is None or any(map(_is_only_for_the_sum, terms)):
        return
    x, residual = sorted(terms, key=lambda term: _value(term).dtype.itemsize)
    dtype, flags, casts = _value(x).dtype, named["flags"] | ROUND_SUM, []
    if _value(residual).dtype != _value(total).dtype:
        return
    if dtype != _value(total).dtype:
        # Under autocast the stream is fp32, and each projection casts y to the dtype of x.
        casts, flags = list(y.users), flags & ~ROUND_BEFORE_WEIGHT
        are_casts = all(str(c.target) == _CAST and _value(c).dtype == dtype for c in casts)
        if dtype not in _HALVES or not are_casts:
            return

    _change(node, named | {"x": x, "residual": residual, "flags": flags})
    with node.graph.inserting_after(node):
        new_total = node.graph.call_function(getitem, (node, 1))
    new_total.meta = total.meta | {"val": _value(node)[1]}
    for old, new in (total, new_total), *((cast, y) for cast in casts):
        old.replace_all_uses_with(new)
        node.graph.erase_node(old)


def _fold_gradient_add(node: Node) -> None:
    named, d_x = by_name(library.norm_backward, node.args), _result(node, 0)
    if d_x is None or len(d_x.users) != 1 or len(named) != len(PARAMETERS[node.target]):
        return
    if named["d_residual_out"] is not None or named["multiplier"] != 1:
        return
    total = next(iter(d_x.users))
    others = [term for term in _terms(total, node) or () if term is not d_x]
    if not others or others[0] > node or named["wanted"] & WANT_RESIDUAL:
        return
    if len({_value(each).dtype for each in (d_x, others[0], named["saved"])}) == 1:
        _change(node, named | {"d_residual_out": others[0]})
        total.replace_all_uses_with(d_x)
        node.graph.erase_node(total)


def _product_in(term: Node) -> Node | None:
    """The matrix product that this is, or is a view of, if nothing else reads either."""
    is_view = term.target is torch.ops.aten.view.default
    product = term.all_input_nodes[0] if is_view else term
    is_private = len(term.users) == len(product.users) == 1
    return product if is_private and product.target in PRODUCTS else None


def _fold_into_products(total: Node, backward: Node) -> None:
    """y feeds several projections, so its gradient is a sum of their products. Inductor would take
    that sum inside a norm of its own. Beside ours, the GEMMs take it."""
    if not _terms(total, backward):
        return
    for term in total.all_input_nodes:
        _fold_into_products(term, backward)
    found = sorted((p, term) for term in total.all_input_nodes if (p := _product_in(term)))
    if len(found) != 2:
        return
    (first, first_term), (second, second_term) = found
    a, b = _value(first), _value(second)
    if second.target is not accumulate and a.dtype == b.dtype and _are_equal(a.shape, b.shape):
        with total.graph.inserting_after(second):
            new = total.graph.call_function(accumulate, (first, *second.args))
        new.meta = {k: v for k, v in second.meta.items() if k != "eager_input_vals"}
        total.replace_all_uses_with(second_term)
        second.replace_all_uses_with(new)
        for old in total, second, *({first_term} - {first}):
            total.graph.erase_node(old)


def _fold_backward(node: Node) -> None:
    _fold_gradient_add(node)
    if not inductor_tunes_gemms():
        _fold_into_products(node.all_input_nodes[0], node)


def _register() -> None:
    rewrite_in_inductor(library.norm, _fold_add)
    rewrite_in_inductor(library.norm_backward, _fold_backward)


ONCE_IMPORTED[JOINT_PASSES] = _register
