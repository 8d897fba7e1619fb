"""The drop-in module for TokenSpeed's comm_ops, over real processes."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from compat.processes import assert_equal, balanced, everyones, own_and_sum, rank_device
from normfuse.compat import comm_ops
from normfuse.compat.comm_ops import FusionOp, FusionParams, process_group_manager, workspaces
from normfuse.spec import flags
from oracle import assert_fp8, assert_norm, assert_same_bits, scales_of
from ranks import spawn
from watch import collective_calls

WIDTH, FIRST, SECOND = 448, 256, 128  # a gathered row is [first | second | rest]


def check_plain(group, shape, dtype):
    """`shape` is that of one rank's chunk."""
    ranks, rank = len(group), group.index(dist.get_rank())
    chunks = everyones(group, *shape, dtype=dtype)
    for dim in {0, -1, len(shape) // 2}:
        assert_equal(comm_ops.all_gather(chunks[rank], group, dim), torch.cat(chunks, dim))
    output = torch.zeros_like(torch.stack(chunks))
    comm_ops.all_gather_into_tensor(output, chunks[rank], group)
    assert_equal(output, torch.stack(chunks))

    whole = ranks * shape[0], *shape[1:]
    inputs, (x, total) = (
        everyones(group, *whole, dtype=dtype),
        own_and_sum(group, *whole, dtype=dtype),
    )
    sizes, output = [shape[0]] * ranks, torch.zeros_like(x)
    comm_ops.all_to_all_single(output, x, group)
    assert_equal(output, torch.cat([each.split(sizes)[rank] for each in inputs]))
    assert_equal(comm_ops.all_reduce(x, group), total)
    assert_equal(comm_ops.reduce_scatter(x, group), total.split(sizes)[rank])

    counts = [0, *balanced(len(x), ranks - 1)] if ranks > 1 else [len(x)]
    own = comm_ops.token_reduce_scatter(x, group, counts)
    assert_equal(own, total.split(counts)[rank])
    assert_equal(comm_ops.token_all_gather(own, group, counts), total)
    assert_equal(x, inputs[rank])


def plain_functions(rank, n):
    group = tuple(range(n))
    process_group_manager.init_process_group(group)
    for shape in [(2, 256), (5,), (2, 3, 7), (1, 20001), (0, 256)]:
        check_plain(group, shape, torch.bfloat16)
    for dtype in (torch.float16, torch.float32, torch.int64, torch.int8):
        check_plain(group, (3, 5), dtype)

    terms = everyones(group, 3, 256, dtype=torch.float32)
    x, backend = terms[rank], comm_ops.get_global_backend()
    assert_equal(comm_ops.all_reduce(x, group, op=dist.ReduceOp.MAX), torch.stack(terms).amax(0))
    assert_equal(comm_ops.all_gather(x, group), torch.cat(terms, -1))
    assert_equal(backend.all_gather(x, group), torch.cat(terms, 0))
    long, total = own_and_sum(group, (1 << 20) + 3)  # more than any row may hold
    assert_equal(comm_ops.all_reduce(long, group), total)
    in_place, strided = x.repeat(n, 1, 1), x.new_zeros(n, 3, 512)[..., ::2]
    for output, own in [(in_place, in_place[rank]), (strided, x)]:
        comm_ops.all_gather_into_tensor(output, own, group)
        assert_equal(output, torch.stack(terms))
    for params in (None, FusionParams(residual=x, block_quant_fp8=True)):
        total, given = own_and_sum(group, 3, 256, dtype=torch.float32)[1], {"fusion_params": params}
        assert_equal(comm_ops.fused_all_reduce(x, rank, group, **given), total)
        assert_equal(comm_ops.fused_reduce_scatter(x, rank, group, **given), total[rank][None])
        assert_equal(comm_ops.fused_all_gather(x, rank, group, **given), torch.cat(terms, -1))
        assert_equal(comm_ops.fused_all_gather(x, rank, group, 0, **given), torch.cat(terms))
    check_bad_input(x, rank, group)
    dist.barrier()


def check_bad_input(x, rank, group):
    norm = FusionParams(FusionOp.RESIDUAL_RMS_NORM, x, x[0])
    calls = {
        "multiple of the 3 ranks": lambda: comm_ops.reduce_scatter(x[:2], group),
        "input has shape": lambda: comm_ops.all_to_all_single(x[:2], x[:2], group),
        "output has 768 elements": lambda: comm_ops.all_gather_into_tensor(x.clone(), x, group),
        "dim is 2": lambda: comm_ops.all_gather(x, group, 2),
        "must split 3 tokens": lambda: comm_ops.token_reduce_scatter(x, group, [1, 1, 2]),
        "x has 3 rows": lambda: comm_ops.token_all_gather(x, group, [1, 1, 1]),
        "must be the index": lambda: comm_ops.fused_all_reduce(
            x, (rank + 1) % 3, group, None, norm
        ),
        "norm_weight is None": lambda: comm_ops.fused_all_reduce(
            x, rank, group, None, dataclasses.replace(norm, norm_weight=None)
        ),
        "ascending ranks": lambda: process_group_manager.init_process_group((0, 3)),
        "process group holds": lambda: process_group_manager.register_process_group(
            "gloo", (0, 1), dist.group.WORLD
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(KeyError, match="init_process_group"):
        comm_ops.all_reduce(x, (0, 1))


def test_plain_functions():
    spawn(plain_functions, 3)


def assert_result(first, scale, y, is_fp8):
    """`y` is the 16-bit result, which has been checked against the oracle."""
    if is_fp8:
        assert_same_bits(scale, scales_of(y, 128))
        assert scale.numel() == 0 or scale.stride() == (1, (len(y) + 3) // 4 * 4)
        assert_fp8(first, y, scale)
    else:
        assert_same_bits(first, y)
        assert scale is None


def fusion_params(op, group, rows, add_in=False, residual_reduce_scattered=False, **fields):
    """Every field is set, those of other operations too. Also (the whole residual, add_in)."""
    residual, extra, weights = everyones((7, 8, 9), max(rows, 2), FIRST)
    residual, extra = residual[:rows], extra[:rows]

    def own(tensor):
        return tensor.split(balanced(rows, len(group)))[group.index(dist.get_rank())].clone()

    is_own = residual_reduce_scattered or op == FusionOp.RS_RESIDUAL_RMS_NORM
    tensors = own(residual) if is_own else residual.clone(), weights[0], 0.25, weights[1, :SECOND]
    rest = 2.0, own(extra) if add_in else None, residual_reduce_scattered
    return FusionParams(op, *tensors, *rest, **fields), residual, extra, own


def check_all_reduce(group, rows, **fields):
    p, residual, _, own = fusion_params(FusionOp.RESIDUAL_RMS_NORM, group, rows, **fields)
    (x, total), rank = own_and_sum(group, rows, FIRST), group.index(dist.get_rank())
    simplest = FusionParams(p.fusion_op, residual, p.norm_weight, p.eps)
    y, whole_out, _, _ = comm_ops.fused_all_reduce(x, rank, group, None, simplest)
    assert_norm(y, total, residual, p.norm_weight, p.eps, whole_out, round_sum=True)

    first, residual_out, scale, partial = comm_ops.fused_all_reduce(x, rank, group, None, p)
    assert_result(first, scale, y, p.block_quant_fp8)
    assert_same_bits(residual_out, own(whole_out) if p.residual_reduce_scattered else whole_out)
    first.zero_()
    if p.has_partial_norm_out:
        assert_same_bits(partial, own(y))
    else:
        assert partial is None
    assert_same_bits(x, own_and_sum(group, rows, FIRST)[0])
    assert_same_bits(p.residual, own(residual) if p.residual_reduce_scattered else residual)


def check_reduce_scatter(group, rows, **fields):
    p, residual, extra, own = fusion_params(FusionOp.RS_RESIDUAL_RMS_NORM, group, rows, **fields)
    (x, total), rank = own_and_sum(group, rows, FIRST), group.index(dist.get_rank())
    total = own(total if p.add_in is None else total + extra)
    simplest = FusionParams(p.fusion_op, p.residual, p.norm_weight, p.eps, add_in=p.add_in)
    y, _, _ = comm_ops.fused_reduce_scatter(x, rank, group, None, simplest)

    first, residual_out, scale = comm_ops.fused_reduce_scatter(x, rank, group, None, p)
    assert_norm(y, total, own(residual), p.norm_weight, p.eps, residual_out, round_sum=True)
    assert_result(first, scale, y, p.block_quant_fp8)
    assert_same_bits(x, own_and_sum(group, rows, FIRST)[0])
    assert_same_bits(p.residual, own(residual))


def check_all_gather(group, rows, **fields):
    rows = fields["total_num_tokens"] or 2 * len(group)
    p, _, _, own = fusion_params(FusionOp.AG_DUAL_RMS_NORM, group, rows, **fields)
    (whole,), rank = everyones([5], rows, WIDTH), group.index(dist.get_rank())
    x, (first_part, second_part, _) = own(whole), whole.split([FIRST, SECOND, 64], 1)
    simplest = dataclasses.replace(p, block_quant_fp8=False)
    y1 = comm_ops.fused_all_gather(x, rank, group, fusion_params=simplest)[1]
    assert_norm(y1, first_part, None, p.norm_weight, p.eps)

    gathered, first, y2, scale = comm_ops.fused_all_gather(x, rank, group, fusion_params=p)
    assert_result(first, scale, y1, p.block_quant_fp8)
    assert_norm(y2, second_part, None, p.norm_weight_2, p.eps_2)
    assert_same_bits(x, own(whole))
    y2.copy_(second_part)  # through the view, this undoes the only change to the gathered rows
    assert_same_bits(gathered, whole)


def combinations(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


BOTH = False, True
SHARED_FIELDS = {
    "block_quant_fp8": BOTH,
    "trigger_completion_at_end": BOTH,
    "fp32_acc": BOTH,
    "max_sm_to_use": (None, 1),
    "max_token_num": (0, 2),  # less than a call has: it is only a hint
}
OWN_FIELDS = {
    check_all_reduce: {"residual_reduce_scattered": BOTH, "has_partial_norm_out": BOTH},
    check_reduce_scatter: {"add_in": BOTH},
    check_all_gather: {"total_num_tokens": (0, 5)},
}


def every_combination(rank, n):
    group = tuple(range(n))
    process_group_manager.register_process_group("gloo", group, dist.group.WORLD)
    with collective_calls() as made:
        for check, own_fields in OWN_FIELDS.items():
            for fields in combinations(**SHARED_FIELDS, **own_fields):
                check(group, 5, **fields)
                _, max_sms, options = made[-1]
                assert max_sms == (fields["max_sm_to_use"] or 0)
                holds = bool(options & flags.HOLD_DEPENDENTS)
                assert holds == fields["trigger_completion_at_end"]
    dist.barrier()


def test_every_combination_of_fusion_params():
    spawn(every_combination, 2)


def check_fused(group, rows):
    """With every field on, those that belong to other operations too."""
    fields = {"residual_reduce_scattered": True, "has_partial_norm_out": True, "add_in": True}
    for check in OWN_FIELDS:
        check(group, rows, block_quant_fp8=True, total_num_tokens=rows, **fields)


def sub_groups(rank, n):
    pairs = [(0, 1), (2, 3)][rank // 2], [(0, 2), (1, 3)][rank % 2]
    for group, total in zip(pairs, [(3, 7)[rank // 2], (4, 6)[rank % 2]], strict=True):
        assert not process_group_manager.has_process_group("gloo", group)
        process_group_manager.init_process_group(group)
        pg = process_group_manager.get_process_group("gloo", group)
        process_group_manager.init_process_group(group, "gloo")
        assert process_group_manager.get_process_group("gloo", group) is pg
        x = torch.full((2, 128), rank + 1.0, device=rank_device())
        assert comm_ops.all_reduce(x, group).unique().tolist() == [total]
        check_plain(group, (2, 256), torch.bfloat16)
        check_fused(group, 3)
    uneven = (1,) if rank == 1 else (0, 2, 3)
    process_group_manager.init_process_group(uneven, ["gloo"])
    check_plain(uneven, (2, 256), torch.bfloat16)
    for rows in (0, 2, 7):
        check_fused(uneven, rows)
    dist.barrier()


def test_sub_groups_and_ranks_with_no_rows():
    spawn(sub_groups, 4)


def growth(rank, n):
    group, on_gpu = tuple(range(n)), torch.cuda.is_available()
    process_group_manager.init_process_group(group)
    x, total = own_and_sum(group, 3, FIRST)
    assert_equal(comm_ops.all_reduce(x, group), total)
    (made,) = workspaces._COMMUNICATORS.values()
    large, large_total = own_and_sum(group, made[0].max_tokens + 1, FIRST)
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = comm_ops.all_reduce(x, group)
            with pytest.raises(RuntimeError, match="before capturing"):
                comm_ops.all_reduce(large, group)

    assert_equal(comm_ops.all_reduce(large, group), large_total)
    assert len(made) == 2
    check_all_reduce(group, 3, max_token_num=10000)
    check_all_reduce(group, 10000)
    assert [comm.max_tokens for comm in made[2:]] == [10000]
    check_plain(group, (1, 16384), torch.bfloat16)
    assert made[-1].max_tokens < 10000 and made[-1].hidden >= 16384

    x.neg_()
    assert_equal(made[0].all_reduce(x), -total)
    if on_gpu:
        graph.replay()
        assert_equal(captured, -total)
    dist.barrier()


def test_a_larger_call_grows_the_workspace_and_earlier_graphs_stay_valid():
    spawn(growth, 2)


def test_fusion_params_have_their_order_and_defaults():
    assert [(op.name, op.value) for op in FusionOp] == [
        ("NONE", 0),
        ("RESIDUAL_RMS_NORM", 1),
        ("RS_RESIDUAL_RMS_NORM", 2),
        ("AG_DUAL_RMS_NORM", 3),
    ]
    assert " ".join(f"{f.name}={f.default}" for f in dataclasses.fields(FusionParams)[1:]) == (
        "residual=None norm_weight=None eps=1e-06 norm_weight_2=None eps_2=1e-06 add_in=None "
        "residual_reduce_scattered=False has_partial_norm_out=False max_token_num=0 "
        "block_quant_fp8=False total_num_tokens=0 trigger_completion_at_end=False fp32_acc=False "
        "max_sm_to_use=None"
    )


def test_the_wrong_fusion_op_is_refused():
    functions = comm_ops.fused_all_reduce, comm_ops.fused_reduce_scatter, comm_ops.fused_all_gather
    for (right, function), op in itertools.product(enumerate(functions, 1), list(FusionOp)[1:]):
        if op != right:
            with pytest.raises(
                ValueError, match=f"is {op.name}, but must be {FusionOp(right).name}"
            ):
                function(torch.ones(1, 8), 0, (0,), fusion_params=FusionParams(op))


def test_a_given_backend_gets_the_call():
    backend, x, group = mock.create_autospec(comm_ops.CommBackend, instance=True), object(), (0, 1)
    calls = {
        "all_reduce": (x, group),
        "all_gather": (x, group),
        "all_gather_into_tensor": (x, x, group),
        "all_gather_single": (x, x, group),
        "prepare_all_reduce_lane": (group, 8),
        "can_acquire_all_reduce_outputs": ([(2,)], x, group),
        "acquire_all_reduce_outputs": ([(2,)], x, group),
        "reduce_scatter": (x, group),
        "all_to_all_single": (x, x, group),
        "token_all_gather": (x, group, [1, 2]),
        "token_reduce_scatter": (x, group, [1, 2]),
    }
    for name, arguments in calls.items():
        getattr(comm_ops, name)(*arguments, backend=backend)
        assert getattr(backend, name).call_args.args[: len(arguments)] == arguments
    for name in ("all_reduce", "reduce_scatter", "all_gather"):
        result = getattr(comm_ops, f"fused_{name}")(x, 0, group, backend=backend)
        assert result is getattr(backend, name).return_value


def test_a_backend_written_for_release_0_1_still_serves():
    seen = []

    class Backend(comm_ops.CommBackend):
        def all_gather_into_tensor(self, output, input, group):
            seen.append("gather")

        def all_to_all_single(self, output, input, group):
            seen.append("all-to-all")

    comm_ops.all_gather_single(None, None, (0,), Backend())
    comm_ops.all_to_all_single(None, None, (0,), Backend())
    assert seen == ["gather", "all-to-all"]
