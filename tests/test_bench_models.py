"""The suites of `normfuse bench models`, with stand-ins for SGLang's kernels on the CPU."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn import functional

import normfuse
from normfuse.cli import bench, main
from normfuse.cli.bench import collectives, gemms, model_ranks, models, peer_ranks, report
from normfuse.cli.bench.peers import Peers
from normfuse.cli.bench.timing import Context, Result
from normfuse.runtime import devices
from test_bench_peers import CPU, Exports, context_with, first_times, idle, normed

ACTIVATIONS = {"swish": functional.silu, "silu": functional.silu, "sigmoid": torch.sigmoid}


class Kernels(Exports):
    def in_triton(self, module, name):
        return self.exported(name)


def beam(x, residual, post_weight, weight, eps, x_scale, residual_scale, out, combined, pdl):
    combined.copy_(normed(x, post_weight, eps) * x_scale + residual * residual_scale)
    out.copy_(normed(combined, weight, eps))


def dual_residual(x, residual, post_weight, weight, eps):
    total = normed(x, post_weight, eps) + residual
    return normed(total, weight, eps), total


def layer_norm_fwd(
    x, weight, bias, eps, z, out, group_size=None, norm_before_gate=True, is_rms_norm=False,
    activation="swish",
):  # fmt: skip
    assert x.dim() == 2 and is_rms_norm and bias is None
    gate, size = ACTIVATIONS[activation](z), group_size or x.shape[1]
    groups = (x if norm_before_gate else x * gate).unflatten(1, (-1, size))
    y = functional.rms_norm(groups, (size,), None, eps).flatten(1) * weight
    return out.copy_(y * gate if norm_before_gate else y), None, None


def layer_norm_gated_fwd(x, g, weight, bias, activation="swish", eps=1e-5, is_rms_norm=False):
    return layer_norm_fwd(x, weight, bias, eps, g, x, None, True, is_rms_norm, activation)


def sigmoid_gate(x, gate, weight, out, eps):
    assert gate.shape == (len(x) // 32, 1, 4096)
    out.copy_(normed(x, weight, eps) * gate.view_as(x).sigmoid())


def qk_rope(q, k, q_out, q_weight, k_weight, cache, positions, eps):
    assert (cache.dtype, positions.dtype) == (torch.float32, torch.int64)
    cos, sin = (half.repeat(1, 2)[:, None] for half in cache[positions].chunk(2, 1))
    for x, weight, out in (q, q_weight, q_out), (k, k_weight, k):
        n = normed(x, weight, eps)
        out.copy_(n * cos + torch.cat([-n[..., 64:], n[..., :64]], -1) * sin)


@pytest.mark.parametrize(
    ("suite", "name", "function"),
    [
        ("sandwich", "_fused_sandwich_residual_rmsnorm", beam),
        ("sandwich", "fused_dual_residual_rmsnorm", dual_residual),
        ("silu-gate", "_layer_norm_fwd", layer_norm_fwd),
        ("silu-gate", "layer_norm_gated_fwd", layer_norm_gated_fwd),
        ("sigmoid-gate", "_layer_norm_fwd", layer_norm_fwd),
        ("sigmoid-gate", "layer_norm_gated_fwd", layer_norm_gated_fwd),
        ("sigmoid-gate", "sglang_sigmoid_gate_128x32", sigmoid_gate),
        ("gate-first", "_layer_norm_fwd", layer_norm_fwd),
        ("rope", "sglang_qk_rope_128", qk_rope),
        ("rope", "sglang_qk_rope_neox_128_128", lambda q, k, *rest: qk_rope(q, k, q, *rest)),
    ],
)
def test_a_peer_is_timed_only_if_its_output_is_right(suite, name, function):
    def lazy(x, *arguments, **options):
        return (x,)

    width = 1024 if suite == "gate-first" else 128
    context = context_with(Kernels(**{name: function}), width=width)
    assert list(first_times(context, models.SUITES[suite])) == ["normfuse", "SGLang", "unfused"]
    assert not context.problems

    context = context_with(Kernels(**{name: lazy}), width=width)
    assert list(first_times(context, models.SUITES[suite])) == ["normfuse", "unfused"]
    assert "its output is wrong" in context.problems["SGLang"]


@pytest.mark.parametrize("suite", models.SUITES)
def test_a_wrong_result_of_our_own_ends_the_run(suite, monkeypatch):
    for name in ("sandwich_rms_norm", "gated_rms_norm", "qk_rms_norm_rope", "add_rms_norm"):
        monkeypatch.setattr(normfuse, name, lambda *arguments, **options: None)
    monkeypatch.setattr(models, "run_backward", idle)
    with pytest.raises(RuntimeError, match="its output is wrong"):
        first_times(context_with(Kernels()), models.SUITES[suite])


def test_the_compilers_gradient_of_the_gate_is_traced_whole_and_is_right(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    context = context_with(Kernels())
    context.skipped.remove("torch.compile")
    with torch.no_grad():
        assert list(first_times(context, models.gate_backward)) == ["normfuse", "torch.compile"]


def test_models_runs_its_suites_with_no_peers(monkeypatch, capsys):
    monkeypatch.setattr(devices, "resolve", lambda device: CPU)
    assert main(["bench", "models", "--rows", "2", "--widths", "64"]) == 0
    output = capsys.readouterr().out
    assert [line.split(":")[0] for line in output.splitlines() if "micros" in line] == bench.MODELS
    assert output.count("x unfused") == output.count("x copy") == 6
    assert output.count("did not run everywhere") == output.count("need a GPU") == 3


def test_a_triton_peer_comes_from_the_zip_beside_the_object(tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_ffi.load_module", lambda path: None)
    monkeypatch.setattr("os.environ", {})
    (tmp_path / "peers.so").touch()
    peers = Peers(tmp_path / "peers.so", torch.device("cuda"))
    (function,) = peers.in_triton("layernorm.beam_fused", "add")
    with pytest.raises(FileNotFoundError, match=r"peers\.zip"):
        function(1)
    with zipfile.ZipFile(tmp_path / "peers.zip", "w") as archive:
        archive.writestr("sglang/kernels/ops/layernorm/beam_fused.py", "add = lambda a, b: a + b")
    assert function(1, b=2) == 3
    assert Peers(None, torch.device("cuda")).in_triton("layernorm.beam_fused", "add") == []


def test_the_sandwich_between_gemms_is_charged_for_each_layer(monkeypatch):
    calls = []

    def counted(*arguments):
        calls.append(None)
        beam(*arguments)

    def capture(step):
        calls.clear()
        step()
        return partial(float, len(calls))

    monkeypatch.setattr(gemms, "_capture", capture)
    monkeypatch.setattr(Context, "on_gpu", True)
    context = context_with(Kernels(_fused_sandwich_residual_rmsnorm=counted))
    times = first_times(context, gemms.SUITES["sandwich-gemms"])
    assert times == {"normfuse": 0, "SGLang": 1, "unfused": 0, "prefetch": 0}


def sglang_collective(form):
    """The last rank to arrive does the work of all."""
    arrived = {}

    def call(slots, counter, rank, *arguments):
        *source, weight, out, residual_out, eps, _, _ = arguments
        if form == "sandwich":
            x, residual, post_weight = source
        else:
            rows, index, gates, shared, residual = source
            assert index.dtype == torch.int32 and index.shape == (gates.numel(),)
            x = (rows[index].unflatten(0, gates.shape) * gates[..., None]).sum(1) + shared
            post_weight = None
        assert slots.shape[2] == out.nbytes
        arrived[rank] = x.float(), residual, post_weight, weight, out, residual_out
        if len(arrived) == len(slots):
            x = sum(each[0] for each in arrived.values()).bfloat16()
            for _, residual, post_weight, weight, out, residual_out in arrived.values():
                added = x if post_weight is None else normed(x, post_weight, eps)
                out.copy_(normed(residual_out.copy_(added + residual), weight, eps))
            arrived.clear()

    return call


@pytest.mark.parametrize(
    ("form", "name"),
    [("sandwich", "sglang_sandwich_allreduce"), ("experts", "sglang_moe_allreduce")],
)
def test_every_all_reduce_is_checked(simulator, use_backend, monkeypatch, form, name):
    def run_once(streams_steps, calls):
        with ThreadPoolExecutor(len(streams_steps)) as threads:
            list(threads.map(lambda steps: steps[0](), streams_steps))
        return 1.0

    def times(function):
        context = Context(CPU, Exports(**{name: function}), [1], [4096], [2], set())
        (found,) = map(context.measure, model_ranks.all_reduce(context, form))
        return list(found), context.problems

    use_backend("aot")
    monkeypatch.setattr(collectives, "time_graphs", run_once)
    monkeypatch.setattr(model_ranks, "TURNS", 1)
    monkeypatch.setattr(Context, "on_gpu", True)
    assert times(sglang_collective(form)) == (["normfuse", "plain", "SGLang", "unfused"], {})
    names, problems = times(idle)
    assert "SGLang" not in names and "its output is wrong" in problems["SGLang"]


@pytest.mark.parametrize(
    ("n", "rows", "width", "settings"),
    [(8, 1, 7168, 4), (8, 2, 7168, 2), (8, 5, 4096, 0), (3, 1, 4096, 0), (2, 1, 2048, 0)],
)
def test_sglangs_fusions_run_only_where_they_cannot_hang(n, rows, width, settings):
    found = peer_ranks.sglang_fusions(Exports(f=idle), "f", CPU, 132, n, rows, width)
    assert len(list(found)) == settings


def test_the_cost_over_the_plain_call_is_a_difference():
    results = [
        Result("all-reduce-sandwich", label, "g", {"normfuse": ours, "plain": 2.0})
        for label, ours in (("a", 2.5), ("b", 1.75))
    ]
    assert report.table(results).endswith("g: +0.12 over plain (mean of 2; most +0.50)")
