"""The operators on DTensors. Rows may be sharded along any dimension but the last.

Each rank then has the whole weight, and a partial sum of its gradient. DTensor gathers or reduces
whatever is placed otherwise.
"""

from functools import partial
from typing import Any

import torch

from normfuse.torch_ops.registry import ONCE_IMPORTED
from normfuse.torch_ops.roles import BACKWARD, FUNCTIONAL, ROWS, by_name


def _is_tensor(argument: object) -> bool:
    return hasattr(argument, "placements")


def _asked_for(operator: Any, arguments: tuple[Any, ...]) -> list[bool]:
    """For each result, whether it is more than an empty stand-in."""
    results = operator(*(
        torch.empty(each.shape, dtype=each.tensor_meta.dtype, device="meta")
        if _is_tensor(each) else each
        for each in arguments
    ))  # fmt: skip
    return [y.shape != (0,) for y in (results if isinstance(results, tuple) else [results])]


def _strategies(operator: Any, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """(the results' placements, the arguments'), on one dimension of the mesh."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    named, asked_for = by_name(operator, arguments), _asked_for(operator, arguments)
    tensors = {name: value for name, value in named.items() if _is_tensor(value)}

    def strategy(rows: Any, sums: Any, positions: Any) -> tuple[list[Any], list[Any]]:
        results = [rows if is_asked_for else Replicate() for is_asked_for in asked_for]
        if operator in BACKWARD and asked_for[-1]:
            results[-1] = sums
        placed = dict.fromkeys(ROWS | {"rstd"}, rows) | {"positions": positions}
        return results, [placed.get(n, Replicate()) if n in tensors else None for n in named]

    # A rotation's rows are [tokens, heads], and its positions go by token.
    by_token = Shard(1 if "axes" in tensors else 0)
    dims = range(min(tensor.ndim for name, tensor in tensors.items() if name in ROWS) - 1)
    return [
        strategy(Replicate(), Replicate(), Replicate()),
        *(strategy(Shard(dim), Partial(), Replicate() if dim else by_token) for dim in dims),
    ]


def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    for operator in FUNCTIONAL:
        register_sharding(operator)(partial(_strategies, operator))


ONCE_IMPORTED["torch.distributed.tensor"] = _register
