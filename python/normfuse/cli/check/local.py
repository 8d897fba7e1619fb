"""The checks of one GPU's own kernels. Each raises Mismatch, or returns what it covered."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

import normfuse
from normfuse import Fp8, Quantized
from normfuse.cli.check import exact, fusions
from normfuse.cli.check.cases import ROWS, Case, draw, expect_same_results, tensors_in
from normfuse.cli.check.exact import expect_rounded
from normfuse.cli.check.formats import EVERY_FORMAT
from normfuse.cli.check.machine import Machine

EVERY_OPTION = {"multiplier": 0.5, "weight_offset": 1.0, "round_before_weight": True}


def _kinds(machine: Machine) -> list[tuple[torch.dtype, int]]:
    machine.expect_kernels()
    return list(product(machine.sizes.dtypes, machine.sizes.widths))


def _run_dual(first: Case, second: Case) -> tuple[Tensor | Quantized, Tensor | Quantized]:
    inputs = first.x, first.weight, second.x, second.weight
    return normfuse.dual_rms_norm(*inputs, quant=first.quant, **first.options)


def _dual_cases(machine: Machine) -> Iterator[tuple[Case, Case]]:
    for dtype, width in _kinds(machine):
        for quant in None, Fp8("row"):
            first = draw(machine, (ROWS, width), dtype, quant=quant)
            yield first, draw(machine, (ROWS + 2, width // 2), dtype)


def forward(machine: Machine) -> str:
    cases = []
    for dtype, width in _kinds(machine):
        shape, fp32 = (ROWS, width), torch.float32
        cases += [
            draw(machine, shape, dtype),
            draw(machine, shape, dtype, dtype),
            draw(machine, shape, dtype, dtype, fp32, None, round_sum=True, **EVERY_OPTION),
            draw(machine, shape, dtype, fp32),
        ]
    for case in cases:
        case.verify(*case.run())
    return f"{len(cases)} norms against fp64"


def dual(machine: Machine) -> str:
    pairs = list(_dual_cases(machine))
    for pair in pairs:
        for name, case, y in zip(("first", "second"), pair, _run_dual(*pair), strict=True):
            case.verify(y, label=f"the {name} norm, ")
    return f"{len(pairs)} dual norms against fp64"


def fp8(machine: Machine) -> str:
    kinds = _kinds(machine)
    scale = torch.tensor([0.01], device=machine.device)
    any_width = [Fp8("row"), Fp8(0.004), Fp8(scale, keep_unquantized=True), Fp8(3e-5, e5m2=True)]
    blocks = [Fp8(), Fp8(power_of_two=True, row_major=True, keep_unquantized=True)]
    cases = [
        draw(machine, (ROWS, width), dtype, dtype, quant=quant)
        for dtype, width in kinds
        for quant in (any_width if width % 128 else any_width + blocks)
    ]
    for case in cases:
        case.verify(*case.run())
    return f"{len(cases)} norms with block, row and static scales against fp64"


def formats(machine: Machine) -> str:
    cases = [
        draw(machine, (ROWS, width), dtype, dtype if turn % 2 else None, quant=quant)
        for turn, (dtype, width) in enumerate(_kinds(machine))
        for quant in (() if width % 128 else EVERY_FORMAT)
    ]
    # With this many rows and no y, a kernel's CTAs take several each.
    many, dtype = (machine.row_counts(1024)[-1], 1024), machine.sizes.dtypes[0]
    quants = (replace(quant, keep_unquantized=False) for quant in EVERY_FORMAT[:4])
    cases += [draw(machine, many, dtype, quant=quant) for quant in quants]
    for case in cases:
        case.verify(*case.run())
    return f"{len(cases)} norms in MX, NVFP4, packed FP8 and INT8 against fp64"


def _gradients(machine: Machine, of_weight: bool) -> str:
    cases = []
    for dtype, width in _kinds(machine):
        # With many rows a program takes several, and the weight's gradient has many partial sums.
        many = min(machine.row_counts(width)[-1], (1 << 19) // width)
        cases += [draw(machine, (many, width), dtype, dtype)]
        cases += [draw(machine, (ROWS, width), dtype, torch.float32, torch.float32)]
    for case in cases:
        d_out, saved, weight = case[:3]
        assert saved is not None and weight is not None
        d_total = machine.random(saved.dtype, *saved.shape)
        rstd = exact.rstd_of(saved)[:, 0].float().to(machine.device)
        wanted_sum, wanted_weight = exact.gradients(d_out, d_total, saved, weight)
        d_x, d_residual, d_weight = normfuse.rms_norm_backward(
            d_out, saved, weight, has_residual=True, d_residual_out=d_total,
            rstd=None if len(saved) == ROWS else rstd,
        )  # fmt: skip
        assert d_residual is not None and d_weight is not None
        if of_weight:
            expect_rounded(f"{case}, d_weight", d_weight, wanted_weight)
        else:
            expect_rounded(f"{case}, d_x", d_x, wanted_sum)
            expect_rounded(f"{case}, d_residual", d_residual, wanted_sum)
    return f"{len(cases)} backward passes against fp64"


def backward(machine: Machine) -> str:
    return _gradients(machine, of_weight=False)


def weight_gradient(machine: Machine) -> str:
    return _gradients(machine, of_weight=True)


def batch_invariance(machine: Machine) -> str:
    """A batch repeats a few distinct rows, and each must have the bits that it has alone."""
    distinct = machine.sizes.distinct_rows
    batches: list[int] = []
    for dtype, width in _kinds(machine):
        added = draw(machine, (distinct, width), dtype, dtype)
        cases = [added, added._replace(residual=None), added._replace(options={"round_sum": True})]
        cases.append(added._replace(quant=Fp8("row" if width % 128 else "block")))
        for case in cases + fusions.for_batches(machine, distinct, width, dtype):
            by_row = [tensors_in(case.rows(slice(i, i + 1)).run()) for i in range(distinct)]
            # As bytes, since torch can neither join nor index FP8 on every device.
            alone = [
                (torch.cat([_bytes(row) for row in rows]), rows[0].dtype)
                for rows in zip(*by_row, strict=True)
            ]
            for rows in machine.row_counts(width):
                # Each batch starts elsewhere, so what the last left in freed memory cannot pass.
                start = len(batches)
                index = torch.arange(start, start + rows, device=machine.device) % distinct
                batch, wanted = case.rows(index), [data[index].view(kind) for data, kind in alone]
                expect_same_results(f"{batch} against each row alone", batch.run(), wanted)
                batches.append(rows)
    return f"{len(batches)} batches of up to {max(batches)} rows have their rows' own bits"


def _bytes(row: Tensor) -> Tensor:
    return row.new_empty(row.shape).copy_(row).view(torch.uint8)


def fused_norms(machine: Machine) -> str:
    cases = [
        draw(machine, (ROWS, width), dtype, dtype, round_sum=True)
        for dtype, width in _kinds(machine)
    ]
    for case in cases:
        assert case.residual is not None
        total = case.x + case.residual
        apart = normfuse.rms_norm(total, case.weight), total
        expect_same_results(f"{case} against an add and then a norm", case.run(), apart)
    pairs = list(_dual_cases(machine))
    for first, second in pairs:
        each = first.run()[0], second.run()[0]
        expect_same_results(f"a dual norm of {first} against two", _run_dual(first, second), each)
    others = list(fusions.with_their_parts(machine))
    for case, parts, results in others:
        expect_same_results(f"{case} against {parts}", case.run(), results)
    return f"{len(cases) + len(pairs) + len(others)} fused calls have the bits of their parts"
