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
    prefetch,
    release_dependents,
    row_start,
    wait_for_producers,
)
from normfuse.kernels.arithmetic import tree_sum
from normfuse.kernels.gate import activation_and_slope
from normfuse.spec import constants, operands

LAST_USE = tl.constexpr("evict_first")  # leaves the caches to what will be read again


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
    wanted = mask & wants(job, constants.WANT_X)  # with no branch, chunks share a row's address
    tl.store(address(job.d_x, place, columns, S), du * factors[0] * job.multiplier, wanted)
    if S.stages.gate:
        if wants(job, constants.WANT_GATE):
            other = tl.where(has(job, operands.BACKWARD_HAS.gate_first), du, y)
            tl.store(address(job.d_gate, place, columns, S), other * factors[1], mask)
    elif wants(job, constants.WANT_RESIDUAL):
        tl.store(address(job.d_residual, place, columns, S), du, mask)


@triton.jit
def chunk_columns(chunk: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    COLUMNS: tl.constexpr = S.columns // S.chunks
    return chunk * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def no_shares(S: tl.constexpr) -> tl.tuple:
    """d_weight in registers, one tensor for each chunk."""
    shares: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(S.chunks)):
        shares += (tl.full((S.rows, S.columns // S.chunks), 0, tl.float32),)
    return shares


@triton.jit
def store_shares(job: tl.tuple, partial: tl.tensor, shares: tl.tuple, S: tl.constexpr) -> None:
    release_dependents(S)
    for chunk in tl.static_range(len(shares)):
        columns = tl.trans(chunk_columns(chunk, S))
        mask = (columns < job.width) & wants(job, constants.WANT_WEIGHT)
        # tl.sum over rows that lie in different warps would add 5 us.
        tl.store(partial + columns, tree_sum(tl.trans(shares[chunk]), 0), mask)


@triton.jit
def backward_resident(job: tl.tuple, partial: tl.tensor, S: tl.constexpr) -> None:
    """Rows that fit the tile: read once, and held in registers."""
    CHUNKS: tl.constexpr = S.chunks
    program, programs, left, weight_left = share_of_work(job, S)
    shares = no_shares(S)
    weights: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        weights += (load_weight(job, weight_left, chunk_columns(chunk, S), S),)
    step = programs * S.rows
    for first in tl.range(program * S.rows, job.rows, step, num_stages=S.pipeline_depth):
        rows = first + tl.arange(0, S.rows)[:, None]
        place = locate(job, rows)
        live = rows < job.rows
        tiles: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            columns = chunk_columns(chunk, S)
            mask = live & (columns < job.width)
            u, dy, factors = load_tile(job, place, left + columns, mask, S)
            tiles += ((u, dy, factors, load_incoming(job, place, columns, mask, S)),)
        rstd = tl.load(row_start(job.rstd, place), live & has(job, operands.BACKWARD_HAS.rstd), 0.0)
        if not has(job, operands.BACKWARD_HAS.rstd):
            squares = tiles[0][0] * tiles[0][0]
            for chunk in tl.static_range(1, CHUNKS):
                squares += tiles[chunk][0] * tiles[chunk][0]
            squares = tl.sum(squares, 1, keep_dims=True)
            rstd = tl.where(live, tl.rsqrt(squares * job.inverse_width + job.eps), 0.0)

        summed: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            z, dy = tiles[chunk][0] * rstd, tiles[chunk][1]
            summed += (shares[chunk] + dy * z,)
            if chunk == 0:
                products = dy * weights[chunk] * z
            else:
                products += dy * weights[chunk] * z
        shares = summed
        mean = tl.sum(products, 1, keep_dims=True) * job.inverse_width

        for chunk in tl.static_range(CHUNKS):
            u, dy, factors, incoming = tiles[chunk]
            columns, weight, z = chunk_columns(chunk, S), weights[chunk], u * rstd
            mask = live & (columns < job.width)
            du = rstd * (dy * weight - z * mean) + incoming
            store_gradients(job, du, z * weight, factors, place, left + columns, mask, S)
    store_shares(job, partial, shares, S)


@triton.jit
def branch_to_weight(job: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """load_weight in fewer registers: only one dtype's load is under way."""
    mask = (columns < job.width) & has(job, operands.BACKWARD_HAS.weight)
    if has(job, operands.IS_FP32.weight):
        weight = tl.load(job.weight.data.to(tl.pointer_type(tl.float32)) + columns, mask, 0.0)
    else:
        weight = tl.load(job.weight.data + columns, mask, 0.0).to(tl.float32)
    return weight + job.weight_offset


@triton.jit
def sum_row(job: tl.tuple, place: tl.tuple, STEP: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The terms of sum(u * u) and sum(g * u), with each vector's added up to save registers."""
    VECTORS: tl.constexpr = (1, STEP // constants.VECTOR, constants.VECTOR)
    squares = tl.full((1, STEP // constants.VECTOR), 0, tl.float32)
    products = tl.full((1, STEP // constants.VECTOR), 0, tl.float32)
    for start in range(0, job.width, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        saved = tl.load(address(job.saved, place, columns, S), columns < job.width, 0.0)
        dy = tl.load(address(job.d_out, place, columns, S), columns < job.width, 0.0)
        weight = branch_to_weight(job, columns)
        u = saved.to(tl.float32) * job.saved_scale
        squares += tl.sum(tl.reshape(u * u, VECTORS), 2)
        products += tl.sum(tl.reshape(dy.to(tl.float32) * weight * u, VECTORS), 2)
    return squares, products


@triton.jit
def reread(job: tl.tuple, place: tl.tuple, chunk: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    columns = chunk_columns(chunk, S)
    mask, given = columns < job.width, has(job, operands.BACKWARD_HAS.d_residual_out)
    incoming = address(job.d_residual_out, place, columns, S)
    return (
        tl.load(address(job.saved, place, columns, S), mask, 0.0, eviction_policy=LAST_USE),
        tl.load(address(job.d_out, place, columns, S), mask, 0.0, eviction_policy=LAST_USE),
        tl.load(incoming, mask & given, 0.0, eviction_policy=LAST_USE),
    )


@triton.jit
def backward_rereading(job: tl.tuple, partial: tl.tensor, S: tl.constexpr) -> None:
    """Rows so wide that d_weight takes half the registers. Each is read again, from the caches.

    Prefetches keep the memory busy. They reach only one step into the next row, since two whole
    rows for each program would not fit the L2.
    """
    CHUNKS: tl.constexpr = S.chunks
    COLUMNS: tl.constexpr = S.columns // S.chunks
    STEP: tl.constexpr = 2 * COLUMNS
    shares, programs = no_shares(S), tl.num_programs(0)
    given = has(job, operands.BACKWARD_HAS.d_residual_out)
    incoming_end = tl.where(given, tl.minimum(2 * STEP, job.width), 0)
    for row in range(tl.program_id(0), job.rows, programs):
        place = locate(job, row + tl.full((), 0, tl.int32))
        prefetch(job.saved, place, STEP, job.width, S)
        prefetch(job.d_out, place, STEP, job.width, S)
        rstd = tl.load(row_start(job.rstd, place), has(job, operands.BACKWARD_HAS.rstd), 0.0)
        squares, products = sum_row(job, place, STEP, S)

        prefetch(job.d_residual_out, place, 0, incoming_end, S)
        following = locate(job, programs + row)
        end = tl.where(programs + row < job.rows, tl.minimum(STEP, job.width), 0)
        prefetch(job.saved, following, 0, end, S)
        prefetch(job.d_out, following, 0, end, S)
        ahead = reread(job, place, 0, S)
        if not has(job, operands.BACKWARD_HAS.rstd):
            rstd = tl.rsqrt(tl.sum(squares) * job.inverse_width + job.eps)
        mean = tl.sum(products) * job.inverse_width * rstd

        d_x, d_residual = row_start(job.d_x, place), row_start(job.d_residual, place)
        summed: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            saved, d_out, incoming = ahead
            if chunk + 1 < CHUNKS:  # no compiler moves a load above the stores below
                ahead = reread(job, place, chunk + 1, S)
            share = shares[chunk]
            if chunk * COLUMNS < job.width:
                columns = chunk_columns(chunk, S)
                weight = branch_to_weight(job, columns)
                z, dy = saved.to(tl.float32) * (job.saved_scale * rstd), d_out.to(tl.float32)
                share += dy * z
                du = rstd * (dy * weight - z * mean) + incoming.to(tl.float32)
                mask = columns < job.width
                wanted = mask & wants(job, constants.WANT_X)
                tl.store(d_x + columns, du * job.multiplier, wanted, eviction_policy=LAST_USE)
                if wants(job, constants.WANT_RESIDUAL):
                    tl.store(d_residual + columns, du, mask, eviction_policy=LAST_USE)
            summed += (share,)
        shares = summed
    store_shares(job, partial, shares, S)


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
    elif S.rereads:
        backward_rereading(job, partial, S)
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
