"""Whether a site gains from our kernel, and which weight it can fetch meanwhile.

Inductor fuses a norm with the elementwise work on either side. Our kernel in the middle of that
would make three launches of one, so a site must reach from stored tensors to stored tensors.
"""

import os
from typing import Any

from torch.fx import Node

import normfuse
from normfuse.passes.nodes import RESHAPES, ancestors, is_tensor, op, readers, storage_of, value
from normfuse.passes.site import NearMiss, Site

_LIBRARY_CALLS = (
    "aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten._scaled_mm", "aten._int_mm",
    "aten._grouped_mm", "aten._scaled_grouped_mm", "aten.convolution", "aten._scaled_dot_product",
    "aten._flash_attention", "aten._efficient_attention",
)  # fmt: skip


def _is_fusible(node: Node) -> bool:
    name = op(node)
    return name.startswith(("aten.", "prims.")) and not name.startswith(_LIBRARY_CALLS)


def _expect_kernel(site: Site) -> None:
    inputs, form = site.inputs, site.form
    x, scale = value(inputs["q" if "q" in inputs else "x"]), inputs.get("scale")
    if type(x.shape[-1]) is not int:
        raise NearMiss("its width is not fixed")
    if any(value(each).device != x.device for each in inputs.values()):
        raise NearMiss("its tensors are on different devices")
    dtypes = {name: value(each).dtype for name, each in inputs.items()}
    if dtypes.get("gate", x.dtype) != x.dtype:
        raise NearMiss("its gate has another dtype than its input")
    fusions: dict[str, Any] = {"post_weight": "sandwich", "gate": "gate", "cos_sin": "rope"}
    widths = {dtypes[name] for name in dtypes if name.endswith(("weight", "cos_sin"))}
    quant = form.scale and normfuse.Fp8(form.scale if scale is None else 1.0, group_size=form.block)
    for weight_dtype in widths or [None]:
        answer = normfuse.supports(
            x.shape[-1], x.dtype, x.device, weight_dtype=weight_dtype,
            residual_dtype=dtypes.get("residual"), group_size=form.group_size,
            fusion=next((fusions[name] for name in fusions if name in inputs), None),
            quant=quant,
        )  # fmt: skip
        # The other backends are no faster than Inductor, and so serve only if they are forced.
        if not answer or answer.backend not in ("aot", os.environ.get("NORMFUSE_BACKEND")):
            raise NearMiss(f"no precompiled kernel serves it: {answer.reason}")


def expect_gain(site: Site) -> None:
    """Also drops the outputs that nothing outside the site reads."""
    inside = ancestors(site.outputs.values(), site.inputs.values())
    site.outputs = {name: n for name, n in site.outputs.items() if not inside.issuperset(n.users)}
    if "q" in site.inputs and len(site.outputs) != 2:
        raise NearMiss("one of its results is unused")

    rows = {site.inputs[name] for name in ("x", "q", "k") if name in site.inputs}
    for node in sorted(inside):
        if rows.intersection(node.all_input_nodes):
            rows.add(node)
            if node not in site.outputs.values() and not inside.issuperset(node.users):
                raise NearMiss("a value inside it is used again")
    _expect_kernel(site)
    if site.form.all_reduce:  # the all-reduce was a launch of its own
        return

    # These cost no launch if they are computed for others too, as a model's embedding is.
    may_share = {"residual", "cos_sin", "positions", *(["x"] if "residual" in site.inputs else [])}
    for name, node in site.inputs.items():
        source = storage_of(node)
        if _is_fusible(source) and (name not in may_share or inside.issuperset(readers(source))):
            raise NearMiss("Inductor fuses it with the work before it")
    for name, node in site.outputs.items():
        if name != "total" and any(_is_fusible(r) and r not in inside for r in readers(node)):
            raise NearMiss("Inductor fuses it with the work after it")


def next_weight(site: Site) -> Node | None:
    """The largest fixed matrix that the first reader of the result takes, if it fits the rows.

    That finds the weight of an engine's own GEMM too. A stack of experts is no matrix.
    """
    result = site.outputs.get("values") or site.outputs.get("y")
    reader = result and min(readers(result), default=None)
    if reader is None or op(reader) == "output" or _is_fusible(reader):
        return None
    width, matrices = value(site.inputs["x"]).shape[-1], []
    for node in reader.all_input_nodes:
        while op(node) in RESHAPES | {"aten.permute", "aten.t", "aten.transpose"}:
            node = node.all_input_nodes[0]
        shape = (
            value(node).shape if node.op in ("placeholder", "get_attr") and is_tensor(node) else ()
        )
        if len(shape) == 2 and all(type(n) is int for n in shape) and any(
            n % width == 0 for n in shape
        ):  # fmt: skip
            matrices.append(node)
    return max(matrices, key=lambda node: value(node).numel(), default=None)
