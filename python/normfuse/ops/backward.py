"""The backward pass by itself, for an autograd.Function of the caller's own."""

from torch import Tensor

from normfuse.runtime.expect import expect_absent, expect_rows, expect_tensor
from normfuse.runtime.operands import read_operands
from normfuse.runtime.request import Backward
from normfuse.spec.operands import BACKWARD
from normfuse.torch_ops import autograd


def rms_norm_backward(
    d_out: Tensor,
    saved: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    rstd: Tensor | None = None,
    has_residual: bool = False,
    d_residual_out: Tensor | None = None,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    pdl: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the residual and the weight, each None if there was no such input.

    saved: the forward pass's x, or with `has_residual` its residual_out.
    rstd: what its `rstd_out` took. It is computed again if None.
    """
    expect_rows("d_out", d_out)
    if not has_residual:
        expect_absent("d_residual_out", d_residual_out, "when there is no residual")
    scalars = {"eps": eps, "multiplier": multiplier, "weight_offset": weight_offset}
    b = read_operands(BACKWARD, Backward(d_out, d_residual_out, saved, weight, rstd, **scalars))
    forward = autograd.Forward(d_out.dtype, has_residual, b.eps, b.multiplier, b.weight_offset, pdl)
    needs = True, has_residual, weight is not None
    # The caller may go on to change either gradient, so the two must not be one tensor.
    d_x, d_residual, d_weight = autograd.gradients(
        forward, saved, weight, rstd, d_out, d_residual_out, needs, may_share=False
    )
    return expect_tensor("d_x", d_x), d_residual, d_weight
