"""Say which of the installed transformers' language models `swap_norms` covers."""

import argparse
import os
import warnings
from collections import Counter
from importlib.util import find_spec
from typing import Any

import torch

from normfuse import nn

FULLY, PARTLY, NOT, NO_NORM, UNBUILT = (
    "fully swapped", "partly swapped", "not swapped", "without an RMSNorm", "not built",
)  # fmt: skip

# Some default configurations leave these as None, and then cannot be built.
_GAPS = {
    "head_dim": 128, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2,
    "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"] * 64,
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("types", nargs="*", metavar="type", help="such as qwen3 (default: all)")


def _build(transformers: Any, model_type: str) -> torch.nn.Module:
    """From its default configuration, in bf16, with no memory for its weights."""
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config)
        except TypeError:
            text = config.get_text_config()
            text.update({k: v for k, v in _GAPS.items() if getattr(text, k, v) is None})
            model = transformers.AutoModelForCausalLM.from_config(config)
    return model.to(torch.bfloat16)


def _count(model: torch.nn.Module) -> tuple[str, nn.SwapReport]:
    """A norm that is left counts against us if its class has RMS in its name."""
    report = nn.swap_norms(model)
    missed = {
        name: reason
        for name, reason in report.left.items()
        if "RMS" in type(model.get_submodule(name)).__name__
    }
    verdicts = (NO_NORM, NOT), (FULLY, PARTLY)
    return verdicts[bool(report.swapped)][bool(missed)], nn.SwapReport(report.swapped, missed)


def run(arguments: argparse.Namespace) -> int:
    if find_spec("transformers") is None:
        raise RuntimeError("census needs transformers: pip install transformers")
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations would fetch another
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    for model_type in arguments.types:
        if model_type not in known:
            raise ValueError(f"transformers has no causal language model of type {model_type!r}")
    transformers.logging.set_verbosity_error()
    totals: Counter[str] = Counter()
    for model_type in arguments.types or known:
        try:
            model = _build(transformers, model_type)
        except Exception as error:
            verdict, details = UNBUILT, f"{type(error).__name__}: {error}".splitlines()[0][:80]
        else:
            verdict, report = _count(model)
            details = "; ".join(str(report).splitlines())
        totals[verdict] += 1
        if verdict != NO_NORM:
            print(f"{model_type}: {verdict} ({details})", flush=True)
    counted = totals[FULLY] + totals[PARTLY] + totals[NOT]
    others = ", ".join(f"{totals[each]} {each}" for each in (PARTLY, NOT, NO_NORM, UNBUILT))
    print(
        f"transformers {transformers.__version__}: {totals[FULLY]} of {counted} model types with "
        f"an RMSNorm are {FULLY} ({others})"
    )
    return 0
