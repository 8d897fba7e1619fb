"""The norms of attention's queries and keys, and their rotary embedding, in one launch."""

import torch
from torch import Tensor

from normfuse._torch import mark_written, needs_operator
from normfuse.ops import general
from normfuse.ops.general import Asked
from normfuse.ops.options import option_flags
from normfuse.runtime.checks import name_as_rope
from normfuse.runtime.eager import new_like, run_flat
from normfuse.runtime.expect import expect_tensor
from normfuse.runtime.hints import hint_tail
from normfuse.runtime.request import Request
from normfuse.spec.flags import OUT_IS_X, PDL


def qk_rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos_sin: Tensor,
    positions: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    axes: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    pdl: bool = True,
    prefetch: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head of q and k, [tokens, heads, D], with its first R columns rotated.

    cos_sin: [any, R], with R / 2 cosines and then R / 2 sines for each position.
    positions: int32 or int64 [tokens]. One outside the table makes the rotated columns NaN.
    interleaved: pair columns 2i and 2i + 1, and not i and i + R / 2.
    axes: integers [R / 2]. `positions` is then [3, tokens], and pair i takes its row axes[i].
    `q_out=q, k_out=k` works in place.
    """
    flags = option_flags(False, round_before_weight, pdl) if round_before_weight or not pdl else PDL
    try:
        if (k is None or cos_sin is None or positions is None or needs_operator(
            q, k, q_weight, q_out, k_out, k_weight, cos_sin, positions, axes
        )):  # fmt: skip
            first = Request(
                weight=q_weight, eps=eps, weight_offset=weight_offset, flags=flags,
                cos_sin=expect_tensor("cos_sin", cos_sin),
                positions=expect_tensor("positions", positions), axes=axes,
                interleaved=bool(interleaved),
            )  # fmt: skip
            second = first._replace(weight=k_weight)
            asked = Asked(q, first, None, q_out), Asked(k, second, None, k_out)
            made = general.run(*asked, prefetch=prefetch)
            return made[0][0], made[1][0]

        results = new_like(q) if q_out is None else q_out, new_like(k) if k_out is None else k_out
        arguments: tuple[object, ...] = (
            q, None, q_weight, None if q_out is q else results[0], None, None, None, None,
            eps, 1.0, weight_offset, 1.0, flags | OUT_IS_X if q_out is q else flags,
            k, None, k_weight, None if k_out is k else results[1], None, None, None, None,
            eps, 1.0, weight_offset, 1.0, flags | OUT_IS_X if k_out is k else flags,
            "cos_sin1", cos_sin, "positions1", positions,
            "cos_sin2", cos_sin, "positions2", positions,
        )  # fmt: skip
        if interleaved:
            arguments += "interleaved1", True, "interleaved2", True
        if axes is not None:
            arguments += "axes1", axes, "axes2", axes
        if prefetch is not None:
            arguments += hint_tail(prefetch, q)
        run_flat(arguments, 2)
    except (TypeError, ValueError) as error:
        if not torch.compiler.is_dynamo_compiling():
            name_as_rope(error)
        raise
    mark_written(results)
    return results
