"""Trains a small model with sequence parallelism, and checks each step against one process.

    torchrun --nproc-per-node 2 examples/sequence_parallel.py

Around the norms a rank holds its own tokens, and inside each MLP its own columns. A gather goes
from the first layout to the second. A reduce-scatter, fused with the add and the norm, goes back.
"""

import torch
import torch.distributed as dist
from all_reduce import join_group
from torch import Tensor
from torch.nn.functional import cross_entropy, rms_norm, silu

import normfuse

VOCABULARY, HIDDEN, INNER, LAYERS, TOKENS, STEPS, EPS = 64, 128, 512, 2, 96, 20, 1e-6
SPLIT_ALONG = {"up": 2, "down": 1}  # every rank has the other parameters whole
Parameters = dict[str, Tensor]


def new_parameters(device: torch.device) -> Parameters:
    torch.manual_seed(0)
    drawn = {
        "embedding": torch.randn(VOCABULARY, HIDDEN),
        "norms": torch.ones(LAYERS + 1, HIDDEN),
        "up": torch.randn(LAYERS, HIDDEN, INNER) / HIDDEN**0.5,
        "down": torch.randn(LAYERS, INNER, HIDDEN) / INNER**0.5,
        "head": torch.randn(HIDDEN, VOCABULARY) / HIDDEN**0.5,
    }
    return {name: tensor.to(device) for name, tensor in drawn.items()}


def part_of(whole: Parameters, comm: normfuse.Communicator) -> Parameters:
    return {
        name: p.tensor_split(comm.world_size, SPLIT_ALONG[name])[comm.rank]
        if name in SPLIT_ALONG else p
        for name, p in whole.items()
    }  # fmt: skip


def whole_loss(p: Parameters, tokens: Tensor, targets: Tensor) -> Tensor:
    """The same model in plain PyTorch."""
    h = p["embedding"][tokens]
    for up, down, weight in zip(p["up"], p["down"], p["norms"][:-1], strict=True):
        h = h + silu(rms_norm(h, [HIDDEN], weight, EPS) @ up) @ down
    return cross_entropy(rms_norm(h, [HIDDEN], p["norms"][-1], EPS) @ p["head"], targets)


def own_loss(comm: normfuse.Communicator, p: Parameters, tokens: Tensor, targets: Tensor) -> Tensor:
    """That of this rank's tokens. The ranks' losses add up to the model's."""
    residual = p["embedding"][tokens]
    y = normfuse.rms_norm(residual, p["norms"][0], EPS)
    for up, down, weight in zip(p["up"], p["down"], p["norms"][1:], strict=True):
        partial_sums = silu(comm.all_gather(y) @ up) @ down
        y, residual = comm.reduce_scatter_rms_norm(partial_sums, residual, weight, EPS)
    return cross_entropy(y @ p["head"], targets, reduction="sum") / TOKENS


def train(comm: normfuse.Communicator) -> None:
    whole = new_parameters(comm.device)
    own = {name: p.clone().requires_grad_() for name, p in part_of(whole, comm).items()}
    optimizer = torch.optim.SGD([*own.values(), *(p.requires_grad_() for p in whole.values())], 0.3)
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, [TOKENS]).to(comm.device)  # the same on every rank
        targets = (tokens + 1) % VOCABULARY
        mine = [each.chunk(comm.world_size)[comm.rank] for each in (tokens, targets)]
        loss = own_loss(comm, own, *mine)
        loss.backward()
        for name, p in own.items():
            if name not in SPLIT_ALONG and p.grad is not None:  # it is only this rank's share
                comm.all_reduce(p.grad, out=p.grad, tag=step)
        total = comm.all_reduce(loss.detach().view(1), tag=step).item()
        comm.check()

        expected = whole_loss(whole, tokens, targets)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(own, part_of(whole, comm), rtol=1e-4, atol=1e-5)
        if comm.rank == 0:
            print(f"step {step}: loss {total:.5f}, and {expected.item():.5f} in one process")


def main() -> None:
    if not dist.is_torchelastic_launched():
        raise SystemExit(f"run this as: torchrun --nproc-per-node 2 {__file__}")
    join_group()
    if TOKENS % dist.get_world_size():
        raise SystemExit(f"the count of processes must divide the {TOKENS} tokens")
    with normfuse.Communicator(
        max_tokens=HIDDEN, hidden=HIDDEN, dtype=torch.float32, timeout=60.0
    ) as comm:
        train(comm)
        print(f"rank {comm.rank} has one process's parameters ({comm.transport} transport)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
