"""Finds the FP8 quantisation of a norm's result."""

from ctypes import c_float
from typing import Any

import torch
from torch.fx import Node

from normfuse.passes.nodes import (
    ancestors,
    args,
    before_reshapes,
    before_widening,
    both_orders,
    cast_source,
    equal,
    is_fp32,
    is_last,
    is_tensor,
    op,
    padded,
    value,
)
from normfuse.passes.site import Site

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max
BLOCKS = 32, 64, 128  # as `Fp8` has them
SMALLEST_AMAX = 1e-10  # as `Fp8` has it


def _bounds(node: Any) -> tuple[Any, Any, Any]:
    """(what is clamped, the lower bound, the upper one)"""
    low = high = None
    if found := args(node, "aten.clamp"):
        node, low, high = padded(found, None, None, None)
    if high is None and (found := args(node, "aten.clamp_max")):
        node, high = found
    if low is None and (found := args(node, "aten.clamp_min")):
        node, low = found
    return node, low, high


def _quotient(node: Any) -> tuple[Any, ...]:
    for dividend, inverse in both_orders(args(node, "aten.mul")):
        if args(inverse, "aten.mul")[1:] == (1,):  # as `1 / scale` is traced
            inverse = inverse.args[0]
        if is_fp32(inverse) and (divisor := args(inverse, "aten.reciprocal")):
            return dividend, divisor[0]
    return args(node, "aten.div")


def _floor(node: Any) -> tuple[Any, float]:
    inner, low, high = _bounds(node)
    is_floor = is_fp32(node) and high is None and type(low) is float
    return (inner, low) if is_floor else (node, 0.0)


def _computed_scale(scale: Node, groups: Node) -> float | None:
    """Its least value, if it is the largest magnitude in each group over FP8's largest."""
    quotient, least = _floor(scale)
    if args(quotient, "aten.div")[1:] != (LARGEST,) or not is_fp32(quotient):
        return None
    amax, least_amax = _floor(before_reshapes(quotient.args[0]))
    magnitudes, dims, _ = padded(args(before_reshapes(amax), "aten.amax"), None, (), False)
    if op(magnitudes) != "aten.abs" or len(dims) != 1 or not is_last(dims[0], magnitudes):
        return None
    if before_widening(magnitudes.args[0]) is not before_widening(groups):
        return None
    if least < SMALLEST_AMAX / LARGEST and least_amax < SMALLEST_AMAX:
        return None
    if least_amax > SMALLEST_AMAX:  # rounded as fp32 would
        least = max(least, c_float(least_amax).value / LARGEST)
    return least


def join_quantizer(values: Node, by_result: dict[Node, Site]) -> None:
    """If the node is a norm's result in FP8, take it into that norm's site."""
    if not is_tensor(values) or value(values).dtype != E4M3:
        return
    scaled, low, high = _bounds(cast_source(values))
    quotient = _quotient(scaled)
    if (low, high) != (-LARGEST, LARGEST) or not is_fp32(scaled) or not quotient:
        return
    groups, divisor = quotient
    y = before_reshapes(groups)
    site = by_result.get(y)
    if site is None or site.form.scale or not is_tensor(divisor):
        return
    if not equal(value(values).numel(), value(y).numel()):
        return

    scale = before_reshapes(divisor.args[0] if op(divisor) == "aten.expand" else divisor)
    size, shape = value(groups).shape[-1], value(divisor).shape
    block = next((each for each in BLOCKS if equal(size, each)), None)
    kind = "row" if equal(size, value(y).shape[-1]) else "block" if block else None
    if y not in ancestors([scale]):
        if not is_fp32(scale) or not equal(value(scale).numel(), 1):
            return
        site.inputs["scale"] = scale
        site.form = site.form._replace(scale="static")
    else:
        least = _computed_scale(scale, groups)
        lines_up = len(shape) == value(groups).ndim and all(
            map(equal, shape[:-1], value(groups).shape)
        )
        if least is None or kind is None or not lines_up:
            return
        site.outputs["scales"] = scale
        site.form = site.form._replace(scale=kind, least_scale=least)
        if block and kind == "block":
            site.form = site.form._replace(block=block)
    site.outputs["values"] = values
