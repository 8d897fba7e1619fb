"""Addressing, weight loads and launch ordering, shared by every kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from normfuse.spec import constants, operands

# The cache policy for rows. On an H100 it gives 1.3% more bandwidth than the default, even on 4 GB.
STREAMED = tl.constexpr("evict_last")

# One thread asks for them all.
_PREFETCH = tl.constexpr("""{
    .reg .pred asks; .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 asks, thread, 0;
    setp.gt.and.s32 asks, $2, 0, asks;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
}""")

# An entry point takes its variant's name, which is then what a profiler shows.
entry_point = triton.jit(repr=lambda specialization: specialization.constants["S"].name)


@triton.jit
def has(job: tl.tuple, flag: tl.constexpr) -> tl.tensor:
    if flag >> 32:
        return (job.high_flags & (flag >> 32)) != 0
    else:
        return (job.flags & flag) != 0


@triton.jit
def locate(job: tl.tuple, rows: tl.tensor) -> tl.tuple:
    """Split row numbers into the 64-bit (outer, inner) indices that address every operand."""
    # Unsigned, each product with a stride takes half the instructions.
    rows, heads = rows.to(tl.uint32), job.heads.to(tl.uint32)
    outer = rows * 0
    if job.heads < job.rows:
        outer = rows // heads
    return outer.to(tl.int64), (rows - outer * heads).to(tl.int64)


@triton.jit
def row_start(view: tl.tuple, place: tl.tuple) -> tl.tensor:
    return view.data + (place[0] * view.outer + place[1] * view.inner)


@triton.jit
def column_offset(view: tl.tuple, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.aligned:
        return columns
    else:
        return columns.to(tl.int64) * view.column


@triton.jit
def address(view: tl.tuple, place: tl.tuple, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return row_start(view, place) + column_offset(view, columns, S)


@triton.jit
def prefetch(
    view: tl.tuple, place: tl.tuple, start: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> None:
    """Have the L2 fetch these elements, counted from one aligned row's start. Nothing waits."""
    if S.prefetches:
        size = (end - start) * (view.data.dtype.element_ty.primitive_bitwidth // 8)
        arguments = [address(view, place, start, S), size]
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", arguments, tl.int32, False, 1)


@triton.jit
def load_numbers(
    data: tl.tensor, offsets: tl.tensor, mask: tl.tensor, fp32: tl.tensor
) -> tl.tensor:
    """From a tensor that has its pointer's dtype or else fp32. Zero where masked."""
    if data.dtype.element_ty == tl.float32:
        return tl.load(data + offsets, mask, 0.0)
    else:
        full = tl.load(data.to(tl.pointer_type(tl.float32)) + offsets, mask & fp32, 0.0)
        return tl.where(fp32, full, tl.load(data + offsets, mask & ~fp32, 0.0).to(tl.float32))


@triton.jit
def load_integers(
    data: tl.tensor, offsets: tl.tensor, mask: tl.tensor, int64: tl.tensor
) -> tl.tensor:
    """From a tensor of int32 or int64. Zero where masked."""
    full = tl.load(data.to(tl.pointer_type(tl.int64)) + offsets, mask & int64, 0)
    return tl.where(int64, full, tl.load(data + offsets, mask & ~int64, 0).to(tl.int64))


@triton.jit
def fetch_columns(
    job: tl.tuple,
    view: tl.tuple,
    GIVEN: tl.constexpr,
    FP32: tl.constexpr,
    first: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Start a weight's loads. Where threads lie across rows, it takes the whole tile's shape, so as
    to take its layout too."""
    if columns.shape[1] < S.threads * constants.VECTOR:
        columns = tl.broadcast_to(columns, (S.rows, columns.shape[1]))
    mask = (columns < job.width) & has(job, GIVEN)
    offsets = first + column_offset(view, columns, S)
    if S.any_weight:
        # Two masked loads, not a branch, so that neither delays the loads after it.
        wide = has(job, FP32)
        full = tl.load(view.data.to(tl.pointer_type(tl.float32)) + offsets, mask & wide, 0.0)
        return tl.load(view.data + offsets, mask & ~wide, 0.0), full
    else:
        weight = tl.load(view.data + offsets, mask, 0.0)
        return weight, weight


@triton.jit
def in_fp32(job: tl.tuple, fetched: tl.tuple, FP32: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    weight = fetched[0].to(tl.float32)
    if S.any_weight:
        weight = tl.where(has(job, FP32), fetched[1], weight)
    return weight


@triton.jit
def fetch_weight(job: tl.tuple, first: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """`first` is the offset of a group's part of it."""
    GIVEN: tl.constexpr = operands.HAS.weight
    return fetch_columns(job, job.weight, GIVEN, operands.IS_FP32.weight, first, columns, S)


@triton.jit
def weight_factor(job: tl.tuple, fetched: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """weight + weight_offset in fp32. With no weight, launchers pass an offset of 1."""
    return in_fp32(job, fetched, operands.IS_FP32.weight, S) + job.weight_offset


@triton.jit
def load_weight(job: tl.tuple, first: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return weight_factor(job, fetch_weight(job, first, columns, S), S)


@triton.jit
def wait_for_producers(S: tl.constexpr) -> None:
    """Must precede every access to memory: even the weight may still be in the making."""
    if S.pdl:
        gdc_wait()


@triton.jit
def release_dependents(S: tl.constexpr) -> None:
    if S.pdl:
        gdc_launch_dependents()
