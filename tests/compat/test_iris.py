"""The drop-in module for TokenSpeed's Iris collectives, over real processes."""

import pytest
import torch
import torch.distributed as dist

from compat.processes import everyones, own_and_sum, rank_device
from normfuse.compat import iris
from oracle import assert_norm, assert_same_bits
from ranks import spawn


def check_all_reduce(pg, group, rank):
    state = iris.create_iris_state(pg, rank, 20000, torch.float16, 1 << 20, rank_device())
    settings = state.group, state.rank_in_group, state.max_numel, state.dtype, state.heap_size
    assert settings == (pg, rank, 20000, torch.float16, 1 << 20)
    assert (state.world_size, state.device, state.config) == (len(group), rank_device(), None)
    results = []
    for shape in [(), (0, 5), (7,), (2, 4096), (5, 3, 111), (19999,), (20000, 1), (2, 10000)]:
        x, total = own_and_sum(group, *shape, dtype=torch.float16)
        results.append((iris.iris_all_reduce(state, x, dist.ReduceOp.SUM), total))
        assert_same_bits(x, own_and_sum(group, *shape, dtype=torch.float16)[0])
    for result, total in results:  # later calls have left earlier results alone
        assert_same_bits(result, total)
    assert_same_bits(state.all_reduce(x.t(), safe=False), total.t())

    with pytest.raises(ValueError, match="20001 elements, but max_numel is 20000"):
        state.all_reduce(x.new_zeros(20001))
    with pytest.raises(ValueError, match=r"must be ReduceOp\.SUM"):
        state.all_reduce(x, dist.ReduceOp.MAX)
    with pytest.raises(ValueError, match="async_op must be False"):
        state.all_reduce(x, async_op=True)
    with pytest.raises(TypeError, match="has dtype float32"):
        state.all_reduce(x.float())
    with pytest.raises(ValueError, match=f"rank_in_group is {rank + 1}, but"):
        iris.IrisAllReduce(pg, rank + 1, 8)


def check_later_keywords_and_parameters(pg, group, rank):
    """The keywords are those of tokenspeed-kernel 0.1.4."""
    state = iris.create_iris_state(
        group=pg, rank_in_group=rank, staged_max_numel=1024, producer_direct_max_numel=64,
        attnres_max_numel=0, attnres_max_rows=0, enable_lamport=False, moe_tail_max_rows=0,
        dtype=torch.bfloat16, heap_size=None, device=None,
    )  # fmt: skip
    assert state.staged_max_numel == state.max_numel == 1024
    x, total = own_and_sum(group, 6, 128)
    x = torch.nn.Parameter(x)
    assert_same_bits(state.all_reduce(x), total)
    for sizes in [{}, {"max_numel": 8, "staged_max_numel": 8}]:
        with pytest.raises(TypeError, match="exactly one of max_numel and staged_max_numel"):
            iris.create_iris_state(pg, rank, **sizes)

    state = iris.create_iris_rsag_state(pg, rank, 6, 128)
    assert_same_bits(state.all_gather(state.reduce_scatter(x, 6).requires_grad_(), 6), total)

    state = iris.create_iris_ar_rmsnorm_state(pg, rank, 6, 128)
    residual, other, *outputs = (t.requires_grad_() for t in everyones((6, 7, 8, 9), 6, 128))
    y, residual_out = state.fused(x, residual, other[0], 0.5, *outputs)
    assert y is outputs[0] and residual_out is outputs[1]
    assert_norm(y, total, residual, other[0], 0.5, residual_out)


def check_rsag(pg, group, rank):
    state, ranks = iris.create_iris_rsag_state(pg, rank, 8, 200), len(group)
    assert (state.max_tokens, state.hidden_size, state.world_size) == (8, 200, ranks)
    even = {2: [4, 3], 3: [3, 2, 2]}[ranks]
    uneven = {2: [0, 7], 3: [2, 0, 5]}[ranks]
    assert state.get_token_dist(7) == even
    x, total = own_and_sum(group, 7, 200)
    for counts, given in [(even, {"tp_num_tokens": 7}), (uneven, {"token_list_in_group": uneven})]:
        everything, count, offset = state.get_context(counts)
        assert (everything, count) == (7, counts[rank])
        own = state.reduce_scatter(x, **given)
        assert_same_bits(own, total.split(counts)[rank])
        assert_same_bits(own, total[offset : offset + count])
        assert_same_bits(state.all_gather(own, **given), total)
        assert_same_bits(state.all_gather(own[:, :33], **given, safe=False), total[:, :33])
    with pytest.raises(ValueError, match="either tp_num_tokens or token_list_in_group"):
        state.reduce_scatter(x)


def check_fused(pg, group, rank, persistent):
    state = iris.create_iris_ar_rmsnorm_state(pg, rank, 8, 2880, persistent=persistent)
    assert (state.max_token_num, state.hidden_dim, state.persistent) == (8, 2880, persistent)
    iris.IRIS_AR_RMSNORM_STATES[group, persistent] = state
    x, total = own_and_sum(group, 5, 2880)
    residual, other = everyones((8, 9), 5, 2880)
    y, residual_out = iris.iris_allreduce_residual_rmsnorm(state, x, residual, other[0])
    assert_norm(y, total, residual, other[0], 1e-6, residual_out)
    results = iris.iris_allreduce_residual_rmsnorm(
        state, x, residual, other[0], 0.5, y, residual_out
    )
    assert results[0] is y and results[1] is residual_out
    assert_norm(y, total, residual, other[0], 0.5, residual_out)
    assert_same_bits(x, own_and_sum(group, 5, 2880)[0])


def every_state(rank, n):
    pair = dist.new_group([0, 2])
    for pg, group in [(dist.group.WORLD, (0, 1, 2)), (pair, (0, 2))]:
        if rank in group:
            check_all_reduce(pg, group, group.index(rank))
            check_later_keywords_and_parameters(pg, group, group.index(rank))
            check_rsag(pg, group, group.index(rank))
            check_fused(pg, group, group.index(rank), persistent=False)
            check_fused(pg, group, group.index(rank), persistent=True)
    dist.barrier()


def test_every_state_on_three_ranks_and_on_a_sub_group():
    spawn(every_state, 3)
