"""The suites of the quantised formats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

import normfuse
from normfuse import Fp8, Int8, Mx, Nvfp4, Quantized
from normfuse.cli.bench import local, verify
from normfuse.cli.bench.peers import EPS
from normfuse.cli.bench.timing import OURS, Case, Context
from normfuse.ops.quant import Quant

FORMATS: dict[str, Quant] = {
    "FP8, 128": Fp8(),
    "FP8, 64": Fp8(group_size=64),
    "FP8, 32": Fp8(group_size=32),
    "FP8, packed": Fp8(packed=True),
    "FP8, row": Fp8("row"),
    "FP8, static": Fp8(0.02),
    "MXFP8": Mx("fp8"),
    "MXFP4": Mx("fp4"),
    "NVFP4": Nvfp4(300.0),
    "INT8, row": Int8(),
    "INT8, static": Int8(0.1),
}


def formats(context: Context) -> Iterator[Case]:
    """Each format beside a copy of the bytes that it moves, with a residual and without."""

    def case(rows: int, width: int, name: str, adds: bool) -> Case:
        weight, quant = context.random(width), FORMATS[name]

        def buffers() -> tuple[Any, ...]:
            x, residual = context.random(2, rows, width)
            return x, residual, normfuse.rms_norm(x, quant=quant)

        def ours(x: Tensor, residual: Tensor, out: Quantized) -> None:
            if adds:
                normfuse.add_rms_norm(
                    x, residual, weight, EPS, quant=quant, out=out, residual_out=residual
                )
            else:
                normfuse.rms_norm(x, weight, EPS, quant=quant, out=out)

        written = sum(part.nbytes for part in buffers()[2] if part is not None)
        moved = (6 if adds else 2) + written / (rows * width)
        form = "add + norm" if adds else "norm"
        made = local.make_case(context, (rows, width), moved, buffers, [(OURS, ours)])
        return made._replace(label=f"{form}, {name}, {made.label}", group=f"{form}, {made.group}")

    shapes = list(context.shapes({4096: (1, 8000)}))
    return (case(*shape, n, adds) for adds in (False, True) for shape in shapes for n in FORMATS)


def mxfp8(context: Context) -> Iterator[Case]:
    """Both allocate y, the values and swizzled scales, since SGLang's function does."""
    quant = Mx("fp8", keep_unquantized=True)

    def ours(x: Tensor, weight: Tensor) -> tuple[Any, ...]:
        values, scales, y = normfuse.rms_norm(x, weight, EPS, quant=quant)
        return y, values, scales

    def case(rows: int, width: int) -> Case:
        inputs = context.random(rows, width), context.random(width)
        contenders = [(OURS, ours), *context.peers.mxfp8()] * 3
        make = partial(local.make_case, checks_all=True)
        return make(context, (rows, width), 5 + 1 / 32, lambda: inputs, contenders, verify.mxfp8)

    return (case(*shape) for shape in context.shapes({4096: (1, 2, 4, 8, 16, 32, 64)}))


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {"formats": formats, "mxfp8": mxfp8}
