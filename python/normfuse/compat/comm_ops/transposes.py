"""All-to-alls that turn a split by columns into a split by tokens, and back."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from normfuse.compat.comm_ops.backend import CommBackend, split_sizes
from normfuse.compat.comm_ops.groups import Group
from normfuse.compat.comm_ops.plain import all_to_all_single
from normfuse.runtime.expect import expect_tensor


def _exchange(
    x: Tensor, group: Group, backend: CommBackend | None, received: list[int], sent: list[int]
) -> Tensor:
    output = x.new_empty(sum(received), *x.shape[1:])
    # Here every rank knows all the counts, so all agree on whether the kernels can serve them.
    sizes = (None, None) if received == sent else (received, sent)
    all_to_all_single(output, x, group, backend, *sizes)
    return output


def all_to_all_transpose(
    x: Tensor, group: Group, input_split_sizes: Sequence[int], backend: CommBackend | None = None
) -> Tensor:
    """From this rank's columns of all tokens to all columns of its own tokens.

    Rank r owns input_split_sizes[r] consecutive tokens.
    """
    if expect_tensor("x", x).dim() != 2:
        raise ValueError(f"x has shape {list(x.shape)}, but must have two dimensions")
    ranks, width = len(group), x.shape[1]
    counts = split_sizes("input_split_sizes", input_split_sizes, ranks, len(x))
    own = counts[group.index(dist.get_rank())]
    by_rank = _exchange(x.contiguous(), group, backend, [own] * ranks, counts)
    return by_rank.view(ranks, own, width).movedim(0, 1).flatten(1)


def all_to_all_head_scatter(
    x: Tensor, group: Group, output_split_sizes: Sequence[int], backend: CommBackend | None = None
) -> Tensor:
    """From all heads of this rank's tokens, [tokens, heads, dim], to its own heads of all tokens.

    Rank r owns output_split_sizes[r] consecutive tokens.
    """
    ranks = len(group)
    if expect_tensor("x", x).dim() != 3 or x.shape[1] % ranks:
        raise ValueError(
            f"x has shape {list(x.shape)}, but must be [tokens, heads, dim], with a multiple of "
            f"{ranks} heads"
        )
    counts = split_sizes("output_split_sizes", output_split_sizes, ranks, None)
    own = counts[group.index(dist.get_rank())]
    if len(x) != own:
        raise ValueError(f"x has {len(x)} tokens, but output_split_sizes {counts} needs {own}")
    by_rank = x.unflatten(1, (ranks, x.shape[1] // ranks)).movedim(1, 0).flatten(0, 1)
    return _exchange(by_rank.contiguous(), group, backend, counts, [own] * ranks)
