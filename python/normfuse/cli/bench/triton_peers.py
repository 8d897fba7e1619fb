"""Run SGLang's Triton norms as on an H100, from the zip that tools/peers/build writes.

    gated = triton_peers.load("peers.zip", "attention.fla.layernorm_gated")

Their files import the whole engine for a few questions about the machine. This answers those,
so only torch and Triton are needed. Use it in a process that does not import the real sglang.
"""

import atexit
import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
import types
import zipfile
from pathlib import Path
from typing import Any

import triton

PREFIX = "sglang.kernels.ops."
MODULES = (
    "attention.fla.layernorm_gated",
    "attention.fla.fused_norm_gate",
    "attention.fused_qk_rmsnorm_rope_gate",
    "attention.gemma_qkv_norm_rope",
    "layernorm.beam_fused",
    "layernorm.fused_rmsnorm",
    "layernorm.gemma4_fused_ops",
    "layernorm.norm",
    "layernorm.rmsnorm_fp8_e8m0",
    "layernorm.rmsnorm_mxfp8",
    "quantization.mxfp8_epilogue",
)
# Without these, SGLang and vLLM may send statistics, look up models or probe a public address.
OFFLINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
HOPPER = types.SimpleNamespace(
    supports_pdl=True,
    is_sm=lambda *version: version == (9, 0)[: len(version)],
    is_sm_at_least=lambda *version: version <= (9, 0),
)
ANSWERS = {
    "BaseFusedOp": object,
    "cache_once": functools.cache,
    "cdiv": triton.cdiv,
    "current_arch": lambda: HOPPER,
    "debug_kernel_api": lambda function: function,
    "device_context": lambda device: contextlib.nullcontext(),
    "is_arch_support_pdl": lambda: HOPPER.supports_pdl,
    "next_power_of_2": triton.next_power_of_2,
    "register_custom_op": lambda **options: lambda function: function,
}


class Absent:
    """Any other name: a platform or a mode that is not in use."""

    def __call__(self, *args: Any, **options: Any) -> bool:
        return False

    def __getattr__(self, name: str) -> "Absent":
        return self


class StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return ANSWERS.get(name, Absent())


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root: Path) -> None:
        self.root = root

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if (short := name.removeprefix(PREFIX)) in MODULES:
            return importlib.util.spec_from_file_location(name, self.root / file_of(short))
        if name.partition(".")[0] in ("sglang", "einops"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def file_of(module: str) -> str:
    return (PREFIX + module).replace(".", "/") + ".py"


@functools.cache
def unpacked(source: Path) -> Path:
    """Triton reads a kernel's source from a real file."""
    if source.is_dir():
        return source
    folder = tempfile.mkdtemp(prefix="triton-peers-")
    atexit.register(shutil.rmtree, folder)
    with zipfile.ZipFile(source) as archive:
        archive.extractall(folder)
    return Path(folder)


def load(source: str | Path, module: str) -> types.ModuleType:
    """One of MODULES, from the zip or from a folder that holds the sglang package."""
    os.environ.update(OFFLINE)
    finder = Finder(unpacked(Path(source)))
    sys.meta_path.insert(0, finder)
    try:
        return importlib.import_module(PREFIX + module)
    finally:
        sys.meta_path.remove(finder)
