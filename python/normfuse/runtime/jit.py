"""Launch the catalog's variants through Triton, compiling each on first use.

It compiles exactly what the build does, so the two give the same bits.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from normfuse import abi, catalog, devices
from normfuse.kernels.compiler import Specialization, specialize
from normfuse.request import Backward, Request
from normfuse.runtime import rows


@cache
def _compiled(kernel: Specialization, device: torch.device, pdl: bool) -> Any:
    """One for each device, since a compiled kernel keeps the handle of the first it runs on."""
    target = devices.target_of(device)
    assert target is not None
    return kernel.compile(target, pdl)


def launch(
    kernel: Specialization, device: torch.device, programs: int, pdl: bool, *arguments: Any
) -> None:
    with torch.cuda.device(device):
        _compiled(kernel, device, pdl)[programs, 1, 1](*arguments, None)


def dtype_name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else devices.DTYPE_NAMES[tensor.dtype]


def _tiles(count: int, per_tile: int) -> int:
    return -(-count // per_tile)


def _variant(kernel: str, pairs: list[tuple[Tensor, Request]]) -> catalog.Variant:
    x, first = pairs[0]
    return catalog.choose(
        kernel,
        dtype_name(x),
        dtype_name(first.residual),
        max(x.shape[-1] for x, _ in pairs),
        all(
            rows.is_aligned(x, r.residual, r.weight, r.out, r.residual_out, r.values)
            for x, r in pairs
        ),
        any(r.weight is not None and r.weight.dtype != x.dtype for x, r in pairs),
        any(r.values is not None for _, r in pairs),
    )


def _launch_jobs(variant: catalog.Variant, device: torch.device, *jobs: abi.Job) -> None:
    programs = sum(_tiles(job.rows, variant.tile.rows) for job in jobs)
    launch(specialize(variant), device, programs, bool(jobs[0].flags & abi.PDL), *jobs)


def norms(pairs: list[tuple[Tensor, Request]]) -> None:
    pairs = [(x, request) for x, request in pairs if x.numel()]
    jobs = [
        [
            rows.make_job(r, x.shape[-1], one)
            for one in rows.launches(x.shape, rows.job_tensors(x, r))
        ]
        for x, r in pairs
    ]
    if [len(each) for each in jobs] == [1, 1]:
        _launch_jobs(_variant("dual", pairs), pairs[0][0].device, *jobs[0], *jobs[1])
        return
    for pair, each in zip(pairs, jobs, strict=True):
        for job in each:
            _launch_jobs(_variant("forward", [pair]), pair[0].device, job)


def _backward_rows(b: Backward) -> int:
    """Returns how many rows of `partials` the launches filled."""
    shape, device = b.d_out.shape, b.d_out.device
    gradients = [b.d_out, b.d_residual_out, b.d_x, b.d_residual]
    aligned = rows.is_aligned(b.saved, b.weight, b.partials, *gradients)
    names = dtype_name(b.d_out), dtype_name(b.saved)
    variant = catalog.choose("backward", *names, shape[-1], aligned)
    rstd = None if b.rstd is None else b.rstd.unsqueeze(-1)
    launches = list(
        rows.launches(shape, [b.saved, rows.per_row(b.weight, shape), rstd, *gradients])
    )

    programs = devices.sm_count(device) * variant.tile.programs_per_sm
    if b.partials is not None:
        programs = min(programs, len(b.partials) // len(launches))
    facts = {
        abi.HAS_WEIGHT: b.weight is not None,
        abi.WEIGHT_FP32: dtype_name(b.weight) == "fp32",
        abi.HAS_RSTD: b.rstd is not None,
        abi.HAS_RESIDUAL_OUT: b.d_residual_out is not None,
    }
    outputs = {abi.WANT_X: b.d_x, abi.WANT_RESIDUAL: b.d_residual, abi.WANT_WEIGHT: b.d_weight}
    flags = sum(bit for bit, holds in facts.items() if holds)
    wanted = sum(bit for bit, output in outputs.items() if output is not None)
    offset = 1.0 if b.weight is None else float(b.weight_offset)
    scalars = shape[-1], flags, float(b.eps), 1 / shape[-1], float(b.multiplier), offset

    shares = 0
    for one in launches:
        partials = 0 if b.partials is None else b.partials[shares].data_ptr()
        fields = (
            one.rows,
            one.heads,
            *scalars,
            *one.operands,
            partials,
            float(b.saved_scale),
            wanted,
        )
        grid = min(programs, _tiles(one.rows, variant.tile.rows))
        launch(specialize(variant), device, grid, b.pdl, abi.BackwardJob._make(fields))
        shares += grid
    return shares


def backward(b: Backward) -> None:
    has_work = any(output is not None for output in (b.d_x, b.d_residual, b.d_weight))
    shares = _backward_rows(b) if has_work and b.d_out.numel() else 0
    if b.d_weight is None or b.partials is None or b.d_weight.numel() == 0:
        return
    width = len(b.d_weight)
    variant = catalog.choose("weight_gradient", dtype_name(b.d_weight), None, width, False)
    pointers = b.partials.data_ptr(), b.d_weight.data_ptr()
    job = abi.WeightGradientJob(*pointers, b.d_weight.stride(0), shares, width)
    launch(specialize(variant), b.d_out.device, _tiles(width, variant.tile.columns), b.pdl, job)
