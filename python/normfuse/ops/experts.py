"""The sum of a token's experts, as a source of rows."""

from typing import Any, NamedTuple

from torch import Tensor

from normfuse.runtime.expect import expect_number, expect_tensor
from normfuse.runtime.request import Request


class Experts(NamedTuple):
    """Stands for x: `x[t] = round(factor * sum(gates[t, j] * rows[index[t, j]]) + shared[t])`.

    rows: [any, width], as the expert GEMM wrote them.
    index: int32 [tokens, k]. -1 is skipped, and any other index outside `rows` makes x[t] NaN.
    gates: [tokens, k], in fp32 or the rows' dtype.
    shared: [tokens, width], the shared expert's output.
    """

    rows: Tensor
    index: Tensor  # type: ignore[assignment]
    gates: Tensor
    shared: Tensor | None = None
    factor: float = 1.0


Source = Tensor | Experts


def with_source(x: Any, request: Request) -> tuple[Tensor, Request]:
    if not isinstance(x, Experts):
        return x, request
    return expect_tensor("x", x.rows), request._replace(
        expert_index=expect_tensor("expert_index", x.index),
        expert_gates=expect_tensor("expert_gates", x.gates),
        expert_shared=x.shared,
        expert_factor=expect_number("expert_factor", x.factor),
    )
