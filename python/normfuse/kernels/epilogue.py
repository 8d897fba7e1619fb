"""The epilogue: the stages that spec/stages.py lists, applied to a tile of rows.

csrc/epilogue/ is its twin, and gives the same bits. Both sum squares as one balanced tree over
adjacent columns, and both are compiled with no implicit fused multiply-add.
"""

import triton
import triton.language as tl

from normfuse.kernels.access import STREAMED, address, fetch_columns, has, in_fp32, load_numbers
from normfuse.kernels.arithmetic import negative_zero, round_if, round_to, sum_squares
from normfuse.kernels.gate import activation
from normfuse.kernels.source import read_source
from normfuse.spec import flags, operands


@triton.jit
def load_inputs(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """x, and then the residual, the gate and the post-norm's weight. x stands in for any unused."""
    x = read_source(job, place, columns, mask, S)
    residual, gate, post_weight = x, x, (x, x)
    if S.stages.add:
        given = mask & has(job, operands.HAS.residual)
        residuals = address(job.residual, place, columns, S)
        residual = tl.load(residuals, given, negative_zero(), eviction_policy=STREAMED)
    if S.stages.gate:
        gates = address(job.gate, place, columns, S)
        gate = tl.load(gates, mask & has(job, operands.HAS.gate), 0.0, eviction_policy=STREAMED)
    if S.stages.post_norm:
        GIVEN: tl.constexpr = operands.HAS.post_weight
        FP32: tl.constexpr = operands.IS_FP32.post_weight
        post_weight = fetch_columns(job, job.post_weight, GIVEN, FP32, 0, columns, S)
    return x, residual, gate, post_weight


@triton.jit
def stage_post_norm(
    job: tl.tuple, x: tl.tensor, squares: tl.tensor, weight: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """A looping kernel has summed the row's `squares` already."""
    if S.stages.post_norm:
        if has(job, operands.HAS.post_weight):
            u = x.to(tl.float32)
            rstd = inverse_rms(job, squares if S.loops else sum_squares(u, S), job.post_eps)
            factor = in_fp32(job, weight, operands.IS_FP32.post_weight, S) + job.post_offset
            x = stage_round(job, stage_weight(job, stage_norm(u, rstd), factor, S), S)
    return x


@triton.jit
def stage_scale(job: tl.tuple, u: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.stages.scale:
        if has(job, operands.HAS.residual_scale | operands.HAS.residual_multiplier):
            given = has(job, operands.HAS.residual_scale)
            fp32 = has(job, operands.IS_FP32.residual_scale)
            scale = tl.where(given, load_numbers(job.residual_scale.data, 0, given, fp32), 1.0)
            u = round_to(u, dtype, S).to(tl.float32) * (scale * job.residual_multiplier)
    return u


@triton.jit
def stage_add(
    job: tl.tuple,
    x: tl.tensor,
    residual: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    if S.stages.add:
        u = tl.fma(x.to(tl.float32), job.multiplier, residual.to(tl.float32))
        u = stage_scale(job, u, residual.dtype, S)
        if STORE:
            target = address(job.residual_out, place, columns, S)
            rounded = round_to(u, residual.dtype, S)
            tl.store(target, rounded, mask & has(job, operands.HAS.residual_out))
    else:
        u = x.to(tl.float32) * job.multiplier
    return round_if(has(job, flags.ROUND_SUM), u, residual.dtype, S)


@triton.jit
def norm_input(
    job: tl.tuple,
    inputs: tl.tuple,
    post_squares: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """The stages before the sum of squares: u, and the gate's activation."""
    x, residual, gate, post_weight = inputs
    x = stage_post_norm(job, x, post_squares, post_weight, S)
    u = stage_add(job, x, residual, place, columns, mask, STORE, S)
    activated = u
    if S.stages.gate:
        activated = activation(job, gate, S)
        if has(job, operands.HAS.gate_first):
            u *= activated
    return u, activated


@triton.jit
def inverse_rms(job: tl.tuple, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    rstd = tl.rsqrt(tl.fma(squares, job.inverse_width, eps))
    return tl.where(has(job, flags.PASS_THROUGH), 1.0, rstd)


@triton.jit
def stage_group(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each group is a row to the kernel. This is the offset of its own part of the weight."""
    if S.stages.group:
        return tl.where(live, place[0] * job.weight.outer + place[1] * job.weight.inner, 0)
    else:
        return 0


@triton.jit
def stage_norm(u: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    return u * rstd


@triton.jit
def stage_weight(job: tl.tuple, n: tl.tensor, weight: tl.tensor, S: tl.constexpr) -> tl.tensor:
    wanted = has(job, flags.ROUND_BEFORE_WEIGHT)
    return round_if(wanted, n, job.x.data.dtype.element_ty, S) * weight


@triton.jit
def stage_gate(job: tl.tuple, y: tl.tensor, activated: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.stages.gate:
        if has(job, operands.HAS.gate) & ~has(job, operands.HAS.gate_first):
            y = stage_weight(job, y, activated, S)  # it rounds as a second weight would
    return y


@triton.jit
def stage_round(job: tl.tuple, y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return round_to(y, job.x.data.dtype.element_ty, S)


@triton.jit
def result(
    job: tl.tuple,
    terms: tl.tuple,
    rstd: tl.tensor,
    weight: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The stages from the norm to the rounding. `terms` is what norm_input gave."""
    y = stage_weight(job, stage_norm(terms[0], rstd), weight, S)
    return stage_round(job, stage_gate(job, y, terms[1], S), S)
