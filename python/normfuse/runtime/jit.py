"""Launch the recipes' variants through Triton, compiling each on first use.

It compiles exactly what the build does, so the two give the same bits.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from normfuse.kernels.compiler import Specialization, specialize
from normfuse.runtime import devices, rows
from normfuse.runtime.formats import scale_spans_groups
from normfuse.runtime.log import log_choice, logs_choices
from normfuse.runtime.request import (
    Backward,
    Norm,
    needs_any_format,
    optional_stages,
    quantizer_alone,
    shape_of,
    without_quantizer,
)
from normfuse.spec import constants, flags, variants
from normfuse.spec.jobs import Job, WeightGradientJob
from normfuse.spec.operands import BACKWARD


@cache
def _compiled(kernel: Specialization, device: torch.device, pdl: bool) -> Any:
    """One for each device, since a compiled kernel keeps the handle of the first it runs on."""
    target = devices.target_of(device)
    assert target is not None
    return kernel.compile(target, pdl)


def start(
    kernel: Specialization, device: torch.device, programs: int, pdl: bool, *arguments: Any
) -> None:
    with torch.cuda.device(device):
        _compiled(kernel, device, pdl)[programs, 1, 1](*arguments, None)


def launch(
    kernel: Specialization,
    device: torch.device,
    programs: int,
    pdl: bool,
    shape: tuple[int, int],
    *arguments: Any,
) -> None:
    """`shape`, the rows and their width, is for the log."""
    if logs_choices():
        target, variant = devices.target_of(device), kernel.variant
        grid = f"grid={programs}x1x1 threads={variant.tile.threads} cluster=1"
        log_choice(*shape, variant.name, f"{grid} pdl={int(bool(pdl and target and target.pdl))}")
    start(kernel, device, programs, pdl, *arguments)


def dtype_name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else devices.DTYPE_NAMES[tensor.dtype]


def _tiles(count: int, per_tile: int) -> int:
    return -(-count // per_tile)


def _variant(kernel: str, pairs: list[Norm]) -> variants.Variant:
    x, first = pairs[0]
    weights = [weight for _, r in pairs for weight in (r.weight, r.post_weight)]
    return variants.choose(
        kernel,
        dtype_name(x),
        dtype_name(first.residual),
        max(r.group_size or x.shape[-1] for x, r in pairs),
        all(rows.is_aligned(x) and rows.request_is_aligned(r) for x, r in pairs),
        any(weight is not None and weight.dtype != x.dtype for weight in weights),
        optional_stages(*(r for _, r in pairs)),
        needs_any_format(*(r for _, r in pairs)),
    )


def _launch_jobs(variant: variants.Variant, device: torch.device, *jobs: Job) -> None:
    programs = sum(_tiles(job.rows, variant.tile.rows) for job in jobs)
    shape = sum(job.rows for job in jobs), max(job.width for job in jobs)
    launch(specialize(variant), device, programs, bool(jobs[0].flags & flags.PDL), shape, *jobs)


def norms(pairs: list[Norm]) -> None:
    x, r = pairs[0]
    if scale_spans_groups(r, x.shape[-1]):
        norms([(x, without_quantizer(r))])
        norms([(r.out, quantizer_alone(r))])
        return
    pairs = [(x, r) for x, r in pairs if all(shape_of(x, r))]
    jobs = [[rows.make_job(x, r, one) for one in rows.forward_launches(x, r)] for x, r in pairs]
    if [len(each) for each in jobs] == [1, 1]:
        _launch_jobs(_variant("dual", pairs), pairs[0][0].device, *jobs[0], *jobs[1])
        return
    for pair, each in zip(pairs, jobs, strict=True):
        for job in each:
            _launch_jobs(_variant("forward", [pair]), pair[0].device, job)


def _backward_rows(b: Backward) -> int:
    """Returns how many shares of d_weight the launches wrote. A row of `partials` holds one for
    each group, if the weight has one group's width."""
    shape, device = b.d_out.shape, b.d_out.device
    followers = rows.followers(BACKWARD, b.d_out, b)
    vectorized = [followers.get(row.field) for row in BACKWARD.tensors if row.is_vectorized]
    group = b.group_size or shape[-1]
    groups = shape[-1] // group
    aligned = rows.is_aligned(b.d_out, b.partials, *vectorized) and not group % constants.VECTOR
    stages = frozenset(["gate"] if b.gate is not None or b.group_size else [])
    names = dtype_name(b.d_out), dtype_name(b.saved)
    variant = variants.choose("backward", *names, group, aligned, stages=stages)
    launches = list(rows.launches(shape, followers))

    programs = max(1, devices.sm_count(device) * variant.tile.programs_per_sm // groups)
    if b.partials is not None:
        programs = min(programs, len(b.partials) // len(launches))
    shares = 0
    for one in launches:
        partials = 0 if b.partials is None else b.partials[shares].data_ptr()
        job = rows.make_backward_job(b, one, partials)
        grid = min(programs, _tiles(one.rows, variant.tile.rows))
        launch(
            specialize(variant), device, grid * groups, bool(b.pdl), (one.rows * groups, group), job
        )
        shares += grid
    return shares if b.d_weight is not None and len(b.d_weight) == shape[-1] else shares * groups


def backward(b: Backward) -> None:
    has_work = any(output is not None for output in (b.d_x, b.d_residual, b.d_gate, b.d_weight))
    shares = _backward_rows(b) if has_work and b.d_out.numel() else 0
    if b.d_weight is None or b.partials is None or b.d_weight.numel() == 0:
        return
    width = len(b.d_weight)
    variant = variants.choose("weight_gradient", dtype_name(b.d_weight), None, width, False)
    pointers = b.partials.data_ptr(), b.d_weight.data_ptr()
    job = WeightGradientJob(*pointers, b.d_weight.stride(0) if width > 1 else 0, shares, width)
    programs = _tiles(width, variant.tile.columns)
    launch(specialize(variant), b.d_out.device, programs, bool(b.pdl), (shares, width), job)
