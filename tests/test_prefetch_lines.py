"""What a hint makes the kernels fetch, as the emulator notes it."""

import pytest
import torch

import normfuse
from normfuse.runtime import devices
from normfuse.testing import local_ranks
from oracle import assert_same_bits, randn

pytestmark = pytest.mark.quick

LINE, MIB = 128, 1 << 20
WIDTH = 1024
FP8 = torch.float8_e4m3fn


def weight_of(rows, columns):
    return torch.empty(rows, columns, dtype=torch.bfloat16)


def bytes_fetched(simulator, hint):
    """No line is fetched twice, and none from outside the hint."""
    lines = simulator.fetched_lines()
    reach = sum((size - 1) * stride for size, stride in zip(hint.shape, hint.stride(), strict=True))
    end = hint.data_ptr() + (reach + 1) * hint.element_size()
    assert all(hint.data_ptr() <= line <= end - LINE and line % LINE == 0 for line in lines)
    assert len(set(lines)) == len(lines)
    return LINE * len(lines)


def calls(rows=2, width=WIDTH):
    x, other, w = randn(rows, width), randn(rows, width), randn(width)
    q, k = randn(2, rows, 3, 128)
    table, positions = randn(rows, 128), torch.arange(rows)
    return {
        "norm": lambda **o: [normfuse.rms_norm(x, w, **o)],
        "add": lambda **o: normfuse.add_rms_norm(x, other, w, **o),
        "heads": lambda **o: [normfuse.rms_norm(q[:, :2], w[:128], **o)],
        "fp8": lambda **o: normfuse.rms_norm_fp8(x, w, **o)[:2],
        "row fp8": lambda **o: normfuse.rms_norm(x, w, quant=normfuse.Fp8("row"), **o)[:2],
        "dual": lambda **o: normfuse.dual_rms_norm(x, w, other, w, **o),
        "sandwich": lambda **o: normfuse.sandwich_rms_norm(x, other, w, w, **o),
        "gate": lambda **o: [normfuse.gated_rms_norm(x, other, w, **o)],
        "rope": lambda **o: normfuse.qk_rms_norm_rope(
            q, k, w[:128], w[:128], table, positions, **o
        ),
    }


@pytest.fixture(autouse=True)
def on_the_object(simulator, use_backend):
    use_backend("aot")


@pytest.mark.parametrize("name", calls())
def test_every_norm_fetches_and_gives_the_same_bits(simulator, name):
    call, hint = calls()[name], weight_of(64, WIDTH)
    wanted = call()
    assert not simulator.fetched_lines()
    for found, expected in zip(call(prefetch=hint), wanted, strict=True):
        assert_same_bits(found, expected)
    assert bytes_fetched(simulator, hint) > 0.95 * hint.nbytes


@pytest.mark.parametrize(
    ("mebibytes", "dtype", "fetched"),
    [(8, torch.bfloat16, 2), (18, torch.bfloat16, 3), (200, torch.bfloat16, 5), (8, FP8, 5)],
)
def test_the_amount_follows_the_weight(simulator, mebibytes, dtype, fetched):
    hint = weight_of(mebibytes * MIB // 8192, 4096).view(dtype)
    calls()["add"](prefetch=hint)
    assert bytes_fetched(simulator, hint) == pytest.approx(fetched * MIB, rel=0.01)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_is_fetched_from_the_starts_of_its_rows(simulator, transposed):
    hint = weight_of(8192, 4096)
    calls()["add"](prefetch=hint.t() if transposed else hint)
    offsets = [line - hint.data_ptr() for line in simulator.fetched_lines()]
    assert max(offset % 8192 for offset in offsets) < 2048 + LINE
    assert max(offsets) > hint.nbytes // 2


def test_odd_hints_stay_within_their_tensors(simulator):
    w = weight_of(64, WIDTH)
    for hint in (
        w.view(-1)[3:5000],
        w[:, :600],
        w[:1].expand(9, WIDTH).t()[:, :1],
        w.view(torch.uint8),
    ):
        calls()["add"](prefetch=hint)
        bytes_fetched(simulator, hint)
    for useless in w[0, :8], w[0, 0], w[:, :8]:
        calls()["add"](prefetch=useless)
        assert not simulator.fetched_lines() and simulator.launches[-1].grid[2] == 1


def test_a_hint_that_no_kernel_could_read_is_ignored(simulator):
    flat = torch.zeros(4 * WIDTH, dtype=torch.bfloat16)
    freed = flat[WIDTH:].view(3, WIDTH)  # as a sharded or offloaded weight is
    flat.untyped_storage().resize_(0)
    misaligned = torch.frombuffer(bytearray(8193), dtype=torch.bfloat16, offset=1)
    x, add = randn(2, WIDTH), calls()["add"]
    with local_ranks(1, max_tokens=2, hidden=WIDTH, device=x.device)[0] as comm:
        for hint in freed, misaligned, x[0, 0].expand(2**30, 2**30), x[0, 0].view([1] * 65):
            assert_same_bits(add(prefetch=hint)[0], add()[0])
            assert_same_bits(comm.all_reduce(x, prefetch=hint), x)
    assert not simulator.fetched_lines()


def test_a_call_on_many_tokens_ignores_it(simulator):
    simulator.executes = False
    for rows, width, is_used in (16, 4096, True), (16, 600, True), (24, 600, False):
        calls(rows, width)["add"](prefetch=weight_of(64, WIDTH))
        launch = simulator.launches[-1]
        assert "normfuse_add_" in launch.name and (launch.grid[2] > 1) == is_used


def test_a_hinted_row_takes_one_cta_where_it_can(simulator):
    simulator.executes = False
    for width, plain, hinted in (4096, 1, 1), (7168, 4, 1), (16384, 8, 8):
        add = calls(1, width)["add"]
        add(), add(prefetch=weight_of(64, WIDTH))
        assert [launch.cluster for launch in simulator.launches[-2:]] == [plain, hinted]
        assert simulator.launches[-1].grid[2] > 1


def test_clusters_that_leave_the_hint_no_sms_ignore_it(simulator):
    simulator.executes = False
    sms = devices.sm_count(torch.device("cpu"))
    for rows, is_used in (7 * sms // 16, True), (sms // 2, False):
        x, residual, w = randn(rows, 7168), randn(rows, 7168), randn(7168)
        hint = weight_of(64, WIDTH)
        normfuse.add_rms_norm(x, residual, w, quant=normfuse.Fp8(0.1), prefetch=hint)
        launch = simulator.launches[-1]
        assert launch.cluster == 2 and (launch.grid[2] > 1) == is_used


@pytest.mark.parametrize("push_limit", [1 << 30, 0])
@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "all_to_all"])
def test_a_collective_fetches_within_its_share_of_the_gpu(simulator, op, push_limit):
    x, hint = randn(2, WIDTH), weight_of(64, WIDTH)
    settings = {"device": x.device, "push_limit": push_limit, "max_sms": 4}
    with local_ranks(1, max_tokens=2, hidden=WIDTH, **settings)[0] as comm:
        assert_same_bits(getattr(comm, op)(x, prefetch=hint), x)
    assert bytes_fetched(simulator, hint) > 0.95 * hint.nbytes
    assert torch.tensor(simulator.launches[-1].grid).prod() <= 4


@pytest.mark.parametrize(("rows", "is_used"), [(16, True), (17, False)])
def test_a_collective_of_more_rows_ignores_it(simulator, rows, is_used):
    x = randn(rows, WIDTH)
    with local_ranks(1, max_tokens=rows, hidden=WIDTH, device=x.device)[0] as comm:
        assert_same_bits(comm.all_reduce(x, prefetch=weight_of(64, WIDTH)), x)
    assert bool(simulator.fetched_lines()) == is_used
