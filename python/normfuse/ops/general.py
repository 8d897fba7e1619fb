"""The way for any local call: give each request its outputs, and run it eagerly or as an operator.

Most eager calls take the shorter one in direct.py.
"""

from typing import Any, NamedTuple

from torch import Tensor

from normfuse._torch import needs_operator
from normfuse.ops.outputs import Output, residual_out_for, with_out
from normfuse.ops.quant import Fp8, Quant, Quantized
from normfuse.runtime.checks import source_shape
from normfuse.runtime.expect import expect_rows, expect_tensor
from normfuse.runtime.formats import scale_spans_groups
from normfuse.runtime.hints import for_operator
from normfuse.runtime.request import Request, suffixes, tensors_of
from normfuse.spec.operands import FORWARD
from normfuse.torch_ops import autograd, fusions, library

Results = tuple[Any, Any]
_HAVE_NO_GRADIENT = tuple(
    (r.name, r.default) for r in FORWARD.named if r.stage not in fusions.STAGES
)


class Asked(NamedTuple):
    """One norm, as a caller asked for it. Its request has no outputs yet, but perhaps `rstd`."""

    x: Tensor
    request: Request
    quant: Quant | None
    out: Output | Quantized
    residual_out: Output = False


def _why_no_gradient(asked: tuple[Asked, ...]) -> str | None:
    """The name, for an error, of what keeps these from the operators that have gradients."""
    for one in asked:
        if one.quant is not None:
            return "FP8 outputs" if isinstance(one.quant, Fp8) else "quantised outputs"
        gives_y = one.out is not None and not _leaves_y_out(one)
        gives_sum = one.residual_out is not None and one.residual_out is not False
        if gives_y or gives_sum or one.request.rstd is not None:
            return "functions with out=... arguments"
        for name, default in _HAVE_NO_GRADIENT:
            value = getattr(one.request, name)
            if value is not None and (default is None or value != default):
                return "sums of experts" if name == "expert_index" else f"norms with a {name}"
    return None


def _leaves_y_out(one: Asked) -> bool:
    """Only another output can stand in its place. Without one, False is a bad `out`."""
    has_sum = one.request.residual is not None and one.residual_out is not False
    return one.out is False and one.quant is None and (has_sum or one.request.rstd is not None)


def _differentiable(
    asked: tuple[Asked, ...], memory_efficient: bool, prefetch: Tensor | None
) -> list[Results] | None:
    """These operators write every output, so a call that leaves one out avoids them if it can."""
    tensors = [tensor for one in asked for tensor in (one.x, *tensors_of(one.request))]
    if not needs_operator(*tensors):
        return None
    norms = library.typed([(one.x, one.request) for one in asked])
    one = asked[0]  # a dual norm leaves nothing out
    wants_all = one.out is None and (one.residual_out is None or one.request.residual is None)
    if not wants_all and not library.needs_gradient(*tensors):
        return None
    prefetch = for_operator(prefetch, one.x)
    made = fusions.differentiable(norms, one.out is None, prefetch)
    made = made or autograd.differentiable(norms, memory_efficient, prefetch)
    return made if wants_all else [(made[0][0], None) if one.out is None else (None, made[0][1])]


def run(
    *asked: Asked, memory_efficient: bool = False, prefetch: Tensor | None = None
) -> list[Results]:
    """One norm, or the two of a dual norm. Returns each one's (y, residual_out)."""
    obstacle = _why_no_gradient(asked)
    if obstacle is None and (made := _differentiable(asked, memory_efficient, prefetch)):
        return made

    norms, results = [], []
    for index, suffix in enumerate(suffixes(len(asked))):
        x, request, quant, out, residual_out = one = asked[index]
        # Just enough to allocate by: jit.trace warns of a test of the width.
        (expect_tensor if quant is None else expect_rows)("x" + suffix, x)
        residual = request.residual
        total = None if residual is None else residual_out_for(residual, residual_out)
        if out is False and _leaves_y_out(one):
            request, y = request._replace(residual_out=total), None
        else:
            request, y = with_out(request, x, source_shape(x, request), quant, out, total)
        if quant is not None and request.out is None and scale_spans_groups(request, x.shape[-1]):
            request = request._replace(out=x.new_empty(x.shape))
        norms.append((x, request))
        results.append((y, total))
    library.run_into(obstacle or "these norms", *norms, prefetch=prefetch)
    return results
