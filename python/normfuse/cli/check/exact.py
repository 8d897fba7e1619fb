"""The formulas in fp64 on the CPU, and comparisons that name the first mismatch.

They share no code with the kernels, or with the PyTorch backend.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EPS = 1e-6
FP32_NOISE = 32 * 2.0**-24  # the most that fp32 arithmetic loses, relative to its terms
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their bytes


class Mismatch(Exception):
    """A check ran, and a result was wrong."""


class Exact(NamedTuple):
    """A right result is the rounding of some number within `slack` of `value`."""

    value: Tensor
    slack: Tensor | float = 0.0


def wide(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max  # FP8 saturates, and no other result here comes near
    return value.clamp(-largest, largest).float().to(dtype).double()


def _expect_none(what: str, wrong: Tensor, found: Tensor, wanted: Tensor) -> None:
    if wrong.any():
        first = wrong.nonzero()[0].tolist()
        values = (tensor[tuple(first)].cpu().double().item() for tensor in (found, wanted))
        raise Mismatch(
            "{}: element {} is {:.9g}, not {:.9g}".format(what, first, *values)
            + f" ({int(wrong.sum())} of {wrong.numel()} are wrong)"
        )


def expect_rounded(what: str, found: Tensor, exact: Exact) -> None:
    low, high = (rounded(exact.value + sign * exact.slack, found.dtype) for sign in (-1, 1))
    got = wide(found)
    _expect_none(what, ~((low <= got) & (got <= high)), got, exact.value)


def expect_same_bits(what: str, found: Tensor, wanted: Tensor) -> None:
    integers = INTEGERS[found.itemsize]
    if found.dtype == torch.float4_e2m1fn_x2:  # which torch cannot show as numbers
        found, wanted = found.view(torch.uint8), wanted.view(torch.uint8)
    _expect_none(what, found.view(integers) != wanted.view(integers), found, wanted)


def rstd_of(u: Tensor) -> Tensor:
    return (wide(u).square().mean(-1, keepdim=True) + EPS).rsqrt()


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    *,
    multiplier: float = 1.0,
    weight_offset: float = 0.0,
    round_sum: bool = False,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact]:
    """(y, the sum). The multiplier must be a power of two, so that no product is rounded."""
    u = total = multiplier * wide(x) + (0 if residual is None else wide(residual))
    if round_sum and residual is not None:
        u = rounded(total, residual.dtype)
    n = u * rstd_of(u)
    low, high = n * (1 - FP32_NOISE), n * (1 + FP32_NOISE)
    if round_before_weight:  # near a tie, it may go either way
        low, high = rounded(low, x.dtype), rounded(high, x.dtype)
    factor = wide(weight) + weight_offset
    y, spread = (low + high) / 2 * factor, (high - low) / 2 * factor
    return Exact(y, spread.abs() + y.abs() * 2.0**-23), Exact(total)


def gradients(d_out: Tensor, d_total: Tensor, total: Tensor, weight: Tensor) -> tuple[Exact, Exact]:
    """Those of the sum and of the weight, each with the noise of terms that may cancel."""
    rstd, dy, onward = rstd_of(total), wide(d_out), wide(d_total)
    n, dn = wide(total) * rstd, dy * wide(weight)
    d_sum = rstd * (dn - n * (dn * n).mean(-1, keepdim=True)) + onward
    terms = rstd * (dn.abs() + n.abs() * (dn * n).abs().mean(-1, keepdim=True)) + onward.abs()
    d_weight = Exact((dy * n).sum(0), FP32_NOISE * (dy * n).abs().sum(0))
    return Exact(d_sum, FP32_NOISE * terms), d_weight
