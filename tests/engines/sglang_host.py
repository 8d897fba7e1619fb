"""sglang_host.py FOLDER RANK RANKS CASE...: one rank of SGLang's real models, on the CPU.

It runs each case stock, then with the plug-in, through SGLang's loader and hooks, and saves what it
saw. Loading weights, attention and the scheduler's work need its compiled code, so those are
stand-ins, which are in place before the hooks go around them.
"""

import logging
import os
import sys
import time
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers.models.auto.image_processing_auto as images

from engines.hosts import (
    MODELS,
    Lines,
    count_calls,
    forget_communicators,
    outcome,
    own_value,
    randomize,
)

ABSENT = ["gguf", "torchvision"]


class StandIns:
    """Imports the packages that SGLang needs for images, and for other hardware, as mocks."""

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[])

    def exec_module(self, module):
        pass


sys.meta_path.append(StandIns())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()
sys.modules["transformers"].AutoImageProcessor = images.AutoImageProcessor = MagicMock()

from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm as RMSNormGated
from sglang.srt import plugins, runtime_context
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers import deep_gemm_wrapper, layernorm
from sglang.srt.layers.layer_boundary.residual import add_norm
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4LinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.gemma3_causal import Gemma3TextModel
from sglang.srt.models.qwen3 import Qwen3Model
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
TOKENS = 12
MXFP8_BACKENDS = "is_flashinfer_cutlass", "is_flashinfer_cutedsl", "is_deep_gemm"
FP8_PROJECTION = SimpleNamespace(
    quant_method=object.__new__(Fp8LinearMethod), input_scale=torch.tensor([0.02])
)


def attend(layer, q, k, v, *args, **kwargs):
    return own_value(*(t.reshape(len(q), -1, layer.head_dim) for t in (q, k, v))).flatten(1)


def load_model(runner):
    torch.set_default_dtype(runner.dtype)
    runner.model = runner.build().eval()
    torch.set_default_dtype(torch.float32)
    randomize(runner.model, RANK)


def start(build):
    runner = object.__new__(ModelRunner)
    runner.build, runner.dtype = build, torch.bfloat16
    runner.model_config = SimpleNamespace(hidden_size=256)
    with Lines("sglang.normfuse") as lines:
        runner.load_model()
    return runner.model, lines


def step(model, tokens):
    ids, positions = torch.arange(tokens) + 3, torch.arange(tokens)
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE, batch_size=tokens, input_ids=ids, seq_lens=positions + 1,
        req_pool_indices=positions, out_cache_loc=positions, seq_lens_sum=tokens,
    )  # fmt: skip
    return model(ids, positions, batch)


def observe(case):
    name = case.split(".")[0]
    config = AutoConfig.for_model(**MODELS[name])
    model, lines = start(lambda: {"qwen3": Qwen3Model, "gemma3": Gemma3TextModel}[name](config))
    with count_calls() as calls:
        result = step(model, TOKENS)
    return {"result": result, "alone": step(model, 2), "log": lines, "calls": calls}


def layers():
    """Each form of each norm module, on its own."""
    modules, lines = start(lambda: torch.nn.ModuleDict({
        "plain": layernorm.RMSNorm(256),
        "cast": layernorm.RMSNorm(256, cast_x_before_out_mul=True),
        "gemma": layernorm.GemmaRMSNorm(256),
        "part": layernorm.RMSNorm(256, var_hidden_size=128),
        "wide": layernorm.RMSNorm(256, fp32_residual=True),
        "gate": RMSNormGated(256),
        "gate first": RMSNormGated(256, group_size=64, norm_before_gate=False),
        "sigmoid": RMSNormGated(256, activation="sigmoid"),
    }))  # fmt: skip
    x, other = torch.randn(2, 6, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    with count_calls() as calls, Lines("sglang.normfuse") as warnings:
        results = {name: [m(x.clone()), m(x.clone(), other.clone())] for name, m in modules.items()}
        results["empty"] = modules["plain"](x[:0], other[:0])
        results["heads"] = modules["gate"](x, other.view(2, 3, 256))
        results["refused"] = [modules["plain"](x.clone(), other.float()) for _ in range(2)]
        fp8 = modules["plain"](x.clone(), other.clone(), None, FP8_PROJECTION)
    return {"results": results, "fp8": fp8, "calls": calls, "log": lines, "warnings": warnings}


def projections():
    """As little of each kind as SGLang's own tests of it read."""

    def mxfp8(**backend):
        backend = {name: partial(bool, name in backend) for name in MXFP8_BACKENDS}
        method = SimpleNamespace(use_mxfp8=True, mxfp8_dense_backend=SimpleNamespace(**backend))
        return SimpleNamespace(quant_method=method, weight=torch.empty(64, 256))

    def nvfp4(is_awq=False, tp_size=1):
        method = object.__new__(ModelOptFp4LinearMethod)
        method.quant_mode, method.quant_config = "w4a4", SimpleNamespace(is_awq=is_awq)
        scale = torch.tensor(300.0)
        return SimpleNamespace(quant_method=method, input_scale_inv=scale, tp_size=tp_size)

    deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 = True
    return {
        "MXFP8": mxfp8(is_flashinfer_cutlass=True), "packed": mxfp8(is_deep_gemm=True),
        "NVFP4": nvfp4(), "AWQ": nvfp4(is_awq=True), "sharded": nvfp4(tp_size=2),
        "LoRA": nvfp4(), "replaced": nvfp4(),
    }  # fmt: skip


def formats():
    def build(projection, is_kept=True):
        norm = layernorm.RMSNorm(256)
        norm.fuse_input_quant(projection)
        return torch.nn.ModuleList([norm, projection] if is_kept else [norm])

    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(4)).bfloat16()
    seen = {"y": start(lambda: build(None, False))[0][0](x)}
    for name, facts in projections().items():
        projection = torch.nn.Module()
        vars(projection).update(vars(facts))
        with runtime_context.get_lora().override(enable_lora=name == "LoRA"):
            y = start(partial(build, projection, name != "replaced"))[0][0](x)
        opted_in = getattr(projection, "_accepts_prequantized_fp4", False)
        seen[name] = type(y).__name__, tuple(y) if isinstance(y, tuple) else y, opted_in
    return seen


def fp8_after_all_reduce():
    norm, _ = start(lambda: layernorm.RMSNorm(256))
    norm.fuse_input_quant(FP8_PROJECTION)
    terms = torch.randn(3, 5, 256, generator=torch.Generator().manual_seed(3)).bfloat16()
    found = norm.forward_with_allreduce_fusion(terms[RANK], terms[2])
    return found, norm.forward_native(terms[0] + terms[1], terms[2])


def too_many_rows():
    """More than the communicator holds, which a deterministic mode must still sum as we do."""
    from normfuse.engines.sglang.runner import REDUCERS

    REDUCERS.clear()
    with runtime_context.get_exec().deterministic.override(enable_deterministic_inference=True):
        norm, _ = start(lambda: layernorm.RMSNorm(256))
    *terms, residual = torch.randn(
        3, 2050, 256, generator=torch.Generator().manual_seed(2)
    ).bfloat16()
    given = residual.clone()
    with count_calls() as calls:
        results = norm.forward_with_allreduce_fusion(terms[RANK], given)
    return {
        "applies": add_norm.flashinfer_ar_fusion_applies(2050), "calls": calls, "results": results,
        "wanted": norm.forward_native(terms[0] + terms[1], residual),
        "kept": torch.equal(given, residual),
    }  # fmt: skip


def lose_a_rank():
    """Rank 1 skips a step. Rank 0's scheduler must raise, and not send that step's tokens."""
    from normfuse.engines.sglang.runner import REDUCERS

    REDUCERS.clear()
    forget_communicators()
    with runtime_context.get_device().override(watchdog_timeout=2):
        start(lambda: layernorm.RMSNorm(256))
    time.sleep(3 * RANK)  # as if it compiled for longer than the timeout, which is no error yet
    ModelRunner.forward(object.__new__(ModelRunner))
    result = SimpleNamespace(copy_done=MagicMock())
    process = partial(Scheduler.process_batch_result, None, None, result)
    steps = process, partial(ModelRunner.forward, object.__new__(ModelRunner)), process
    outcomes = [outcome(each) for each in steps] if RANK == 0 else []
    torch.distributed.barrier()
    return outcomes


def rotate_in_fp32(original, rotary, positions, query, key, *args, **kwargs):
    """As the GPU's kernel does. The CPU's code rounds each product."""
    turned = original(rotary, positions, query.float(), key.float(), *args, **kwargs)
    return tuple(each.to(query.dtype) for each in turned)


def main():
    native = RotaryEmbedding.forward_native
    RotaryEmbedding.forward_native = lambda *a, **k: rotate_in_fp32(native, *a, **k)
    RadixAttention.forward = attend
    ModelRunner.load_model = load_model
    ModelRunner.forward = lambda _: None
    Scheduler.process_batch_result = lambda *_: "sent"
    logging.getLogger("sglang").setLevel(logging.INFO)
    arguments = ServerArgs(model_path="dummy", tp_size=RANKS, device="cpu", watchdog_timeout=200)
    arguments.resolve_once()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(RANK))
    init_distributed_environment(RANKS, RANK, f"file://{FOLDER}/store", RANK, "gloo")
    initialize_model_parallel("gloo")
    torch.set_grad_enabled(False)
    seen = {}
    for side in ("stock", "normfuse"):
        os.environ["NORMFUSE_PLUGIN"] = "1" if side == "normfuse" else ""
        plugins._plugins_loaded = False
        plugins.load_plugins()
        seen[side] = {"imported": "normfuse" in sys.modules}
        for case in sys.argv[4:]:
            seen[side, case] = observe(case)
        seen[side, "layers"] = layers()
    seen["formats"] = formats()
    if RANKS > 1:
        seen["fp8"] = fp8_after_all_reduce()
        seen["many"], seen["lost"] = too_many_rows(), lose_a_rank()
    torch.save(seen, FOLDER / f"{RANK}.pt")


if __name__ == "__main__":
    main()
