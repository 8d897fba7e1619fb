"""The suite of add + norm's other forms at decode sizes, each beside the plain call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import normfuse
from normfuse import Fp8
from normfuse.cli.bench.timing import OURS, Case, Context, time_steps


def _case(context: Context, rows: int, width: int) -> Case:
    (x, residual), weight = context.random(2, rows, width), context.random(width)
    wide, rstd = residual.float(), torch.empty(rows, device=context.device)
    forms: dict[str, dict[str, Any]] = {
        OURS: {},
        "rstd": {"rstd_out": rstd},
        "fp32 residual": {"residual": wide, "residual_out": wide},
        "no weight": {"weight": None},
    }
    for name, quant in ("static FP8", Fp8(rstd.new_ones(1))), ("row FP8", Fp8("row")):
        forms[name] = {"quant": quant, "out": normfuse.rms_norm(x, quant=quant)}
    plain = partial(
        normfuse.add_rms_norm, x, residual=residual, weight=weight, out=x, residual_out=residual
    )
    contenders: list[tuple[str, Callable[[], float]]] = [
        (name, partial(time_steps, context, [partial(plain, **options)], True))
        for name, options in forms.items()
    ]
    return Case(f"{rows} x {width}", "few rows", contenders)


def variants(context: Context) -> Iterator[Case]:
    shapes = context.shapes(dict.fromkeys((2048, 4096, 7168), (1, 16, 64)))
    return (_case(context, *shape) for shape in shapes)


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {"variants": variants}
