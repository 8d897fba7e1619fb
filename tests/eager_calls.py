"""One call of each public norm and collective, for tests of what they all share."""

import torch
from torch.utils._pytree import tree_leaves

import normfuse
from normfuse import Experts, Fp8, Quantized
from oracle import assert_same_bits, randn

ROWS, WIDTH = 2, 128


class Named:
    """A SimpleNamespace that torch.compile can make."""

    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, value)


def operands(device):
    """The same values each time."""
    torch.manual_seed(0)
    t = {name: randn(ROWS, WIDTH, device=device) for name in ("x", "r", "y", "z")}
    t |= {name: randn(WIDTH, device=device) for name in ("w", "w2")}
    t |= {name: randn(ROWS, WIDTH // 2, device=device) for name in ("half1", "half2")}
    t["values"] = randn(ROWS, WIDTH, device=device).to(torch.float8_e4m3fn)
    t["e5m2"] = t["values"].to(torch.float8_e5m2)
    t["scales"], t["rstd"] = torch.rand(ROWS, 1, device=device), torch.rand(ROWS, device=device)
    t["scale"], t["table"] = torch.rand(1, device=device), torch.rand(4, WIDTH, device=device)
    t["index"] = torch.ones(ROWS, 1, dtype=torch.int32, device=device)
    return Named(**t)


def fp8(t):
    return Quantized(t.values, t.scales)


def rope(t, **more):
    heads = t.x[:, None], t.r[:, None]
    return normfuse.qk_rms_norm_rope(*heads, t.w, t.w2, t.table, t.index[:, 0], **more)


# fmt: off
DIFFERENTIABLE = {
    "norm": lambda t, **o: normfuse.rms_norm(t.x, t.w, **o),
    "groups": lambda t, **o: normfuse.rms_norm(t.x, t.w, group_size=64, **o),
    "add": lambda t, **o: normfuse.add_rms_norm(t.x, t.r, t.w, **o),
    "dual": lambda t, **o: normfuse.dual_rms_norm(t.x, t.w, t.r, t.w2, **o),
    "sandwich": lambda t, **o: normfuse.sandwich_rms_norm(t.x, t.r, t.w2, t.w, **o),
    "gate": lambda t, **o: normfuse.gated_rms_norm(t.x, t.z, t.w, **o),
    "rope": rope,
}
NORMS = DIFFERENTIABLE | {
    "in place": lambda t, **o: normfuse.add_rms_norm(t.x, t.r, out=t.x, residual_out=t.r, **o),
    "rstd": lambda t, **o: normfuse.add_rms_norm(t.x, t.r, out=False, rstd_out=t.rstd, **o),
    "fp8": lambda t, **o: normfuse.rms_norm_fp8(t.x, t.w, **o),
    "add fp8": lambda t, **o: normfuse.add_rms_norm_fp8(
        t.x, t.r, t.w, quant=Fp8("row", power_of_two=True), out=fp8(t), residual_out=t.r, **o),
    "static fp8": lambda t, **o: normfuse.rms_norm(t.x, quant=Fp8(t.scale), out=fp8(t), **o),
    "e5m2": lambda t, **o: normfuse.rms_norm(
        t.x, quant=Fp8(0.5, e5m2=True), out=Quantized(t.e5m2, None, t.x), **o),
    "dual fp8": lambda t, **o: normfuse.dual_rms_norm_fp8(
        t.x, t.w, t.r, t.w2, out1=fp8(t), out2=t.r, **o),
    "scaled sandwich": lambda t, **o: normfuse.sandwich_rms_norm(
        t.x, t.r, t.w2, t.w, residual_scale=t.scale, quant=Fp8(), out=fp8(t), **o),
    "gate fp8": lambda t, **o: normfuse.gated_rms_norm(
        t.x, t.z, gate_first=True, quant=Fp8(keep_unquantized=True), out=fp8(t), **o),
    "experts": lambda t, **o: normfuse.add_rms_norm(Experts(t.x, t.index, t.scales), t.r, **o),
}
# For one rank, which is t.comm.
COLLECTIVES = {
    "all-reduce": lambda t, **o: t.comm.all_reduce(t.x, out=t.x, tag=3, **o),
    "three dimensions": lambda t, **o: t.comm.all_reduce(t.x[None], **o),
    "reduce-scatter": lambda t, **o: t.comm.reduce_scatter(t.x, counts=[ROWS], **o),
    "all-gather": lambda t, **o: t.comm.all_gather(t.x, **o),
    "all-to-all": lambda t, **o: t.comm.all_to_all(t.x, out=t.y, **o),
    "all-reduce norm": lambda t, **o: t.comm.all_reduce_rms_norm(
        t.x, t.r, t.w, quant=Fp8(), out=fp8(t), residual_out=t.r, **o),
    "all-reduce sandwich": lambda t, **o: t.comm.all_reduce_rms_norm(
        t.x, t.r, t.w, post_weight=t.w2, residual_scale=0.5, **o),
    "reduce-scatter norm": lambda t, **o: t.comm.reduce_scatter_rms_norm(
        t.x, t.r, t.w, add_in=t.z, max_sms=2, **o),
    "all-gather norms": lambda t, **o: t.comm.all_gather_dual_rms_norm(
        t.x, t.w[:64], t.w2[:64], out=t.y, out1=t.half1, out2=t.half2, **o),
    "all-gather fp8": lambda t, **o: t.comm.all_gather_dual_rms_norm(
        t.x, t.w[:64], t.w2[:32], quant=Fp8("row"), **o),
}
# fmt: on
CALLS = NORMS | COLLECTIVES


def outcome(call, comm, **options):
    """The call's results on new operands, and then those operands."""
    t = operands(comm.device)
    return tree_leaves((call(Named(comm=comm, **vars(t)), **options), vars(t)))


def assert_same_outcome(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            assert_same_bits(one.detach(), other.detach())
