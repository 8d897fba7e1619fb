"""`prefetch` reaches the object from every call, and changes nothing else."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import normfuse
from eager_calls import (
    CALLS,
    DIFFERENTIABLE,
    ROWS,
    WIDTH,
    Named,
    assert_same_outcome,
    operands,
    outcome,
)
from normfuse.runtime.backends import BACKENDS
from normfuse.testing import local_ranks
from oracle import assert_same_bits, randn

pytestmark = pytest.mark.quick


@pytest.fixture
def hints():
    """For each call of the object, the address that it was given as a hint, or None."""
    return []


@pytest.fixture
def comm(use_backend, hints):
    def spy(function):
        def call(*arguments):
            at = [i for i, a in enumerate(arguments) if isinstance(a, str) and a == "prefetch"]
            hints.append(arguments[at[0] + 1].data_ptr() if at else None)
            return function(*arguments)

        return call

    device = use_backend("aot")
    real = BACKENDS[device]
    BACKENDS[device] = real._replace(norm=spy(real.norm), dual_norm=spy(real.dual_norm))
    with local_ranks(1, max_tokens=ROWS, hidden=WIDTH, device=device)[0] as comm:
        transport = comm._endpoint._connection.transport
        transport.launch = spy(transport.launch)
        yield comm


@pytest.fixture
def ahead(comm):
    return torch.nn.Parameter(randn(8, 64, device=comm.device))


@pytest.mark.parametrize("name", CALLS)
def test_it_reaches_the_object_and_changes_nothing(comm, hints, ahead, name):
    wanted, version = outcome(CALLS[name], comm), ahead._version
    found = outcome(CALLS[name], comm, prefetch=ahead)
    assert hints == [None, ahead.data_ptr()]
    assert_same_outcome(found, wanted)
    assert ahead._version == version and not any(t is not None and t.requires_grad for t in found)
    with pytest.raises(TypeError, match=r"^prefetch must be a tensor, not list$"):
        outcome(CALLS[name], comm, prefetch=[ahead])
    assert len(hints) == 2


class Labelled(torch.nn.Parameter):
    """As engines mark their weights."""


def odd_hints(device):
    """(those that are handed over, those that are dropped)"""
    w = randn(8, 64, device=device)
    kept = [w.t(), w[::2, 3], w[0, 0], w[:1].expand(5, 64), w.double(), w > 0, Labelled(w)]
    kept += [w.view(dtype) for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.int32)]
    z = torch.randn(4, dtype=torch.complex64, device=device)
    dropped = [w.to_sparse(), w.float().to_sparse_csr(), w.to("meta"), w.new_empty(0), z.conj()]
    dropped += [z.conj().imag, w.view(torch.uint8).view(torch.uint4), TwoTensor(w, w.clone())]
    dropped += [torch.nested.as_nested_tensor([w, w[1:]]), torch.nn.UninitializedParameter()]
    return kept, dropped + ([w.cpu()] if w.is_cuda else [])


@pytest.mark.filterwarnings("ignore:.*(beta|prototype) stage", "ignore:.*is in beta state")
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_any_tensor_is_accepted(comm, hints, needs_gradient):
    x = randn(ROWS, WIDTH, device=comm.device).requires_grad_(needs_gradient)
    kept, dropped = odd_hints(comm.device)
    for call in [normfuse.rms_norm] + ([] if needs_gradient else [comm.all_reduce]):
        wanted = call(x).detach()
        hints.clear()
        for hint in kept + dropped:
            assert_same_bits(call(x, prefetch=hint).detach(), wanted)
        assert hints == [hint.data_ptr() for hint in kept] + [None] * len(dropped)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_it_is_no_part_of_a_gradient(comm, hints, ahead, name):
    def gradients(**options):
        t, saved = operands(comm.device), []
        with torch.autograd.graph.saved_tensors_hooks(lambda s: saved.append(s) or s, lambda s: s):
            t.x.requires_grad_()
            y = tree_leaves(DIFFERENTIABLE[name](t, **options))[0]
        assert hints.pop() == (ahead.data_ptr() if options else None)
        assert saved and ahead.data_ptr() not in [each.data_ptr() for each in saved]
        y.backward(t.y.view(y.shape))
        return t.x.grad

    assert_same_bits(gradients(prefetch=ahead), gradients())
    assert ahead.grad is None


TRACED = "add", "sandwich", "gate", "rope", "in place", "dual fp8", "all-reduce norm"


class Block(torch.nn.Module):
    def __init__(self, comm, ahead):
        super().__init__()
        self.comm, self.ahead = comm, ahead
        self.norm = normfuse.nn.RMSNorm(WIDTH, device=comm.device).requires_grad_(False)

    def forward(self, tensors):
        t = Named(comm=self.comm, **tensors)
        results = [CALLS[name](t, prefetch=self.ahead) for name in TRACED]
        results.append(self.norm(t.x, prefetch=self.ahead))
        results.append(normfuse.rms_norm(t.y, out=t.y, prefetch=t.y))  # it may alias anything
        return [each for each in tree_leaves(results) if each is not None]


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_tracing_keeps_it(comm, hints, ahead, tracer):
    block = Block(comm, ahead)
    if tracer == "compile":
        torch._dynamo.reset()
        backend = "inductor" if comm.device.type == "cuda" else "aot_eager"
        traced = torch.compile(block, fullgraph=True, backend=backend)
    else:
        traced = torch.export.export(block, (vars(operands(comm.device)),), strict=False).module()
    wanted = [each.clone() for each in block(vars(operands(comm.device)))]
    hints.clear()
    found = traced(vars(operands(comm.device)))
    assert hints.count(ahead.data_ptr()) == len(TRACED) + 1 and None not in hints
    assert_same_outcome(found, wanted)
    assert not any(each.requires_grad for each in found)


@pytest.mark.parametrize(("backend", "transport"), [("jit", "iris"), ("torch", "torch")])
def test_other_paths_ignore_it(request, use_backend, monkeypatch, group, backend, transport):
    device = use_backend(backend)
    if device.type == "cpu" and transport == "iris":
        request.getfixturevalue("simulator").install_iris(monkeypatch)
    settings = {"max_tokens": ROWS, "hidden": WIDTH, "transport": transport, "device": device}
    ahead = torch.nn.Parameter(randn(8, device=device))
    is_local = transport == "iris"
    comm = local_ranks(1, **settings)[0] if is_local else normfuse.Communicator(group, **settings)
    with comm:
        for call in CALLS["add fp8"], CALLS["all-reduce"]:
            assert_same_outcome(outcome(call, comm, prefetch=ahead), outcome(call, comm))
            with pytest.raises(TypeError, match="prefetch must be a tensor, not int"):
                outcome(call, comm, prefetch=0)
