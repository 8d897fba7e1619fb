"""Saves the logits of a real vLLM engine's first steps, or compares saved ones.

    logits.py save MODEL MODE FILE    for one prompt, alone and first in a batch of 32
    logits.py compare FILE...         each against the first

Every step is made to take the same token, so that two engines stay on the same sequence.
"""

import argparse
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from decode_step import MODELS, MODES, expect_offline, randomise, start_engine

STEPS = 8


def logits_of(llm: Any, batch: int) -> torch.Tensor:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(5 + i, 21 + i + i % 5))} for i in range(batch)]
    forced = SamplingParams(
        max_tokens=STEPS, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1,
        allowed_token_ids=[7],
    )  # fmt: skip
    steps = llm.generate(prompts, forced, use_tqdm=False)[0].outputs[0].logprobs
    return torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])


def randomise_in_bf16(model: torch.nn.Module) -> None:
    """So that an engine in fp32 has the same weights."""
    narrow = {name: parameter.data.bfloat16() for name, parameter in model.named_parameters()}
    stand_in: Any = SimpleNamespace(named_parameters=narrow.items)
    randomise(stand_in)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(narrow[name])


def save(model: str, mode: str, dtype: str, file: Path) -> None:
    expect_offline()
    with tempfile.TemporaryDirectory() as folder:
        options = {"dtype": dtype, "max_logprobs": -1, "logprobs_mode": "raw_logits"}
        llm = start_engine(model, mode, folder, **options)
        llm.apply_model(randomise_in_bf16)
        torch.save({"alone": logits_of(llm, 1), "batched": logits_of(llm, 32)}, file)
    os._exit(0)  # on torch 2.11, vLLM's shutdown ends in a traceback


def compare(files: list[Path]) -> None:
    def error(a: torch.Tensor, b: torch.Tensor) -> str:
        return "same bits" if torch.equal(a, b) else f"{(a - b).norm() / b.norm():.2%}"

    print(f"{'':40}{'against the first':>20}{'alone against batched':>24}")
    saved = [torch.load(file) for file in files]
    for file, each in zip(files, saved, strict=True):
        errors = error(each["alone"], saved[0]["alone"]), error(each["alone"], each["batched"])
        print(f"{file.stem:40}{errors[0]:>20}{errors[1]:>24}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    saver = commands.add_parser("save")
    saver.add_argument("model", choices=MODELS)
    saver.add_argument("mode", choices=MODES)
    saver.add_argument("file", type=Path)
    saver.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    commands.add_parser("compare").add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "save":
        save(args.model, args.mode, args.dtype, args.file)
    else:
        compare(args.files)


if __name__ == "__main__":
    main()
