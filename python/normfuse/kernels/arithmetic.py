"""Sums, products and roundings whose bits no tile or compiler may change."""

import triton
import triton.language as tl


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """a * b, for a product that is then added to something."""
    if S.fuses_pairs:
        return tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1
        )
    else:
        return a * b


@triton.jit
def tree_sum(terms: tl.tensor, WARP_COLUMNS: tl.constexpr) -> tl.tensor:
    """Sum each row by adding neighbours, level by level: no tile or padding alters that order."""
    for level in tl.static_range(20):
        if terms.shape[1] > 1:
            pairs = tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2))
            if (1 << level) < WARP_COLUMNS or terms.shape[1] > 32:
                terms = tl.sum(pairs, 2)
            else:
                # Splitting gathers the warps' sums at one barrier; tl.sum takes two a level.
                left, right = tl.split(pairs)
                terms = left + right
    # Summing the one term left frees its layout, which saves a trip through shared memory.
    if terms.shape[0] == 1:
        return tl.sum(tl.sum(terms, 1), 0)
    else:
        return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.amd and dtype == tl.float16:
        # Without this barrier, the multiplication before would fuse with the conversion.
        values = tl.inline_asm_elementwise("", "=v,0", [values], tl.float32, True, 1)
    return values.to(dtype)


@triton.jit
def round_if(
    wanted: tl.tensor, values: tl.tensor, dtype: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if dtype != tl.float32:
        if wanted:
            # The barrier keeps this a branch. As a select, the conversions cost 0.14 us a call.
            tl.debug_barrier()
            values = round_to(values, dtype, S).to(tl.float32)
    return values


@triton.jit
def sum_squares(u: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tree_sum(rounded_product(u, u, S), S.warp_columns)


@triton.jit
def negative_zero() -> tl.tensor:
    """Adding it changes nothing, not even the sign of a zero. Triton would make the literal +0."""
    return tl.full((1, 1), -(2**31), tl.int32).to(tl.float32, bitcast=True)
