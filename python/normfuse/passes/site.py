"""A site: a piece of a graph that one launch can replace."""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch.fx import Node


class NearMiss(Exception):
    """A norm that is left to the compiler. The message says why."""


class Form(NamedTuple):
    """A site's options. Most are arguments of the public functions."""

    eps: float = 0.0
    weight_offset: float = 0.0
    round_before_weight: bool = False
    round_sum: bool = False
    post_eps: float | None = None
    activation: Any = "silu"
    gate_first: bool = False
    group_size: int | None = None
    interleaved: bool = False
    scale: Any = None  # "row", "block" or "static"
    least_scale: float = 0.0
    block: int = 128
    all_reduce: str | None = None  # the name of the graph's own operator
    group: str = ""
    outputs: tuple[str, ...] = ()

    def encoded(self) -> str:
        """As an operator's argument, which generated code shows."""
        defaults = self._field_defaults
        return json.dumps({k: v for k, v in self._asdict().items() if v != defaults[k]})


@cache
def decoded(text: str) -> Form:
    return Form(**json.loads(text))


@dataclass(eq=False)
class Site:
    """Its tensors go by the names that operators.py gives them."""

    form: Form
    inputs: dict[str, Node] = field(default_factory=dict)
    outputs: dict[str, Node] = field(default_factory=dict)
    positions_wrap: bool = False  # a negative one counts from the table's end

    def __str__(self) -> str:
        inputs, form = self.inputs, self.form
        parts = {
            "all-reduce": form.all_reduce,
            "add": "residual" in inputs and "post_weight" not in inputs,
            "sandwich": "post_weight" in inputs,
            "q/k norm + RoPE": "cos_sin" in inputs,
            "norm": not inputs.keys() & {"post_weight", "cos_sin"},
            "gate": "gate" in inputs,
            "FP8": form.scale,
            "hint": "prefetch" in inputs,
        }
        return " + ".join(name for name, is_there in parts.items() if is_there)
