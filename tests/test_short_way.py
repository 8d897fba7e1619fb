"""What saves eager calls host time must change nothing else, and must not be lost."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import normfuse
from eager_calls import CALLS, ROWS, WIDTH, assert_same_outcome, operands, outcome
from format_oracle import whole
from normfuse import Fp8, supports
from normfuse.cli.bench import host
from normfuse.cli.bench.timing import OURS, Context
from normfuse.comm.endpoint import Endpoint
from normfuse.ops import direct, general, support
from normfuse.runtime.backends import BACKENDS
from normfuse.testing import local_ranks
from oracle import randn

pytestmark = pytest.mark.quick


class Watching(TorchDispatchMode):
    """Under any mode, a call takes the general way."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


@pytest.fixture
def comm(use_backend):
    with local_ranks(1, max_tokens=ROWS, hidden=WIDTH, device=use_backend("aot"))[0] as comm:
        yield comm


@pytest.fixture
def forbid_general_way(monkeypatch):
    def forbid():
        for owner, name in (general, "run"), (Endpoint, "submit"):
            monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the general way"))

    return forbid


@pytest.mark.parametrize("name", [name for name in CALLS if name != "experts"])
def test_it_does_what_the_general_way_does(comm, forbid_general_way, name):
    def watched(t):
        with Watching():
            return CALLS[name](t)

    wanted, before = outcome(watched, comm), vars(operands(comm.device)).values()
    forbid_general_way()
    found = outcome(CALLS[name], comm)
    assert_same_outcome(found, wanted)
    for old, new in zip(before, found[-len(before) :], strict=True):
        is_written = not torch.equal(old.view(torch.uint8), new.view(torch.uint8))
        assert new._version > old._version or not is_written


def test_a_static_scale_is_not_marked_as_written(comm):
    x, scale = randn(ROWS, WIDTH, device=comm.device), torch.ones(1, device=comm.device)
    out = normfuse.rms_norm(x, quant=Fp8(scale))
    assert normfuse.rms_norm(x, quant=Fp8(scale), out=out).scales is scale
    assert scale._version == 0


def test_an_earlier_results_padded_scales_need_no_new_outputs(comm, monkeypatch):
    x, other = randn(2, ROWS, 2 * WIDTH, device=comm.device)
    out, wanted = normfuse.rms_norm_fp8(other), normfuse.rms_norm_fp8(x)
    whole(out.scales).fill_(7)
    monkeypatch.setattr(direct, "quantized_outputs", lambda *_: pytest.fail("the long way"))
    assert normfuse.rms_norm_fp8(x, out=out) is out
    assert_same_outcome([out.values, whole(out.scales)], [wanted.values, whole(wanted.scales)])


@pytest.mark.parametrize(("rows", "groups", "wanted"), [(2, 1, 1), (3, 2, 1), (2, 0, 0)])
def test_another_shapes_padded_scales_are_refused_as_given(comm, rows, groups, wanted):
    x, other = (randn(n, g * 128, device=comm.device) for n, g in [(3, wanted), (rows, groups)])
    out = normfuse.rms_norm_fp8(x)._replace(scales=normfuse.rms_norm_fp8(other).scales)
    message = rf"scales has shape \[{rows}, {groups}\], but must have shape \[3, {wanted}\]"
    with pytest.raises(ValueError, match=message):
        normfuse.rms_norm_fp8(x, out=out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": []}, "counts has 0 entries"),
        ({"counts": ["tag", 1]}, "counts must be a sequence of integers"),
        ({"tag": None}, "tag must be an integer"),
        ({"tag": 2**63}, "must fit in 64 bits"),
        ({"out": torch.empty(ROWS, WIDTH, device="meta")}, "out is on meta"),
        ({"out": torch.zeros(ROWS, WIDTH).to_sparse()}, "out is sparse"),
    ],
)
def test_what_the_ffi_would_misread_gets_a_clear_error(comm, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        comm.reduce_scatter(randn(ROWS, WIDTH, device=comm.device), **options)


def test_a_launch_that_the_driver_refuses_is_not_tried_again(comm):
    tries = []

    def refuse(*arguments):
        tries.append(arguments)
        raise RuntimeError("the driver refused")

    comm._endpoint._connection.transport.launch = refuse
    with pytest.raises(RuntimeError, match="the driver refused"):
        comm.all_reduce(randn(ROWS, WIDTH, device=comm.device))
    assert len(tries) == 1


def test_every_call_that_the_bench_times_takes_it(use_backend, request, forbid_general_way):
    device = use_backend("aot")
    if device.type == "cpu":
        request.getfixturevalue("simulator").executes = False
    forbid_general_way()
    groups = set()
    with torch.no_grad():
        for case in host.host(Context(device, None, None, None, [], set())):
            if not case.label.startswith("first call"):
                assert dict(case.contenders)[OURS]() > 0
                groups.add(case.group)
    assert {"given outputs", "collectives, native transport", "allocating"} <= groups


def test_supports_remembers_only_what_an_answer_depends_on(use_backend, monkeypatch):
    device = use_backend("aot")
    one, two = torch.ones(1, device=device), torch.ones(2, device=device)
    scales = "row", "tile", 1.0, 0.0, 1, None, [1.0], one, two, one.half(), one.to("meta")
    questions = [{"quant": Fp8(scale)} for scale in scales]
    questions += [{"quant": Fp8("row", e5m2=True)}, {"quant": "row"}, {"fusion": ["gate"]}]
    for number in 2, 2.0, 1, True:
        questions += [{"group_size": number}, {"fusion": "rope", "rotary_width": number}]
        questions += [{"width": number}]

    def ask(question):
        return supports(**{"width": WIDTH, "device": device} | question)

    fresh = [BACKENDS.clear() or ask(question) for question in questions]
    assert [ask(question) for question in questions * 2] == fresh * 2
    assert ask({}).backend == "aot"
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    assert ask({}).backend == "torch" and ask({"quant": Fp8(one)})
    monkeypatch.setattr(support, "_ask", lambda *_: pytest.fail("it was worked out again"))
    assert ask({}) and ask({"quant": Fp8(one.clone())})
