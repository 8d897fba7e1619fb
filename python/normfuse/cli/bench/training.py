"""The suites of training: what autograd and torch.compile cost the host, and a model's step."""

import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from normfuse import add_rms_norm, gated_rms_norm, nn, rms_norm, sandwich_rms_norm
from normfuse.cli.bench.host import WIDTH, in_turns, one_rank
from normfuse.cli.bench.peers import EPS, LIGER
from normfuse.cli.bench.timing import OURS, Case, Context, Step
from normfuse.runtime import devices

UNSWAPPED = "unswapped"
CALLS_IN_A_GRAPH = 32
# The layers of Llama 3.2 1B and of Qwen3 1.7B. A small vocabulary leaves them most of the step.
VOCABULARY = 32000
_COMMON = {"num_hidden_layers": 8, "hidden_size": 2048, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, int]] = {
    "llama": _COMMON | {"intermediate_size": 8192, "num_attention_heads": 32, "head_dim": 64},
    "qwen3": _COMMON | {"intermediate_size": 6144, "num_attention_heads": 16, "head_dim": 128},
}
LONGEST_SEQUENCE = 2048


def _both_passes(forward: Step, inputs: list[Tensor], incoming: list[Tensor]) -> None:
    with torch.enable_grad():
        torch.autograd.grad(forward(), inputs, incoming)


def autograd(context: Context) -> Iterator[Case]:
    x, r, w = (context.random(*shape).requires_grad_() for shape in [(8, WIDTH)] * 2 + [(WIDTH,)])
    dy, dr = context.random(8, WIDTH), context.random(8, WIDTH)
    theirs = torch.nn.RMSNorm(WIDTH, EPS, device=x.device, dtype=x.dtype)
    swapped = copy.deepcopy(theirs)
    nn.swap_norms(swapped)
    theirs.weight = swapped.weight = torch.nn.Parameter(w)

    def unfused() -> tuple[Tensor, Tensor]:
        total = x + r
        return functional.rms_norm(total, (WIDTH,), w, EPS), total

    pairs: dict[str, tuple[Step, Step, list[Tensor], list[Tensor]]] = {
        "rms_norm": (
            lambda: rms_norm(x, w), lambda: functional.rms_norm(x, (WIDTH,), w, EPS), [x, w], [dy]
        ),
        "add_rms_norm": (lambda: add_rms_norm(x, r, w), unfused, [x, r, w], [dy, dr]),
        "a swapped module": (lambda: swapped(x), lambda: theirs(x), [x, theirs.weight], [dy]),
    }  # fmt: skip
    for label, (ours, other, *tensors) in pairs.items():
        steps = {OURS: ours, "F.rms_norm": other}
        both: dict[str, Step] = {
            name: partial(_both_passes, step, *tensors) for name, step in steps.items()
        }
        yield Case(label, "forward and backward", in_turns(context, both, calls=100))


def compiled(context: Context) -> Iterator[Case]:
    """A graph of many calls, each on the last one's results, against the same in eager mode."""
    x, r, w = context.random(1, WIDTH), context.random(1, WIDTH), context.random(WIDTH)
    count = CALLS_IN_A_GRAPH if context.on_gpu else 1

    def case(label: str, call: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Case:
        def chain(x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
            for _ in range(count):
                x, r = call(x, r)
            return x, r

        torch.compiler.reset()
        steps = {OURS: torch.compile(chain, fullgraph=True, dynamic=False), "eager": chain}
        bound: dict[str, Step] = {name: partial(step, x, r) for name, step in steps.items()}
        return Case(label, "inside torch.compile", in_turns(context, bound, calls=15, each=count))

    yield case("rms_norm", lambda x, r: (rms_norm(x, w), r))
    yield case("add_rms_norm", lambda x, r: add_rms_norm(x, r, w))
    yield case("add_rms_norm in place", lambda x, r: add_rms_norm(x, r, w, out=x, residual_out=r))
    yield case("sandwich_rms_norm", lambda x, r: sandwich_rms_norm(x, r, w, w))
    yield case("gated_rms_norm", lambda x, r: (gated_rms_norm(x, r, w), r))
    with one_rank(context) as state:
        comm = state.communicator
        yield case("all_reduce_rms_norm", lambda x, r: comm.all_reduce_rms_norm(x, r, w))


def build_model(context: Context, family: str) -> Any:
    if find_spec("transformers") is None:
        raise RuntimeError("a training step needs transformers: pip install transformers")
    import transformers

    sizes = MODELS[family] | ({"hidden_size": context.widths[0]} if context.widths else {})
    config = transformers.AutoConfig.for_model(
        family, use_cache=False, vocab_size=VOCABULARY, **sizes
    )
    with context.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def twin(model: Module) -> Module:
    """Modules of its own around the same parameters."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def with_ligers_norms(model: Any, names: list[str]) -> Any:
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    for name in names:
        old = model.get_submodule(name)
        new = LigerRMSNorm(len(old.weight), old.variance_epsilon)
        new.weight = old.weight
        model.set_submodule(name, new)
    return model


def train(model: Any, tokens: Tensor) -> Any:
    """Forward and backward. An optimizer would add the same to every contender."""
    model.zero_grad()
    with torch.enable_grad():
        loss = model(tokens, labels=tokens).loss
        loss.backward()
    return loss.detach()


def time_in_turns(context: Context, steps: dict[str, Step], turns: int) -> dict[str, float]:
    """Each contender's median, in microseconds a step. A turn is a few steps back to back."""
    losses = {name: float(step()) for name, step in steps.items()}
    if not max(losses.values()) - min(losses.values()) < 0.01 * losses[OURS]:
        raise RuntimeError(f"the contenders' losses differ: {losses}")
    turns, count = (turns, 3) if context.on_gpu else (1, 1)
    times, names = defaultdict(list), list(steps)
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            steps[name]()
            devices.synchronize(context.device)
            start = time.perf_counter()
            for _ in range(count):
                steps[name]()
            devices.synchronize(context.device)
            times[name].append((time.perf_counter() - start) * 1e6 / count)
    return {name: statistics.median(times[name]) for name in steps}


def _step_case(context: Context, label: str, models: dict[str, Any], rows: int) -> Case:
    shape = (rows // LONGEST_SEQUENCE, LONGEST_SEQUENCE) if rows > LONGEST_SEQUENCE else (1, rows)
    tokens = torch.randint(VOCABULARY, shape, device=context.device)
    taking_part = {name: m for name, m in models.items() if name not in context.skipped - {OURS}}
    steps: dict[str, Step] = {name: partial(train, m, tokens) for name, m in taking_part.items()}
    turns = 15 if rows > LONGEST_SEQUENCE else 61  # a short step goes at the host's unsteady pace
    times = cache(partial(time_in_turns, context, steps, turns))
    contenders = [(name, partial(lambda name: times()[name], name)) for name in steps]
    return Case(f"{shape[0]} x {shape[1]} {label}", label, list(contenders))


def step(family: str, context: Context) -> Iterator[Case]:
    if not context.on_gpu and not context.rows:
        context.problems[OURS] = "a suite's own shapes are too large for a CPU; pass --rows"
        return
    original = build_model(context, family)
    models = {OURS: twin(original), UNSWAPPED: original}
    norms, peers = list(nn.swap_norms(models[OURS]).swapped), {}
    if context.on_gpu and find_spec("liger_kernel"):
        with context.excusing(LIGER):
            peers[LIGER] = with_ligers_norms(twin(original), norms)
    for rows in context.rows or (4 * LONGEST_SEQUENCE, 512):
        yield _step_case(context, "eager", models | peers, rows)
        if "torch.compile" not in context.skipped:
            torch.compiler.reset()
            whole = {name: torch.compile(each, dynamic=False) for name, each in models.items()}
            yield _step_case(context, "compiled", whole, rows)


SUITES: dict[str, Callable[[Context], Iterator[Case]]] = {
    "autograd": autograd,
    "compiled": compiled,
    **{f"train-{family}": partial(step, family) for family in MODELS},
}
