"""Hooks vLLM's workers. Every process loads this, and must not start CUDA by importing more."""

import logging
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from normfuse.engines.attach import around, finds_all, knows_version

VERSION = "0.35.0"
WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
WORKER_METHODS = "load_model", "compile_or_warm_up_model", "execute_model", "sample_tokens"
TARGETS = (
    "normfuse.engines.vllm.worker:Takeover",  # and so all that it imports from vLLM
    "vllm.compilation.passes.pass_manager:PostGradPassManager.configure",
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    "vllm.v1.worker.gpu.async_utils:AsyncPoolingOutput.get_output",
)

log = logging.getLogger("vllm.normfuse")  # under vLLM's, for its handlers


def _init_device(original: Callable[[Any], None], wrapper: Any) -> None:
    original(wrapper)
    worker = wrapper.worker
    if missing := [name for name in (*WORKER_METHODS, "get_model") if not hasattr(worker, name)]:
        log.warning("normfuse leaves vllm as it is: its worker has no %s", missing[0])
    elif finds_all(log, "vllm", TARGETS):
        helpers = import_module("normfuse.engines.vllm.layers").FUSED_ALL_REDUCES
        if finds_all(log, "vllm", helpers):
            import_module("normfuse.engines.vllm.worker").Takeover(worker, log)


def install() -> None:
    if knows_version(log, "vllm", VERSION) and finds_all(log, "vllm", [f"{WRAPPER}.init_device"]):
        around(resolve_name(WRAPPER), "init_device", _init_device)
