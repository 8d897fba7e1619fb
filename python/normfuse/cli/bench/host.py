"""The suite of what a call costs the host: each eager call, and the first in a process."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from normfuse import (
    Fp8,
    Nvfp4,
    add_rms_norm,
    add_rms_norm_fp8,
    dual_rms_norm,
    dual_rms_norm_fp8,
    gated_rms_norm,
    nn,
    qk_rms_norm_rope,
    rms_norm,
    rms_norm_fp8,
    sandwich_rms_norm,
    supports,
)
from normfuse.cli.bench.timing import OURS, Case, Context, Step, time_on_host
from normfuse.compat import comm_ops, flashinfer, h4096, iris, xma
from normfuse.compat.fused_parallel import rmsnorm_fused_parallel
from normfuse.runtime import devices

Steps = dict[str, Step]
WIDTH = 4096

FIRST_CALL = """
import sys, time, torch, normfuse
x, residual, weight = torch.randn(3, 4096, dtype=torch.bfloat16, device=sys.argv[1])
x.sum().item()
start = time.perf_counter()
normfuse.add_rms_norm(x, residual, weight)
normfuse.runtime.devices.synchronize(x.device)
print((time.perf_counter() - start) * 1e6)
"""


def _first_call(context: Context, prelude: str) -> float:
    command = [sys.executable, "-c", prelude + FIRST_CALL, str(context.device)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def _norms(context: Context) -> Steps:
    x, r, other, gate = (context.random(1, WIDTH) for _ in range(4))
    w, w2, ahead = context.random(WIDTH), context.random(WIDTH), context.random(64, WIDTH)
    rstd = x.new_empty(1, dtype=torch.float32)
    q, k, head = context.random(1, 32, 128), context.random(1, 8, 128), context.random(128)
    table, positions = context.random(16, 128), x.new_zeros(1, dtype=torch.int64)
    return {
        "add_rms_norm in place": lambda: add_rms_norm(x, r, w, out=x, residual_out=r),
        "with prefetch": lambda: add_rms_norm(x, r, w, out=x, residual_out=r, prefetch=ahead),
        "with rstd_out": lambda: add_rms_norm(x, r, w, out=x, residual_out=r, rstd_out=rstd),
        "dual_rms_norm": lambda: dual_rms_norm(x, w, other, w2, out1=x, out2=other),
        "sandwich_rms_norm": lambda: sandwich_rms_norm(x, r, w2, w, out=x, residual_out=r),
        "gated_rms_norm": lambda: gated_rms_norm(x, gate, w, out=x),
        "qk_rms_norm_rope": lambda: qk_rms_norm_rope(
            q, k, head, head, table, positions, q_out=q, k_out=k
        ),
        "flashinfer.rmsnorm": lambda: flashinfer.rmsnorm(x, w, out=other),
        "flashinfer.fused_add_rmsnorm": lambda: flashinfer.fused_add_rmsnorm(x, r, w),
        "rmsnorm_fused_parallel": lambda: rmsnorm_fused_parallel(x, w, x, other, w2, other),
        "supports": lambda: supports(WIDTH, x.dtype, context.device),
    }


def _fp8(context: Context) -> Steps:
    x, r, y = (context.random(1, WIDTH) for _ in range(3))
    w, scale = context.random(WIDTH), x.new_ones(1, dtype=torch.float32)
    static, blocks = Fp8(scale), x.new_zeros((WIDTH // 128, 4), dtype=torch.float32)
    nvfp4 = Nvfp4(scale)
    nvfp4_out = rms_norm(x, w, quant=nvfp4)
    out, static_out = rms_norm_fp8(x, w), rms_norm_fp8(x, w, quant=static)
    values = out.values
    return {
        "rms_norm_fp8": lambda: rms_norm_fp8(x, w, out=out),
        "add_rms_norm_fp8": lambda: add_rms_norm_fp8(x, r, w, out=out, residual_out=r),
        "add_rms_norm, static FP8": lambda: add_rms_norm(
            x, r, w, quant=static, out=static_out, residual_out=r
        ),
        "rms_norm, NVFP4": lambda: rms_norm(x, w, quant=nvfp4, out=nvfp4_out),
        "dual_rms_norm_fp8": lambda: dual_rms_norm_fp8(x, w, y, w, out1=out, out2=y),
        "flashinfer.rmsnorm_quant": lambda: flashinfer.rmsnorm_quant(values, x, w, scale),
        "flashinfer.fused_add_rmsnorm_quant": lambda: flashinfer.fused_add_rmsnorm_quant(
            values, x, r, w, scale
        ),
        "flashinfer, FP8 blocks": lambda: flashinfer.fused_add_rmsnorm_fp8_block_quant(
            values, blocks, y, x, r, w
        ),
    }


def _allocating(context: Context) -> Steps:
    x, r, w = context.random(1, WIDTH), context.random(1, WIDTH), context.random(WIDTH)
    module = nn.RMSNorm(WIDTH, device=x.device, dtype=x.dtype)
    return {
        "rms_norm": lambda: rms_norm(x, w),
        "add_rms_norm": lambda: add_rms_norm(x, r, w),
        "nn.RMSNorm": lambda: module(x),
        "h4096": lambda: h4096.run(x, r, w),
        "xma.rmsnorm": lambda: xma.rmsnorm(x, w, 1e-6),
    }


@contextmanager
def one_rank(context: Context) -> Iterator[iris.IrisAllReduceResidualRMSNorm]:
    """With no peer to wait for, the GPU keeps up, and the host does all that it does with peers."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        world: Any = dist.group.WORLD
        comm_ops.process_group_manager.register_process_group("gloo", (0,), world)
        state = iris.create_iris_ar_rmsnorm_state(world, 0, 1, WIDTH, device=context.device)
        with state.communicator:
            yield state
    finally:
        dist.destroy_process_group()


def _collectives(context: Context, state: iris.IrisAllReduceResidualRMSNorm) -> Steps:
    comm, w = state.communicator, context.random(WIDTH)
    x, r, y = (context.random(1, WIDTH) for _ in range(3))
    w1, w2, y1, y2 = w[:1536], w[:512], context.random(1, 1536), context.random(1, 512)
    quant, out = Fp8(), rms_norm_fp8(x, w)
    return {
        "all_reduce": lambda: comm.all_reduce(x, out=x),
        "reduce_scatter": lambda: comm.reduce_scatter(x, out=y),
        "all_gather": lambda: comm.all_gather(x, out=y),
        "all_to_all": lambda: comm.all_to_all(x, out=y),
        "all_reduce_rms_norm": lambda: comm.all_reduce_rms_norm(x, r, w, out=x, residual_out=r),
        "reduce_scatter_rms_norm": lambda: comm.reduce_scatter_rms_norm(
            x, r, w, out=y, residual_out=r
        ),
        "all_gather_dual_rms_norm": lambda: comm.all_gather_dual_rms_norm(
            x, w1, w2, out=y, out1=y1, out2=y2
        ),
        "iris, fused": lambda: iris.iris_allreduce_residual_rmsnorm(state, x, r, w, 1e-6, x, r),
        "comm_ops.all_gather_into_tensor": lambda: comm_ops.all_gather_into_tensor(y, x, (0,)),
        "all_reduce_rms_norm, FP8": lambda: comm.all_reduce_rms_norm(
            x, r, w, quant=quant, out=out, residual_out=r
        ),
    }


def in_turns(
    context: Context, steps: Steps, calls: int, each: int = 1
) -> list[tuple[str, Callable[[], float]]]:
    """Contenders that take turns and keep their best, since a host's speed drifts.

    `calls` steps, of `each` calls, must be too few to fill the launch queue.
    """
    calls, turns = (calls, 5) if context.on_gpu else (1, 1)

    def measure(step: Step) -> float:
        return time_on_host(step, calls, partial(devices.synchronize, context.device)) / each

    return [(name, partial(measure, step)) for _ in range(turns) for name, step in steps.items()]


def host(context: Context) -> Iterator[Case]:
    x, r, w = context.random(1, WIDTH), context.random(1, WIDTH), context.random(WIDTH)

    def cases(group: str, steps: Steps, name: str, other: Step) -> Iterator[Case]:
        for label, ours in steps.items():
            yield Case(label, group, in_turns(context, {OURS: ours, name: other}, calls=500))

    add = "Tensor.add_", lambda: x.add_(r)
    yield from cases("given outputs", _norms(context), *add)
    yield from cases("FP8", _fp8(context), *add)
    with one_rank(context) as state:
        group = f"collectives, {state.communicator.transport} transport"
        yield from cases(group, _collectives(context, state), *add)
    steps = {f"{label}, allocating": step for label, step in _allocating(context).items()}
    yield from cases(
        "allocating", steps, "F.rms_norm", lambda: functional.rms_norm(x, (WIDTH,), w, 1e-6)
    )
    for label, prelude in ("first call", ""), ("first call, tvm_ffi imported", "import tvm_ffi"):
        yield Case(label, label, [(OURS, partial(_first_call, context, prelude))])


SUITES = {"host": host}
