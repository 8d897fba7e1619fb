"""Which arguments of the functional operators go row by row. vmap and DTensor both ask."""

from typing import Any

from normfuse.torch_ops import fusions, library
from normfuse.torch_ops.registry import PARAMETERS

FUNCTIONAL = (
    library.norm, library.dual_norm, library.norm_backward, fusions.sandwich_norm,
    fusions.gated_norm, fusions.gated_norm_backward, fusions.qk_norm_rope, fusions.rotate_back,
)  # fmt: skip
# The last result of these is the weight's gradient, a sum over rows. Every other result has rows.
BACKWARD = library.norm_backward, fusions.gated_norm_backward
# Any other tensor but `rstd` and `positions` serves all rows alike.
ROWS = frozenset((
    "x", "x1", "x2", "residual", "gate", "q", "k",
    "d_out", "d_out1", "d_out2", "d_residual_out", "saved",
))  # fmt: skip


def by_name(operator: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(PARAMETERS[operator], arguments, strict=False)}
