"""Each collective on the kernel transports, against sums taken on the host and the local norms."""

import pytest
import torch

import normfuse
from normfuse import Fp8
from oracle import DTYPES, assert_norm, assert_quantized, assert_same_bits, bits, randn, rank_sum
from ranks import ALGORITHMS

BF16, FP32 = torch.bfloat16, torch.float32
algorithms = pytest.mark.parametrize("push_limit", ALGORITHMS.values(), ids=ALGORITHMS)


def balanced(rows, n):
    return [rows // n + (rank < rows % n) for rank in range(n)]


@algorithms
@pytest.mark.parametrize(
    ("n", "rows", "width", "dtype"),
    [
        (1, 2, 64, BF16),
        (2, 5, 1024, BF16),
        (3, 7, 111, torch.float16),
        (6, 4, 264, FP32),
        (16, 2, 8, BF16),
        (2, 1, 1, FP32),
        (2, 0, 64, BF16),
    ],
    ids=str,
)
def test_plain_collectives(make_ranks, push_limit, n, rows, width, dtype):
    ranks = make_ranks(n, dtype=dtype, push_limit=push_limit)
    x = randn(n, rows, width, dtype=dtype, device=ranks.device)
    total, counts = rank_sum(x), balanced(rows, n)
    for result in ranks.run(lambda comm, r: comm.all_reduce(x[r])):
        assert_same_bits(result, total)
    for r, result in enumerate(ranks.run(lambda comm, r: comm.reduce_scatter(x[r]))):
        assert_same_bits(result, total.split(counts)[r])
    for result in ranks.run(lambda comm, r: comm.all_gather(x[r])):
        assert_same_bits(result, x.flatten(0, 1))
    chunks = randn(n, n, min(rows, 2), width, dtype=dtype, device=ranks.device)
    for r, result in enumerate(ranks.run(lambda comm, r: comm.all_to_all(chunks[r].flatten(0, 1)))):
        assert_same_bits(result, chunks[:, r].flatten(0, 1))
    ranks.check()


@algorithms
@pytest.mark.parametrize("counts", [[3, 0, 1, 0], [0, 0, 0, 6]], ids=str)
def test_uneven_counts_move_whole_rows_and_nothing_else(make_ranks, push_limit, counts):
    ranks = make_ranks(4, max_tokens=sum(counts), hidden=40, push_limit=push_limit)
    x = randn(4, sum(counts), 40, device=ranks.device)
    guarded = torch.full((4, 8, 56), 7.0, dtype=BF16, device=ranks.device)
    outs = [guarded[r, 1 : 1 + counts[r], 8:-8] for r in range(4)]
    ranks.run(lambda comm, r: comm.reduce_scatter(x[r], counts=counts, out=outs[r]))
    for result in ranks.run(lambda comm, r: comm.all_gather(outs[r], counts=counts)):
        assert_same_bits(result, rank_sum(x))
    for out in outs:
        out.fill_(7.0)
    assert guarded.unique().tolist() == [7.0]


@pytest.mark.gpu
def test_no_split_falls_in_the_middle_of_a_row(make_ranks):
    ranks = make_ranks(8, max_tokens=293, hidden=7168)
    x = randn(8, 293, 7168, device=ranks.device)
    assert_same_bits(torch.cat(ranks.run(lambda comm, r: comm.reduce_scatter(x[r]))), rank_sum(x))
    for result in ranks.run(lambda comm, r: comm.all_reduce(x[r])):
        assert_same_bits(result, rank_sum(x))


@algorithms
def test_data_is_opaque(make_ranks, push_limit):
    """Every 16-bit pattern, NaN payloads and -0 among them, arrives as it was sent."""
    ranks = make_ranks(2, max_tokens=16, hidden=4096, push_limit=push_limit)
    x = torch.arange(-(2**15), 2**15, device=ranks.device).short().view(BF16).view(2, 8, 4096)
    for result in ranks.run(lambda comm, r: comm.all_gather(x[r])):
        assert_same_bits(result, x.flatten(0, 1))
    zeros = torch.full((1, 64), -0.0, dtype=BF16, device=ranks.device)
    for result in ranks.run(lambda comm, r: comm.all_reduce(zeros)):
        assert_same_bits(result, zeros)


@algorithms
def test_the_sum_is_in_fp32_and_rounded_before_the_residual(make_ranks, push_limit):
    ranks = make_ranks(4, push_limit=push_limit)

    def rows(*values):
        return [torch.full((1, 64), value, dtype=BF16, device=ranks.device) for value in values]

    x = rows(256, 1, 1, -256)
    assert torch.cat(ranks.run(lambda comm, r: comm.all_reduce(x[r]))).unique().tolist() == [2]
    *x, residual, weight = rows(1, 2**-8, 0, 0, 2**-8, 1)
    totals = ranks.run(lambda comm, r: comm.all_reduce_rms_norm(x[r], residual, weight[0])[1])
    assert torch.cat(totals).unique().tolist() == [1]


FUSED = {
    "specialised": (BF16, BF16, 1024, {}),
    "clustered": (BF16, BF16, 7168, {"round_sum": True}),
    "fp16": (torch.float16, torch.float16, 896, {"round_before_weight": True}),
    "fp32": (FP32, FP32, 2056, {}),
    "fp32 weight and residual": (BF16, FP32, 512, {"multiplier": 0.5, "weight_offset": 1.0}),
    "unaligned": (FP32, FP32, 333, {"round_sum": True}),
    "looping": (FP32, FP32, 70000, {}),
}


@algorithms
@pytest.mark.parametrize("case", FUSED)
def test_fused_equals_unfused_bit_for_bit(make_ranks, push_limit, case):
    dtype, other, width, options = FUSED[case]
    n, rows = (3, 4) if width < 5000 else (2, 2)
    ranks = make_ranks(n, max_tokens=rows, hidden=width, dtype=dtype, push_limit=push_limit)
    x, add_in = (
        randn(n, rows, width, dtype=dtype, device=ranks.device),
        randn(rows, width, dtype=dtype, device=ranks.device),
    )
    residual, weight = (
        randn(rows, width, dtype=other, device=ranks.device),
        randn(width, dtype=other, device=ranks.device),
    )
    y, total = normfuse.add_rms_norm(rank_sum(x), residual, weight, 1e-5, **options)
    assert_norm(y, rank_sum(x), residual, weight, 1e-5, total, **options)
    counts = balanced(rows, n)
    own = residual.split(counts)

    for result in ranks.run(
        lambda c, r: c.all_reduce_rms_norm(x[r], residual, weight, 1e-5, **options)
    ):
        assert_same_bits(result[0], y)
        assert_same_bits(result[1], total)

    sharded = ranks.run(
        lambda c, r: c.all_reduce_rms_norm(
            x[r], own[r], weight, 1e-5, sharded_residual=True, **options
        )
    )
    for r, result in enumerate(sharded):
        assert_same_bits(result[0], y)
        assert_same_bits(result[1], total.split(counts)[r])

    expected = normfuse.add_rms_norm(rank_sum(x) + add_in, residual, weight, 1e-5, **options)
    extra = add_in.split(counts)
    scattered = ranks.run(
        lambda c, r: c.reduce_scatter_rms_norm(
            x[r], own[r], weight, 1e-5, add_in=extra[r], **options
        )
    )
    for part in range(2):
        assert_same_bits(torch.cat([result[part] for result in scattered]), expected[part])
    ranks.check()


@algorithms
@pytest.mark.parametrize(
    "quant",
    [
        Fp8(least_scale=0.01),
        Fp8("row", power_of_two=True, keep_unquantized=True),
        Fp8(0.01, e5m2=True),
    ],
    ids=["block", "row", "static"],
)
def test_fused_fp8_equals_unfused_bit_for_bit(make_ranks, push_limit, quant):
    ranks = make_ranks(2, push_limit=push_limit)
    x, residual = randn(2, 3, 640, device=ranks.device), randn(3, 640, device=ranks.device)
    weight, own = randn(640, dtype=FP32, device=ranks.device), residual.split([2, 1])
    options = {"quant": quant, "weight_offset": 1.0}
    expected, _ = normfuse.add_rms_norm_fp8(rank_sum(x), residual, weight, **options)
    y, _ = normfuse.add_rms_norm(rank_sum(x), residual, weight, weight_offset=1.0)
    assert_quantized(expected, y, quant)

    def assert_rows(result, rows):
        for actual, wanted in zip(result, expected, strict=True):
            assert (actual is None) == (wanted is None)
            if wanted is not None:
                assert_same_bits(actual, wanted[rows])

    results = ranks.run(lambda c, r: c.all_reduce_rms_norm(x[r], residual, weight, **options))
    results += ranks.run(
        lambda c, r: c.all_reduce_rms_norm(x[r], own[r], weight, sharded_residual=True, **options)
    )
    for result, _ in results:
        assert_rows(result, slice(None))
    results = ranks.run(lambda c, r: c.reduce_scatter_rms_norm(x[r], own[r], weight, **options))
    assert_rows(results[0][0], slice(0, 2))
    assert_rows(results[1][0], slice(2, 3))


@algorithms
@pytest.mark.parametrize(
    "widths",
    [(1536, 512, 64), (100, 7, 2), (128, 128, 0), (1536, 512, 5120), (100, 8, 333), (8, 8, 8184),
     (8, 8, 8200)],
    ids=str,
)  # fmt: skip
def test_gather_and_dual_norm(make_ranks, push_limit, widths):
    """The second norm's part copies all of the last columns, a share of them, or none."""
    counts = [2, 0, 1]
    ranks = make_ranks(3, max_tokens=3, hidden=sum(widths), push_limit=push_limit)
    whole = randn(3, sum(widths), device=ranks.device)
    x, (first, second, _) = whole.split(counts), whole.split(widths, 1)
    w1, w2 = (
        randn(widths[0], device=ranks.device),
        randn(widths[1], dtype=FP32, device=ranks.device),
    )
    y1, y2 = normfuse.dual_rms_norm(first, w1, second, w2, eps2=0.5)
    assert_norm(y2, second, None, w2, 0.5)
    options = {"eps2": 0.5, "counts": counts}

    for result in ranks.run(lambda c, r: c.all_gather_dual_rms_norm(x[r], w1, w2, **options)):
        for actual, expected in zip(result, (whole, y1, y2), strict=True):
            assert_same_bits(actual, expected)

    quant, outs = Fp8("row"), torch.empty(3, *whole.shape, dtype=BF16, device=ranks.device)
    in_place = ranks.run(
        lambda c, r: c.all_gather_dual_rms_norm(
            x[r], w1, w2, quant=quant, out=outs[r], out2=outs[r].split(widths, 1)[1], **options
        )
    )
    for gathered, quantized, _ in in_place:
        assert_quantized(quantized, y1, quant)
        assert_same_bits(gathered, torch.cat([first, y2, whole.split(widths, 1)[2]], 1))


@algorithms
@pytest.mark.parametrize("dtype", DTYPES[:1] + DTYPES[2:], ids=str)
def test_in_place_with_leading_dimensions_and_a_rank_of_other_strides(
    make_ranks, push_limit, dtype
):
    ranks = make_ranks(2, dtype=dtype, push_limit=push_limit)
    x = [
        randn(2, 2, 256, dtype=dtype, device=ranks.device)[..., ::step][..., :128]
        for step in (1, 2)
    ]
    residuals = [randn(2, 2, 128, dtype=dtype, device=ranks.device)]
    residuals.append(residuals[0].clone())
    weight = randn(128, dtype=dtype, device=ranks.device)
    y, total = normfuse.add_rms_norm(rank_sum(x), residuals[0], weight)
    if ranks.on_gpu:  # compile and load each rank's kernel before either has to wait
        for one in x:
            ranks.run(lambda c, r, one=one: c.all_reduce_rms_norm(one, total, weight))
    results = ranks.run(
        lambda c, r: c.all_reduce_rms_norm(
            x[r], residuals[r], weight, out=x[r], residual_out=residuals[r]
        )
    )
    for r, result in enumerate(results):
        assert result[0] is x[r] and result[1] is residuals[r]
        assert_same_bits(x[r], y)
        assert_same_bits(residuals[r], total)


def test_a_rows_bits_do_not_depend_on_the_token_count(make_ranks):
    ranks = make_ranks(2, max_tokens=600, hidden=256, dtype=FP32, push_limit=4096, persistent=True)
    x = randn(2, 600 if ranks.on_gpu else 20, 256, dtype=FP32, device=ranks.device)
    weight = x[0, 0]
    first_rows = [
        y[0]
        for rows in (1, 4, 5, x.shape[1])
        for y, _ in ranks.run(
            lambda c, r, n=rows: c.all_reduce_rms_norm(x[r, :n], x[0, :n], weight)
        )
    ]
    assert len(bits(torch.stack(first_rows)).unique(dim=0)) == 1
