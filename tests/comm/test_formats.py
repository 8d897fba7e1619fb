"""The quantised formats in every fused collective."""

from functools import partial
from itertools import chain

import pytest
import torch

import normfuse
from format_oracle import FORMATS, assert_format
from normfuse import CollectiveError, Communicator, add_rms_norm
from oracle import bits, randn, rank_sum

RANKS, ROWS, COUNTS, WIDTH = 2, 3, [1, 2], 480
one_of_each = pytest.mark.parametrize("name", ["MXFP8", "NVFP4", "packed 32", "32, padded", "INT8"])


def check_each_call(run, quant, counts, device, width=WIDTH):
    """`run` gives each rank's step(comm, rank)."""
    x, residual = randn(len(counts), ROWS, width, device=device), randn(ROWS, width, device=device)
    weight, own = randn(width, device=device), residual.split(counts)
    y, gathered = add_rms_norm(rank_sum(x), residual, weight)[0], x[0].split(counts)
    parts = x[0][:, :160], weight[:160], x[0][:, 160:256], weight[:96]
    first, second = normfuse.dual_rms_norm(*parts)

    options = {"quant": quant, "counts": counts}
    # One call at a time, or a rank that ran ahead would spin while its peer compiled a kernel.
    steps = [
        lambda comm, rank: comm.all_reduce_rms_norm(x[rank], residual, weight, quant=quant)[:1],
        lambda comm, rank: comm.all_reduce_rms_norm(
            x[rank], own[rank], weight, sharded_residual=True, **options
        )[:1],
        lambda comm, rank: comm.reduce_scatter_rms_norm(x[rank], own[rank], weight, **options)[:1],
        lambda comm, rank: comm.all_gather_dual_rms_norm(
            gathered[rank], *parts[1::2], quant2=quant, **options
        )[1:],
    ]
    for rank, calls in enumerate(zip(*map(run, steps), strict=True)):
        wanted = y, y, y.split(counts)[rank], first, second
        for result, rows in zip(chain(*calls), wanted, strict=True):
            assert_format(result, rows, quant)


def run_and_check(ranks, step):
    """So that a timeout is named, and not taken for wrong bits."""
    results = ranks.run(step)
    ranks.check()
    return results


@pytest.fixture
def leftovers(monkeypatch):
    """New tensors start as ones, so padding that a call leaves unwritten shows."""
    new_empty = torch.Tensor.new_empty

    def filled(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        tensor.view(-1).view(torch.uint8).fill_(1)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", filled)


@one_of_each
def test_on_the_kernels(make_ranks, push_limit, leftovers, name):
    ranks = make_ranks(RANKS, max_tokens=ROWS, hidden=WIDTH, push_limit=push_limit)
    check_each_call(partial(run_and_check, ranks), FORMATS[name], COUNTS, ranks.device)


@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize("name", ["NVFP4", "packed 32"])
@pytest.mark.parametrize(("width", "max_sms"), [(WIDTH, 1), (4128, 2**31 - 1)])
def test_streamed_and_clustered(make_ranks, leftovers, name, width, max_sms):
    ranks = make_ranks(RANKS, max_tokens=ROWS, hidden=width, max_sms=max_sms)
    check_each_call(partial(run_and_check, ranks), FORMATS[name], COUNTS, ranks.device, width)


@pytest.fixture
def comm(group, use_backend):
    settings = {"max_tokens": 6, "hidden": WIDTH, "transport": "torch"}
    with Communicator(group, device=use_backend("aot"), **settings) as comm:
        yield comm


@one_of_each
def test_on_the_torch_transport(comm, leftovers, name):
    check_each_call(lambda step: [step(comm, 0)], FORMATS[name], [ROWS], comm.device)


@one_of_each
def test_an_all_reduce_takes_leading_dimensions(comm, name):
    x, other = randn(2, 2, 3, WIDTH, device=comm.device)
    out, _ = comm.all_reduce_rms_norm(other, x, None, quant=FORMATS[name])
    assert_format(out, add_rms_norm(other, x)[0], FORMATS[name])
    comm.all_reduce_rms_norm(x, x, None, quant=FORMATS[name], out=out)
    assert_format(out, add_rms_norm(x, x)[0], FORMATS[name])


NAN_SCALES = {"MXFP4": 0xFF, "NVFP4 by row": 0x7F, "packed 32": 0xFF}


@pytest.mark.alone
@pytest.mark.parametrize("name", NAN_SCALES)
def test_a_lost_rank_makes_the_scales_nan(make_ranks, name):
    ranks = make_ranks(RANKS, max_tokens=1, hidden=WIDTH, timeout=0.3)
    x = randn(1, WIDTH, device=ranks.device)
    ((result, _),) = ranks.run(
        lambda comm, _: comm.all_reduce_rms_norm(x, x, None, quant=FORMATS[name]), ranks=[0]
    )
    with pytest.raises(CollectiveError):
        ranks.comms[0].check()
    assert bits(result.scales).flatten().view(torch.uint8)[0] == NAN_SCALES[name]


@pytest.mark.parametrize("name", NAN_SCALES)
def test_so_does_a_failure_of_the_torch_transport(comm, monkeypatch, name):
    x = randn(1, WIDTH, device=comm.device)
    out = normfuse.rms_norm(x, quant=FORMATS[name])
    if name == "MXFP4":  # as a compiled call has them
        out = out._replace(scales=out.scales.view(torch.uint8))

    def fail(*arguments, **options):
        raise RuntimeError("no connection")

    monkeypatch.setattr(torch.distributed, "all_to_all_single", fail)
    with pytest.raises(CollectiveError):
        comm.all_reduce_rms_norm(x, x, None, quant=FORMATS[name], out=out)
    assert bits(out.scales).flatten().view(torch.uint8)[0] == NAN_SCALES[name]
    comm.abort()
