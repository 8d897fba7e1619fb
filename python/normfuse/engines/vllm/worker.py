"""One vLLM worker's share of the plug-in: it sets up once the model is loaded, and reports."""

from collections.abc import Callable, Iterator
from logging import Logger
from typing import Any

import torch
from torch.nn import Module
from vllm import envs
from vllm.config import CompilationMode
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

from normfuse.engines import collectives, lost_ranks
from normfuse.engines.attach import Report, around
from normfuse.engines.vllm import compiled, layers
from normfuse.passes import FuseNorms

# Of a call. Above it vLLM leaves its own kernels for NCCL, which can sum in the switch.
MOST_BYTES = 8 << 20


def _uncompiled(module: Module) -> Iterator[Module]:
    if getattr(module, "do_not_compile", True):
        yield module
        for each in module.children():
            yield from _uncompiled(each)


def _joins_layers(config: Any) -> bool:
    """A drafter reads the layers' results, and an offloaded layer's weights leave as it ends."""
    offload = config.offload_config
    offloads = offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb
    return config.speculative_config is None and not offloads


def _all_reduce_obstacle(config: Any) -> str | None:
    passes = config.compilation_config.pass_config
    if config.parallel_config.disable_custom_all_reduce:
        return "custom all-reduces are switched off"
    if config.model_config.checkpoint_prepare_on_startup:
        return "a checkpoint of the process could not hold our peer memory"
    if config.parallel_config.use_ubatching:
        return "micro-batches overlap it with other work"
    is_compiled = config.compilation_config.mode == CompilationMode.VLLM_COMPILE
    has_own_quantizer = passes.fuse_norm_quant or config.model_config.is_nvfp4_quantized()
    if is_compiled and passes.fuse_allreduce_rms and config.quant_config and has_own_quantizer:
        return "the engine fuses it with a quantiser of its own"
    return None


class Takeover:
    def __init__(self, worker: Any, log: Logger) -> None:
        self.worker, self.config, self.log = worker, worker.vllm_config, log
        self.report, self.has_logged = Report(), False
        self.fuse: FuseNorms | None = None
        around(worker, "load_model", self._load_model)
        around(worker, "compile_or_warm_up_model", self._warm_up)

    def _connect(self) -> collectives.Reducer | None:
        config, group = self.config, get_tp_group()
        if group.world_size == 1:
            return None
        if obstacle := _all_reduce_obstacle(config):
            self.report.notes.append(f"left the all-reduce: {obstacle}")
            return None
        hidden, dtype = config.model_config.get_hidden_size(), config.model_config.dtype
        tokens = config.scheduler_config.max_num_batched_tokens
        if not envs.VLLM_BATCH_INVARIANT:
            fused = config.compilation_config.pass_config.flashinfer_max_size(group.world_size)
            tokens = min(tokens, max(MOST_BYTES, fused or 0) // (hidden * dtype.itemsize))
        return collectives.connect(
            group, self.log, self.report, max_tokens=tokens, hidden=hidden, dtype=dtype,
            device=self.worker.device, watchdog=envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
            is_deterministic=envs.VLLM_BATCH_INVARIANT,
        )  # fmt: skip

    def _watch_for_lost_ranks(self) -> None:
        around(self.worker, "execute_model", lost_ranks.step)
        around(self.worker, "sample_tokens", lost_ranks.checked)
        for output in (AsyncOutput, AsyncPoolingOutput):
            around(output, "get_output", lost_ranks.checked)

    def _load_model(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        compilation = self.config.compilation_config
        is_inductor = (
            compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
        )
        if compilation.mode != CompilationMode.NONE and not is_inductor:
            self.report.notes.append("left every norm: this compilation mode runs no passes")
            return
        reducer = self._connect()
        if reducer:
            self._watch_for_lost_ranks()
            layers.take_fused_all_reduces(reducer)
        if is_inductor:
            self.fuse = FuseNorms(
                communicators={get_tp_group().unique_name: reducer.comm} if reducer else {},
                all_reduce=torch.ops.vllm.all_reduce.default,
            )
            compiled.add_pass(self.fuse)
            if reducer:  # or vLLM's pass would have the sites first
                compilation.pass_config.fuse_allreduce_rms = False
            if self.config.quant_config and compilation.pass_config.fuse_norm_quant:
                self.report.notes.append("left each norm that the engine's own quantiser follows")
        modules = list(dict.fromkeys(_uncompiled(self.worker.get_model())))
        layers.take_layers(modules, reducer, _joins_layers(self.config), self.log, self.report)

    def _warm_up(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self.has_logged and get_tp_group().rank_in_group == 0:
            self.has_logged = True
            if self.fuse is not None:
                compiled.count_sites(self.fuse, self.config, self.report)
            self.log.info("%s", self.report)
        return result
