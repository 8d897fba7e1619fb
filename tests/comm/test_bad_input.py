"""Bad input gets the same words from every transport, and from the C++ checks alone."""

import pytest
import torch

from normfuse import Communicator, Experts, Fp8
from normfuse.comm import calls, connect, native
from normfuse.comm.call import balanced_split
from normfuse.comm.distributed import TorchTransport
from normfuse.comm.rendezvous import Rendezvous
from normfuse.spec import constants
from normfuse.testing import local_ranks
from ranks import calls_made


def experts(t, *choices, **changes):
    return Experts(t(20, 8), t(*choices).int(), t(*choices))._replace(**changes)


# Each is a call on rank 0 of 2, with max_tokens=8 and hidden=128, where t(*shape) is a new tensor.
BAD_CALLS = {
    "dtype": (TypeError, "x has dtype float16", lambda c, t: c.all_reduce(t(2, 8).half())),
    "dimensions": (ValueError, "must have two dimensions", lambda c, t: c.all_gather(t(2, 2, 8))),
    "width": (ValueError, "x has width 129, .* hidden=128", lambda c, t: c.all_reduce(t(2, 129))),
    "rows": (ValueError, "has 9 rows, .* max_tokens=8", lambda c, t: c.all_reduce(t(9, 8))),
    "gathered rows": (ValueError, "has 10 rows", lambda c, t: c.all_gather(t(5, 8))),
    "unequal chunks": (ValueError, "multiple of the 2 ranks", lambda c, t: c.all_to_all(t(3, 8))),
    "too few counts": (
        ValueError,
        "counts has 1 entries, but there are 2 ranks",
        lambda c, t: c.reduce_scatter(t(2, 8), counts=[2]),
    ),
    "a negative count": (
        ValueError,
        "a count is -1",
        lambda c, t: c.reduce_scatter(t(2, 8), counts=[3, -1]),
    ),
    "counts of another sum": (
        ValueError,
        r"x has 2 rows, but counts \[2, 1\] needs 3",
        lambda c, t: c.reduce_scatter(t(2, 8), counts=[2, 1]),
    ),
    "another rank's count": (
        ValueError,
        r"x has 2 rows, but counts \[1, 2\] needs 1",
        lambda c, t: c.all_gather(t(2, 8), counts=[1, 2]),
    ),
    "out's shape": (
        ValueError,
        r"out has shape \[4, 8\]",
        lambda c, t: c.reduce_scatter(t(4, 8), out=t(4, 8)),
    ),
    "out's dtype": (
        TypeError,
        "out has dtype float32",
        lambda c, t: c.all_reduce(t(2, 8), out=t(2, 8).float()),
    ),
    "a shifted out": (
        ValueError,
        "overlap",
        lambda c, t: c.all_reduce((x := t(3, 8))[:2], out=x[1:]),
    ),
    "all-to-all in place": (ValueError, "overlap", lambda c, t: c.all_to_all(x := t(2, 8), out=x)),
    "weight's shape": (
        ValueError,
        r"weight has shape \[7\]",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(7)),
    ),
    "residual's dtype": (
        TypeError,
        "residual has dtype float16",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8).half(), t(8)),
    ),
    "a whole residual for a shard": (
        ValueError,
        r"residual has shape \[2, 8\]",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(8), sharded_residual=True),
    ),
    "eps": (ValueError, "eps", lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(8), -1.0)),
    "add_in's shape": (
        ValueError,
        r"add_in has shape \[2, 8\]",
        lambda c, t: c.reduce_scatter_rms_norm(t(2, 8), t(1, 8), t(8), add_in=t(2, 8)),
    ),
    "a width of no whole blocks": (
        ValueError,
        "128",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(8), quant=Fp8()),
    ),
    "post_weight's shape": (
        ValueError,
        r"post_weight has shape \[7\]",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(8), post_weight=t(7)),
    ),
    "a scale with no sandwich": (
        TypeError,
        "post_weight must be a tensor, not None",
        lambda c, t: c.all_reduce_rms_norm(t(2, 8), t(2, 8), t(8), residual_scale=0.5),
    ),
    "too many tokens": (ValueError, "has 9 rows", lambda c, t: c.all_reduce(experts(t, 9, 2))),
    "choices of three dimensions": (
        ValueError,
        r"expert_index has shape \[2, 2, 2\], but must have two dimensions",
        lambda c, t: c.all_reduce(experts(t, 2, 2, 2)),
    ),
    "gates of another shape": (
        ValueError,
        r"expert_gates has shape \[2, 3\], but must have shape \[2, 2\]",
        lambda c, t: c.reduce_scatter(experts(t, 2, 2, gates=t(2, 3))),
    ),
    "out in the experts' rows": (
        ValueError,
        "out overlaps x",
        lambda c, t: c.all_reduce(experts(t, 2, 2, rows=(x := t(2, 8))), out=x),
    ),
    "weights wider than a row": (
        ValueError,
        "the weights cover 9 columns, but x has width 8",
        lambda c, t: c.all_gather_dual_rms_norm(t(2, 8), t(5), t(4)),
    ),
    "gathered's shape": (
        ValueError,
        r"gathered has shape \[2, 8\]",
        lambda c, t: c.all_gather_dual_rms_norm(t(2, 8), t(4), t(4), out=t(2, 8)),
    ),
    "the second norm in the first's columns": (
        ValueError,
        "overlap",
        lambda c, t: c.all_gather_dual_rms_norm(
            t(2, 8), t(4), t(4), out=(g := t(4, 8)), out2=g[:, :4]
        ),
    ),
}


def on_torch_transport(comm, group):
    """A twin of `comm`. Bad input never reaches the group, so a group of one will do."""
    twin, settings = Communicator.__new__(Communicator), comm._endpoint.settings
    transport = TorchTransport(settings, group, Rendezvous(group))
    twin._attach(connect.Connection(settings, "torch", "", transport, None, None, torch.zeros(1)))
    return twin


def unchecked_split(op, x, request, counts, settings):
    if counts is not None:
        return counts
    rows = len(x if request.expert_index is None else request.expert_index)
    return [rows] * 2 if op == constants.ALL_GATHER else balanced_split(rows, 2)


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call(make_ranks, transport, group, monkeypatch, case):
    kind, words, call = BAD_CALLS[case]
    comm = make_ranks(2, max_tokens=8, hidden=128, timeout=0.1).comms[0]

    def message_of(comm):
        made = []

        def tensor(*shape):
            made.append(torch.ones(shape, dtype=torch.bfloat16, device=comm.device))
            return made[-1]

        with pytest.raises(kind, match=words) as caught:
            call(comm, tensor)
        comm.check()
        assert all((one == 1).all() for one in made)
        return str(caught.value)

    message = message_of(comm)
    assert message_of(on_torch_transport(comm, group)) == message
    if transport == "native":
        monkeypatch.setattr(calls, "split_rows", unchecked_split)
        monkeypatch.setattr(native, "check_call", lambda call, settings: None)
        assert message_of(comm) == message
    assert calls_made(comm) == (0, 0)


BAD_SETTINGS = [
    ({"max_tokens": 0}, ValueError, "max_tokens is 0"),
    ({"max_tokens": 2.0}, TypeError, "max_tokens must be an integer"),
    ({"hidden": 2**20 + 1}, ValueError, "hidden is 1048577"),
    ({"dtype": torch.float64}, TypeError, "float64"),
    ({"transport": "nccl"}, ValueError, "transport is 'nccl'"),
    ({"timeout": 0}, ValueError, "timeout is 0"),
    ({"timeout": float("nan")}, ValueError, "timeout is nan"),
    ({"timeout": None}, TypeError, "timeout"),
    ({"push_limit": -1}, ValueError, "push_limit is -1"),
]


@pytest.mark.parametrize(("settings", "kind", "words"), BAD_SETTINGS)
def test_bad_settings(group, settings, kind, words):
    settings = {"max_tokens": 8, "hidden": 8} | settings
    with pytest.raises(kind, match=words):
        Communicator(group, **settings)
    with pytest.raises(kind, match=words):
        local_ranks(2, **settings)
