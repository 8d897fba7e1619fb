"""What the scripts that host each engine share. Importing it does not import normfuse."""

import logging
import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

_SMALL = {
    "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 64, "dtype": "bfloat16",
}  # fmt: skip
MODELS = {
    "qwen3": _SMALL | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"},
    "llama": _SMALL | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "gemma3": _SMALL | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"},
}
FUNCTIONS = {
    "rms_norm", "add_rms_norm", "sandwich_rms_norm", "gated_rms_norm", "qk_rms_norm_rope",
    "all_reduce", "all_reduce_rms_norm",
}  # fmt: skip


def randomize(model, rank):
    """Each rank has its own shard of a matrix, and the same norms."""
    for index, (_, parameter) in enumerate(sorted(model.named_parameters())):
        is_matrix = parameter.dim() == 2
        generator = torch.Generator().manual_seed(2 * index + rank * is_matrix)
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(0.05 * noise if is_matrix else 0.7 + 0.2 * noise)


class Lines(logging.Handler):
    """`with Lines(name) as lines` collects that logger's messages."""

    def __init__(self, name):
        super().__init__()
        self.logger, self.lines = logging.getLogger(name), []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def __enter__(self):
        self.logger.addHandler(self)
        return self.lines

    def __exit__(self, *exception):
        self.logger.removeHandler(self)


@contextmanager
def count_calls():
    """Counts the calls of normfuse's public functions, with + for each of a hint and FP8."""
    calls = Counter()

    def note(frame, event, _):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        is_public = module.startswith(("normfuse.ops.", "normfuse.comm.communicator"))
        if event == "call" and is_public and code.co_name in FUNCTIONS:
            given = [n for n in ("quant", "prefetch") if frame.f_locals.get(n) is not None]
            calls["+".join([code.co_name, *given])] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def own_value(query, key, value):
    """Attention in which a token sees itself alone, weighed by its query and key."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return ((query.float() * key).mean(-1, keepdim=True).mul(8).tanh() * value).to(query.dtype)


def forget_communicators():
    """A real process has one engine."""
    if module := sys.modules.get("normfuse.engines.lost_ranks"):
        module._WATCHED.clear()


def outcome(step):
    try:
        return step()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"


def assert_same_results(found, wanted):
    """Only the order of a sum may differ. Rounding in another place changes a fifth of the bits."""
    for a, b in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a.float() != b.float()).sum() <= 0.01 * a.numel()
        torch.testing.assert_close(a.float(), b.float(), rtol=0.02, atol=0.02)
