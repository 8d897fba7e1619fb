"""The operators under torch.vmap. A batch of inputs is just more rows, with the same bits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime import reference
from normfuse.runtime.request import Backward
from normfuse.spec.constants import WANT_WEIGHT
from normfuse.torch_ops import fusions
from normfuse.torch_ops.registry import LIBRARY
from normfuse.torch_ops.roles import BACKWARD, FUNCTIONAL, ROWS, by_name

Results = tuple[Tensor, ...]
_BY_ROW = ROWS | {"rstd", "positions"}


def _call(operator: Any, named: dict[str, Any]) -> Results:
    results = operator(*named.values())
    return results if isinstance(results, tuple) else (results,)


def _each_sample(operator: Any, size: int, named: dict[str, Any], batched: set[str]) -> Results:
    """Samples with weights of their own, as in an ensemble, need a launch each."""
    samples = [named | {name: named[name][i] for name in batched} for i in range(size)]
    return tuple(map(torch.stack, zip(*(_call(operator, each) for each in samples), strict=True)))


def _as_tokens(operator: Any, size: int, named: dict[str, Any]) -> Results:
    """A rotation takes one dimension of tokens."""
    tokens = named["positions"].shape[-1]
    merged = {name: t.flatten(0, 1) for name, t in named.items() if name in ROWS and t is not None}
    merged["positions"] = named["positions"].movedim(0, -2).flatten(-2)
    results = _call(operator, named | merged)
    return tuple(y.unflatten(0, (size, tokens)) if y.ndim > 1 else y for y in results)


def _with_weight_gradients(operator: Any, named: dict[str, Any]) -> Results:
    """The kernel would sum these over the whole batch, so PyTorch sums each sample's."""
    others = _call(operator, named | {"wanted": named["wanted"] & ~WANT_WEIGHT})[:-1]
    fields = {name: value for name, value in named.items() if name in Backward._fields}
    if operator is fusions.gated_norm_backward:
        fields |= {"saved": named["x"], "saved_scale": named["multiplier"]}
    # Autograd may be watching, and would take a saved rstd for a constant.
    return *others, reference.weight_gradients(Backward(**fields | {"rstd": None}))


def _rule(operator: Any, info: Any, dims: tuple[int | None, ...], *arguments: Any) -> Any:
    size, named = info.batch_size, by_name(operator, arguments)
    named.pop("prefetch", None)
    batched = {n: d for n, d in by_name(operator, dims).items() if d is not None and n in named}
    named |= {name: named[name].movedim(dim, 0) for name, dim in batched.items()}
    if batched.keys() - _BY_ROW:
        results = _each_sample(operator, size, named, set(batched))
    else:
        for name in named.keys() & _BY_ROW - batched.keys():
            if named[name] is not None:
                named[name] = named[name].expand(size, *named[name].shape)
        if "positions" in named:
            results = _as_tokens(operator, size, named)
        elif operator in BACKWARD and named["wanted"] & WANT_WEIGHT and named["weight"] is not None:
            results = _with_weight_gradients(operator, named)
        else:
            results = _call(operator, named)
    # A result that was not asked for is empty, and has no batch.
    out_dims = tuple(None if y.shape == (0,) else 0 for y in results)
    return (results, out_dims) if len(results) > 1 else (results[0], 0)


for _operator in FUNCTIONAL:
    torch.library.register_vmap(_operator, partial(_rule, _operator), lib=LIBRARY)
