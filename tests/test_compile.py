"""The operators under torch.compile, torch.export and opcheck. Eager calls are the reference."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse import Fp8, add_rms_norm, dual_rms_norm, rms_norm
from normfuse.compat import flashinfer, xma
from normfuse.runtime.request import Request
from normfuse.spec import constants, flags
from normfuse.torch_ops import library, schemas
from oracle import assert_norm, assert_same_bits, randn, rank_sum
from ranks import spawn
from watch import collective_calls

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# On a CPU, inductor spends seconds in a C++ compiler for each graph, so only a few tests use it.
COMPILER = "inductor" if HAS_GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def inputs(rows, device=DEVICE, needs_gradient=False):
    shapes = (rows, 256), (rows, 256), (256,)
    return [randn(*shape, device=device).requires_grad_(needs_gradient) for shape in shapes]


def assert_same_results(actual, expected):
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (found is None) == (wanted is None)
        if wanted is not None:
            assert_same_bits(found, wanted)


def assert_compiles(function, backend=COMPILER, rows=(5, 11, 7), make=inputs):
    """One whole graph serves every row count, with eager's results and eager's writes."""
    counter = CompileCounterWithBackend(backend)
    compiled, graphs = torch.compile(function, fullgraph=True, dynamic=True, backend=counter), []
    for count in rows:
        ours = make(count)
        theirs = [tensor.clone() for tensor in ours]
        assert_same_results((compiled(*ours), ours), (function(*theirs), theirs))
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] > 0, graphs


def dual_in_place(x, r, w):
    first, second = x[:, :128], x[:, 128:192]
    dual_rms_norm(first, w[:128], second, None, out1=first, out2=second)


CALLS = {
    "norm": lambda x, r, w: rms_norm(x, w, 0.1, weight_offset=1.0, round_before_weight=True),
    "add": lambda x, r, w: add_rms_norm(x, r, w, 0.1, multiplier=0.5, round_sum=True),
    "dual": lambda x, r, w: dual_rms_norm(x, w, r.unflatten(1, (4, 64)), None, 0.1, eps2=0.5),
    "norm in place": lambda x, r, w: rms_norm(x, w, out=x),
    "add in place": lambda x, r, w: add_rms_norm(x, r, w, out=x, residual_out=r),
    "residual in place": lambda x, r, w: add_rms_norm(x, r, w, residual_out=r),
    "dual in place": dual_in_place,
    "block scales": lambda x, r, w: normfuse.add_rms_norm_fp8(x, r, w, residual_out=r),
    "row scales": lambda x, r, w: normfuse.rms_norm_fp8(x, quant=Fp8("row", keep_unquantized=True)),
    "static scales": lambda x, r, w: normfuse.dual_rms_norm_fp8(
        x, w, r, w, quant=Fp8(0.1), quant2=Fp8(w[:1].float().abs(), e5m2=True)
    ),
    "flashinfer": lambda x, r, w: flashinfer.gemma_fused_add_rmsnorm(x, r, w),
    "xma": lambda x, r, w: xma.fused_residual_add_rmsnorm(x, r, w, None, 0.5),
}


@pytest.mark.parametrize("call", CALLS)
def test_whole_graphs_with_dynamic_shapes(call):
    assert_compiles(CALLS[call])


@pytest.mark.parametrize("call", ["add in place", "block scales"])
def test_inductor_on_the_kernels(kernel_device, call):
    assert_compiles(CALLS[call], "inductor", make=lambda rows: inputs(rows, kernel_device))


def test_block_scales_keep_their_strides():
    compiled = torch.compile(normfuse.rms_norm_fp8, fullgraph=True, dynamic=True)
    assert [compiled(inputs(rows)[0]).scales.stride() for rows in (5, 9)] == [(1, 8), (1, 12)]


def test_numbers_may_change_between_calls():
    x, residual, weight = inputs(5)
    compiled = torch.compile(add_rms_norm, fullgraph=True, dynamic=True, backend=COMPILER)
    for eps, multiplier in [(0.1, 0.5), (0.7, 2.0)]:
        y, total = compiled(x, residual, weight, eps, multiplier=multiplier)
        assert_norm(y, x, residual, weight, eps, total, multiplier=multiplier)


FIRST_CALL = """
import torch, normfuse
x, r = torch.randn(2, 5, 256, device="cuda" if torch.cuda.is_available() else "cpu")
y, total = torch.compile(normfuse.add_rms_norm, fullgraph=True, dynamic=True)(x.clone(), r.clone())
torch.testing.assert_close(y, torch.nn.functional.rms_norm(x + r, [256], eps=1e-6))
"""


@pytest.mark.parametrize("backend", ["aot", "jit"] if HAS_GPU else ["auto"])
def test_a_process_whose_first_call_is_compiled(backend):
    environment = os.environ | {"NORMFUSE_BACKEND": backend}
    subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, check=True, timeout=300)


def stack(x, r, w, memory_efficient=False):
    """Each tensor is used once, so a compiler has no sum of gradients to round otherwise."""
    y, total = add_rms_norm(x, r, w, multiplier=0.5, memory_efficient=memory_efficient)
    y1, y2 = dual_rms_norm(y, None, total, None, memory_efficient=memory_efficient)
    return rms_norm(y1, memory_efficient=memory_efficient), y2


def autocast_stack(x, r, w):
    with torch.autocast(DEVICE, torch.float16):
        return stack(x, r, w)


TRAINING = {
    "plain": stack,
    "memory efficient": lambda *tensors: stack(*tensors, True),
    "one result": lambda *tensors: add_rms_norm(*tensors)[:1],
    "checkpointed": lambda *tensors: checkpoint(stack, *tensors, use_reentrant=False),
    "autocast": autocast_stack,
}


@pytest.mark.parametrize("name", TRAINING)
def test_compiled_training(name):
    function = TRAINING[name]
    backend = "inductor" if name == "plain" else COMPILER
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 11):
        tensors = inputs(rows, needs_gradient=True)
        found, expected = compiled(*tensors), function(*tensors)
        incoming = inputs(rows)[: len(expected)]
        assert_same_results(found, expected)
        assert_same_results(*(torch.autograd.grad(y, tensors, incoming) for y in (found, expected)))


@pytest.mark.parametrize("shape", [(256,), (4, 64)], ids=str)
def test_the_module(shape):
    module = normfuse.nn.RMSNorm(shape, 0.1, device=DEVICE, weight_offset=1.0)
    assert_compiles(lambda x, r, w: module(x.unflatten(1, shape), r.unflatten(1, shape)))


def test_bad_input_is_named_while_tracing():
    x, _, weight = inputs(5)
    with pytest.raises(Exception, match=r"weight has shape \[100\], but must have shape \[256\]"):
        torch.compile(rms_norm, backend="eager", fullgraph=True)(x, weight[:100])
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        torch.compile(rms_norm, backend="eager")(x, weight.requires_grad_(), out=x)


def test_an_eager_call_avoids_the_dispatcher():
    def operators(*tensors):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            add_rms_norm(*tensors)
        return {event.name for event in profile.events() if event.name.startswith("normfuse::")}

    tensors = inputs(5, "cpu", needs_gradient=True)
    assert operators(torch.nn.Parameter(tensors[0]), *tensors[1:]) == {"normfuse::norm"}
    assert not operators(*tensors)
    assert not operators(*inputs(5, "cpu"))
    with torch.no_grad():
        assert not operators(*tensors)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("call", ["add", "dual", "add in place", "block scales"])
def test_export(call, strict):
    class Module(torch.nn.Module):
        def forward(self, x, r, w):
            return [y for y in tree_leaves(CALLS[call](x, r, w)) if y is not None]

    rows = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        Module(), tuple(inputs(5)), dynamic_shapes=({0: rows}, {0: rows}, None), strict=strict
    )
    assert "torch.ops.normfuse" in program.graph_module.code
    for each in (program, program.run_decompositions()):
        ours = inputs(12)
        theirs = [tensor.clone() for tensor in ours]
        assert_same_results((each.module()(*ours), ours), (Module()(*theirs), theirs))


def operator_calls():
    x, r, w = inputs(5, needs_gradient=True)
    a, b, c = inputs(5)
    rstd, outputs = torch.rand(5, device=DEVICE), inputs(5)
    into = schemas.arguments(Request(b, c, *outputs[:2], rstd, eps=0.1))
    halves = [schemas.arguments(Request(None, c, out, eps=0.1)) for out in outputs[:2]]
    return {
        "norm": (x, r, w, 0.1, 0.5, 1.0, flags.ROUND_SUM, True),
        "norm, bare": (x, None, None, 0.1, 1.0, 0.0, 0, False),
        "dual_norm": (x, w, r, None, 0.1, 0.2, 0.0, 0, True, False),
        "norm_backward": (
            a,
            b,
            b,
            c,
            rstd,
            0.1,
            0.5,
            1.0,
            1.0,
            True,
            constants.WANT_X | constants.WANT_WEIGHT,
        ),
        "norm_into": (a, *into),
        "dual_norm_into": (a, *halves[0], b, *halves[1]),
    }


@pytest.mark.parametrize(
    "name", ["norm", "norm, bare", "dual_norm", "norm_backward", "norm_into", "dual_norm_into"]
)
def test_opcheck(name):
    torch.library.opcheck(getattr(library, name.split(",")[0]), operator_calls()[name])


@pytest.mark.parametrize("name", ["norm, bare", "norm_into"])
def test_an_operator_refuses_a_wrong_keyword(name):
    operator = getattr(library, name.split(",")[0])
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"gait|at most"):
        operator(*operator_calls()[name], gait=None)


def compiled_collectives(rank, n):
    comm = normfuse.Communicator(max_tokens=32, hidden=256, timeout=120.0)

    def block(x, r, w):
        y, _ = comm.all_reduce_rms_norm(x, r, w, residual_out=r, round_sum=True)
        own, _ = comm.reduce_scatter_rms_norm(y, r.chunk(n)[rank], w, quant=Fp8("row"))
        gathered = x.new_empty((n * len(x), 256))
        views = {"out": gathered, "out2": gathered[:, 128:192]}
        parts = comm.all_gather_dual_rms_norm(x, w[:128], w[128:192], quant=Fp8(), **views)
        return y, own, parts, comm.all_to_all(x), comm.all_reduce(x[None])

    def own_inputs(rows):
        x, r, w = inputs(rows)
        return [x * (rank + 1), r, w]

    assert_compiles(block, rows=(6, 10), make=own_inputs)

    def unrelated(x):
        """Nothing but their order ties these calls, and only one result is used."""
        comm.all_gather(x)
        total = comm.all_reduce(x)
        comm.all_to_all(x)
        comm.reduce_scatter(x)
        return total

    # One rank runs eagerly, so a dropped or moved call would also fail as a disagreement.
    x = inputs(6)[0]
    with collective_calls() as made:
        total = (torch.compile(unrelated, fullgraph=True) if rank == 0 else unrelated)(
            x * (rank + 1)
        )
    assert [op for op, *_ in made] == [
        constants.ALL_GATHER,
        constants.ALL_REDUCE,
        constants.ALL_TO_ALL,
        constants.REDUCE_SCATTER,
    ]
    assert_same_bits(total, rank_sum([x, x * 2]))
    comm.check()
    dist.barrier()


def test_collectives_trace_whole_and_keep_their_order():
    spawn(compiled_collectives, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace_records_the_call(device):
    first, second = randn(2, 3, 64, device=device)
    traced = torch.jit.trace(lambda x: normfuse.rms_norm(x), first, check_trace=False)
    assert_same_bits(traced(second), normfuse.rms_norm(second))
