"""Calls keep to the SMs that they are given: by `max_sms`, or by a green context."""

import ctypes
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import normfuse
from collective_cases import KINDS, Case
from oracle import assert_norm, assert_same_bits, randn
from ranks import captured

IGNORE_SM_COSCHEDULING = SM_RESOURCE = DEFAULT_STREAM = NON_BLOCKING = 1


def green_stream(sms):
    """torch makes no green context that is too small for a cluster."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    whole, part = (ctypes.create_string_buffer(1024) for _ in range(2))
    groups, description, context, stream = ctypes.c_uint(1), handle(), handle(), handle()
    torch.cuda.synchronize()
    at = ctypes.byref
    assert not (
        driver.cuDeviceGetDevResource(0, whole, SM_RESOURCE)
        or driver.cuDevSmResourceSplitByCount(
            part, at(groups), whole, None, IGNORE_SM_COSCHEDULING, sms
        )
        or driver.cuDevResourceGenerateDesc(at(description), part, 1)
        or driver.cuGreenCtxCreate(at(context), description, 0, DEFAULT_STREAM)
        or driver.cuGreenCtxStreamCreate(at(stream), context, NON_BLOCKING, 0)
    )
    return torch.cuda.ExternalStream(stream.value)


@pytest.fixture(params=[2, 1], ids=["pairs", "no clusters"])
def small_context(request):
    """Makes current a stream whose clusters have at most two CTAs, or on the mock driver one."""
    if not torch.cuda.is_available():
        import tvm_ffi

        return lambda **_: tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 0xC0 + request.param)
    if torch.version.hip:
        pytest.skip("green contexts are CUDA's")
    stream = green_stream(12 if request.param == 2 else 2)

    @contextmanager
    def use(waits=True):
        if waits:
            torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()

    return use


@pytest.mark.parametrize("width", [4096, 7168, 16384, 40000, 65536])
def test_a_norm_has_the_same_bits_where_its_cluster_cannot_launch(
    use_backend, small_context, width
):
    device = use_backend("aot")
    x, residual = randn(2, 1, width, device=device)
    weight = randn(width, device=device)
    y, total = normfuse.add_rms_norm(x, residual, weight)
    assert_norm(y, x, residual, weight, residual_out=total)
    out, residual_out = torch.zeros_like(x), torch.zeros_like(x)
    call = partial(normfuse.add_rms_norm, x, residual, weight, out=out, residual_out=residual_out)
    with small_context():
        call()
    assert_same_bits(out, y)
    assert_same_bits(residual_out, total)
    if device.type == "cuda":
        out.zero_()
        with small_context():
            captured(call).replay()
        assert_same_bits(out, y)


@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.parametrize("width", [4096, 40000])
def test_a_collective_does_too(make_ranks, push_limit, small_context, width):
    ranks = make_ranks(1, hidden=width, push_limit=push_limit)
    for kind in ("norm", "dual norm"):
        case = Case(kind, 1, 1, width, ranks.device)
        with small_context():
            case(ranks.comms[0], 0)
        ranks.check()
        case.verify()


@pytest.mark.parametrize("transport", ["native"])
@pytest.mark.alone
def test_a_rank_in_a_small_context_can_meet_one_that_is_not(make_ranks, push_limit, small_context):
    ranks = make_ranks(2, hidden=7168, push_limit=push_limit)
    case = Case("norm", 2, 1, 7168, ranks.device)

    def step(comm, rank):
        if rank == 0:
            return case(comm, rank)
        with small_context(waits=False):
            return case(comm, rank)

    ranks.run(step)
    ranks.check()
    case.verify()


@pytest.mark.parametrize("max_sms", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("limited", ["communicator", "call"])
def test_no_grid_exceeds_max_sms(simulator, make_ranks, push_limit, max_sms, limited):
    settings = {"max_sms": max_sms} if limited == "communicator" else {}
    comm = make_ranks(2, 64, 40000, push_limit=push_limit, persistent=False, **settings).comms[0]
    options = {"max_sms": max_sms} if limited == "call" else {}
    simulator.executes = False
    for rows in (0, 1, 3, 32):
        for width in (128, 4096, 40000):
            x, w = torch.empty(rows, width, dtype=comm.dtype), torch.empty(width, dtype=comm.dtype)
            comm.all_reduce_rms_norm(x, x.clone(), w, **options)
            comm.reduce_scatter_rms_norm(x, x.clone(), w, counts=[rows, 0], **options)
            comm.all_gather_dual_rms_norm(x, w[: width // 4], w[: width // 2], **options)
    assert max(math.prod(launch.grid) for launch in simulator.launches) <= max_sms


@pytest.mark.parametrize("max_sms", [1, 2, 3])
@pytest.mark.alone
def test_every_call_is_right_on_very_few_sms(make_ranks, push_limit, max_sms):
    """At this width a dual norm's rows have three parts."""
    ranks = make_ranks(2, hidden=200, push_limit=push_limit, max_sms=max_sms)
    cases = [Case(kind, 2, 3, 200, ranks.device) for kind in KINDS]
    ranks.run_in_turn(cases)
    ranks.check()
    for case in cases:
        case.verify()
