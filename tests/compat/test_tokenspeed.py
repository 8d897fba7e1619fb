"""What TokenSpeed 0.1.1 asks of comm_ops. Checks share processes, which start slowly."""

import inspect
import socket
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter

from compat.processes import assert_equal, everyones, own_and_sum, rank_device
from normfuse.compat import comm_ops, iris
from normfuse.compat.comm_ops import FusionOp, FusionParams, process_group_manager, workspaces
from oracle import assert_norm, assert_same_bits
from ranks import captured, spawn

# Every name that its runtime imports from comm_ops, with the parameters that it has there.
IMPORTED = {
    "acquire_all_reduce_outputs": "shapes like group backend op",
    "all_gather": "tensor group dim backend",
    "all_gather_single": "output input group backend",
    "all_reduce": "tensor group backend op",
    "all_to_all_head_scatter": "x group output_split_sizes backend",
    "all_to_all_single": "output input group backend output_split_sizes input_split_sizes",
    "all_to_all_transpose": "x group input_split_sizes backend",
    "can_acquire_all_reduce_outputs": "shapes like group backend op",
    "pp_recv": "size dtype device src_group_index group backend",
    "pp_send": "tensor dst_group_index group backend",
    "prepare_all_reduce_buffers": "group",  # and keywords, which `buffers` below passes
    "prepare_all_reduce_fusion": "group hidden_dim max_token_num",
    "prepare_all_reduce_lane": "group hidden_dim backend",
    "reduce_scatter": "tensor group backend",
    "token_all_gather": "tensor group scattered_num_tokens backend",
    "token_all_gather_rows": "rows group scattered_num_tokens backend",
    "token_reduce_scatter": "tensor group scattered_num_tokens backend",
}
DTYPES = torch.bfloat16, torch.float32, torch.int64, torch.int8, torch.float8_e4m3fn


def test_the_runtimes_imports_have_their_parameters():
    assert comm_ops.COMM_ONESHOT_MAX_BYTES == 2 * 1024 * 1024
    assert set(IMPORTED) <= set(comm_ops.__all__)
    for name, expected in IMPORTED.items():
        parameters = inspect.signature(getattr(comm_ops, name)).parameters.values()
        assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == expected.split()


def assert_moved(actual, expected):
    """torch cannot compare FP8."""
    assert actual.dtype == expected.dtype and actual.device == expected.device
    assert_equal(actual.double(), expected.double())


def check_tuples(group, rank):
    shapes, like = ((3, 256), (5,)), torch.empty(0, dtype=torch.float16, device=rank_device())
    assert comm_ops.can_acquire_all_reduce_outputs(shapes, like, group) is False
    outputs = comm_ops.acquire_all_reduce_outputs(shapes, like, group)
    pairs = [own_and_sum(group, *shape, dtype=like.dtype) for shape in shapes]
    for output, (x, _) in zip(outputs, pairs, strict=True):
        output.copy_(x)
    pairs.append(own_and_sum(group, 4, dtype=torch.int64))
    results = comm_ops.all_reduce((*outputs, pairs[-1][0]), group)
    assert type(results) is tuple
    for result, (_, total) in zip(results, pairs, strict=True):
        assert_equal(result, total)
    terms = everyones(group, 4, dtype=torch.float32)
    (largest,) = comm_ops.all_reduce([terms[rank]], group, op=dist.ReduceOp.MAX)
    assert_equal(largest, torch.stack(terms).amax(0))


def check_gathers(group, rank, dtype):
    chunks = everyones(group, 2, 3, dtype=dtype)
    output = chunks[0].new_zeros(2 * len(group), 3)
    assert comm_ops.all_gather_single(output, chunks[rank], group) is None
    assert_moved(output, torch.cat(chunks))
    for width in (1, 3):
        counts = [3, 0, 1][: len(group)]
        (whole,) = everyones([5], sum(counts), width, dtype=dtype)
        own = whole.split(counts)[rank]
        assert_moved(comm_ops.token_all_gather_rows(own, group, counts), whole)


def check_split_sizes(group, rank, dtype):
    ranks = len(group)
    # sizes[i][j] rows go from i to j. Rank 0's are equal, but the others' are not.
    sizes = [row[:ranks] for row in [[2, 2, 2], [2, 0, 1], [2, 4, 3]][:ranks]]
    inputs = [everyones([r], sum(sizes[r]), 2, 3, dtype=dtype)[0] for r in range(ranks)]
    parts = [inputs[r].split(sizes[r])[rank] for r in range(ranks)]
    received = [len(part) for part in parts]
    output = inputs[0].new_zeros(sum(received), 2, 6)[..., ::2]
    comm_ops.all_to_all_single(output, inputs[rank], group, None, received, sizes[rank])
    assert_moved(output, torch.cat(parts))

    inputs = [everyones([r], ranks * r, 3, dtype=dtype)[0] for r in range(ranks)]
    output = inputs[0].new_zeros(sum(range(ranks)), 3)
    comm_ops.all_to_all_single(output, inputs[rank], group, output_split_sizes=list(range(ranks)))
    assert_moved(output, torch.cat([inputs[r][rank * r :][:r] for r in range(ranks)]))


def check_transposes(group, rank, dtype):
    ranks = len(group)
    for counts in [[2] * ranks, [3, 0, 1][:ranks], [0] * ranks]:
        (whole,) = everyones([5], sum(counts), 2 * ranks, 3, dtype=dtype)
        own_heads, own_tokens = whole[:, 2 * rank : 2 * rank + 2], whole.split(counts)[rank]
        found = comm_ops.all_to_all_transpose(own_heads.flatten(1), group, counts)
        assert_moved(found, own_tokens.flatten(1))
        assert_moved(comm_ops.all_to_all_head_scatter(own_tokens, group, counts), own_heads)


def check_pipeline(group, rank, dtype):
    for shape in [(3, 5), (), (0, 4)]:
        stages = [each.t() for each in everyones(group, *shape, dtype=dtype)]
        if rank > 0:
            found = comm_ops.pp_recv(shape[::-1], dtype, rank_device(), rank - 1, group)
            assert_moved(found, stages[rank - 1])
        if rank + 1 < len(group):
            assert comm_ops.pp_send(stages[rank], rank + 1, group) is None


def fused_calls(group, rank, x, residual, weight):
    """The tensors that the three fused collectives return. The ranks divide x's rows evenly."""
    own = residual.chunk(len(group))[rank]
    reduce = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual, weight)
    scatter = FusionParams(FusionOp.RS_RESIDUAL_RMS_NORM, own, weight, add_in=own)
    gather = FusionParams(FusionOp.AG_DUAL_RMS_NORM, None, weight[:64], 1e-6, weight[64:96])
    return [
        *comm_ops.fused_all_reduce(x, rank, group, None, reduce)[:2],
        *comm_ops.fused_reduce_scatter(x, rank, group, None, scatter)[:2],
        *comm_ops.fused_all_gather(own, rank, group, fusion_params=gather)[:3],
    ]


def check_parameters(group, rank):
    """test_comm_ops.py holds the calls on plain tensors to the oracle."""
    ranks, counts = len(group), [5, 1, 0][: len(group)]

    def every_call(wrap):
        x, residual, other = map(wrap, everyones((rank, 8, 9), 6, 128))
        gathered, even, uneven = (wrap(x.new_zeros(rows, 128)) for rows in (6 * ranks, 6, 6))
        comm_ops.all_gather_single(gathered, x, group)
        comm_ops.all_to_all_single(even, x, group)
        comm_ops.all_to_all_single(uneven, x, group, input_split_sizes=[6 // ranks] * ranks)
        results = [
            comm_ops.all_reduce(x, group),
            comm_ops.all_reduce(x, group, op=dist.ReduceOp.MAX),
            comm_ops.all_gather(x, group),
            comm_ops.reduce_scatter(x, group),
            comm_ops.token_reduce_scatter(x, group, counts),
            comm_ops.token_all_gather(x[: counts[rank]], group, counts),
            comm_ops.all_to_all_transpose(x, group, counts),
            *fused_calls(group, rank, x, residual, other[0]),
        ]
        assert not any(result.requires_grad for result in results)
        results[0] += x  # torch refuses this for a view that was made under no_grad()
        return *results, gathered, even, uneven

    for found, expected in zip(every_call(Parameter), every_call(torch.clone), strict=True):
        assert_same_bits(found, expected)


def check_bad_input(group, rank):
    x, to_all = torch.ones(3, 6, device=rank_device()), comm_ops.all_to_all_single
    out, other = torch.zeros_like(x), [0, 0, 0]
    other[rank - 1] = 3
    calls = {
        "empty sequence": lambda: comm_ops.all_reduce((), group),
        "shapes is empty": lambda: comm_ops.acquire_all_reduce_outputs((), x, group),
        "rows has shape": lambda: comm_ops.token_all_gather_rows(x[0], group, [6, 6, 6]),
        "input_split_sizes is .* 3 rows among 3": lambda: to_all(out, x, group, None, None, [3, 0]),
        r"output_split_sizes is \[4, -1": lambda: to_all(out, x, group, None, [4, -1, 0]),
        r"output_split_sizes is \[1, 1, 2": lambda: to_all(out, x, group, None, [1, 1, 2]),
        "send itself 24 bytes, but receive 0": lambda: to_all(out, x, group, None, other),
        "must have two dimensions": lambda: comm_ops.all_to_all_transpose(x[0], group, [2, 2, 2]),
        "multiple of 3 heads": lambda: comm_ops.all_to_all_head_scatter(x[:, None], group, [3] * 3),
        "x has 3 tokens": lambda: comm_ops.all_to_all_head_scatter(x[..., None], group, [1] * 3),
        "this rank's own index": lambda: comm_ops.pp_send(x, rank, group),
        "src_group_index is -1": lambda: comm_ops.pp_recv((1,), x.dtype, x.device, -1, group),
        "max_token_num is 0": lambda: comm_ops.prepare_all_reduce_fusion(group, 128, 0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"tensor\[1\] must be a tensor"):
        comm_ops.all_reduce((x, None), group)
    assert not out.any()


def buffers(group, numel, dtype):
    return comm_ops.prepare_all_reduce_buffers(
        group, staged_max_numel=numel // 2, producer_direct_max_numel=numel, attnres_max_numel=0,
        attnres_max_rows=0, enable_lamport=False, moe_tail_max_rows=0, dtype=dtype, backend=None,
    )  # fmt: skip


def no_new_communicator():
    return mock.patch.object(workspaces, "Communicator", side_effect=AssertionError("made one"))


def check_sums(group, shapes, dtype):
    with no_new_communicator():
        for shape in shapes:
            x, total = own_and_sum(group, *shape, dtype=dtype)
            assert_equal(comm_ops.all_reduce(x, group), total)


def check_preparing(group, rank):
    """Each step asks for more than the earlier ones have made."""
    assert comm_ops.prepare_all_reduce_fusion(group, 1000, 1200) is True
    for dtype, rows in [(torch.bfloat16, 1200), (torch.float16, 6)]:
        x, total = own_and_sum(group, rows, 1000, dtype=dtype)
        residual, other = everyones((8, 9), rows, 1000, dtype=dtype)
        with no_new_communicator():
            assert comm_ops.prepare_all_reduce_fusion(group, 512, 8) is True
            y, residual_out, *_ = fused_calls(group, rank, x, residual, other[0])
        assert_norm(y, total, residual, other[0], 1e-6, residual_out, round_sum=True)
    with pytest.raises(AssertionError, match="made one"):
        check_sums(group, [(2, 128)], torch.float32)
    assert comm_ops.prepare_all_reduce_fusion(group, 128, 2, dtype=torch.float32) is True
    check_sums(group, [(2, 128)], torch.float32)

    for width in (3000, 20000):
        assert comm_ops.prepare_all_reduce_lane(group, width) is True
        rows = comm_ops.COMM_ONESHOT_MAX_BYTES // 2 // width
        check_sums(group, [(1, width), (rows, width)], torch.float16)

    assert buffers(group, 0, torch.float32) is buffers(group, 8, torch.int32) is False
    assert buffers(group, 1_200_000, torch.float32) is True
    check_sums(group, [(1_200_000,), (6000, 200), (75, 16000), (7,)], torch.float32)


def check_a_new_world(group, rank, folder):
    def state():  # as TokenSpeed keeps them, but under a key that outlives the group
        if group not in iris.IRIS_AR_RMSNORM_STATES:
            made = iris.create_iris_ar_rmsnorm_state(dist.group.WORLD, rank, 2, 128)
            iris.IRIS_AR_RMSNORM_STATES[group] = made
        return iris.IRIS_AR_RMSNORM_STATES[group]

    pair = (1,) if rank == 1 else (0, 2)
    (x, total), (pair_x, pair_total) = own_and_sum(group, 2, 128), own_and_sum(pair, 2, 128)
    for attempt, sets_up in enumerate([False, True]):
        old = [weakref.ref(workspaces.communicator(group, x, 2)), weakref.ref(state())]
        dist.barrier()
        dist.destroy_process_group()
        assert [each() for each in old] == [None, None]
        assert not process_group_manager.has_process_group("gloo", group)
        assert iris.IRIS_AR_RMSNORM_STATES.get(group) is None
        store = dist.FileStore(f"{folder}/{attempt}", len(group))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(group))
        if sets_up:
            process_group_manager.init_process_group(group)
        assert_equal(comm_ops.all_reduce(x, group), total)
        y, residual_out = state().fused(x, total, total[0], 1e-6)
        assert_norm(y, total, total, total[0], 1e-6, residual_out)

        with pytest.raises(KeyError, match="init_process_group"):
            comm_ops.all_reduce(pair_x, pair)
        process_group_manager.init_process_group(pair)
        assert_equal(comm_ops.all_reduce(pair_x, pair), pair_total)

    dist.barrier()
    dist.destroy_process_group(process_group_manager.get_device_process_group(pair))
    process_group_manager.init_process_group(pair)
    assert_equal(comm_ops.all_reduce(pair_x, pair, op=None), pair_total)


def on_three_ranks(rank, n):
    world, pair = (0, 1, 2), (1,) if rank == 1 else (0, 2)
    process_group_manager.register_process_group("gloo", world, process_group=dist.group.WORLD)
    process_group_manager.init_process_group(pair)
    assert process_group_manager.get_device_process_group(world) is dist.group.WORLD
    check_preparing(world, rank)
    check_bad_input(world, rank)
    check_tuples(world, rank)
    check_parameters(world, rank)
    for group, dtypes in [(world, DTYPES), (pair, DTYPES[:1])]:
        for dtype in dtypes:
            for check in (check_gathers, check_split_sizes, check_transposes, check_pipeline):
                check(group, group.index(rank), dtype)
    dist.barrier()


def test_every_function_on_three_ranks_and_on_a_sub_group():
    spawn(on_three_ranks, 3)


def check_new_worlds_on_one_port(group, rank, port):
    """If a cache held on to an old world, the new one would find that one's store still serving."""
    for _ in range(3):
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5 if rank else 0)  # for rank 0's server to stop
        dist.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=30), len(group), rank
        )
        assert dist.group.WORLD.get_group_store().add(f"visits/{rank}", 1) == 1
        process_group_manager.init_process_group(group)
        assert comm_ops.all_reduce(torch.ones(1), group).item() == len(group)
        states = iris.IRIS_AR_RMSNORM_STATES
        states[port] = iris.create_iris_ar_rmsnorm_state(dist.group.WORLD, rank, 1, 8, device="cpu")


def in_new_worlds(rank, n, folder, port):
    process_group_manager.init_process_group((0, 1, 2))
    check_a_new_world((0, 1, 2), rank, folder)
    check_new_worlds_on_one_port((0, 1, 2), rank, port)
    dist.barrier()


def test_groups_and_workspaces_do_not_outlive_their_world(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spawn(in_new_worlds, 3, str(tmp_path), port)


@pytest.mark.parametrize("look_up", ["get", "__getitem__", "__contains__", "setdefault"])
def test_a_destroyed_group_is_forgotten_even_if_its_store_is_held(group, look_up):
    states, pg = type(iris.IRIS_AR_RMSNORM_STATES)(), dist.new_group([0])
    states["old"] = iris.create_iris_ar_rmsnorm_state(pg, 0, 2, 128, device="cpu")
    kept = states["kept"] = iris.create_iris_ar_rmsnorm_state(group, 0, 2, 128, device="cpu")
    manager, _store = comm_ops.ProcessGroupManager(), pg.get_group_store()
    manager.register_process_group("gloo", (0,), pg)
    dist.destroy_process_group(pg)
    assert not manager.has_process_group("gloo", (0,))
    if look_up == "__getitem__":
        with pytest.raises(KeyError):
            states["old"]
    else:
        assert not getattr(states, look_up)("old")
    assert [state for state in states.values() if state] == [kept]


def test_prepared_calls_compile(group):
    assert comm_ops.prepare_all_reduce_fusion((0,), 128, 2)
    x, residual, other = everyones((0, 8, 9), 2, 128)
    weight = Parameter(other[0])

    def step(x):
        params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual, weight)
        return comm_ops.fused_all_reduce(comm_ops.all_reduce(x, (0,)), 0, (0,), None, params)

    y, residual_out, _, _ = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert_norm(y, x, residual, weight, 1e-6, residual_out, round_sum=True)


def capturing(rank, n):
    group, results = tuple(range(n)), []
    process_group_manager.init_process_group(group)
    x, total = own_and_sum(group, 6, 4096)
    residual, other = everyones((8, 9), 6, 4096)
    weight = Parameter(other[0])
    assert comm_ops.prepare_all_reduce_fusion(group, 4096, 64) is True

    def step():
        params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual, weight)
        results.extend(comm_ops.fused_all_reduce(x, rank, group, None, params)[:2])
        results.append(comm_ops.all_reduce(x, group))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = captured(step)
    for _ in range(2):
        graph.replay()
        y, residual_out, plain = results
        assert_norm(y, total, residual, weight, 1e-6, residual_out, round_sum=True)
        assert_equal(plain, total)
        x.neg_()
        total.neg_()
    torch.cuda.synchronize()
    dist.barrier()


@pytest.mark.gpu
def test_a_graph_is_captured_right_after_preparing():
    spawn(capturing, 2)
