"""The rotary embedding, pair by pair. csrc/epilogue/rotate.h is its twin.

GATHERS is off where pairs are the two halves and share a position, so that loads stay wide.
"""

import triton
import triton.language as tl

from normfuse.kernels.access import column_offset, has, load_integers, load_numbers
from normfuse.kernels.arithmetic import rounded_product
from normfuse.spec import constants, operands


@triton.jit
def unrotated(job: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.stages.rotate:
        mask &= columns >= 2 * job.pairs
    return mask


@triton.jit
def pair_columns(job: tl.tuple, pairs: tl.tensor, GATHERS: tl.constexpr) -> tl.tuple:
    left, right = pairs, pairs + job.pairs
    if GATHERS:
        interleaved = has(job, operands.HAS.interleaved)
        left = tl.where(interleaved, 2 * pairs, left)
        right = tl.where(interleaved, 2 * pairs + 1, right)
    return left, right


@triton.jit
def load_positions(
    job: tl.tuple, place: tl.tuple, pairs: tl.tensor, mask: tl.tensor, GATHERS: tl.constexpr
) -> tl.tensor:
    """Each row's position, or each pair's. It is -1 for an axis that does not exist."""
    view, int64 = job.positions, has(job, operands.IS_INT64.positions)
    offsets = place[0] * view.outer + place[1] * view.inner
    if GATHERS:
        given = (pairs < job.pairs) & has(job, operands.HAS.axes)
        steps = pairs.to(tl.int64) * job.axes.column
        axes = load_integers(job.axes.data, steps, given, has(job, operands.IS_INT64.axes))
        exists = (axes >= 0) & (axes < constants.POSITION_AXES)
        positions = load_integers(view.data, offsets + axes * view.column, mask & exists, int64)
        return tl.where(exists, positions, -1)
    else:
        return load_integers(view.data, offsets, mask, int64)


@triton.jit
def stage_rotate(
    job: tl.tuple,
    a: tl.tensor,
    b: tl.tensor,
    place: tl.tuple,
    pairs: tl.tensor,
    live: tl.tensor,
    GATHERS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    positions = load_positions(job, place, pairs, live, GATHERS)
    exists = (positions >= 0) & (positions < job.table_rows)
    table, fp32 = job.cos_sin, has(job, operands.IS_FP32.cos_sin)
    start, mask = positions * table.inner, live & exists & (pairs < job.pairs)
    cos = load_numbers(table.data, start + column_offset(table, pairs, S), mask, fp32)
    sin = load_numbers(table.data, start + column_offset(table, pairs + job.pairs, S), mask, fp32)
    cos = tl.where(exists, cos, float("nan"))
    sin *= tl.where(has(job, operands.HAS.rotate_back), -1.0, 1.0)
    return (
        rounded_product(a, cos, S) - rounded_product(b, sin, S),
        rounded_product(b, cos, S) + rounded_product(a, sin, S),
    )
