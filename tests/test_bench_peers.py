"""How `normfuse bench` calls, checks and times its peers, with stand-ins for them on the CPU."""

import ctypes
from functools import partial

import pytest
import torch
from peers import export
from torch.nn import functional

from normfuse.cli.bench import collectives, gemms, local, peer_ranks, report
from normfuse.cli.bench.peers import Peers
from normfuse.cli.bench.timing import Context, Result

CPU = torch.device("cpu")


def normed(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


def flashinfer_add(x, residual, weight, rows, eps):
    x[:rows] = normed(residual.add_(x), weight, eps)


def flashinfer_add_fp8(values, scales, y, x, residual, weight, eps, pdl):
    y.copy_(normed(residual.add_(x), weight, eps))


def sglang_rows(x, weight, out, residual, scale, eps):
    assert scale is None and (out is None) != (residual is None)
    if residual is None:
        out.copy_(normed(x, weight, eps))
    else:
        x.copy_(normed(residual.add_(x), weight, eps))


def sglang_qk(q, k, q_weight, k_weight, eps):
    q.copy_(normed(q, q_weight, eps))
    k.copy_(normed(k, k_weight, eps))


def idle(*arguments):
    pass


class Exports(Peers):
    def __init__(self, **functions):
        super().__init__(None, CPU)
        self.functions = functions

    def exported(self, *names):
        return [self.functions[name] for name in names if name in self.functions]


def context_with(peers, rows=3, width=128):
    return Context(CPU, peers, [rows], [width], [], {"torch", "torch.compile", "copy"})


def first_times(context, suite):
    return context.measure(next(suite(context)))


@pytest.mark.parametrize(
    ("suite", "name", "function", "peer"),
    [
        (local.add, "flashinfer_add_128", flashinfer_add, "FlashInfer"),
        (local.add, "sglang_add_128", sglang_rows, "SGLang"),
        (local.norm, "sglang_norm_128", sglang_rows, "SGLang"),
        (local.qk, "sglang_qk_norm_128", sglang_qk, "SGLang"),
        (local.fp8, "flashinfer_add_fp8", flashinfer_add_fp8, "FlashInfer"),
    ],
)
def test_a_peer_is_timed_only_if_its_output_is_right(suite, name, function, peer):
    context = context_with(Exports(**{name: function}))
    assert list(first_times(context, suite)) == ["normfuse", peer]
    assert not context.problems

    context = context_with(Exports(**{name: idle}))
    assert list(first_times(context, suite)) == ["normfuse"]
    assert "its output is wrong" in context.problems[peer]


@pytest.mark.parametrize("spoil", [torch.Tensor.zero_, lambda row: row.fill_(torch.nan)])
@pytest.mark.parametrize("output", [0, 1])
def test_one_wrong_row_of_either_output_is_noticed(spoil, output):
    def wrong(*arguments):
        flashinfer_add(*arguments)
        spoil(arguments[output][-1])

    context = context_with(Exports(flashinfer_add_128=wrong), rows=20)
    assert "FlashInfer" not in first_times(context, local.add)


def test_a_peer_that_allocates_is_checked_by_what_it_returns():
    def forward(x, residual, weight):
        return normed(x + residual, weight, 1e-6), x + residual, torch.ones(len(x)), 128

    def backward(d_out, d_residual_out, saved, weight, rstd, d_x):
        # The suite's rstd is random. This eps makes it the true one, which autograd needs.
        u = saved.double().requires_grad_()
        eps = rstd.double() ** -2 - u.detach().square().mean(-1)
        with torch.enable_grad():
            y = u * torch.rsqrt(u.square().mean(-1) + eps)[:, None] * weight
        return torch.autograd.grad(y, u, d_out.double())[0] + d_residual_out, weight

    peers = Exports()
    peers.add = lambda width: [("Liger", forward), ("Quack", lambda x, r, w: (x + r, x + r))]
    peers.backward = lambda width: [("Liger", backward), ("Quack", idle)]
    for suite in (local.add, local.backward):
        assert list(first_times(context_with(peers), suite)) == ["normfuse", "Liger"]


def test_the_builder_covers_every_width_that_a_suite_times():
    adds = {*local.ADD_SHAPES, *local.MIDDLE_SHAPES, *local.WIDE_SHAPES, *local.GROWTH_SHAPES}
    assert adds | set(gemms.PROJECTIONS) <= set(export.WIDTHS["add"])
    assert set(local.NORM_SHAPES) <= set(export.WIDTHS["norm"])
    assert set(local.BACKWARD_SHAPES) <= set(export.WIDTHS["variants"])


@pytest.mark.parametrize(
    ("sms", "n", "rows", "width", "settings"),
    [
        (132, 8, 8, 4096, {"FlashInfer": 2, "SGLang": 4}),
        (132, 8, 4, 7168, {"FlashInfer": 2, "SGLang": 4}),
        (132, 8, 8, 7168, {"FlashInfer": 2, "SGLang": 2}),
        (132, 2, 1, 2048, {"FlashInfer": 2}),
        (132, 8, 9, 4096, {}),
        (132, 3, 1, 4096, {}),
        (16, 8, 2, 4096, {}),
    ],
)
def test_a_peers_collective_runs_only_where_it_cannot_hang(sms, n, rows, width, settings):
    peers = Exports(flashinfer_allreduce=idle, sglang_allreduce=idle)
    names = [name for name, _ in peer_ranks.all_reduces(peers, CPU, sms, n, rows, width)]
    assert {name: names.count(name) for name in names} == settings


def test_the_peers_collectives_get_their_workspaces_and_are_checked(monkeypatch):
    n, rows, width = 4, 2, 4096
    arrived, settings = [], set()

    def reduce(rank, *tensors):
        assert rank == len(arrived)
        arrived.append(tensors)
        if len(arrived) == n:
            reduced = sum(x.float() for x, *_ in arrived)
            for _, residual, weight, out, residual_out, eps in arrived:
                out.copy_(normed(residual_out.copy_(reduced + residual), weight, eps))
            arrived.clear()

    def flashinfer(table, rank, x, residual, weight, out, residual_out, eps, one_shot, pdl):
        assert len(table) == 3 * n + 1 and one_shot
        assert (ctypes.c_int32 * 4).from_address(int(table[-1]))[:] == [0, 0, 0, n * x.nbytes]
        assert ctypes.c_int32.from_address(int(table[2 * n + rank])).value == -(2**31)
        settings.add(("FlashInfer", pdl))
        reduce(rank, x, residual, weight, out, residual_out, eps)

    def sglang(slots, counter, rank, x, residual, weight, out, residual_out, eps, split, pdl):
        assert (slots.shape, slots.dtype) == ((n, 2 * n, x.nbytes), torch.uint8)
        assert counter.dtype == torch.int64 and counter.tolist() == [0]
        counter += 1
        settings.add(("SGLang", split, pdl))
        reduce(rank, x, residual, weight, out, residual_out, eps)

    def run_once(streams_steps, calls):
        for (step,) in streams_steps:
            step()
        return 1.0

    monkeypatch.setattr(collectives, "time_graphs", run_once)
    monkeypatch.setattr(collectives.devices, "sm_count", lambda device: 132)
    context = context_with(Exports(flashinfer_allreduce=flashinfer, sglang_allreduce=sglang))
    assert [measure() for _, measure in collectives._peers(context, n, rows, width)] == [1.0] * 6
    assert len(settings) == 6

    context = context_with(Exports(sglang_allreduce=idle))
    with pytest.raises(RuntimeError, match="its output is wrong"):
        collectives._peers(context, n, rows, width)[0][1]()


def test_gemms_gives_each_call_its_own_cost_and_lets_them_take_turns(monkeypatch):
    charges = []

    def charging(microseconds, function, *arguments, prefetch=None):
        charges.append(microseconds if prefetch is None else prefetch.shape[0] / 256)
        function(*arguments)

    def capture(step):
        charges.clear()
        step()
        total = 500 + sum(charges)
        return lambda: replayed.append(total) or total

    replayed = []
    monkeypatch.setattr(gemms, "_capture", capture)
    monkeypatch.setattr(Context, "on_gpu", True)
    monkeypatch.setattr(local, "_our_add", partial(charging, 1, local._our_add))
    peers = Exports(
        flashinfer_add_128=partial(charging, 4, flashinfer_add),
        flashinfer_add_pdl_128=partial(charging, 3, flashinfer_add),
        sglang_add_128=partial(charging, -2, sglang_rows),
        quack_add_128=idle,
    )
    context = context_with(peers)
    wanted = {"normfuse": 1, "FlashInfer": 3, "SGLang": -2, "prefetch": 0.5}
    assert first_times(context, gemms.gemms) == wanted
    assert list(context.problems) == ["Quack"]
    turns = [tuple(replayed[start : start + 6]) for start in range(0, len(replayed), 6)]
    assert len(turns) == gemms.TURNS and len(set(turns)) > 1
    assert all(len(set(turn)) == 6 for turn in turns)


def test_costs_between_gemms_are_summarised_by_their_means():
    results = [
        Result("gemms", "a", "g", {"normfuse": -1.0, "SGLang": 2.0, "Quack": 1.0, "torch": -3.0}),
        Result("gemms", "b", "g", {"normfuse": 5.0, "SGLang": 4.0, "Quack": 7.0, "torch": 3.0}),
    ]
    assert report.table(results).splitlines()[3:] == [
        "g: 1.250x SGLang or Quack (mean of 2: 2.00 against 2.50)",
        "g: 1.500x SGLang (mean of 2: 2.00 against 3.00)",
        "g: 2.000x Quack (mean of 2: 2.00 against 4.00)",
        "g: no ratio to torch (mean of 2: 2.00 against 0.00)",
    ]


def test_the_hint_is_set_against_the_best_peer_and_against_no_hint():
    results = [
        Result("gemms", "a", "g", {"normfuse": 1.0, "SGLang": 2.0, "prefetch": 0.5}),
        Result("gemms", "b", "g", {"normfuse": 1.0, "SGLang": 2.0, "prefetch": 1.1}),
    ]
    assert report.table(results).splitlines()[3:] == [
        "g: 2.000x SGLang (mean of 2: 1.00 against 2.00)",
        "g, with prefetch: 2.500x SGLang (mean of 2: 0.80 against 2.00)",
        "g, with prefetch: -0.20 over normfuse (mean of 2; most +0.10)",
    ]


@pytest.mark.parametrize(("n", "rows", "shots"), [(2, 256, 2), (8, 4, 1), (8, 512, 1), (3, 16, 0)])
def test_flashinfer_takes_many_rows_on_its_share_of_the_sms(n, rows, shots):
    seen = set()
    peers = Exports(flashinfer_allreduce_on_sms=lambda *arguments: seen.add(arguments[-3:]))
    for _, connect in peer_ranks.on_shares(peers, CPU, 132, n, rows, 8):
        connect()(0)
    assert len(seen) == 2 * shots and {sms for _, _, sms in seen} <= {132 // n}
