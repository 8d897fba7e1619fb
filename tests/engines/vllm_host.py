"""vllm_host.py FOLDER RANK RANKS CASE...: one rank of vLLM's real models, on the CPU.

It runs each case stock, then with the plug-in, through vLLM's loader and worker wrapper, and saves
what it saw. vLLM's own worker and attention need its compiled code, so those are stand-ins.
"""

import json
import logging
import os
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm.plugins
from decode_step import allow_older_torch
from vllm import envs
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear, utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm, RMSNormGated
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from engines.hosts import (
    MODELS,
    Lines,
    count_calls,
    forget_communicators,
    outcome,
    own_value,
    randomize,
)

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
TOKENS = 12
ROPE = import_module("vllm.ir.ops.rotary_embedding")


class OwnValue:
    def forward(self, layer, query, key, value, *args, output, **kwargs):
        output.copy_(own_value(query, key, value))

    def do_kv_cache_update(self, *args):
        pass


class Worker:
    def __init__(self, vllm_config):
        self.vllm_config, self.device = vllm_config, torch.device("cpu")
        vllm_config.kernel_config.ir_op_priority.set_default()

    def init_device(self):
        init_distributed_environment(RANKS, RANK, f"file://{FOLDER}/store", RANK, "gloo")
        ensure_model_parallel_initialized(RANKS, 1)

    def load_model(self):
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(torch.bfloat16):
            is_layers = "layers-" in self.vllm_config.model_config.model
            build = Layers if is_layers else initialize_model
            self.model = build(vllm_config=self.vllm_config).eval()
        randomize(self.model, RANK)
        for module in self.model.modules():
            if isinstance(module, Attention):
                module.impl = OwnValue()

    def get_model(self):
        return self.model

    def compile_or_warm_up_model(self):
        self.execute_model(TOKENS)

    @torch.inference_mode()
    def execute_model(self, tokens):
        config, positions = self.vllm_config, torch.arange(tokens)
        with set_current_vllm_config(config), set_forward_context(None, config):
            return self.model(input_ids=positions + 3, positions=positions)

    def sample_tokens(self):
        pass


def start(case, warms_up=True):
    model, mode, *_ = case.split(".")
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = str(int(case.split(".")[-1] not in ("cold", "warm")))
    folder = FOLDER / f"{model}-{RANK}"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS.get(model, MODELS["qwen3"])))
    config = EngineArgs(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=16,
        max_num_batched_tokens=16, max_num_seqs=4, tensor_parallel_size=RANKS,
        offload_group_size=2 if case.endswith(".offloaded") else 0,
        disable_custom_all_reduce=case.endswith(".off"),
        worker_cls="__main__.Worker", distributed_executor_backend="mp",
        compilation_config={
            "mode": 3 if mode == "compile" else 0, "custom_ops": ["none"], "compile_sizes": [],
            # So that what Inductor keeps rounds as the eager model does.
            "inductor_compile_config": {"emulate_precision_casts": True},
        },
    ).create_engine_config()  # fmt: skip
    wrapper = WorkerWrapperBase()
    wrapper.init_worker([{"vllm_config": config}])
    wrapper.init_device()
    wrapper.load_model()
    if warms_up:
        wrapper.compile_or_warm_up_model()
    return wrapper.worker


def observe(case):
    torch.compiler.reset()
    forget_communicators()
    before = compilation_counter.num_graphs_seen
    with Lines("vllm.normfuse") as lines:
        worker = start(case)
    with count_calls() as calls:
        result = worker.execute_model(TOKENS)
    seen = {"result": result, "alone": worker.execute_model(2), "log": lines, "calls": calls}
    return worker, seen | {"compiled": compilation_counter.num_graphs_seen > before}


def helpers(worker):
    """What the models that are never compiled call."""
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import (
        fused_allreduce_gemma_rms_norm,
    )
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    norm = worker.model.model.layers[0].input_layernorm
    is_gemma = "Gemma" in type(norm).__name__
    fused = fused_allreduce_gemma_rms_norm if is_gemma else fused_allreduce_rms_norm
    terms = torch.randn(3, 5, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    with torch.inference_mode(), count_calls() as calls:
        results = [
            fused(terms[RANK].clone(), residual, norm)
            for residual in [terms[2].clone()] + ([] if is_gemma else [None])
        ]
    return {"results": results, "calls": calls}


def formats(worker):
    """What the first layer's projections are given in a step, once they ask for a format."""
    layer, given = worker.model.model.layers[0], {}
    projections = {"NVFP4": layer.self_attn.qkv_proj, "MXFP8": layer.mlp.gate_up_proj}
    keys = {"NVFP4": quant_utils.kNvfp4Dynamic, "MXFP8": quant_utils.kMxfp8Dynamic}

    def apply(name, projection, x, bias=None):
        """The first step's input stands for the second's, so both steps have the same rows."""
        given.setdefault(name, []).append(x.clone() if isinstance(x, torch.Tensor) else x)
        return torch.nn.functional.linear(given[name][0], projection.weight, bias)

    for name, projection in projections.items():
        projection.quant_method = SimpleNamespace(apply=partial(apply, name))
    worker.execute_model(TOKENS)
    for name, projection in projections.items():
        projection._input_quant_key = keys[name]
        projection.input_global_scale_inv = torch.tensor(300.0)
    worker.execute_model(TOKENS)
    for name, (y, q) in given.items():
        assert (q.quant_key, q.orig_shape, q.orig_dtype) == (keys[name], y.shape, y.dtype)
    vllms = mxfp8_utils._mxfp8_e4m3_quantize_torch(given["MXFP8"][0], True)
    return {name: (y, q.data, q.scale) for name, (y, q) in given.items()} | {"vLLM's": vllms}


def lose_a_rank(worker):
    """Rank 1 skips a step. Rank 0 must raise from each place that gives out results."""
    time.sleep(3 * RANK)  # as if it compiled for longer than the timeout, which is no error yet
    worker.execute_model(2)
    output = object.__new__(AsyncOutput)
    steps = output.get_output, partial(worker.execute_model, 2), worker.sample_tokens
    outcomes = [outcome(each) for each in (*steps, output.get_output)] if RANK == 0 else []
    torch.distributed.barrier()
    return outcomes


@support_torch_compile
class Layers(torch.nn.Module):
    """Forms that the three models lack, each between GEMMs."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.gemm = torch.nn.Linear(256, 256, bias=False)
        self.plain, self.part = RMSNorm(256), RMSNorm(256, var_hidden_size=128)
        self.bare = RMSNorm(256, has_weight=False)
        self.gates = torch.nn.ModuleList([
            RMSNormGated(256, norm_before_gate=True),
            RMSNormGated(256, group_size=64),
            RMSNormGated(256, norm_before_gate=True, activation="sigmoid"),
        ])  # fmt: skip
        self.static = QuantFP8(True, GroupShape.PER_TENSOR, compile_native=False)
        self.row = QuantFP8(False, GroupShape.PER_TOKEN, compile_native=False)
        self.block = QuantFP8(False, GroupShape(1, 128), use_ue8m0=False, compile_native=False)
        self.register_buffer("scale", torch.tensor([0.02], dtype=torch.float32))
        self.register_buffer(
            "rows", torch.randn(16, 256, generator=torch.Generator().manual_seed(1))
        )
        self.rows[3] *= 1e-8  # so small that a computed scale meets vLLM's floor

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor):
        x = self.gemm(self.rows[input_ids])
        results = [
            self.part(x),
            self.bare(self.gemm(x)),
            *(gate(self.gemm(x), x) for gate in self.gates),
        ]
        for quantize, scale in (self.static, self.scale), (self.row, None), (self.block, None):
            y, x = self.plain(self.gemm(x), x.clone())
            results += quantize(y, scale)
        return results


def rotate_in_fp32(x, cos, sin, is_neox, original=ROPE._rotate):
    """As Inductor and the GPU's kernel do. Eager PyTorch rounds each product."""
    return original(x.float(), cos, sin, is_neox).to(x.dtype)


def main():
    # The CPU platform would turn down vLLM's own backend, and so its passes, and call kernels that
    # are not installed.
    platform = type(current_platform)
    platform.check_and_update_config = classmethod(lambda *_: None)
    platform.use_custom_op_collectives = classmethod(lambda _: True)
    platform.use_custom_allreduce = classmethod(lambda _: True)
    linear.dispatch_unquantized_gemm = lambda *_: utils.default_unquantized_gemm
    FixFunctionalizationPass.__call__ = lambda *_: None
    AsyncOutput.get_output = lambda _: "tokens"
    allow_older_torch()
    registry._run_in_subprocess = lambda function: function()
    logging.getLogger("vllm").setLevel(logging.INFO)

    cases, seen, stock_rotate = sys.argv[4:], {}, ROPE._rotate
    eager = sorted({case.split(".")[0] + ".eager" for case in cases})  # the stock side's
    for side in ("stock", "normfuse"):
        os.environ["NORMFUSE_PLUGIN"] = "1" if side == "normfuse" else ""
        ROPE._rotate = rotate_in_fp32 if side == "stock" else stock_rotate
        vllm.plugins.plugins_loaded = False
        for case in eager if side == "stock" else cases:
            os.environ["VLLM_BATCH_INVARIANT"] = str(int(case.endswith(".invariant")))
            worker, seen[side, case] = observe(case)
            if RANKS > 1 and case in ("qwen3.eager", "gemma3.eager"):
                seen[side, case]["helpers"] = helpers(worker)
        seen[side] = {"imported": "normfuse" in sys.modules, "key": envs.compile_factors()}
    forget_communicators()
    seen["formats"] = formats(start("qwen3.eager", warms_up=False))
    if RANKS > 1:
        os.environ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = "2"
        forget_communicators()
        seen["lost"] = lose_a_rank(start("qwen3.eager", warms_up=False))
    torch.save(seen, FOLDER / f"{RANK}.pt")


if __name__ == "__main__":
    main()
