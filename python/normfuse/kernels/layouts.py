"""Where scales go in each layout, and the zeros that pad it. csrc/epilogue/layout.h is its twin."""

import triton
import triton.language as tl

from normfuse.kernels.access import address, has, row_start
from normfuse.spec import constants, flags, operands


@triton.jit
def first_scale(job: tl.tuple, place: tl.tuple) -> tl.tuple:
    """Each row's number in the whole call, and the column of its first scale."""
    at = row_start(job.place, place)
    return at >> constants.PLACE_SHIFT, (at & ((1 << constants.PLACE_SHIFT) - 1)).to(tl.int32)


@triton.jit
def word_at(job: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return job.scales.data + row * job.scales.inner + column * job.scales.column


@triton.jit
def byte_at(job: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Every layout has a stride for a scale among its four, and another between fours."""
    start, near, far = row * job.scales.inner, job.scales.column, 4 * job.scales.column
    if has(job, flags.PACKED_SCALES):
        start, near = 4 * start, tl.full((), 1, tl.int64)
    if has(job, operands.HAS.swizzled):
        start = (row >> 7) * ((job.row_scales + 3) >> 2) * 512 + (row & 31) * 16 + (row >> 3 & 12)
        near, far = tl.full((), 1, tl.int64), tl.full((), 512, tl.int64)
    offset = start + (column >> 2) * far + (column & 3) * near
    return job.scales.data.to(tl.pointer_type(tl.uint8)) + offset


@triton.jit
def pad_last_tiles(job: tl.tuple, row: tl.tensor, leads: tl.tensor, lanes: tl.tensor) -> None:
    """The rows of the last swizzled tiles share the work of zeroing those tiles' other rows."""
    used, words = (job.all_rows & 127).to(tl.int32), ((job.row_scales + 3) >> 2) * 128
    first = job.all_rows - used
    helps = leads & (row >= first)
    if tl.max(helps.to(tl.int32)) != 0:
        tiles = job.scales.data + (first >> 7) * words
        for start in range(0, words, used * lanes.shape[1]):
            word = start + (row - first).to(tl.int32) * lanes.shape[1] + lanes
            is_padding = (word & 3) * 32 + (word >> 2 & 31) >= used
            tl.store(tiles + word, 0.0, helps & is_padding & (word < words))


@triton.jit
def pad_last_rows(
    job: tl.tuple,
    place: tl.tuple,
    is_last: tl.tensor,
    leads: tl.tensor,
    lanes: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The call's last row zeroes those that follow it. Neighbouring lanes take a row each."""
    if tl.max(is_last.to(tl.int32)) != 0:
        missing = (-job.all_rows & (constants.PADDED_ROWS - 1)).to(tl.int32)
        LANES: tl.constexpr = S.threads // S.rows
        shift = tl.where(missing > 1, 2, 0)
        extra = lanes & ((1 << shift) - 1)
        words = tl.where(has(job, flags.PACKED_SCALES), (job.row_scales + 3) >> 2, job.row_scales)
        words = tl.where(has(job, operands.HAS.pad_scales), words, 0)
        width = tl.where(has(job, operands.HAS.pad_values), job.width, 0)
        for start in range(0, tl.maximum(words, width), tl.where(missing > 1, LANES // 4, LANES)):
            column, mask = start + (lanes >> shift), is_last & (extra < missing)
            scales = word_at(job, job.all_rows + extra + 0 * place[0], column)
            tl.store(scales, 0.0, mask & leads & (column < words))
            if S.any_format:
                values = address(job.quantized, place, column, S) + (extra + 1) * job.values_stride
                tl.store(values, 0, mask & (column < width))


@triton.jit
def write_padding(job: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr) -> None:
    PADS_ROWS: tl.constexpr = operands.HAS.pad_scales | operands.HAS.pad_values
    in_fours = has(job, flags.PACKED_SCALES) | has(job, operands.HAS.swizzled)
    if in_fours | has(job, PADS_ROWS):
        row, column = first_scale(job, place)
        leads = live & (column == 0)
        lanes = tl.max_contiguous(tl.arange(0, S.threads // S.rows), 1)[None, :]
        if S.any_format:
            spare = in_fours & leads & (lanes < (-job.row_scales & 3))
            tl.store(byte_at(job, row, job.row_scales + lanes), 0, spare)
            if has(job, operands.HAS.swizzled):
                pad_last_tiles(job, row, leads, lanes)
        if has(job, PADS_ROWS):
            pad_last_rows(job, place, live & (row == job.all_rows - 1), leads, lanes, S)
