"""The backward pass.

    z = s * u;  g = dy * weight;  du = s * (g - z * mean(g * z)) + d_residual_out
    d_residual = du;  dx = multiplier * du;  d_weight = sum over rows of dy * z

A gate's activation a multiplies dy, and d_gate = dy * z * weight * a'. With gate_first it
multiplies u instead, and then d_gate = du * u * a' and dx = multiplier * du * a.

Each program of a persistent grid sums its own rows' share of d_weight, and a second kernel adds
the shares in a fixed order. A program keeps to one group of columns.
With no atomics, two runs give the same bits.
"""

import triton
import triton.language as tl

from normfuse.kernels.access import (
    STREAMED,
    address,
    column_offset,
    entry_point,
    has,
    load_weight,
    locate,
    release_dependents,
    row_start,
    wait_for_producers,
)
from normfuse.kernels.gate import activation_and_slope
from normfuse.spec import constants, operands


@triton.jit
def wants(job: tl.tuple, gradient: tl.constexpr) -> tl.tensor:
    return (job.wanted & gradient) != 0


@triton.jit
def share_of_work(job: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """This program's place among its group's, their count, the group's first column, and the offset
    of its part of the weight."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    if S.stages.group:
        left = program % job.groups * job.width
        own = tl.where(has(job, operands.BACKWARD_HAS.group_size), left, 0)
        return (
            program // job.groups,
            programs // job.groups,
            left,
            column_offset(job.weight, own, S),
        )
    else:
        return program, programs, 0, 0


@triton.jit
def load_rows(
    view: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    pointers = address(view, place, columns, S)
    return tl.load(pointers, mask, 0.0, eviction_policy=STREAMED).to(tl.float32)


@triton.jit
def load_tile(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """u and dy as the norm sees them, and the factors that take its gradients past the gate."""
    u = load_rows(job.saved, place, columns, mask, S) * job.saved_scale
    dy = load_rows(job.d_out, place, columns, mask, S)
    for_x, for_gate = 1.0, 0.0
    if S.stages.gate:
        given = has(job, operands.BACKWARD_HAS.gate)
        first = has(job, operands.BACKWARD_HAS.gate_first)
        gate = load_rows(job.gate, place, columns, mask & given, S)
        activated, slope = activation_and_slope(job, gate, S)
        for_x, for_gate = tl.where(first, activated, 1.0), tl.where(first, u, dy) * slope
        u *= for_x
        dy *= tl.where(given & ~first, activated, 1.0)
    return u, dy, (for_x, for_gate)


@triton.jit
def load_incoming(
    job: tl.tuple, place: tl.tuple, columns: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.stages.gate:  # which never has a residual
        return 0.0
    else:
        needed = has(job, operands.BACKWARD_HAS.d_residual_out) & wants(
            job, constants.WANT_X | constants.WANT_RESIDUAL
        )
        return load_rows(job.d_residual_out, place, columns, mask & needed, S)


@triton.jit
def store_gradients(
    job: tl.tuple,
    du: tl.tensor,
    y: tl.tensor,
    factors: tl.tuple,
    place: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`y` is the norm's result, before any gate."""
    if wants(job, constants.WANT_X):
        tl.store(address(job.d_x, place, columns, S), du * factors[0] * job.multiplier, mask)
    if S.stages.gate:
        if wants(job, constants.WANT_GATE):
            other = tl.where(has(job, operands.BACKWARD_HAS.gate_first), du, y)
            tl.store(address(job.d_gate, place, columns, S), other * factors[1], mask)
    elif wants(job, constants.WANT_RESIDUAL):
        tl.store(address(job.d_residual, place, columns, S), du, mask)


@triton.jit
def backward_resident(job: tl.tuple, partial: tl.tensor, S: tl.constexpr) -> None:
    program, programs, left, weight_left = share_of_work(job, S)
    columns = tl.arange(0, S.columns)[None, :]
    weight = load_weight(job, weight_left, columns, S)
    d_weight = tl.full((S.rows, S.columns), 0, tl.float32)
    step = programs * S.rows
    for first in tl.range(program * S.rows, job.rows, step, num_stages=S.pipeline_depth):
        rows = first + tl.arange(0, S.rows)[:, None]
        place = locate(job, rows)
        live = rows < job.rows
        mask = live & (columns < job.width)
        u, dy, factors = load_tile(job, place, left + columns, mask, S)
        incoming = load_incoming(job, place, columns, mask, S)
        rstd = tl.load(row_start(job.rstd, place), live & has(job, operands.BACKWARD_HAS.rstd), 0.0)
        if not has(job, operands.BACKWARD_HAS.rstd):
            squares = tl.sum(u * u, 1, keep_dims=True)
            rstd = tl.where(live, tl.rsqrt(squares * job.inverse_width + job.eps), 0.0)
        z = u * rstd
        g = dy * weight
        d_weight += dy * z
        mean = tl.sum(g * z, 1, keep_dims=True) * job.inverse_width
        du = rstd * (g - z * mean) + incoming
        store_gradients(job, du, z * weight, factors, place, left + columns, mask, S)
    release_dependents(S)
    share = tl.sum(d_weight, 0, keep_dims=True)
    tl.store(partial + columns, share, (columns < job.width) & wants(job, constants.WANT_WEIGHT))


@triton.jit
def backward_looping(job: tl.tuple, partial: tl.tensor, S: tl.constexpr) -> None:
    """Rows of any width, one at a time. The program's share of d_weight lives in memory."""
    program, programs, left, weight_left = share_of_work(job, S)
    for row in range(program, job.rows, programs):
        place = locate(job, row + tl.full((1, 1), 0, tl.int32))
        squares = tl.full((1, S.columns), 0, tl.float32)
        products = tl.full((1, S.columns), 0, tl.float32)
        for start in range(0, job.width, S.columns):
            columns = start + tl.arange(0, S.columns)[None, :]
            u, dy, factors = load_tile(job, place, left + columns, columns < job.width, S)
            squares += u * u
            products += dy * load_weight(job, weight_left, columns, S) * u
        rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * job.inverse_width + job.eps)
        if has(job, operands.BACKWARD_HAS.rstd):
            rstd = tl.load(row_start(job.rstd, place))
        mean = tl.sum(products, 1, keep_dims=True) * job.inverse_width * rstd

        for start in range(0, job.width, S.columns):
            columns = start + tl.arange(0, S.columns)[None, :]
            mask = columns < job.width
            u, dy, factors = load_tile(job, place, left + columns, mask, S)
            incoming = load_incoming(job, place, columns, mask, S)
            summing = mask & wants(job, constants.WANT_WEIGHT)
            share = tl.load(partial + columns, summing & (row != program), 0.0)
            z = u * rstd
            weight = load_weight(job, weight_left, columns, S)
            tl.store(partial + columns, share + dy * z, summing)
            du = rstd * (dy * weight - z * mean) + incoming
            store_gradients(job, du, z * weight, factors, place, left + columns, mask, S)
        tl.debug_barrier()  # another thread may load the share that this one stored


@entry_point
def backward(job: tl.tuple, S: tl.constexpr) -> None:
    partial = job.partials + tl.program_id(0).to(tl.int64) * job.width
    wait_for_producers(S)
    if S.loops:
        backward_looping(job, partial, S)
    else:
        backward_resident(job, partial, S)


@entry_point
def weight_gradient(job: tl.tuple, S: tl.constexpr) -> None:
    columns = tl.program_id(0) * S.columns + tl.arange(0, S.columns)[None, :]
    total = tl.full((S.rows, S.columns), 0, tl.float32)
    wait_for_producers(S)
    for first in range(0, job.count, S.rows):
        rows = first + tl.arange(0, S.rows)[:, None]
        mask = (rows < job.count) & (columns < job.width)
        total += tl.load(job.partials + rows.to(tl.int64) * job.width + columns, mask, 0.0)
    release_dependents(S)
    target = job.d_weight + columns.to(tl.int64) * job.stride
    tl.store(target, tl.sum(total, 0, keep_dims=True), columns < job.width)
