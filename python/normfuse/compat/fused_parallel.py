"""TokenSpeed's dual norm. The compiled object exports a function of the same name and arguments."""

from torch import Tensor, is_grad_enabled

from normfuse import dual_rms_norm
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_tensor

__all__ = ["rmsnorm_fused_parallel"]


def _expect_outputs(output1: object, output2: object) -> None:
    expect_tensor("output1", output1)
    expect_tensor("output2", output2)


def rmsnorm_fused_parallel(
    input1: Tensor,
    weight1: Tensor,
    output1: Tensor,
    input2: Tensor,
    weight2: Tensor,
    output2: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = False,
) -> None:
    """Normalise both inputs in one launch. Each output may be its own input.

    Autograd does not see the call. `enable_pdl=None` means on.
    """
    if output1 is None or output2 is None:  # which would have them allocated
        _expect_outputs(output1, output2)
    if is_grad_enabled():
        input1, weight1, output1, input2, weight2, output2 = map(
            detached, (input1, weight1, output1, input2, weight2, output2)
        )
    pdl = enable_pdl is None or enable_pdl
    try:
        dual_rms_norm(input1, weight1, input2, weight2, eps, out1=output1, out2=output2, pdl=pdl)
    except Exception:
        _expect_outputs(output1, output2)  # by their names here
        raise
