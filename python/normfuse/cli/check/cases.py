"""One norm's arguments: how to draw them, call the public function, and verify what it gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normfuse
from normfuse import Experts, Quantized
from normfuse.cli.check import exact, formulas
from normfuse.cli.check.exact import Exact, expect_rounded, expect_same_bits
from normfuse.cli.check.formats import expect_quantized
from normfuse.cli.check.machine import Machine
from normfuse.ops.quant import Quant
from normfuse.runtime.devices import DTYPE_NAMES
from normfuse.spec.constants import NO_EXPERT, POSITION_AXES, VECTOR
from normfuse.spec.flags import ROUND_BEFORE_WEIGHT, ROUND_SUM
from normfuse.spec.operands import FORWARD, HAS, IS_FP32, IS_INT64
from normfuse.spec.stages import FUSIONS

ROWS = 3
POSITIONS, TOP_K, GROUPS = 13, 5, 2
WIDEST_HEAD = 512  # a wider row has only two, which is enough for q and k

Results = tuple[Tensor | Quantized | None, Tensor | None]  # y, and the sum
_FUSED = {row.name for row in FORWARD.rows if row.stage in FUSIONS}
_PER_TOKEN = "gate", "expert_index", "expert_gates", "expert_shared"


class Case(NamedTuple):
    """A fusion's operands are among the options, under their names in spec/operands.py. With no
    weight, the call stops at the sum, or only rotates."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    quant: Quant | None
    options: dict[str, Any]

    def __str__(self) -> str:
        named = {"x": self.x, "residual": self.residual, "weight": self.weight, **self.options}
        words = [
            f"{name} {DTYPE_NAMES.get(value.dtype, value.dtype)}"
            if isinstance(value, Tensor)
            else f"{name}={value}"
            for name, value in named.items()
            if value is not None
        ]
        words += [] if self.quant is None else [str(self.quant)]
        return f"{' x '.join(map(str, self.shape))} ({', '.join(words)})"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return len(self.options.get("expert_index", self.x)), *self.x.shape[1:]

    def run(self) -> Results:
        x: Any
        x, residual, weight, quant, options = self
        o = dict(options)
        if "expert_index" in o:
            choices = o.pop("expert_index"), o.pop("expert_gates")
            x = Experts(x, *choices, o.pop("expert_shared", None), o.pop("expert_factor", 1.0))
        if "cos_sin" in o:  # the last head is k
            y = torch.empty_like(x)
            o |= {"q_out": y[:, :-1], "k_out": y[:, -1:]}
            normfuse.qk_rms_norm_rope(x[:, :-1], x[:, -1:], weight, weight, **o)
            return y, None
        if "gate" in o:
            o["activation"] = "sigmoid" if o.pop("sigmoid", False) else "silu"
            return normfuse.gated_rms_norm(x, weight=weight, quant=quant, **o), None
        if residual is None:
            return normfuse.rms_norm(x, weight, quant=quant, **o), None
        if "post_weight" not in o:
            return normfuse.add_rms_norm(x, residual, weight, quant=quant, **o)
        if "residual_multiplier" in o:
            o["residual_scale"] = o.pop("residual_multiplier")
        o |= {"out": False} if weight is None else {}
        return normfuse.sandwich_rms_norm(x, residual, weight=weight, quant=quant, **o)

    def rows(self, index: Tensor | slice) -> "Case":
        options = {k: v[index] if k in _PER_TOKEN else v for k, v in self.options.items()}
        if "positions" in options:
            options["positions"] = options["positions"][..., index]
        x = self.x if "expert_index" in options else self.x[index]
        residual = None if self.residual is None else self.residual[index]
        return self._replace(x=x, residual=residual, options=options)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of y, and of the sum."""
        return self.x.dtype, (self.x if self.residual is None else self.residual).dtype

    def wanted(self) -> tuple[Exact, Exact]:
        x, residual, weight, _, options = self
        if weight is None or _FUSED & options.keys():
            return formulas.fusion(x, residual, weight, options, self.dtypes)
        return exact.norm(x, residual, weight, **options)

    def verify(
        self, y: Tensor | Quantized | None, total: Tensor | None = None, label: str = ""
    ) -> None:
        what = f"{label}{self}"
        wanted_y, wanted_total = self.wanted()
        if total is not None:
            expect_rounded(f"{what}, the sum", total, wanted_total)
        if self.weight is None:
            return
        rounded = y.unquantized if isinstance(y, Quantized) else y
        if rounded is None:  # a format is defined on the rounded y, so this call has to give that
            rounded = tensors_in(self._replace(quant=None).run())[0]
        expect_rounded(f"{what}, y", rounded, wanted_y)
        if isinstance(y, Quantized) and self.quant is not None:
            expect_quantized(what, y, rounded, self.quant)


def draw(
    machine: Machine,
    shape: tuple[int, int],
    dtype: torch.dtype,
    residual: torch.dtype | None = None,
    weight: torch.dtype | None = None,
    quant: Quant | None = None,
    **options: Any,
) -> Case:
    """The arguments after `shape` that are named for tensors give their dtypes."""
    added = None if residual is None else machine.random(residual, *shape)
    factors = machine.random(weight or dtype, shape[1])
    return Case(machine.random(dtype, *shape), added, factors, quant, options)


def draw_fused(
    machine: Machine,
    shape: tuple[int, int],
    dtype: torch.dtype,
    flags: int,
    quant: Quant | None = None,
    whole: bool = True,
) -> Case:
    """A call with these flags of a job, less any whose operand needs one that they leave out.

    The width is what one norm covers: a group, or a head. Unless `whole`, half of a head rotates.
    """
    rows, size = shape
    width = size * GROUPS if flags & HAS.group_size else size

    def floats(is_fp32: int, *shape: int) -> Tensor:
        return machine.random(torch.float32 if flags & is_fp32 else dtype, *shape)

    def integers(is_int64: int, least: int, end: int, *shape: int) -> Tensor:
        drawn = torch.randint(least, end, shape, generator=machine.generator)
        return drawn.to(machine.device, torch.int64 if flags & is_int64 else torch.int32)

    def those_asked(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if flags & getattr(HAS, name)}

    x, o = floats(0, rows, width), those_asked(group_size=size)
    residual = floats(IS_FP32.residual, rows, width) if flags & HAS.residual else None
    if flags & ROUND_BEFORE_WEIGHT:
        o |= {"round_before_weight": True, "weight_offset": 1.0}
    if flags & HAS.post_weight:
        o |= {"post_weight": floats(IS_FP32.post_weight, width), "post_eps": 0.25}
        o |= {} if flags & ROUND_SUM else {"unrounded_sum": True}
        o |= those_asked(residual_scale=floats(IS_FP32.residual_scale, 1), residual_multiplier=0.75)
    elif flags & ROUND_SUM and residual is not None:
        o["round_sum"] = True
    if flags & HAS.gate:  # a slice of a wider projection, as in a model
        o["gate"] = floats(0, rows, 2 * width)[:, width:]
        o |= those_asked(gate_first=True, sigmoid=True)
    if flags & HAS.expert_index:
        x = floats(0, TOP_K + 2, width)
        o["expert_index"] = integers(0, NO_EXPERT, len(x), rows, TOP_K)
        o |= {"expert_gates": floats(IS_FP32.expert_gates, rows, TOP_K), "expert_factor": 2.5}
        o |= those_asked(expert_shared=floats(0, rows, width))
    if flags & HAS.cos_sin:
        x = floats(0, rows, machine.sizes.heads if width <= WIDEST_HEAD else 2, width)
        pairs = width // 2 if whole else width // (4 * VECTOR) * VECTOR
        axes = (POSITION_AXES,) if flags & HAS.axes else ()
        o["cos_sin"] = floats(IS_FP32.cos_sin, POSITIONS, 2 * pairs)
        o["positions"] = integers(IS_INT64.positions, 0, POSITIONS, *axes, rows)
        o |= those_asked(axes=integers(IS_INT64.axes, 0, POSITION_AXES, pairs))
        o |= those_asked(interleaved=True, rotate_back=True)
    weight = floats(IS_FP32.weight, width) if flags & HAS.weight else None
    return Case(x, residual, weight, quant, o)


def tensors_in(results: Sequence[Tensor | Quantized | None]) -> list[Tensor]:
    parts = (one if isinstance(one, Quantized) else (one,) for one in results)
    return [tensor for part in parts for tensor in part if tensor is not None]


def expect_same_results(what: str, found: Sequence[Any], wanted: Sequence[Any]) -> None:
    for index, pair in enumerate(zip(tensors_in(found), tensors_in(wanted), strict=True)):
        expect_same_bits(f"{what}, output {index}", *pair)
