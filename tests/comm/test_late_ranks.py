"""Ranks that share a GPU leave room on it for one that comes late."""

import random

import pytest
import torch

import normfuse
from collective_cases import Case, mixed_cases
from normfuse.runtime import devices
from ranks import EVEN_SPLIT, captured, failures

BF16 = torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize(("n", "max_sms"), [(4, EVEN_SPLIT), (8, EVEN_SPLIT), (8, None)])
@pytest.mark.alone
def test_calls_that_start_early_leave_room_for_a_late_rank(make_ranks, n, max_sms):
    """The second call takes clusters and the third does not. On an H100, if both start early on
    seven ranks, the eighth cannot start the second. That is rare unless the three calls repeat,
    and graphs do not show it."""
    ranks = make_ranks(n, 16, 7168, timeout=1.0, push_limit=65536, max_sms=max_sms)
    shapes = ("reduce_scatter", 3, 4096), ("all_reduce", 4, 4096), ("experts", 7, 1024)
    cases = [Case(kind, n, rows, width, ranks.device) for kind, rows, width in shapes] * 8
    cases += mixed_cases(22, n, ranks.device, 8, widths=(128, 1024, 4096, 7168))

    rng = random.Random(0)
    for _ in range(20):
        # The first delay lets the host queue every call, so that each can start early.
        delays = {(0, rank): 0.03 for rank in range(n)}
        for index in range(1, len(cases), 3):
            delays[index, rng.randrange(n)] = rng.uniform(0, 3e-5)
        ranks.run_in_turn(cases, lambda *call, delays=delays: delays.get(call))
        assert failures(ranks.comms) == {}
    for case in cases:
        case.verify()


@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize(
    ("n", "rows", "persistent", "starts_early"),
    [
        (2, 3, True, True),
        (2, 4, True, False),
        (4, 1, True, True),
        (4, 2, True, False),
        (4, 2, False, True),
    ],
)
def test_a_call_starts_early_only_if_two_such_leave_most_sms_idle(
    simulator, make_ranks, n, rows, persistent, starts_early
):
    """A row takes one CTA here, and the peers may hold 6 of the simulator's 16 SMs."""
    ranks = make_ranks(n, persistent=persistent, max_sms=EVEN_SPLIT if persistent else None)
    simulator.executes = False
    ranks.comms[0].all_reduce(torch.ones(rows, 128, dtype=BF16))
    launch = simulator.launches[-1]
    assert (launch.grid, launch.pdl) == ((rows, 1, 1), starts_early)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize(("n", "width"), [(4, 7168), (8, 2112)])
@pytest.mark.alone
def test_no_rank_is_starved_by_kernels_that_overlap_its_peers(make_ranks, n, width):
    """Collectives that together fill the GPU, in turn with norms that ask for PDL. With no weight
    those take no cluster, which needs the room that the next test's ranks leave."""
    ranks = make_ranks(n, max_tokens=64, hidden=width, timeout=2.0, persistent=False)
    x = torch.ones(64, width, dtype=BF16, device=ranks.device)
    own = torch.zeros(n, 64 // n, width, dtype=BF16, device=ranks.device)

    def layers(comm, rank):
        for _ in range(200):
            comm.reduce_scatter(x, out=own[rank])
            normfuse.rms_norm(own[rank], out=own[rank])

    graphs = ranks.run(lambda comm, rank: captured(lambda: layers(comm, rank)))
    for _ in range(30):
        ranks.run(lambda comm, rank: graphs[rank].replay())
    assert failures(ranks.comms) == {}
    assert own.unique().tolist() == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize(
    ("n", "rows", "width"), [(2, 48, 4096), (4, 64, 7168), (4, 64, 32768), (8, 64, 4096)]
)
@pytest.mark.alone
def test_waiting_ranks_leave_room_for_a_late_ranks_clusters(make_ranks, n, rows, width):
    """Each rank in turn starts its norm, which takes clusters, once all the others wait for it."""
    ranks = make_ranks(n, rows, width, timeout=2.0, max_sms=None)
    x = torch.ones(rows, width, dtype=BF16, device=ranks.device)
    sums = torch.zeros(n, rows, width, dtype=BF16, device=ranks.device)
    own = sums[:, : rows // n]

    def layers(comm, rank):
        for layer in range(200):
            if layer % 3:
                comm.reduce_scatter(x, out=own[rank])
            else:
                comm.all_reduce(x, out=sums[rank])
            if layer % 5 == 0 and layer % n == rank:
                ranks.delay(1e-4)
            normfuse.rms_norm(own[rank], x[0], out=own[rank])

    step = ranks.capture(layers)
    for _ in range(30):
        ranks.run(step)
    assert failures(ranks.comms) == {}
    assert own.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("n", "settings", "share"),
    [
        (1, {}, 132),
        (2, {}, 49),
        (4, {}, 16),
        (4, {"max_sms": 5}, 5),
        (4, {"max_sms": 99}, 33),
        (4, {"persistent": False}, 33),
    ],
)
@pytest.mark.parametrize("transport", ["native"])
def test_a_local_ranks_share_of_the_sms(make_ranks, monkeypatch, n, settings, share):
    monkeypatch.setattr(devices, "sm_count", lambda device: 132)
    ranks = make_ranks(n, **{"max_sms": None} | settings)
    assert {comm._endpoint.settings.max_sms for comm in ranks.comms} == {share}
