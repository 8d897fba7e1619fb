"""The gate's activation. csrc/epilogue/gate.h is its twin."""

import triton
import triton.language as tl

from normfuse.kernels.access import has
from normfuse.spec import constants, operands


@triton.jit
def logistic(z: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """1 / (1 + exp(-z)). NVIDIA has several forms of each instruction, so these name one."""
    power = z * -constants.LOG2_E
    if S.amd:
        return tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + tl.exp2(power))
    else:
        exp = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [power], tl.float32, True, 1
        )
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [1.0 + exp], tl.float32, True, 1
        )


@triton.jit
def activation(job: tl.tuple, gate: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """sigmoid(z), or SiLU: z * sigmoid(z)."""
    z = gate.to(tl.float32)
    return tl.where(has(job, operands.HAS.sigmoid), 1.0, z) * logistic(z, S)


@triton.jit
def activation_and_slope(job: tl.tuple, gate: tl.tensor, S: tl.constexpr) -> tl.tuple:
    z = gate.to(tl.float32)
    # 1 - sigmoid(z) would cancel where the gate is open.
    rising, falling = logistic(z, S), logistic(-z, S)
    sigmoid = has(job, operands.BACKWARD_HAS.sigmoid)
    activated = tl.where(sigmoid, 1.0, z) * rising
    return activated, activated * falling + tl.where(sigmoid, 0.0, rising)
