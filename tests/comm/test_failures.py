"""An absent, late or disagreeing rank gives an error in bounded time, and never a wrong sum."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from collective_cases import KINDS, Case
from normfuse import CollectiveError
from ranks import failures, set_calls_made

pytestmark = pytest.mark.alone


def failure_of(comm):
    with pytest.raises(CollectiveError) as caught:
        comm.check()
    return caught.value


def forget_failure(comm):
    """Let the host launch more calls, as if they had been queued before the failure."""
    comm._endpoint._connection.transport.failures.__self__._words.zero_()


def test_a_timeout_names_the_absent_ranks_and_a_new_communicator_works(make_ranks, push_limit):
    patient = make_ranks(4, push_limit=push_limit)
    timeout = 0.3 if patient.on_gpu else 1.5
    case = Case("norm", 4, 2, 128, patient.device)
    patient.run(case)  # compiles what the timed call needs

    ranks, start = make_ranks(4, push_limit=push_limit, timeout=timeout), time.monotonic()
    ranks.run(case, ranks=[0, 2])
    assert timeout <= time.monotonic() - start < timeout + (0.25 if ranks.on_gpu else 10)
    for rank in (0, 2):
        assert case.is_all_nan(rank)
        error = failure_of(ranks.comms[rank])
        assert isinstance(error, RuntimeError) and error.ranks == (1, 3)
        assert "rank 1 did not arrive in time; rank 3 did not arrive in time" in str(error)
        for _ in range(2):
            with pytest.raises(CollectiveError, match="rank 1 did not arrive"):
                case(ranks.comms[rank], rank)

    ranks.close()
    make_ranks(4, push_limit=push_limit).run(case)
    case.verify()


@pytest.mark.parametrize("kind", KINDS)
def test_a_timeout_fills_every_output_with_nan(make_ranks, push_limit, kind):
    ranks = make_ranks(2, push_limit=push_limit, timeout=0.02)
    case = Case(kind, 2, 3, 256, ranks.device, counts=[2, 1])
    ranks.run(case, ranks=[0])
    assert case.is_all_nan(0)
    assert failure_of(ranks.comms[0]).ranks == (1,)


def test_calls_queued_behind_a_failure_give_nan_and_do_not_wait(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit, timeout=0.05)
    first, queued = (Case("norm", 2, 1, 128, ranks.device, seed) for seed in range(2))
    ranks.run(first, ranks=[0])
    forget_failure(ranks.comms[0])
    ranks.run(queued, ranks=[0])
    assert queued.is_all_nan(0)
    ranks.comms[0].check()  # a second wait would have blamed rank 1 again


@pytest.mark.parametrize("transport", ["native"])
def test_a_broken_workspace_records_which_call_failed(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit, timeout=0.05)
    set_calls_made(ranks.comms[1], 4321)
    ranks.run(Case("all_reduce", 2, 1, 128, ranks.device), ranks=[1])
    assert failures(ranks.comms) == {1: (4321, (0,))}


@pytest.mark.parametrize("kind", ["reduce_scatter", "sharded norm"])
def test_a_late_rank_gets_the_right_sum_or_an_error(make_ranks, push_limit, kind):
    """Rank 0 gives up, and its queued calls go round every slot before rank 1 comes."""
    ranks = make_ranks(2, push_limit=push_limit, timeout=0.05)
    counts = [0, 1] if kind == "reduce_scatter" else [1, 0]
    cases = [Case(kind, 2, 1, 128, ranks.device, seed, counts) for seed in range(5)]
    for case in cases:
        ranks.run(case, ranks=[0])
        forget_failure(ranks.comms[0])

    ranks.run(cases[0], ranks=[1])
    if kind == "reduce_scatter":  # rank 0 had done its part before it began to wait
        ranks.comms[1].check()
        cases[0].verify(1)
        ranks.run(cases[1], ranks=[1])
    assert cases[kind == "reduce_scatter"].is_all_nan(1)
    assert failure_of(ranks.comms[1]).ranks == (0,)


USUAL = {"kind": "reduce_scatter", "rows": 3, "width": 128, "counts": [1, 1, 1]}
DISAGREEMENTS = {
    "op": ({}, {"kind": "all_to_all"}),
    "rows": ({"kind": "all_reduce"}, {"rows": 4}),
    "no rows": ({"kind": "all_reduce"}, {"rows": 0}),
    "rows and so the algorithm": ({"kind": "all_reduce"}, {"rows": 9}),
    "width": ({}, {"width": 256}),
    "width within a vector": ({"width": 127}, {"width": 126}),
    "counts": ({}, {"counts": [2, 0, 1]}),
    "fusion": ({"kind": "norm"}, {"kind": "all_reduce"}),
    "sharding": ({"kind": "norm"}, {"kind": "sharded norm"}),
}


@pytest.mark.parametrize("push_limit", [2048, 0], ids=["few rows", "many rows"])
@pytest.mark.parametrize("difference", DISAGREEMENTS)
def test_ranks_that_disagree_all_get_an_error(make_ranks, push_limit, difference):
    shared, odd = DISAGREEMENTS[difference]
    ranks = make_ranks(3, push_limit=push_limit)
    usual, other = (Case(n=3, device=ranks.device, **USUAL | shared | d) for d in ({}, odd))
    if ranks.on_gpu:  # the two may need different kernels, and neither can load during a wait
        ranks.run_in_turn([usual, other])

    cases = [usual, other, usual]
    ranks.run(lambda comm, rank: cases[rank](comm, rank))
    for rank, comm in enumerate(ranks.comms):
        assert cases[rank].is_all_nan(rank)
        error = failure_of(comm)
        assert "made a different call" in str(error)
        # The first difference that a rank sees ends its wait for the rest.
        assert set(error.ranks) <= ({0, 2} if rank == 1 else {1})


def test_a_rank_that_skips_a_call_is_found_out(make_ranks, push_limit):
    ranks = make_ranks(2, push_limit=push_limit)
    cases = [Case("all_reduce", 2, rows, 128, ranks.device) for rows in (1, 2, 3)]
    ranks.run(cases[0])
    ranks.run(lambda comm, rank: cases[1 + rank](comm, rank))
    assert cases[1].is_all_nan(0) and cases[2].is_all_nan(1)
    assert [failure_of(comm).ranks for comm in ranks.comms] == [(1,), (0,)]


def test_two_calls_at_once_are_an_error(make_ranks, push_limit):
    """The host cannot order graphs on two streams, so the kernels must notice."""
    ranks = make_ranks(2, push_limit=push_limit)
    cases = [Case("all_reduce", 2, 1, 128, ranks.device, seed) for seed in range(2)]
    comm = ranks.comms[0]
    if ranks.on_gpu:
        replays = [ranks.capture(case, ranks=[0]) for case in cases]
        for replay, stream in zip(replays, ranks.streams, strict=True):
            with torch.cuda.stream(stream):
                replay(comm, 0)
    else:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda case: case(comm, 0), cases))
    assert "rank 0 ran two calls at once; make a new" in str(failure_of(comm))
    assert all(case.is_all_nan(0) for case in cases)


def test_a_check_that_does_not_wait_reports_what_has_failed_so_far(make_ranks, monkeypatch):
    ranks = make_ranks(2, timeout=0.3)
    ranks.comms[0].check(wait=False)
    ranks.run(Case("norm", 2, 2, 128, ranks.device), ranks=[0])
    with monkeypatch.context() as patch:
        patch.setattr("normfuse.comm.waiting.synchronize", lambda *_: pytest.fail("it waited"))
        with pytest.raises(CollectiveError, match="rank 1 did not arrive in time"):
            ranks.comms[0].check(wait=False)
