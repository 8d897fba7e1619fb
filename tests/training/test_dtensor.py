"""Sharded models and DTensors, against the unswapped model in one process."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import Linear

import normfuse
from ranks import spawn

WIDTH = 32
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, residual=None):
        u = x if residual is None else x + residual
        y = self.weight * (u * torch.rsqrt(u.pow(2).mean(-1, keepdim=True) + 0.1))
        return y if residual is None else (y, u)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = Norm(), Norm(), Norm()
        self.up, self.down = Linear(WIDTH, 2 * WIDTH), Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        y, total = self.second(self.down(self.up(self.first(x)).tanh()), x)
        return self.last(y + total)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sequence_parallel(model, mesh):
    plan = dict.fromkeys(("first", "second", "last"), SequenceParallel()) | {
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    return lambda x: distribute_tensor(x, mesh, [Shard(1)])


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return lambda x: x


def fsdp(model, mesh):
    fully_shard(model.first, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return lambda x: x


def both(model, mesh):
    place = sequence_parallel(model, mesh["tp"])
    fsdp(model, mesh["dp"])
    return place


def results_of(model, x, place=lambda x: x):
    x = place(x.clone()).requires_grad_()
    y = whole(model(x))
    y.sin().sum().backward()
    return [y, whole(x.grad), *(whole(each.grad) for each in model.parameters())]


def plans(rank, n, compiler):
    mesh = init_device_mesh("cpu", (n,))
    square = init_device_mesh("cpu", (2, n // 2), mesh_dim_names=("dp", "tp"))
    original, x = Block(), torch.randn(2, 8, WIDTH)
    wanted = results_of(copy.deepcopy(original), x)
    chosen = [both] if n == 4 else [sequence_parallel, tensor_parallel, fsdp]
    for plan in chosen:
        for swaps_first in (True,) if compiler else (True, False):
            model = copy.deepcopy(original)
            report = swaps_first and normfuse.nn.swap_norms(model)
            place = plan(model, square if plan is both else mesh)
            report = report or normfuse.nn.swap_norms(model)
            assert (len(report.swapped), report.left) == (3, {}), report
            if compiler:
                torch.compiler.reset()
                model.compile(backend=compiler, fullgraph=plan not in (fsdp, both))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "A swapped")
                assert_close(results_of(model, x, place), wanted)
            if plan is fsdp and not compiler:
                assert normfuse.nn.restore_norms(model) == ["first", "second", "last"]
                assert not isinstance(model.first, normfuse.nn.RMSNorm)
                model.zero_grad()
                assert_close(results_of(model, x, place), wanted)
    dist.barrier()


@pytest.mark.parametrize(
    ("ranks", "compiler"),
    [(2, None), (4, None), (2, "aot_eager"), (4, "aot_eager"), (2, "inductor")],
)
def test_a_plan_gives_one_process_its_results(ranks, compiler):
    spawn(plans, ranks, compiler)


def functions(rank, n):
    mesh = init_device_mesh("cpu", (n,))
    x, r, w = torch.randn(5, 3, WIDTH), torch.randn(5, 3, WIDTH), torch.randn(WIDTH)
    table, positions = torch.randn(8, WIDTH), torch.arange(5)
    calls = [
        lambda x, r, w, *_: [normfuse.rms_norm(x, w, memory_efficient=True)],
        lambda x, r, w, *_: normfuse.add_rms_norm(x, r, w, multiplier=0.5),
        lambda x, r, w, *_: normfuse.dual_rms_norm(x, w, r, None),
        lambda x, r, w, *_: normfuse.sandwich_rms_norm(x, r, w, w),
        lambda x, r, w, *_: [normfuse.gated_rms_norm(x, r, w, group_size=8)],
        lambda x, r, w, *rest: normfuse.qk_rms_norm_rope(x, r, w, w, *rest),
    ]

    def run(call, *tensors):
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]
        ys = call(*leaves, *tensors[3:])
        sum(whole(y).sin().sum() for y in ys).backward()
        return ys, [*map(whole, ys), *(whole(each.grad) for each in leaves)]

    def placed(tensor, placement):
        if placement.is_partial():
            return DTensor.from_local(tensor / n, mesh, [placement])
        return distribute_tensor(tensor, mesh, [placement])

    # Five rows, and three, split unevenly.
    for at in Shard(0), Shard(1), Replicate(), Shard(2), Partial():
        same = [placed(each, Replicate()) for each in (w, table, positions)]
        for call in calls:
            ys, found = run(call, placed(x, at), placed(r, at), *same)
            assert_close(found, run(call, x, r, w, table, positions)[1])
            if at in (Shard(0), Shard(1), Replicate()):  # then nothing is sent
                assert {y.placements for y in ys} == {(at,)}
    rows = placed(x, Shard(0))
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        normfuse.rms_norm(rows, out=rows)
    with torch.inference_mode():
        y = normfuse.rms_norm(placed(x, Shard(1)), placed(w, Shard(0)))
        assert torch.equal(whole(y), normfuse.rms_norm(x, w))

    # SequenceParallel takes plain inputs for shards, and by itself would drop the residual.
    module = normfuse.nn.RMSNorm(WIDTH)
    wanted = module(x[:4], r[:4])
    parallelize_module(module, mesh, SequenceParallel(sequence_dim=0))
    shards = x[:4].chunk(n)[rank], r[:4].chunk(n)[rank]
    for step in module, torch.compile(module, fullgraph=True, backend="aot_eager"):
        assert_close([whole(y) for y in step(*shards)], list(wanted))

    # A swapped norm whose rows are split leaves them so, as its own code does.
    norm = Norm()
    wanted = norm(x)
    norm.weight = torch.nn.Parameter(placed(norm.weight.detach(), Shard(0)))
    assert normfuse.nn.swap_norms(norm).swapped
    with pytest.warns(RuntimeWarning, match="runs its own code, as its input is sharded within"):
        y = norm(placed(x, Shard(2)))
    torch.testing.assert_close(whole(y), wanted)
    dist.barrier()


def test_every_function_at_every_placement():
    spawn(functions, 2)


def on_the_kernels(rank, n):
    mesh = init_device_mesh("cuda", (n,))
    original, x = Block().cuda(), torch.randn(2, 8, WIDTH, device="cuda")
    wanted = results_of(copy.deepcopy(original), x)
    for compiles in False, True:
        model = copy.deepcopy(original)
        normfuse.nn.swap_norms(model)
        place = sequence_parallel(model, mesh)
        found = results_of(torch.compile(model, fullgraph=True) if compiles else model, x, place)
        assert_close(found, wanted)


@pytest.mark.gpu
def test_on_a_gpu():
    """One rank, since gloo cannot gather GPU tensors and NCCL cannot share a GPU."""
    spawn(on_the_kernels, 1)
