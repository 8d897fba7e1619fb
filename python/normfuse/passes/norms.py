"""Finds a norm from its rsqrt: the add or gate before, the weight and gate after."""

from typing import Any

import torch
from torch.fx import Node

from normfuse.passes.nodes import (
    RESHAPES,
    args,
    before_widening,
    both_orders,
    cast_source,
    cast_to,
    equal,
    is_fp32,
    is_last,
    is_tensor,
    only_user,
    op,
    padded,
    same_shape,
    value,
)
from normfuse.passes.site import Form, NearMiss, Site

FP32 = torch.float32


def _plus_number(node: object) -> tuple[Any, Any]:
    for tensor, number in both_orders(args(node, "aten.add")):
        if type(number) in (int, float):
            return tensor, float(number)
    return None, None


def _squared(node: object) -> Node | None:
    power, product = args(node, "aten.pow"), args(node, "aten.mul")
    if power[1:] == (2,) or (product and product[0] is product[1]):
        base: Node = (power or product)[0]
        return base
    return None


def _statistic(node: Node) -> tuple[Node, Node, Any] | None:
    """(u, the mean, eps), if the node is rsqrt(mean(u * u) + eps)."""
    if not (args(node, "aten.rsqrt") or args(node, "aten.pow")[1:] == (-0.5,)):
        return None
    for mean, eps in both_orders(args(node.args[0], "aten.add")):
        if op(mean) == "aten.mean" and (u := _squared(mean.args[0])):
            return u, mean, eps
    return None


def _activation(node: Any, like: Node) -> tuple[Node, str] | None:
    """(z, the name), if the node is SiLU or the sigmoid of z, taken in fp32."""
    if not is_fp32(node) or not same_shape(node, like):
        return None
    if op(node) in ("aten.sigmoid", "aten.silu"):
        return before_widening(node.args[0]), op(node).removeprefix("aten.")
    for z, other in both_orders(args(node, "aten.mul")):
        if is_fp32(other) and args(other, "aten.sigmoid") == (z,):
            return before_widening(z), "silu"
    if quotient := args(node, "aten.div"):
        exponential, one = _plus_number(quotient[1])
        negated = args(exponential, "aten.exp") if one == 1 and is_fp32(exponential) else ()
        if negated and args(negated[0], "aten.neg") == quotient[:1]:
            return before_widening(quotient[0]), "silu"
    return None


def _weight(node: Any, like: Node) -> tuple[Node, float] | None:
    """(w, the offset), if the node is w + offset, with an element for each column."""
    if not is_tensor(node) or value(node).ndim != 1:
        return None
    if not equal(value(node).shape[0], value(like).shape[-1]):
        return None
    weight, offset = _plus_number(before_widening(node))
    if weight is not None and is_fp32(before_widening(node)):
        return before_widening(weight), offset
    return before_widening(node), 0.0


def _times(node: Node, dtype: torch.dtype) -> tuple[Any, Any, bool]:
    """(the product, the other factor, whether the node was rounded first), if it is multiplied."""
    rounded = None if dtype == FP32 else cast_to(node, dtype)
    factor = node if rounded is None else cast_to(rounded, FP32) or rounded
    product = only_user(factor)
    others = [each for each in args(product, "aten.mul") if each is not factor]
    return product, others[0] if others else None, rounded is not None


def _read_sum(site: Site, u: Node) -> bool:
    total = before_widening(u)
    addition = cast_source(total) or total  # a sum in fp32 may be rounded by a cast
    terms = [before_widening(term) for term in args(addition, "aten.add")]
    if not terms or not all(is_tensor(term) and same_shape(term, u) for term in terms):
        return False
    x, residual = sorted(terms, key=lambda term: value(term).dtype.itemsize)
    dtype = value(residual).dtype
    if value(total).dtype not in (dtype, FP32):
        return False
    site.inputs |= {"x": x, "residual": residual}
    site.form = site.form._replace(round_sum=not is_fp32(total))
    if value(total).dtype == dtype:
        site.outputs["total"] = total
    else:
        casts = [user for user in total.users if cast_source(user) and value(user).dtype == dtype]
        site.outputs |= {"total": casts[0]} if casts else {}
    return True


def _read_gate_first(site: Site, u: Node) -> bool:
    for x, other in both_orders(args(u, "aten.mul")):
        if is_tensor(x) and same_shape(x, u) and (gate := _activation(other, u)):
            site.inputs |= {"x": before_widening(x), "gate": gate[0]}
            site.form = site.form._replace(activation=gate[1], gate_first=True)
            return True
    return False


def _read_groups(site: Site, u: Node, n: Node) -> tuple[Node, Node]:
    """u and n as whole rows, if those are split into groups just for the norm."""
    joined = only_user(n)
    if joined is None or op(u) not in RESHAPES or op(joined) not in RESHAPES:
        return u, n
    whole = u.all_input_nodes[0]
    size, width = value(u).shape[-1], value(whole).shape[-1]
    is_split = type(size) is int and type(width) is int and size < width and width % size == 0
    if not is_split or not same_shape(whole, joined):
        return u, n
    site.form = site.form._replace(group_size=size)
    return whole, joined


def _read_result(site: Site, n: Node) -> None:
    dtype, last, is_rounded = value(site.inputs["x"]).dtype, n, False
    product, factor, rounds = _times(n, dtype)
    if weight := _weight(factor, n):
        site.inputs["weight"], offset = weight
        site.form = site.form._replace(weight_offset=offset, round_before_weight=rounds)
        last, is_rounded = product, rounds

    product, factor, rounds = _times(last, dtype)
    gate = None if site.inputs.keys() & {"residual", "gate"} else _activation(factor, n)
    # One option has the kernels round before both the weight and the gate.
    if gate and (rounds == is_rounded or not weight):
        site.inputs["gate"] = gate[0]
        site.form = site.form._replace(activation=gate[1], round_before_weight=rounds)
        last = product

    y = cast_to(last, dtype)
    if y is None:
        raise NearMiss("its result is used before it is rounded to the input's dtype")
    site.outputs["y"] = y


def find_norm(node: Node) -> Site | None:
    """The norm whose rsqrt this is, if it is one."""
    if not (statistic := _statistic(node)):
        return None
    u, mean, eps = statistic
    _, dims, keeps = padded(args(mean, "aten.mean"), None, None, False)
    if type(eps) not in (int, float) or not 0 <= eps < 1e38:
        raise NearMiss("its eps is not a constant from 0 up; dynamic=True makes it a variable")
    if not (value(u).ndim and dims and len(dims) == 1 and is_last(dims[0], u) and keeps):
        raise NearMiss("its mean is not over the last dimension alone")
    if not is_fp32(u):
        raise NearMiss("its mean is not taken in fp32")
    n = only_user(node)
    if n is None:
        raise NearMiss("its rsqrt is used again, as by a backward pass")
    factors = [before_widening(each) for each in args(n, "aten.mul") if each is not node]
    if factors != [before_widening(u)]:
        raise NearMiss("its rsqrt scales something other than its input")

    site = Site(Form(float(eps)))
    u, n = _read_groups(site, u, n)
    if not (_read_gate_first(site, u) or (not site.form.group_size and _read_sum(site, u))):
        site.inputs["x"] = before_widening(u)
    _read_result(site, n)
    return site


def join_sandwich(site: Site, by_result: dict[Node, Site]) -> Site | None:
    """If a term of the site's sum is a plain norm, take that into the site, and return it."""
    if "residual" not in site.inputs:
        return None
    for term, residual in both_orders((site.inputs["x"], site.inputs["residual"])):
        first = by_result.get(term)
        if first is None or first.inputs.keys() != {"x", "weight"} or len(term.users) != 1:
            continue
        is_alike = first.form == Form(
            first.form.eps, site.form.weight_offset, site.form.round_before_weight
        )
        if is_alike and value(term).dtype == value(site.outputs["y"]).dtype:
            site.inputs |= {"x": first.inputs["x"], "post_weight": first.inputs["weight"]}
            site.inputs["residual"] = residual
            site.form = site.form._replace(post_eps=first.form.eps)
            return first
    return None
