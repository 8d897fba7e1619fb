"""Questions about the nodes of an ATen graph. Operators go by name, less their overload."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_CASTS = {"prims.convert_element_type", "aten._to_copy"}
# These keep the elements, and their order.
RESHAPES = {
    "aten.view", "aten._unsafe_view", "aten.reshape", "aten.unsqueeze", "aten.squeeze",
    "aten.alias",
}  # fmt: skip
_VIEWS = RESHAPES | {
    "aten.permute", "aten.t", "aten.transpose", "aten.expand", "aten.slice", "aten.select",
    "aten.split", "aten.split_with_sizes", "aten.unbind", "getitem",
}  # fmt: skip


def op(node: object) -> str:
    if not isinstance(node, Node):
        return ""
    if node.op != "call_function":
        return node.op
    if node.target is operator.getitem:
        return "getitem"
    if node.target is torch.ops.aten.view.dtype:  # unlike the other views, it changes the values
        return "aten.bitcast"
    return str(getattr(node.target, "overloadpacket", node.target))


def args(node: object, *names: str) -> tuple[Any, ...]:
    """Its arguments, if it is one of those operators with no keyword, such as an add's `alpha`."""
    return node.args if isinstance(node, Node) and op(node) in names and not node.kwargs else ()


def padded(given: tuple[Any, ...], *defaults: Any) -> tuple[Any, ...]:
    """A graph leaves off the last arguments, where they have their defaults."""
    return given + defaults[len(given) :]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def value(node: Node) -> Tensor:
    fake: Tensor = node.meta["val"]
    return fake


def is_fp32(node: object) -> bool:
    return isinstance(node, Node) and is_tensor(node) and value(node).dtype == torch.float32


def equal(a: Any, b: Any) -> bool:
    """A plain test of two sizes would tie the graph to its answer."""
    return statically_known_true(a == b)


def same_shape(a: Node, b: Node) -> bool:
    first, second = value(a).shape, value(b).shape
    return len(first) == len(second) and all(map(equal, first, second))


def is_last(dim: int, node: Node) -> bool:
    return dim in (-1, value(node).ndim - 1)


def cast_source(node: object) -> Node | None:
    if isinstance(node, Node) and op(node) in _CASTS and node.kwargs.keys() <= {"dtype"}:
        return node.all_input_nodes[0]
    return None


def before_widening(node: Any) -> Any:
    """Back through casts that change no value."""
    while (source := cast_source(node)) and value(source).is_floating_point():
        dtypes = value(source).dtype, value(node).dtype
        if dtypes[0] != dtypes[1] and (dtypes[0].itemsize, dtypes[1]) != (2, torch.float32):
            break
        node = source
    return node


def before_reshapes(node: Any) -> Any:
    """Back through reshapes, and casts that change no value."""
    while op(node := before_widening(node)) in RESHAPES:
        node = node.args[0]
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def cast_to(node: Node, dtype: torch.dtype) -> Node | None:
    """The node if it has that dtype, or else its only user if that casts it so."""
    if value(node).dtype == dtype:
        return node
    user = only_user(node)
    return user if user and cast_source(user) and value(user).dtype == dtype else None


def both_orders(pair: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [pair, pair[::-1]] if len(pair) == 2 else []


def storage_of(node: Node) -> Node:
    while op(node) in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> Iterator[Node]:
    """Its users, and in place of a view that view's."""
    for user in node.users:
        if op(user) in _VIEWS:
            yield from readers(user)
        elif op(user) != "aten.sym_size":
            yield user


def ancestors(nodes: Iterable[Node], stop: Iterable[Node] = ()) -> set[Node]:
    """Those nodes, and all that they are made from, short of any in `stop`."""
    found, stops, todo = set(), set(stop), list(nodes)
    while todo:
        if (node := todo.pop()) not in found and node not in stops:
            found.add(node)
            todo += node.all_input_nodes
    return found
