"""An Inductor pass that gives a compiled model's norms to the fused kernels."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

import normfuse
from normfuse._torch import inductor_pass_base
from normfuse.passes import operators
from normfuse.passes.all_reduce import FUNCTIONAL, Limits, join_all_reduce
from normfuse.passes.gain import expect_gain, next_weight
from normfuse.passes.norms import find_norm, join_sandwich
from normfuse.passes.quantize import join_quantizer
from normfuse.passes.rewrite import replace, take_sizes_from_inputs
from normfuse.passes.rotation import find_rotation, join_rotations
from normfuse.passes.site import NearMiss, Site

__all__ = ["FuseNorms"]


class FuseNorms(inductor_pass_base()):  # type: ignore[misc]
    """Use it as `torch.compile(model, options=FuseNorms().options)`, or call it on an ATen graph.

    communicators: by process group name. An all-reduce over such a group joins the norm after it.
        Keep them open while the compiled model runs.
    all_reduce: the graph's operator for that, if it is not torch's functional collective. It takes
        a tensor and a group's name.

    `taken` counts the sites by their form, and `left` the other norms by the reason, over all the
    graphs that the pass has seen. A graph that comes from Inductor's cache is not seen.
    """

    def __init__(
        self,
        *,
        communicators: Mapping[str, normfuse.Communicator] | None = None,
        all_reduce: Any = None,
    ) -> None:
        communicators = communicators or {}
        for name, comm in communicators.items():
            if not isinstance(name, str) or not isinstance(comm, normfuse.Communicator):
                raise TypeError(
                    "communicators must map a group's name to a normfuse.Communicator, not "
                    f"{type(name).__name__} to {type(comm).__name__}"
                )
        if all_reduce is not None and not hasattr(all_reduce, "overloadpacket"):
            raise TypeError(
                "all_reduce must be an operator's overload, such as torch.ops.vllm.all_reduce."
                f"default, not {type(all_reduce).__name__}"
            )
        operators.COMMUNICATORS.update(communicators)
        self._groups = {name: Limits(c.hidden, c.dtype) for name, c in communicators.items()}
        self._all_reduce = FUNCTIONAL if all_reduce is None else str(all_reduce.overloadpacket)
        self.taken: Counter[str] = Counter()
        self.left: Counter[str] = Counter()

    @property
    def options(self) -> dict[str, Any]:
        """For `torch.compile`. Inductor's later hooks see a graph with some roundings removed."""
        return {"joint_custom_pre_pass": self}

    def __deepcopy__(self, memo: object) -> "FuseNorms":
        return self  # Inductor copies its options, and the counts belong in this one

    def __str__(self) -> str:
        lines = [f"took {count}: {form}" for form, count in self.taken.items()]
        lines += [f"left {count}: {reason}" for reason, count in self.left.items()]
        return "\n".join(lines) or "saw no norms"

    def uuid(self) -> str:
        """All that decides the result, for the compilers' caches."""
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        backend = normfuse.supports(128).backend, os.environ.get("NORMFUSE_BACKEND")
        facts = normfuse.__version__, sources, backend, self._groups, self._all_reduce
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def __call__(self, graph: Graph) -> None:
        take_sizes_from_inputs(graph)
        graph.eliminate_dead_code()
        renamed: dict[Node, Node] = {}
        for site in self._find_sites(graph):
            site.inputs = {name: renamed.get(node, node) for name, node in site.inputs.items()}
            join_all_reduce(site, self._all_reduce, self._groups)
            try:
                expect_gain(site)
                if weight := next_weight(site):
                    site.inputs["prefetch"] = weight
                renamed |= replace(graph, site)
                self.taken[str(site)] += 1
            except NearMiss as reason:
                self.left[str(reason)] += 1
        graph.lint()

    def _find_sites(self, graph: Graph) -> list[Site]:
        by_result: dict[Node, Site] = {}
        for node in graph.nodes:
            try:
                if site := find_norm(node):
                    if first := join_sandwich(site, by_result):
                        del by_result[first.outputs["y"]]
                    by_result[site.outputs["y"]] = site
            except NearMiss as reason:
                self.left[str(reason)] += 1

        for node in graph.nodes:
            join_quantizer(node, by_result)
        sites, waiting = list(by_result.values()), None
        for node in graph.nodes:
            if not (rotation := find_rotation(node, by_result)) or rotation.norm not in sites:
                continue
            is_pair = waiting and waiting.norm is not rotation.norm
            if waiting and is_pair and (both := join_rotations(waiting, rotation)):
                sites[sites.index(waiting.norm)], waiting = both, None
                sites.remove(rotation.norm)
            else:
                waiting = rotation
        return sites
