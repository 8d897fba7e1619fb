"""Tensors whose memory does not hold their values: lazily negated views, and wrappers with none."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import normfuse
from normfuse import Fp8, Quantized
from normfuse.testing import local_ranks
from oracle import assert_same_bits, randn

pytestmark = pytest.mark.quick

ROWS, WIDTH = 2, 128
OUTPUTS = "out", "out1", "out2", "residual_out", "rstd", "values", "scales", "gathered"


def operands(device):
    torch.manual_seed(0)
    rows = "x", "x2", "residual", "add_in", "d_residual_out", "out", "out2", "residual_out"
    t = {name: randn(ROWS, WIDTH, device=device) for name in rows}
    t |= {name: randn(WIDTH, device=device) for name in ("weight", "weight2")}
    t["gathered"], t["wide"] = randn(2, ROWS, 2 * WIDTH, device=device)
    t["rstd"], t["given_rstd"] = torch.rand(2, ROWS, device=device)
    t["scales"], t["scale"] = torch.rand(ROWS, 1, device=device), torch.rand(1, device=device)
    t["values"] = randn(ROWS, WIDTH, device=device).to(torch.float8_e4m3fn)
    return t


def add(x, residual, weight, out, residual_out):
    return normfuse.add_rms_norm(x, residual, weight, out=out, residual_out=residual_out)


def backward(x, x2, weight, given_rstd, d_residual_out):
    options = {"rstd": given_rstd, "d_residual_out": d_residual_out}
    return normfuse.rms_norm_backward(x, x2, weight, has_residual=True, **options)


def differentiated(x, weight, x2):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(normfuse.rms_norm(*leaves), leaves, x2)


def operator(x, weight, out):
    scalars = 1e-6, 1.0, 0.0, 1.0, 0
    torch.ops.normfuse.norm_into(x, None, weight, out, *[None] * 4, *scalars, None)
    return out


# Each takes the operands that its parameters name.
LOCAL = {
    "norm": lambda x, weight: normfuse.rms_norm(x, weight),
    "norm into": lambda x, weight, out: normfuse.rms_norm(x, weight, out=out),
    "rstd": lambda x, rstd: (normfuse.rms_norm(x, rstd_out=rstd), rstd),
    "add": add,
    "no sum": lambda x, residual: normfuse.add_rms_norm(x, residual, residual_out=False),
    "in place": lambda out, weight, residual_out: add(out, residual_out, weight, out, residual_out),
    "dual": lambda x, weight, x2, weight2, out, out2: normfuse.dual_rms_norm(
        x, weight, x2, weight2, out1=out, out2=out2
    ),
    "fp8": lambda x, values, scales, out: normfuse.rms_norm_fp8(
        x, out=Quantized(values, scales, out)
    ),
    "static fp8": lambda x, scale: normfuse.rms_norm_fp8(x, quant=Fp8(scale)).values,
    "backward": backward,
    "autograd": differentiated,
    "operator": operator,
}
COLLECTIVE = {
    "all-reduce": lambda comm, x, out: comm.all_reduce(x, out=out),
    "reduce-scatter": lambda comm, x, residual, weight, add_in, residual_out: (
        comm.reduce_scatter_rms_norm(x, residual, weight, add_in=add_in, residual_out=residual_out)
    ),
    "fp8": lambda comm, x, values, scales: comm.all_reduce_rms_norm(
        x, x, None, quant=Fp8(), out=Quantized(values, scales)
    ),
    "gather": lambda comm, wide, weight, weight2, gathered, out2: comm.all_gather_dual_rms_norm(
        wide, weight, weight2, out=gathered, out2=out2
    ),
}


def roles(call):
    return call.__code__.co_varnames[: call.__code__.co_argcount]


def negated(tensor):
    """The same values, from memory that holds their negatives. Torch cannot negate FP8."""
    return torch._neg_view(tensor if tensor.element_size() == 1 else -tensor)


class Hollow(torch.Tensor):
    """It passes each operator on as if it had data, so the kernel is handed its null storage."""

    @staticmethod
    def like(tensor, offset):
        return torch.Tensor._make_wrapper_subclass(
            Hollow, tensor.shape, tensor.stride(), offset, dtype=tensor.dtype, device=tensor.device
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        with torch._C._DisableTorchDispatch():
            return function(*arguments, **keywords or {})


def try_every_role(call, device, **fixed):
    def run(tensors):
        return tree_leaves(call(*((tensors | fixed)[name] for name in roles(call))))

    def assert_refused(role, odd, message):
        tensors = operands(device)
        with pytest.raises(ValueError, match=message):
            run(tensors | {role: odd})
        for name, before in operands(device).items():
            assert_same_bits(tensors[name], before)

    expected = run(operands(device))
    for role in set(roles(call)) - set(fixed):
        tensors = operands(device)
        if role in OUTPUTS:
            name = "out1" if (role, call) == ("out", LOCAL["dual"]) else role
            assert_refused(role, negated(tensors[role]), f"^{name} is a lazily negated view")
        else:
            found = run(tensors | {role: negated(tensors[role])})
            for one, wanted in zip(found, expected, strict=True):
                if wanted is not None:
                    assert_same_bits(one, wanted)
        for offset in (0, 8, 1 << 20, 1 << 40) if call is not differentiated else ():
            assert_refused(role, Hollow.like(tensors[role], offset), "has elements but no data")


@pytest.mark.parametrize("name", LOCAL)
def test_every_role_of_a_local_call(device, name):
    try_every_role(LOCAL[name], device)


@pytest.fixture(params=["native", "iris", "torch"])
def comm(request, use_backend, monkeypatch):
    transport = request.param
    device = use_backend({"native": "aot", "iris": "jit", "torch": "torch"}[transport])
    if device.type == "cpu" and transport == "iris":
        request.getfixturevalue("simulator").install_iris(monkeypatch)
    settings = {"max_tokens": ROWS, "hidden": 2 * WIDTH, "transport": transport, "device": device}
    if transport == "torch":
        comm = normfuse.Communicator(request.getfixturevalue("group"), **settings)
    else:
        (comm,) = local_ranks(1, **settings)
    with comm:
        yield comm
        comm.check()


@pytest.mark.parametrize("name", COLLECTIVE)
def test_every_role_of_a_collective(comm, name):
    try_every_role(COLLECTIVE[name], comm.device, comm=comm)


def test_the_imaginary_part_of_a_conjugate(device):
    z = torch.randn(ROWS, WIDTH, dtype=torch.complex64, device=device)
    expected = -normfuse.rms_norm(z.imag)
    assert_same_bits(normfuse.rms_norm(z.conj().imag), expected)
    compiled = torch.compile(normfuse.rms_norm, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(z.conj().imag), expected)
