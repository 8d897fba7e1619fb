"""The parts of a vLLM model that torch.compile runs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch.fx import Graph
from vllm import envs
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.compilation.passes.pass_manager import PostGradPassManager

from normfuse.engines.attach import Report, around
from normfuse.passes import FuseNorms


class _LowerThenFuse:
    """vLLM's own fusions have had their turn, and the lowering makes the other norms ATen."""

    def __init__(self, lowering: Any, fuse: FuseNorms) -> None:
        self.lowering, self.fuse = lowering, fuse

    def __call__(self, graph: Graph) -> None:
        self.lowering(graph)
        self.fuse(graph)

    def uuid(self) -> str:
        return f"{self.lowering.uuid()}|{self.fuse.uuid()}"


_PASSES: list[FuseNorms] = []  # the last is that of the engine which this process now runs


def _configure(original: Callable[..., None], manager: Any, config: Any) -> None:
    original(manager, config)
    manager.ir_lowering = _LowerThenFuse(manager.ir_lowering, _PASSES[-1])


def add_pass(fuse: FuseNorms) -> None:
    if not _PASSES:
        around(PostGradPassManager, "configure", _configure)
    _PASSES.append(fuse)
    # vLLM loads whole compiled models by a key that has its variables, but not its passes.
    envs.environment_variables["NORMFUSE_PLUGIN"] = fuse.uuid


def count_sites(fuse: FuseNorms, config: Any, report: Report) -> None:
    """A model that comes from vLLM's cache passes no pass, so its counts are kept there too."""
    hashes = [each[:16] for each in compute_env_and_config_hashes(config)[:2]]
    name = "-".join([*hashes, str(config.parallel_config.rank)])
    file = Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", "normfuse", f"{name}.json")
    counts = [fuse.taken, fuse.left]
    if not any(counts) and file.exists():
        counts = json.loads(file.read_text())
    elif any(counts) and not envs.VLLM_DISABLE_COMPILE_CACHE:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid4()}")  # replicas may share the cache
        draft.write_text(json.dumps(counts))
        draft.replace(file)
    report.taken.update(counts[0])
    report.left.update(counts[1])
    report.notes.append(
        "compiled layers that are alike share a graph, and count once"
        if any(counts)
        else "the pass saw no norms: any compiled graphs came from a cache"
    )
