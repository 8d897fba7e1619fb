"""Run the norms on the best device here, and a tensor-parallel block over two processes."""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessException, spawn
from torch.nn.functional import silu

import normfuse
from normfuse.cli.check.exact import EPS, norm
from normfuse.cli.info import describe
from normfuse.runtime import backends, devices

ROWS, HIDDEN, RANKS = 16, 4096, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local", action="store_true", help="skip the two-process part")


def _random(device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(device, torch.bfloat16)


def _exact_norm(u: Tensor, weight: Tensor) -> Tensor:
    return norm(u, None, weight)[0].value


def _report(what: str, error: float, unit: str, limit: float) -> bool:
    passed = error <= limit  # False for NaN
    print(
        f"  {what}: worst error {error:.3g} {unit}, limit {limit:g}: {'ok' if passed else 'WRONG'}",
        flush=True,
    )
    return passed


def _check(what: str, actual: Tensor, exact: Tensor) -> bool:
    last_place = exact.abs().clamp(min=1e-30).log2().floor().exp2() * torch.finfo(actual.dtype).eps
    ulps = (actual.cpu().double() - exact).abs() / last_place
    return _report(f"{what} {list(actual.shape)}", ulps.max().item(), "ulp", 1)


def _local_norms(device: torch.device) -> bool:
    choice = backends.choose(device)
    print(f"Norms in bf16 on {describe(device)}, against fp64")
    print(f"  path: {choice.backend}, as {choice.reason}")
    x, residual = _random(device, 2, ROWS, HIDDEN)
    weight = _random(device, HIDDEN)
    y, total = normfuse.add_rms_norm(x, residual, weight, EPS)
    exact_total = x.cpu().double() + residual.cpu().double()
    first, second, w1, w2 = x[:, :1536], x[:, 1536:2048], weight[:1536], weight[1536:2048]
    y1, y2 = normfuse.dual_rms_norm(first, w1, second, w2, EPS)
    passed = [
        _check("rms_norm", normfuse.rms_norm(x, weight, EPS), _exact_norm(x, weight)),
        _check("add_rms_norm", y, _exact_norm(exact_total, weight)),
        _check("its residual", total, exact_total),
        _check("dual_rms_norm, first", y1, _exact_norm(first, w1)),
        _check("dual_rms_norm, second", y2, _exact_norm(second, w2)),
    ]
    return all(passed)


def _tensor_parallel_rank(rank: int, meeting_place: str) -> None:
    """An MLP whose inner dimension is split over the ranks, and then the fused add and norm."""
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{meeting_place}", timeout, RANKS, rank)
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    x, weight, inner = _random(device, ROWS, HIDDEN), _random(device, HIDDEN), 256
    up = _random(device, inner, HIDDEN, scale=HIDDEN**-0.5).float()
    down = _random(device, inner, HIDDEN, scale=inner**-0.5).float()

    share = silu(x.float() @ up.chunk(RANKS)[rank].T) @ down.chunk(RANKS)[rank]
    with normfuse.Communicator(max_tokens=ROWS, hidden=HIDDEN, timeout=120) as comm:
        y, _ = comm.all_reduce_rms_norm(share.bfloat16(), x, weight, EPS)
        comm.check()
    dist.destroy_process_group()

    whole = _exact_norm(silu(x.float() @ up.T) @ down + x, weight)
    # Each rank's share is rounded to bf16 before the sum, so ulps of y would be too strict.
    error = ((y.cpu() - whole).abs() / weight.cpu().abs().clamp(min=1e-3)).max().item()
    if rank == 0:
        print(f"  transport: {comm.transport} ({comm.transport_reason})", flush=True)
    if not _report(f"rank {rank} on {device}", error, "of a row's RMS", 0.05):
        raise SystemExit(1)


def _tensor_parallel() -> bool:
    print(f"A tensor-parallel block over {RANKS} processes, against one", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_tensor_parallel_rank, (str(Path(folder, "store")),), RANKS)
        except ProcessException as error:
            print(f"  failed: {error}")
            return False
    return True


def run(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    passed = _local_norms(devices.resolve(None)) & (arguments.local or _tensor_parallel())
    print("Every check passed." if passed else "A check FAILED.")
    return 0 if passed else 1
