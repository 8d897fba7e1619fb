"""The push channel's routes and its wire format, on each family of kernels."""

import pytest
import torch

from collective_cases import Case
from oracle import DTYPES, assert_same_bits, rank_sum
from ranks import ALGORITHMS, EVEN_SPLIT, workspace

pytestmark = pytest.mark.quick

ROWS, WIDTH = 4, 520  # three segments, the last with one vector
# The settings that lead to each family. Odd strides rule out all but the Routers.
FAMILIES = {"direct": (EVEN_SPLIT, 1), "streaming": (1, 1), "push": (1, 2)}
TWO_SHOTS = ROWS * WIDTH * 2  # as a push_limit for 4 ranks or more
CONTROL_WORDS = 0x80300 // 8  # the inbox slots come after the signals
# The upper word of the 64 bits that would read as an empty place, and of what is sent for them.
MARKS = {torch.float16: (0xFC01_0000, 0xFE01_0000)}
USUAL_MARKS = 0xFF81_0000, 0xFFC1_0000


@pytest.fixture
def transport():
    return "native"


@pytest.fixture
def make_ranks(make_ranks):
    """With the staging slots zeroed too, so that all past the signals must stay so."""

    def make(*arguments, **settings):
        ranks = make_ranks(*arguments, **settings)
        for comm in ranks.comms:
            workspace(comm)[CONTROL_WORDS:].zero_()
        return ranks

    return make


def spaced(x, step):
    return torch.empty(*x.shape, step, dtype=x.dtype, device=x.device)[..., 0].copy_(x)


def assert_inboxes_are_empty(ranks):
    """Or a later call would take what is left for a peer's data. No test here stages any rows."""
    for comm in ranks.comms:
        assert not workspace(comm)[CONTROL_WORDS:].any()


def with_marks(n, dtype, device):
    """Every rank's rows, with a mark or its stand-in in about half of the 64-bit packets."""
    x = torch.randn(n, ROWS, WIDTH).to(dtype)
    packets = x.view(torch.int64)
    for choice, word in enumerate(MARKS.get(dtype, USUAL_MARKS)):
        packets[torch.randint(2 * n + 2, packets.shape) == choice] = (word << 32) - 2**64
    packets[:, 0, :4] = 0
    return x.to(device)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_copy_keeps_the_bits_that_mark_an_empty_place(make_ranks, family, dtype):
    max_sms, step = FAMILIES[family]
    ranks = make_ranks(2, 2 * ROWS, WIDTH, dtype=dtype, max_sms=max_sms)
    x = with_marks(2, dtype, ranks.device)
    given, outs = spaced(x, step), x.new_zeros(2, 3, ROWS, WIDTH)
    steps = [
        lambda comm, r: comm.all_gather(given[r], out=outs[r, :2].flatten(0, 1)),
        lambda comm, r: comm.all_to_all(given[r], out=outs[r, 2]),
    ]
    ranks.run_in_turn(steps)
    ranks.check()
    for rank in range(2):
        assert_same_bits(outs[rank, :2], x)
        assert_same_bits(outs[rank, 2], x.unflatten(1, (2, -1))[:, rank].flatten(0, 1))
    assert_inboxes_are_empty(ranks)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shots", [1, 2])
def test_a_sum_of_those_bits_is_the_same_as_a_pulled_one(make_ranks, family, dtype, shots):
    max_sms, step = FAMILIES[family]
    limit = TWO_SHOTS * dtype.itemsize // 2 if shots == 2 else ALGORITHMS["few rows"]
    found = []
    for push_limit in (ALGORITHMS["many rows"], limit):
        ranks = make_ranks(4, ROWS, WIDTH, dtype=dtype, max_sms=max_sms, push_limit=push_limit)
        torch.manual_seed(0)
        x = with_marks(4, dtype, ranks.device)
        given, outs = spaced(x, step), torch.zeros_like(x)
        ranks.run(lambda comm, r, given=given, outs=outs: comm.all_reduce(given[r], out=outs[r]))
        ranks.check()
        found.append(outs)
    assert_same_bits(*found)
    assert_inboxes_are_empty(ranks)
    assert 0.1 < outs.isnan().float().mean() < 0.5
    torch.testing.assert_close(outs[0], rank_sum(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("max_sms", [EVEN_SPLIT, 1], ids=["direct", "streaming"])
@pytest.mark.parametrize("n", [4, 5])
def test_every_sum_is_right_in_two_shots(make_ranks, n, max_sms):
    rows, width = 3, 512
    ranks = make_ranks(n, rows, width, push_limit=rows * width * 2, max_sms=max_sms)
    kinds = "norm", "fp8 norm", "sandwich", "experts", "scattered norm", "sharded norm"
    cases = [Case(kind, n, rows, width, ranks.device, seed) for seed, kind in enumerate(kinds)]
    ranks.run_in_turn(cases)
    ranks.check()
    for case in cases:
        case.verify()
    assert_inboxes_are_empty(ranks)


@pytest.mark.parametrize(("n", "limit"), [(2, 1 << 30), (4, TWO_SHOTS)], ids=["one shot", "two"])
@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter"])
def test_ranks_may_take_different_kernels(make_ranks, op, n, limit):
    """The odd ranks' strides give them a Router, and the others stream."""
    ranks = make_ranks(n, ROWS, WIDTH, push_limit=limit, max_sms=1)
    x = torch.randn(n, ROWS, WIDTH, device=ranks.device).bfloat16()
    given = [spaced(x[rank], 1 + rank % 2) for rank in range(n)]
    total = rank_sum(x)
    wanted = total.chunk(n) if op == "reduce_scatter" else [total] * n
    outs = [torch.zeros_like(rows) for rows in wanted]
    ranks.run(lambda comm, r: getattr(comm, op)(given[r], out=outs[r]))
    ranks.check()
    for out, rows in zip(outs, wanted, strict=True):
        assert_same_bits(out, rows)
    assert_inboxes_are_empty(ranks)


@pytest.mark.parametrize(("limit", "shots"), [(TWO_SHOTS, 2), (2 * TWO_SHOTS, 1)])
@pytest.mark.parametrize("max_sms", [EVEN_SPLIT, 1], ids=["direct", "streaming"])
def test_a_lost_rank_alone_is_blamed_and_few_bytes_were_sent(make_ranks, max_sms, limit, shots):
    """With two shots, each rank also waits for the others' sums, which the lost one holds up."""
    ranks = make_ranks(4, ROWS, WIDTH, push_limit=limit, max_sms=max_sms, timeout=0.3)
    case = Case("norm", 4, ROWS, WIDTH, ranks.device)
    ranks.run(case, ranks=[0, 1, 3])
    for rank in (0, 1, 3):
        assert case.is_all_nan(rank)
        with pytest.raises(RuntimeError, match=r"failed: rank 2 did not arrive in time; make"):
            ranks.comms[rank].check()
    # A rank sends no more once it has failed, and the simulator runs its rows in turn.
    arrived = 8 * int(workspace(ranks.comms[2])[CONTROL_WORDS:].count_nonzero())
    whole = 3 * case.x[0].nbytes
    assert 0 < arrived <= (whole if shots == 1 else whole // 4 + WIDTH)
    assert shots == 2 or arrived >= whole // ROWS
