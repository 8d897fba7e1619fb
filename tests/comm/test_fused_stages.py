"""The sandwich, the experts and a missing residual in the collectives: each equals its parts."""

import pytest
import torch

import normfuse
from normfuse import Communicator, Experts, Fp8
from oracle import (
    assert_norm,
    assert_quantized,
    assert_same_bits,
    expert_sum,
    randn,
    rank_sum,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RANKS, ROWS, COUNTS = 2, 3, [1, 2]
OPERATIONS = ["all_reduce", "sharded", "reduce_scatter"]


def fused(ranks, operation, sources, residual, weight, **options):
    """A list of whole (y, residual_out), put together from the ranks' parts where need be."""

    def own(tensor, rank):
        return tensor if tensor is None else tensor.split(COUNTS)[rank]

    def step(comm, rank):
        if operation == "all_reduce":
            return comm.all_reduce_rms_norm(sources[rank], residual, weight, **options)
        arguments = sources[rank], own(residual, rank), weight
        if operation == "sharded":
            return comm.all_reduce_rms_norm(
                *arguments, counts=COUNTS, sharded_residual=True, **options
            )
        return comm.reduce_scatter_rms_norm(*arguments, counts=COUNTS, **options)

    results = ranks.run(step)
    ranks.check()
    if operation == "all_reduce":
        return results
    totals = torch.cat([total for _, total in results])
    if operation == "sharded":
        return [(y, totals) for y, _ in results]
    return [(None if results[0][0] is None else torch.cat([y for y, _ in results]), totals)]


def assert_all(results, y, total):
    for found in results:
        assert_same_bits(found[0], y)
        assert_same_bits(found[1], total)


SANDWICHES = {
    "Gemma 3": (BF16, BF16, 1024, {"weight_offset": 1.0}),
    "clustered": (BF16, BF16, 7168, {}),
    "GLM-4": (FP16, FP16, 896, {"round_before_weight": True}),
    "fp32 weights and residual": (BF16, FP32, 333, {}),
    "looping": (FP32, FP32, 70000, {}),
}


@pytest.mark.parametrize(
    ("case", "operation"),
    [(case, "all_reduce") for case in SANDWICHES] + [("Gemma 3", each) for each in OPERATIONS[1:]],
)
def test_a_sandwich_equals_its_parts(make_ranks, push_limit, case, operation):
    dtype, other, width, options = SANDWICHES[case]
    ranks = make_ranks(RANKS, max_tokens=ROWS, hidden=width, dtype=dtype, push_limit=push_limit)
    x = randn(RANKS, ROWS, width, dtype=dtype, device=ranks.device)
    residual = randn(ROWS, width, dtype=other, device=ranks.device)
    post_weight, weight = randn(2, width, dtype=other, device=ranks.device)
    first = normfuse.rms_norm(rank_sum(x), post_weight, 0.25, **options)
    assert_norm(first, rank_sum(x), None, post_weight, 0.25, **options)
    y, total = normfuse.add_rms_norm(first, residual, weight, round_sum=True, **options)
    options = options | {"post_weight": post_weight, "post_eps": 0.25}
    assert_all(fused(ranks, operation, x, residual, weight, **options), y, total)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_sandwich_with_an_unrounded_sum(make_ranks, push_limit, operation):
    ranks = make_ranks(RANKS, push_limit=push_limit)
    *x, residual, weights = randn(RANKS + 2, ROWS, 256, device=ranks.device)
    wanted = normfuse.add_rms_norm(normfuse.rms_norm(rank_sum(x), weights[0]), residual, weights[1])
    options = {"post_weight": weights[0], "unrounded_sum": True}
    assert_all(fused(ranks, operation, x, residual, weights[1], **options), *wanted)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_gemma_4s_scale_and_olmos_missing_norm(make_ranks, push_limit, operation):
    ranks = make_ranks(RANKS, push_limit=push_limit)
    *x, residual, weights = randn(RANKS + 2, ROWS, 256, device=ranks.device)
    unscaled = normfuse.rms_norm(rank_sum(x), weights[0]) + residual
    scale = torch.full((1,), 0.3, device=ranks.device)
    total = (unscaled.float() * scale).to(BF16)
    for given in (scale, 0.3):
        options = {"post_weight": weights[0], "residual_scale": given}
        found = fused(ranks, operation, x, residual, weights[1], **options)
        assert_all(found, normfuse.rms_norm(total, weights[1]), total)
    if operation == "sharded":  # which would then have nothing to share
        with pytest.raises(TypeError, match="out must be a tensor"):
            fused(ranks, operation, x, residual, None, post_weight=weights[0], out=False)
        return
    for y, found in fused(ranks, operation, x, residual, None, post_weight=weights[0], out=False):
        assert y is None
        assert_same_bits(found, unscaled)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_with_no_residual_the_sum_takes_its_place(make_ranks, push_limit, operation):
    ranks = make_ranks(RANKS, push_limit=push_limit)
    x, weight = randn(RANKS, ROWS, 256, device=ranks.device), randn(256, device=ranks.device)
    x[:, 0, 0] = -0.0
    total = rank_sum(x)
    assert_all(fused(ranks, operation, x, None, weight), normfuse.rms_norm(total, weight), total)
    found = fused(ranks, operation, x, None, weight, multiplier=0.22, round_sum=True)
    total = (total.float() * 0.22).to(BF16)
    assert_all(found, normfuse.rms_norm(total, weight), total)


def experts(count, width, dtype, device, k=9):
    """Each rank has another number of rows, of which the first is padding."""
    made = []
    for rank in range(count):
        rows = randn(5 + rank, width, dtype=dtype, device=device)
        rows[0] = float("nan")
        index = torch.randint(len(rows), (ROWS, k), dtype=torch.int32, device=device)
        gates = randn(ROWS, k, dtype=FP32 if rank else dtype, device=device)
        shared = randn(ROWS, width, dtype=dtype, device=device) if rank else None
        made.append(Experts(rows, index.where(index > 0, -1), gates, shared, 1.5))
    return made, rank_sum([expert_sum(*each) for each in made])


@pytest.mark.parametrize(("width", "dtype"), [(1024, BF16), (333, FP32)], ids=str)
def test_experts_in_the_plain_collectives(make_ranks, push_limit, width, dtype):
    ranks = make_ranks(RANKS, dtype=dtype, push_limit=push_limit)
    sources, total = experts(RANKS, width, dtype, ranks.device)
    for result in ranks.run(lambda comm, r: comm.all_reduce(sources[r])):
        assert_same_bits(result, total)
    parts = ranks.run(lambda comm, r: comm.reduce_scatter(sources[r], counts=COUNTS))
    assert_same_bits(torch.cat(parts), total)
    # A rank with no experts of its own makes the same call with a tensor.
    sources[0] = expert_sum(*sources[0])
    outs = [None, sources[1].shared]
    for result in ranks.run(lambda comm, r: comm.all_reduce(sources[r], out=outs[r])):
        assert_same_bits(result, total)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_experts_in_the_fused_collectives(make_ranks, push_limit, operation):
    ranks = make_ranks(RANKS, push_limit=push_limit)
    sources, total = experts(RANKS, 384, BF16, ranks.device)
    residual, weights = randn(2, ROWS, 384, device=ranks.device)
    expected = normfuse.add_rms_norm(total, residual, weights[0])
    assert_all(fused(ranks, operation, sources, residual, weights[0]), *expected)
    y, new = normfuse.sandwich_rms_norm(total, residual, weights[1], weights[0])
    found = fused(ranks, operation, sources, residual, weights[0], post_weight=weights[1])
    assert_all(found, y, new)
    if operation != "reduce_scatter":
        options = {"post_weight": weights[1], "quant": Fp8("row")}
        for quantized, _ in fused(ranks, operation, sources, residual, weights[0], **options):
            assert_quantized(quantized, y, options["quant"])


def test_a_bad_index_spoils_one_token_on_every_rank(make_ranks, push_limit):
    ranks = make_ranks(RANKS, push_limit=push_limit)
    sources, total = experts(RANKS, 256, BF16, ranks.device)
    sources[1].index[1, 4] = len(sources[1].rows)
    for result in ranks.run(lambda comm, r: comm.all_reduce(sources[r])):
        assert result[1].isnan().all()
        assert_same_bits(result[::2], total[::2])
    ranks.check()


@pytest.mark.parametrize("compiled", [False, True])
def test_all_of_it_on_the_torch_transport(group, compiled):
    (source,), total = experts(1, 256, BF16, "cpu")
    residual, weights = randn(2, ROWS, 256)
    options = {"post_weight": weights[0], "residual_scale": 0.5}
    with Communicator(group, max_tokens=ROWS, hidden=256, transport="torch", device="cpu") as comm:

        def step(source):
            return (
                comm.all_reduce(source),
                comm.all_reduce_rms_norm(source, None, weights[1], sharded_residual=True),
                comm.all_reduce_rms_norm(source, residual, weights[1], **options),
                comm.reduce_scatter_rms_norm(source, residual, None, out=False, **options),
            )

        run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
        plain, bare, sandwich, (nothing, olmo) = run(source)
    y, new = normfuse.sandwich_rms_norm(total, residual, *weights[:2], residual_scale=0.5)
    assert_same_bits(plain, total)
    assert_all([bare], normfuse.rms_norm(total, weights[1]), total)
    assert_all([sandwich], y, new)
    assert nothing is None
    assert_same_bits(olmo, new)


def test_calls_that_cannot_be_are_refused(group):
    (source,), total = experts(1, 8, BF16, "cpu")
    with Communicator(group, max_tokens=ROWS, hidden=8, transport="torch", device="cpu") as comm:
        for call in (comm.all_gather, comm.all_to_all):
            with pytest.raises(TypeError, match="x must be a tensor, not Experts"):
                call(source)
        with pytest.raises(TypeError, match="out must be a tensor"):
            comm.all_reduce_rms_norm(total, None, None, out=False, residual_out=False)
