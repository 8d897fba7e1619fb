"""What the tests over real processes share."""

import torch

from oracle import rank_sum


def rank_device():
    """Every rank shares the first GPU, if there is one."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def everyones(group, *shape, dtype=torch.bfloat16):
    """Each member's input, which depends on its global rank. Every member can make them all."""
    generators = [torch.Generator().manual_seed(1000 * rank + sum(shape)) for rank in group]
    scale = 1 if dtype.is_floating_point else 50
    return [
        (torch.randn(shape, generator=g) * scale).to(dtype).to(rank_device()) for g in generators
    ]


def own_and_sum(group, *shape, dtype=torch.bfloat16):
    terms = everyones(group, *shape, dtype=dtype)
    return terms[group.index(torch.distributed.get_rank())], rank_sum(terms)


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual, expected)


def balanced(rows, ranks):
    return [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]
