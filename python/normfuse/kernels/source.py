"""Where a kernel's own rows come from, before they are normalised or sent to another rank.

Every kernel reads them through this function. csrc/source/source.h is its twin.
"""

import triton
import triton.language as tl

from normfuse.kernels.access import STREAMED, address, column_offset, has, load_numbers, row_start
from normfuse.kernels.arithmetic import negative_zero, round_to, rounded_product
from normfuse.spec import constants, operands


@triton.jit
def stage_experts(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A tile with experts has one row, and so no row that is not live."""
    tl.static_assert(S.rows == 1)
    given = mask & has(job, operands.HAS.expert_shared)
    shared = tl.load(address(job.expert_shared, place, columns, S), given, negative_zero())
    gates, fp32 = job.expert_gates, has(job, operands.IS_FP32.expert_gates)
    first_gate = place[0] * gates.outer + place[1] * gates.inner
    total = tl.full(mask.shape, 0, tl.float32)
    for j in range(0, job.top_k):
        index = tl.load(row_start(job.expert_index, place) + j * job.expert_index.column)
        exists = (index >= 0) & (index < job.expert_rows)
        # A skipped expert adds 0 * 0, which changes no sum that began at +0.
        gate = load_numbers(gates.data, first_gate + j * gates.column, exists, fp32)
        gate = tl.where(exists | (index == constants.NO_EXPERT), gate, float("nan"))
        rows = job.x.data + index.to(tl.int64) * job.x.inner + column_offset(job.x, columns, S)
        row = tl.load(rows, mask & exists, 0.0, eviction_policy=STREAMED)
        total += rounded_product(row.to(tl.float32), gate, S)
    total = rounded_product(total, job.expert_factor, S) + shared.to(tl.float32)
    return round_to(tl.where(mask, total, 0.0), job.x.data.dtype.element_ty, S)


@triton.jit
def read_source(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    own = mask & ~has(job, operands.HAS.expert_index) if S.stages.experts else mask
    x = tl.load(address(job.x, place, columns, S), own, 0.0, eviction_policy=STREAMED)
    if S.stages.experts:
        if has(job, operands.HAS.expert_index):
            x = stage_experts(job, place, columns, mask, S)
    return x
