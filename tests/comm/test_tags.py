"""With tags, a skipped or swapped call is an error, even among calls of one shape."""

from functools import partial

import numpy as np
import pytest
import torch

from collective_cases import KINDS, Case
from heaps import communicator
from normfuse import CollectiveError
from ranks import spawn


class Tagged:
    def __init__(self, comm, tag):
        self._comm, self._tag = comm, tag

    def __getattr__(self, name):
        return partial(getattr(self._comm, name), tag=self._tag)


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_compares_tags(make_ranks, push_limit, kind):
    ranks = make_ranks(2, push_limit=push_limit)
    case = Case(kind, 2, 2, 128, ranks.device, counts=[1, 1])
    ranks.run(lambda comm, rank: case(Tagged(comm, [-5, np.int32(-5)][rank]), rank))
    ranks.check()
    case.verify()

    ranks.run(lambda comm, rank: case(Tagged(comm, rank << 62), rank))
    for rank, comm in enumerate(ranks.comms):
        assert case.is_all_nan(rank)
        with pytest.raises(CollectiveError, match=f"rank {1 - rank} made a different call"):
            comm.check()


@pytest.mark.parametrize(
    ("tag", "error", "words"),
    [
        *((tag, TypeError, "must be an integer") for tag in (0.0, None, "1", torch.ones(2))),
        (2**63, ValueError, "must fit in 64 bits"),
    ],
    ids=str,
)
def test_a_bad_tag_is_refused(make_ranks, tag, error, words):
    (comm,) = make_ranks(1).comms
    x = torch.ones(1, 8, dtype=comm.dtype, device=comm.device)
    with pytest.raises(error, match=f"tag .*{words}"):
        comm.all_reduce(x, tag=tag)
    assert comm.all_reduce(x, tag=2**63 - 1).tolist() == x.tolist()


def skipping(rank, n):
    """Rank 1 catches an error, and goes on to the next step."""
    for compiles in (False, True):
        comm, graphs = communicator(device="cpu"), []

        def all_reduce(x, step, comm=comm):
            return comm.all_reduce(x, tag=step)

        if compiles and rank == 0:
            all_reduce = torch.compile(
                all_reduce,
                fullgraph=True,
                dynamic=True,
                backend=lambda graph, _, graphs=graphs: graphs.append(graph) or graph,
            )
        x = torch.ones(1, 8, dtype=comm.dtype)
        for step in (0, 10, 11):
            assert all_reduce(x, step).tolist() == (2 * x).tolist()
        if rank == 1:
            with pytest.raises(TypeError):
                all_reduce(x.double(), 12)
        with pytest.raises(CollectiveError, match=f"rank {1 - rank} made a different call"):
            all_reduce(x, 12 + rank)
        assert len(graphs) <= 2  # a new tag needs no new graph


def test_a_skipped_step_is_an_error_on_the_torch_transport_and_when_compiled():
    spawn(skipping, 2)
