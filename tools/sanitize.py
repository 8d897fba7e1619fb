"""Run every family of kernels once, small, for compute-sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \\
        --kernel-name kns=normfuse python tools/sanitize.py

Without the caching allocator, each tensor has bounds of its own. initcheck must see torch's kernels
write the inputs, so give it no --kernel-name. Give synccheck --num-cuda-barriers 4096, or its table
of the clusters' barriers overflows and a launch fails.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import normfuse
from normfuse import Communicator, Experts, Fp8
from normfuse.cli.check.formats import EVERY_FORMAT
from normfuse.comm.communicator import TransportName

# Between them these take each of the CUDA kernels, and resident, looping and unaligned tiles.
SHAPES = [(3, 128), (3, 512), (2, 2048), (2, 4096), (2, 7168), (34, 5376), (140, 1024)]
SHAPES += [(200, 1024), (4300, 64), (2, 20480), (3, 769)]
SHAPES += [(3, 256), (2, 2880), (2, 5120), (2, 9216), (2, 32776)]  # for the backward pass's tiles


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype).cuda()


def local_norms() -> None:
    for rows, width in SHAPES:
        x, residual, weight = random(rows, width), random(rows, width), random(width)
        normfuse.rms_norm(x, weight)
        normfuse.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
        if rows > 3:
            continue
        normfuse.add_rms_norm(x, residual, weight, round_sum=True)
        normfuse.add_rms_norm(x, residual, weight, prefetch=random(64, width))
        normfuse.add_rms_norm(x, residual.float(), None)
        for scale in 0.1, "row":
            normfuse.rms_norm_fp8(x, weight, quant=Fp8(scale))
        normfuse.dual_rms_norm(x, weight, residual[:1], weight)
        normfuse.dual_rms_norm_fp8(x, weight, residual, None, quant=Fp8("row"))
        normfuse.add_rms_norm_fp8(x, residual, weight, quant=Fp8(0.1 if width % 128 else "block"))
        inputs = [tensor.requires_grad_() for tensor in (x, residual, weight)]
        outputs = normfuse.add_rms_norm(x, residual, weight)
        torch.autograd.grad(outputs, inputs, [random(rows, width), random(rows, width)])


def formats() -> None:
    """Each layout's last tile is partly padding, in its rows and in its columns."""
    for rows, width in (3, 192), (2, 4096), (200, 1024), (530, 4096), (2, 20480):
        x, other, weight = random(rows, width), random(rows, width), random(width)
        unaligned = random(rows, width + 1)[:, 1:]
        for quant in EVERY_FORMAT:
            quant = replace(quant, keep_unquantized=False)
            if normfuse.supports(width, quant=quant):
                normfuse.rms_norm(x, weight, quant=quant)
                normfuse.add_rms_norm(x, other, weight, quant=quant)
                normfuse.gated_rms_norm(unaligned, other, weight, group_size=64, quant=quant)
    # Enough rows that a CTA stores four rows' scales at once, and three left over.
    normfuse.rms_norm(random(3203, 4096), random(4096), quant=Fp8(group_size=32))


def experts(tokens: int, width: int) -> Experts:
    """Its choices run from -2 to one past the last row, and none may read outside the rows."""
    index = (torch.arange(tokens * 8) % 8 - 2).int().view(tokens, 8).cuda()
    gates = random(tokens, 8, dtype=torch.float32)
    return Experts(random(5, width), index, gates, random(tokens, width))


def fusions() -> None:
    for rows, width in SHAPES:
        x, other, weight = random(rows, width), random(rows, width), random(width)
        normfuse.sandwich_rms_norm(x, other, weight, weight, out=x, residual_out=other)
        normfuse.gated_rms_norm(x, other, weight)
        normfuse.add_rms_norm(experts(rows, width), other, weight)
        if rows > 3:
            continue
        group = width // 2 if width % 2 == 0 else width
        grouped = partial(normfuse.gated_rms_norm, gate_first=True, group_size=group)
        normfuse.sandwich_rms_norm(x, other, weight, weight, residual_scale=weight[:1])
        normfuse.sandwich_rms_norm(x, other, weight, None, out=False)
        normfuse.sandwich_rms_norm(experts(rows, width), other, weight, weight, quant=Fp8("row"))
        grouped(x, other, weight, quant=Fp8("row"))
        inputs = [tensor.requires_grad_() for tensor in (x, other, weight)]
        sandwich, _ = normfuse.sandwich_rms_norm(x, other, weight, weight)
        for y in sandwich, normfuse.gated_rms_norm(x, other, weight), grouped(x, other, weight):
            torch.autograd.grad(y, inputs, random(rows, width))


def rotations() -> None:
    """The first token's position and the last one's lie outside the table."""
    tokens = 5
    positions = torch.arange(-1, tokens - 1).cuda()
    for width, rotated in (128, 128), (256, 256), (256, 64), (512, 64), (111, 110), (2305, 64):
        packed, weight = random(tokens, 5, width), random(width)
        table = random(tokens - 2, rotated, dtype=torch.float32)
        rope = partial(normfuse.qk_rms_norm_rope, q_weight=weight, k_weight=weight, cos_sin=table)
        q, k = packed[:, :3], packed[:, 3:]
        rope(q, k, positions=positions, q_out=q, k_out=k)
        axes = (torch.arange(rotated // 2) % 3).cuda()
        rope(q, k, positions=positions.repeat(3, 1), axes=axes, interleaved=True)
        inputs = q.clone().requires_grad_(), k.clone().requires_grad_()
        torch.autograd.grad(rope(*inputs, positions=positions), inputs, (q, k))


def calls(comm: Communicator, width: int) -> list[Callable[[], object]]:
    """With every tensor made beforehand: without the cache, an allocation can wait for the GPU."""
    n = comm.world_size
    x, residual, y, total = (random(n, width) for _ in range(4))
    weight, quarter = random(width), width // 32 * 8
    fp8 = normfuse.rms_norm_fp8(x, quant=Fp8("row"))
    fused = partial(comm.all_reduce_rms_norm, x, residual, weight, residual_out=total)
    in_blocks = () if width % 128 else EVERY_FORMAT[1:3]
    parts = weight[: 2 * quarter], weight[:quarter]
    out1, out2 = (random(n, len(part)) for part in parts)
    return [
        partial(comm.all_reduce, x, out=y),
        partial(comm.all_to_all, x, out=y),
        partial(fused, out=y),
        partial(fused, out=y, prefetch=x, max_sms=1),
        partial(fused, out=y, post_weight=weight),
        partial(
            comm.all_reduce_rms_norm, experts(n, width), None, weight, out=y, residual_out=total
        ),
        partial(comm.reduce_scatter, experts(n, width), out=y[:1]),
        partial(fused, quant=Fp8("row"), out=fp8),
        *(partial(fused, quant=q, out=normfuse.rms_norm(x, quant=q)) for q in in_blocks),
        partial(
            comm.reduce_scatter_rms_norm, x, residual[:1], weight, out=y[:1], residual_out=total[:1]
        ),
        partial(comm.all_gather_dual_rms_norm, x[:1], *parts, out=y, out1=out1, out2=out2),
    ]


def collectives(n: int, transport: TransportName) -> None:
    streams = [torch.cuda.Stream() for _ in range(n)]
    for push_limit in (1 << 30, n * 8192, 0):  # from 4 ranks on, the second takes two shots
        comms = normfuse.testing.local_ranks(
            n,
            max_tokens=n,
            hidden=4096,
            transport=transport,
            push_limit=push_limit,
            max_sms=2**31 - 1,
        )
        for width in (4096, 111) if transport == "native" else (4096,):
            by_rank = [calls(comm, width) for comm in comms]
            torch.cuda.synchronize()
            for step in zip(*by_rank, strict=True):
                for stream, call in zip(streams, step, strict=True):
                    with torch.cuda.stream(stream):
                        call()
                for comm in comms:
                    comm.check()
        for comm in comms:
            comm.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, help="as streams; 0 for no collectives")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    local_norms()
    formats()
    fusions()
    rotations()
    torch.cuda.synchronize()
    print("Ran the local norms", flush=True)
    for transport in ("native", "iris") if arguments.ranks else ():
        collectives(arguments.ranks, transport)
        print(f"Ran the {transport} collectives", flush=True)


if __name__ == "__main__":
    main()
