"""Times a Hugging Face model's decode step under plain torch.compile, without and with the pass.

The models are decode_step.py's, with a static cache of 64 tokens. Each step is one CUDA graph, and
the two take turns.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from decode_step import BATCHES, COMMON, MODELS, randomise

from normfuse.passes import FuseNorms

CACHED, TURNS = 64, 41  # each turn adds a token to the cache


def captured(step: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    step(), step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    return graph, logits


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(400_000)  # the GPU spins while the host queues the graph
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def decoder(model: Any, batch: int, options: dict[str, Any] | None) -> Callable[[], torch.Tensor]:
    cache = transformers.StaticCache(model.config, max_cache_len=CACHED)
    ids = torch.arange(batch, device="cuda")[:, None]
    model(ids, past_key_values=cache)  # which allocates the cache
    compiled = torch.compile(model, fullgraph=True, dynamic=False, options=options)
    return lambda: compiled(ids, past_key_values=cache).logits


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch", type=int, default=BATCHES[0])
    args = parser.parse_args()
    # A sliding window's cache counts its tokens in Python, and so would compile each step anew.
    full: dict[str, Any] = {"layer_types": ["full_attention"] * COMMON["num_hidden_layers"]}
    config = transformers.AutoConfig.for_model(**COMMON | MODELS[args.model] | full)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(model)
    fuse = FuseNorms()
    # These own the caches, which a CUDA graph uses but does not keep alive.
    steps = [decoder(model, args.batch, options) for options in (None, fuse.options)]
    sides = [captured(step) for step in steps]
    turns = [[microseconds(graph) for graph, _ in sides] for _ in range(TURNS)]
    stock, ours = map(statistics.median, zip(*turns, strict=True))
    wanted, found = (logits.float() for _, logits in sides)
    print(fuse)
    print(
        f"{args.model}, batch {args.batch}: {stock:.1f} us without, {ours:.1f} with, "
        f"{stock / ours:.3f}x; logits differ by {(found - wanted).norm() / wanted.norm():.2%}"
    )


if __name__ == "__main__":
    main()
