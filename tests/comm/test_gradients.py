"""The collectives' gradients, against autograd of one fp64 program that holds every rank."""
# A table, with one call to a line.
# ruff: noqa: E501

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import normfuse
from oracle import assert_same_bits, norm
from ranks import spawn
from watch import collective_calls

BF16, FP32 = torch.bfloat16, torch.float32
ROWS, WIDTH, COUNTS = 6, 64, [4, 2]
EVEN = [3, 3]


def own(rows, rank, counts):
    return rows.split(counts)[rank]


def add_norm(total, residual, weight, **options):
    return norm(total, residual, weight, 0.1, **options)


def sandwich(total, t, residual, multiplier=1.0):
    return add_norm(norm(total, None, t["v"], 0.1)[0], residual, t["w"], multiplier=multiplier)


def dual(gathered, t):
    parts = (gathered[:, :32], t["w"][:32]), (gathered[:, 32:48], t["v"][:16])
    return gathered, *(norm(x, None, w, 0.1)[0] for x, w in parts)


def total(ts):
    return sum(t["x"] for t in ts)


def gathered(ts, counts):
    return torch.cat([t["x"][:count] for t, count in zip(ts, counts, strict=True)])


def sharded(results, rank):
    return torch.cat([y for y, _ in results]), results[rank][1]


# Each is (ours, of a rank's tensors t; the formula, of every rank's).
# fmt: off
CALLS = {
    "all_reduce": (
        lambda c, t: c.all_reduce(t["x"].view(2, 3, WIDTH), tag=7),
        lambda ts, k: total(ts).view(2, 3, WIDTH)),
    "reduce_scatter": (
        lambda c, t: c.reduce_scatter(t["x"], counts=COUNTS),
        lambda ts, k: own(total(ts), k, COUNTS)),
    "reduce_scatter, to one": (
        lambda c, t: c.reduce_scatter(t["x"], counts=[0, 6]),
        lambda ts, k: own(total(ts), k, [0, 6])),
    "all_gather": (
        lambda c, t: c.all_gather(t["x"][: COUNTS[c.rank]], counts=COUNTS, prefetch=t["w"]),
        lambda ts, k: gathered(ts, COUNTS)),
    "all_to_all": (
        lambda c, t: c.all_to_all(t["x"]),
        lambda ts, k: torch.cat([own(t["x"], k, EVEN) for t in ts])),
    "all_reduce_rms_norm": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], t["r"], t["w"], 0.1, multiplier=0.5, weight_offset=1.0),
        lambda ts, k: add_norm(total(ts), ts[k]["r"], ts[k]["w"], multiplier=0.5, weight_offset=1.0)),
    "no residual": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], None, t["w"], 0.1, residual_out=False)[0],
        lambda ts, k: add_norm(total(ts), None, ts[k]["w"])[0]),
    "the sum alone": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], t["r"], None, out=False)[1],
        lambda ts, k: total(ts) + ts[k]["r"]),
    "sharded residual": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], t["r"][: COUNTS[c.rank]], t["w"], 0.1, sharded_residual=True, counts=COUNTS),
        lambda ts, k: sharded([add_norm(own(total(ts), j, COUNTS), t["r"][: COUNTS[j]], t["w"]) for j, t in enumerate(ts)], k)),
    "reduce_scatter_rms_norm": (
        lambda c, t: c.reduce_scatter_rms_norm(t["x"], t["r"][:3], t["w"], 0.1, add_in=t["r"][3:]),
        lambda ts, k: add_norm(own(total(ts), k, EVEN) + ts[k]["r"][3:], ts[k]["r"][:3], ts[k]["w"])),
    "sandwich": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], t["r"], t["w"], 0.1, post_weight=t["v"], multiplier=0.5),
        lambda ts, k: sandwich(total(ts), ts[k], ts[k]["r"], 0.5)),
    "sandwich, scattered": (
        lambda c, t: c.reduce_scatter_rms_norm(t["x"], None, t["w"], 0.1, post_weight=t["v"], add_in=t["r"][3:]),
        lambda ts, k: sandwich(own(total(ts), k, EVEN) + ts[k]["r"][3:], ts[k], None)),
    "sandwich, sharded": (
        lambda c, t: c.all_reduce_rms_norm(t["x"], t["r"][:3], t["w"], 0.1, post_weight=t["v"], sharded_residual=True),
        lambda ts, k: sharded([sandwich(own(total(ts), j, EVEN), t, t["r"][:3]) for j, t in enumerate(ts)], k)),
    "all_gather_dual_rms_norm": (
        lambda c, t: c.all_gather_dual_rms_norm(t["x"][:3], t["w"][:32], t["v"][:16], 0.1),
        lambda ts, k: dual(gathered(ts, EVEN), ts[k])),
}
# fmt: on


def drawn(shape, seed, device, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def tensors(rank, device, dtype, held_in=None):
    """Even the weights differ between ranks, so that no share can pass for another."""
    shapes = {"x": (ROWS, WIDTH), "r": (ROWS, WIDTH), "w": (WIDTH,), "v": (WIDTH,)}
    return {
        name: drawn(shape, 10 * rank + i, device, dtype).to(held_in or dtype).requires_grad_()
        for i, (name, shape) in enumerate(shapes.items())
    }


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def incoming(results, rank, dtype):
    return [
        drawn(y.shape, 100 + 10 * rank + i, y.device, dtype).to(y.dtype)
        for i, y in enumerate(results)
    ]


def assert_right(name, rank, results, t, dtype):
    ts = [tensors(k, "cpu", dtype, torch.float64) for k in range(2)]
    every = [as_tuple(CALLS[name][1](ts, k)) for k in range(2)]
    torch.autograd.backward(
        [y for ys in every for y in ys],
        [d for k, ys in enumerate(every) for d in incoming(ys, k, dtype)],
    )
    pairs = [*zip(results, every[rank], strict=True)]
    pairs += [(t[n].grad, each.grad) for n, each in ts[rank].items() if each.grad is not None]
    for found, wanted in pairs:
        assert found.dtype == dtype and found.shape == wanted.shape, name
        error = (found.detach().cpu().double() - wanted).norm()
        assert error <= (1e-5 if dtype == FP32 else 0.02) * wanted.norm(), name


def both_passes(name, step, comm, dtype):
    t = tensors(comm.rank, comm.device, dtype)
    with torch.no_grad():
        unrecorded = as_tuple(CALLS[name][0](comm, t))
    results = as_tuple(step(comm, t))
    torch.autograd.backward(results, incoming(results, comm.rank, dtype))
    assert_right(name, comm.rank, results, t, dtype)
    for found, wanted in zip(results, unrecorded, strict=True):
        assert_same_bits(found.detach(), wanted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, these transports run as processes")
@pytest.mark.parametrize("name", CALLS)
def test_on_the_simulator(make_ranks, name):
    ranks = make_ranks(2, hidden=WIDTH)
    ranks.run(lambda comm, rank: both_passes(name, CALLS[name][0], comm, BF16))
    ranks.check()


def in_processes(rank, n, transport, compiler):
    dtype = BF16 if torch.cuda.is_available() else FP32
    comm = normfuse.Communicator(max_tokens=ROWS, hidden=WIDTH, dtype=dtype, transport=transport)
    for name, (ours, _) in CALLS.items():
        step = torch.compile(ours, fullgraph=True, backend=compiler) if compiler else ours
        both_passes(name, step, comm, dtype)
    comm.check()
    dist.barrier()


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize(
    "transport", ["torch", *(pytest.param(t, marks=pytest.mark.gpu) for t in ("native", "iris"))]
)
def test_between_processes(transport, compiler):
    spawn(in_processes, 2, transport, compiler)


def in_order(rank, n):
    comm = normfuse.Communicator(max_tokens=32, hidden=WIDTH, dtype=FP32, timeout=120.0)

    def unrelated(x, y, z, w):
        """No data ties these calls, in either pass."""
        first, second = comm.all_to_all(x), comm.reduce_scatter_rms_norm(y, None, w)[0]
        comm.all_reduce(x.detach())
        return first.sin().sum() + second.sin().sum() + comm.all_gather(z).sin().sum()

    def run(step, rows):
        leaves = [drawn((rows, WIDTH), 3 * rank + i, comm.device, FP32) for i in range(3)]
        leaves = [each.requires_grad_() for each in (*leaves, leaves[0][0].clone())]
        with collective_calls() as made:
            gradients = torch.autograd.grad(step(*leaves), leaves)
        return [op for op, *_ in made], gradients

    counter = CompileCounterWithBackend("inductor")
    compiled, graphs = torch.compile(unrelated, fullgraph=True, dynamic=True, backend=counter), []
    for rows in 6, 10:
        # One rank runs eagerly, so a moved call would also fail as a disagreement.
        found, wanted = run(compiled if rank == 0 else unrelated, rows), run(unrelated, rows)
        assert found[0] == wanted[0] and len(found[0]) == 7
        torch.testing.assert_close(found[1], wanted[1], rtol=1e-4, atol=1e-4)
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[1]
    comm.check()
    dist.barrier()


def test_inductor_keeps_the_order_of_both_passes():
    spawn(in_order, 2)


def block_by_block(rank, n, compiler):
    comm = normfuse.Communicator(max_tokens=2 * ROWS, hidden=WIDTH, dtype=FP32, timeout=120.0)

    def block(x, w):
        return comm.reduce_scatter_rms_norm(comm.all_gather(x).sin(), x, w)[0]

    def recomputed(x, w):
        return checkpoint(block, x, w, use_reentrant=False)

    def gradients(step):
        t = tensors(rank, comm.device, FP32)
        # Two microbatches of two blocks, all before any backward pass.
        losses = [step(step(t[name], t["w"]), t["v"]).sin().sum() for name in "xr"]
        for loss in losses:
            loss.backward()
        return [each.grad for each in t.values()]

    for step in block, recomputed:
        found = gradients(torch.compile(step, fullgraph=True, backend=compiler))
        torch.testing.assert_close(found, gradients(block), rtol=1e-4, atol=1e-4)
    comm.check()
    dist.barrier()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_several_compiled_calls_before_their_backward_passes(compiler):
    spawn(block_by_block, 2, compiler)


def skips_its_backward_pass(rank, n):
    comm = normfuse.Communicator(max_tokens=ROWS, hidden=WIDTH, dtype=FP32, timeout=20.0)
    x = tensors(rank, comm.device, FP32)["x"]
    y = comm.all_reduce(x)
    with pytest.raises(normfuse.CollectiveError):
        y.sum().backward() if rank == 0 else comm.all_reduce(x)
        comm.check()
    dist.barrier()


def test_a_backward_call_is_never_matched_with_a_forward_one():
    spawn(skips_its_backward_pass, 2)


def test_what_has_no_gradient_is_refused(group):
    with normfuse.Communicator(max_tokens=ROWS, hidden=128, device="cpu") as comm:
        x = torch.randn(ROWS, 128, dtype=BF16, requires_grad=True)
        experts = normfuse.Experts(x, torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1))
        for call in (
            lambda: comm.all_reduce(x, out=torch.empty_like(x)),
            lambda: comm.all_reduce(experts),
            lambda: comm.all_reduce_rms_norm(x, None, None, quant=normfuse.Fp8()),
            lambda: comm.all_reduce_rms_norm(x, None, None, residual_out=torch.empty_like(x)),
            lambda: comm.all_gather_dual_rms_norm(x, x[0, :8], x[0, :8], out=torch.empty_like(x)),
        ):
            with pytest.raises(RuntimeError, match=r"with out=\.\.\., quant=\.\.\. or Experts"):
                call()
        for transform in torch.vmap, torch.func.grad:
            with pytest.raises(NotImplementedError, match=r"collectives don't support torch\.func"):
                transform(lambda x: comm.all_reduce(x).sum())(x.detach()[None])
        with pytest.raises(ValueError, match="the weights cover 256 columns"):
            comm.all_gather_dual_rms_norm(x, x[0], x[0])
        with pytest.raises(ValueError, match="add_in must be None except"):
            comm.all_reduce_rms_norm(x, None, None, add_in=x)
