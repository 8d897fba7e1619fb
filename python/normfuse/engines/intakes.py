"""How a norm hands its result to a projection that takes it quantised."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import normfuse

Quant = normfuse.Fp8 | normfuse.Mx | normfuse.Nvfp4


class Intake(NamedTuple):
    """A format in which a projection takes its input, and so skips its own quantiser."""

    name: str
    quant: Quant
    as_input: Callable[[normfuse.Quantized, Tensor], Any]  # given the norm's input too


def as_tiles(swizzled: Tensor, count: int) -> Tensor:
    """The engines give swizzled scales two dimensions, for `count` of them in a row."""
    return swizzled.view(-1, (count + 3) // 4 * 4)
