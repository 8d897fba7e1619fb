"""TokenSpeed's dual norm. The compiled object exports a function of the same name and arguments."""

from torch import Tensor

from normfuse import dual_rms_norm
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_tensor

__all__ = ["rmsnorm_fused_parallel"]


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
    out1, out2 = expect_tensor("output1", output1), expect_tensor("output2", output2)
    dual_rms_norm(
        detached(input1), detached(weight1), detached(input2), detached(weight2), eps,
        out1=detached(out1), out2=detached(out2), pdl=enable_pdl is None or enable_pdl,
    )  # fmt: skip
