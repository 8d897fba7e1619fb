"""Tensor-parallel decoding of a Llama-shaped stack with random weights, in a CUDA graph.

Twice in each layer, one kernel does the all-reduce, the residual add, the norm and the FP8
quantisation, and torch._scaled_mm takes its results as they are. The same model then runs in plain
PyTorch, to check the logits and to compare the time per token.

    torchrun --nproc-per-node 8 examples/decode_loop.py     one rank on each GPU
    python examples/decode_loop.py --ranks 4                one GPU, with ranks as streams
    python examples/decode_loop.py --tiny                   small enough for a CPU
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

import normfuse
from normfuse import Communicator, Fp8, Quantized

EPS = 1e-5
# A last-bit difference can flip an FP8 rounding, which is worth several percent of that element.
TOLERANCE = 0.08


@dataclass(frozen=True)
class Shape:
    """Llama 3 8B's, with fewer layers and words."""

    layers: int = 4
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_width: int = 128
    mlp: int = 14336
    vocabulary: int = 4096


TINY = Shape(layers=2, hidden=256, heads=16, head_width=16, mlp=512, vocabulary=128)


def quantize(y: Tensor) -> Quantized:
    """One scale for each row, in plain PyTorch."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = y.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest
    return Quantized((y / scales).clamp(-largest, largest).to(torch.float8_e4m3fn), scales, y)


def fp8_linear(x: Quantized, weight: Quantized) -> Tensor:
    assert x.scales is not None and weight.scales is not None
    if not x.values.is_cuda:  # on a CPU, torch._scaled_mm takes only one scale for a whole tensor
        return (
            (x.values.float() * x.scales) @ (weight.values.float() * weight.scales).T
        ).bfloat16()
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales, weight.scales.view(1, -1), out_dtype=torch.bfloat16
    )


def random(*size: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(size) * scale).bfloat16()


class Layer:
    """One rank's share of a layer's weights. Each half returns that rank's term of a sum."""

    def __init__(self, shape: Shape, ranks: int) -> None:
        self.heads, self.kv_heads = shape.heads // ranks, shape.kv_heads // ranks
        hidden, width, mlp = shape.hidden, shape.head_width, shape.mlp // ranks
        qkv = random((self.heads + 2 * self.kv_heads) * width, hidden, scale=hidden**-0.5)
        self.qkv = quantize(qkv)._replace(unquantized=None)
        self.gate_up = quantize(random(2 * mlp, hidden, scale=hidden**-0.5))._replace(
            unquantized=None
        )
        self.frequencies = 1e4 ** (torch.arange(0, width, 2) / -width)
        self.out = random(self.heads * width, hidden, scale=(hidden * shape.layers) ** -0.5)
        self.down = random(mlp, hidden, scale=(shape.mlp * shape.layers) ** -0.5)

    def attention(self, x: Quantized, cache: Tensor, position: Tensor) -> Tensor:
        _, batch, _, context, width = cache.shape
        heads = fp8_linear(x, self.qkv).view(batch, -1, width)
        rotating, v = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
        angles = position * self.frequencies
        cos, sin, (a, b) = angles.cos(), angles.sin(), rotating.chunk(2, -1)
        rotated = torch.cat([a * cos - b * sin, a * sin + b * cos], -1).bfloat16()
        q, k = rotated.split([self.heads, self.kv_heads], 1)
        cache.index_copy_(3, position, torch.stack([k, v]).unsqueeze(3))
        scores = q.unflatten(1, (self.kv_heads, -1)) @ cache[0].mT * width**-0.5
        weights = scores.masked_fill(torch.arange(context) > position, -torch.inf).softmax(-1)
        mixed: Tensor = weights @ cache[1]
        return mixed.flatten(1) @ self.out

    def mlp(self, x: Quantized) -> Tensor:
        gate, up = fp8_linear(x, self.gate_up).chunk(2, -1)
        return (silu(gate) * up) @ self.down


class Unfused:
    """The norms in plain PyTorch. `terms` are those of the ranks that this process holds."""

    def norm(self, x: Tensor, weight: Tensor) -> Quantized:
        u = x.float()
        return quantize((u * (u.square().mean(-1, keepdim=True) + EPS).rsqrt()).bfloat16() * weight)

    def add_norm(
        self, terms: list[Tensor], residual: Tensor, weight: Tensor, is_last: bool
    ) -> tuple[Quantized, Tensor]:
        total = terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)
        if dist.is_initialized():
            dist.all_reduce(total)
        residual = total + residual
        return self.norm(residual, weight), residual


class Fused:
    """The same arithmetic, with one launch for each call."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def norm(self, x: Tensor, weight: Tensor) -> Quantized:
        return normfuse.rms_norm_fp8(x, weight, EPS, quant=Fp8("row"), round_before_weight=True)

    def add_norm(
        self, terms: list[Tensor], residual: Tensor, weight: Tensor, is_last: bool
    ) -> tuple[Quantized, Tensor]:
        return self.comm.all_reduce_rms_norm(
            terms[0],
            residual,
            weight,
            EPS,
            quant=Fp8("row", keep_unquantized=is_last),  # the output layer takes 16 bits
            residual_out=residual,
            round_sum=True,
            round_before_weight=True,
        )


class Model:
    """The weights that all ranks share, and the layers of the `own` ranks."""

    def __init__(self, shape: Shape, ranks: int, own: Sequence[int]) -> None:
        torch.manual_seed(0)
        self.shape, self.embedding = shape, random(shape.vocabulary, shape.hidden)
        self.output = random(shape.hidden, shape.vocabulary, scale=shape.hidden**-0.5)
        self.norms = 1 + random(2 * shape.layers + 1, shape.hidden, scale=0.1)
        self.layers = {}
        for rank in own:
            torch.manual_seed(1 + rank)
            self.layers[rank] = [Layer(shape, ranks) for _ in range(shape.layers)]


class Decoder:
    """Greedy decoding on some of the model's ranks. All of its state is on the device."""

    def __init__(
        self, model: Model, ranks: Sequence[int], form: Fused | Unfused, batch: int, context: int
    ) -> None:
        self.model, self.form, self.shards = model, form, [model.layers[rank] for rank in ranks]
        self.tokens, self.position = torch.arange(batch) % len(model.embedding), torch.tensor([0])
        self.logits = random(batch, model.shape.vocabulary)
        size = 2, batch, self.shards[0][0].kv_heads, context, model.shape.head_width
        self.caches = torch.zeros(model.shape.layers, len(ranks), *size, dtype=torch.bfloat16)
        self.streams = [torch.cuda.Stream() for _ in ranks] if self.tokens.is_cuda else []
        self.graph: torch.cuda.CUDAGraph | None = None

    def _side_by_side(self, jobs: list[Callable[[], Tensor]]) -> list[Tensor]:
        """One job for each rank, on a stream of its own. The first is the current stream."""
        terms = []
        for stream, job in zip(self.streams[1:], jobs[1:], strict=False):
            stream.wait_stream(self.streams[0])
            with torch.cuda.stream(stream):
                terms.append(job())
        terms.insert(0, jobs[0]())
        for stream in self.streams[1:]:
            self.streams[0].wait_stream(stream)
        return terms

    def step(self, form: Fused | Unfused) -> None:
        model = self.model
        residual = model.embedding.index_select(0, self.tokens)
        x = form.norm(residual, model.norms[0])
        for index, weight in enumerate(model.norms[1:]):
            layers = [shard[index // 2] for shard in self.shards]
            jobs: list[Callable[[], Tensor]] = [
                partial(layer.mlp, x)
                if index % 2
                else partial(layer.attention, x, cache, self.position)
                for layer, cache in zip(layers, self.caches[index // 2], strict=True)
            ]
            is_last = index == len(model.norms) - 2
            x, residual = form.add_norm(self._side_by_side(jobs), residual, weight, is_last)
        assert x.unquantized is not None
        torch.mm(x.unquantized, model.output, out=self.logits)
        self.tokens.copy_(self.logits.argmax(-1))
        self.position += 1

    def capture(self) -> None:
        # Warm up without the fused form. A rank that waited for another on this GPU could keep
        # that one from loading its kernels, whereas capture launches nothing.
        torch.cuda.synchronize()
        with torch.cuda.stream(self.streams[0]):
            self.step(Unfused())
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            self.graph, stream=self.streams[0], capture_error_mode="thread_local"
        ):
            self.step(self.form)

    def advance(self) -> None:
        if self.graph is None:
            self.step(self.form)
            return
        with torch.cuda.stream(self.streams[0]):
            self.graph.replay()


def run(decoders: list[Decoder], tokens: int) -> float:
    """Decode on all at once, and return the seconds that each token took."""
    wait = torch.cuda.synchronize if decoders[0].streams else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(tokens):
        for decoder in decoders:
            decoder.advance()
    wait()
    return (time.perf_counter() - start) / tokens


def largest_error(fused: list[Decoder], unfused: Decoder, tokens: int) -> float:
    """The worst relative error of any row of logits, on any rank, at any token."""
    errors = []
    for _ in range(tokens):
        for decoder in fused:  # a near tie must not send the two forms down different paths
            decoder.tokens.copy_(unfused.tokens)
        run(fused, 1)
        run([unfused], 1)
        expected = unfused.logits.float()
        errors += [(d.logits - expected).norm(dim=-1) / expected.norm(dim=-1) for d in fused]
    return torch.stack(errors).max().item()


def compare(comms: list[Communicator], shape: Shape, batch: int, tokens: int) -> None:
    first, own = comms[0], [comm.rank for comm in comms]
    model = Model(shape, first.world_size, own)
    fused = [Decoder(model, [comm.rank], Fused(comm), batch, tokens) for comm in comms]
    unfused = Decoder(model, own, Unfused(), batch, tokens)

    def rewind() -> None:
        for decoder in (*fused, unfused):
            decoder.position.zero_()

    if first.device.type == "cuda":
        for decoder in (*fused, unfused):
            decoder.capture()
    rewind()
    error = largest_error(fused, unfused, tokens)
    rewind()
    times = {"fused": run(fused, tokens), "unfused": run([unfused], tokens)}
    for comm in comms:
        comm.check()
    if not error <= TOLERANCE:
        raise SystemExit(f"the fused logits are off by {error:.1%}, more than {TOLERANCE:.0%}")
    if first.rank == 0:
        print(f"ranks: {first.world_size}, on {first.device.type}, {first.transport} transport")
        print(f"the logits agree to within {error:.2%} over {tokens} tokens at batch {batch}")
        for name, seconds in times.items():
            print(f"{name:>8}: {seconds * 1e3:.3f} ms per token")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--ranks", type=int, default=2, help="as streams, on a GPU with no torchrun"
    )
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    shape = TINY if args.tiny else Shape()

    # Streams that stand for ranks must not queue behind one another. CUDA reads this as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    on_gpu, launched = torch.cuda.is_available(), dist.is_torchelastic_launched()
    ranks = int(os.environ["WORLD_SIZE"]) if launched else args.ranks if on_gpu else 1
    if min(ranks, args.batch, args.tokens) < 1 or shape.kv_heads % ranks:
        parser.error(
            f"counts must be positive, and the ranks must divide {shape.kv_heads} KV heads"
        )
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if on_gpu
        else torch.device("cpu")
    )
    if on_gpu:
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            parser.error("torchrun needs a GPU for each rank; use --ranks without it to share one")
        torch.cuda.set_device(device)

    if launched:
        dist.init_process_group("nccl" if on_gpu else "gloo")
    elif not on_gpu:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    if dist.is_initialized():
        comms = [Communicator(max_tokens=args.batch, hidden=shape.hidden)]
    else:
        comms = normfuse.testing.local_ranks(ranks, max_tokens=args.batch, hidden=shape.hidden)
    with device:  # where new tensors go
        compare(comms, shape, args.batch, args.tokens)
    for comm in comms:
        comm.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
