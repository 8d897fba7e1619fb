"""Registers the hooks with SGLang."""

import logging
from functools import partial
from importlib import import_module
from pkgutil import resolve_name

from normfuse.engines.attach import finds_all, knows_version

VERSION = "1.0.1"
REGISTRY = "sglang.srt.plugins.hook_registry"
RUNNER, LAYERS = "normfuse.engines.sglang.runner", "normfuse.engines.sglang.layers"
MODEL_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
LOAD_MODEL = f"{MODEL_RUNNER}.load_model"
HOOKS = {
    LOAD_MODEL: f"{RUNNER}:load_model",
    f"{MODEL_RUNNER}.forward": f"{RUNNER}:forward",
    "sglang.srt.layers.qk_norm.apply_qk_norm_rope": f"{LAYERS}:apply_qk_norm_rope",
    "sglang.srt.layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies": (
        f"{RUNNER}:fusion_applies"
    ),
    "sglang.srt.layers.layernorm._forward_with_allreduce_fusion": f"{RUNNER}:all_reduce_and_norm",
    "sglang.srt.managers.scheduler.Scheduler.process_batch_result": (
        f"{RUNNER}:process_batch_result"
    ),
}

log = logging.getLogger("sglang.normfuse")


def install() -> None:
    # SGLang would only log a hook that has no target, and run on with the others.
    targets = f"{REGISTRY}:HookRegistry", *HOOKS, *HOOKS.values()
    if knows_version(log, "sglang", VERSION) and finds_all(log, "sglang", targets):
        registry = import_module(REGISTRY)
        for target, name in HOOKS.items():
            hook = partial(resolve_name(name), log) if target == LOAD_MODEL else resolve_name(name)
            registry.HookRegistry.register(target, hook, registry.HookType.AROUND)
