"""The hooks of SGLang's model runner, its fused all-reduce and its scheduler."""

from collections.abc import Callable
from logging import Logger
from typing import Any

from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.layer_boundary.residual.add_norm import FUSE_ALLREDUCE_MAX_BATCH_SIZE
from sglang.srt.layers.moe.utils import post_experts_reduction_group
from sglang.srt.runtime_context import get_device, get_exec, get_lora, get_parallel, get_spec
from torch import Tensor

from normfuse.engines import collectives, lost_ranks
from normfuse.engines.attach import Report
from normfuse.engines.collectives import Reducer
from normfuse.engines.norms import ours
from normfuse.engines.sglang.layers import take_layers

REDUCERS: dict[tuple[int, ...], Reducer] = {}  # by their ranks


def _groups() -> list[Any]:
    """Those of the attention's sum and of the MLP's, which are often the same ranks."""
    groups = get_parallel().attn_tp_group, post_experts_reduction_group()
    return [group for group in groups if group.world_size > 1]


def _joins_layers() -> bool:
    """A drafter reads the layers' results, and an offloaded layer's weights leave as it ends."""
    offload = get_exec().offload
    offloads = offload.offload_group_size > 0 or offload.cpu_offload_gb > 0
    return get_spec().speculative_algorithm is None and not offloads


def _all_reduce_obstacle(is_deterministic: bool) -> str | None:
    comm = get_exec().comm
    is_off = comm.disable_custom_all_reduce or comm.enforce_disable_flashinfer_allreduce_fusion
    if is_off and not is_deterministic:  # which sets those itself
        return "custom or fused all-reduces are switched off"
    if is_dp_attention_enabled() or comm.enable_quant_communications:
        return "it is data-parallel or quantised"
    if get_exec().overlap.enable_two_batch_overlap:
        return "the engine overlaps two batches"
    return None


def _connect(runner: Any, is_deterministic: bool, log: Logger, report: Report) -> None:
    if _groups() and (obstacle := _all_reduce_obstacle(is_deterministic)):
        report.notes.append(f"left the all-reduce: {obstacle}")
        return
    for group in _groups():
        if tuple(group.ranks) not in REDUCERS and (reducer := collectives.connect(
            group, log, report, max_tokens=FUSE_ALLREDUCE_MAX_BATCH_SIZE, dtype=runner.dtype,
            hidden=runner.model_config.hidden_size, device=next(runner.model.parameters()).device,
            watchdog=get_device().watchdog_timeout, is_deterministic=is_deterministic,
        )):  # fmt: skip
            REDUCERS[tuple(group.ranks)] = reducer


def load_model(log: Logger, original: Callable[[Any], None], runner: Any) -> None:
    original(runner)
    report, modes = Report(), get_exec().deterministic
    if modes.rl_on_policy_target is not None:
        report.notes.append("left every norm: the engine is set to match a trainer's bits")
    else:
        is_deterministic = modes.enable_deterministic_inference
        has_lora = bool(get_lora().enable_lora)
        take_layers(runner.model, is_deterministic, _joins_layers(), has_lora, log, report)
        if not runner.is_draft_worker:
            _connect(runner, is_deterministic, log, report)
        if get_exec().graph.enable_torch_compile:
            report.notes.append("left the norms of the batches that torch.compile runs")
    if get_parallel().tp_rank == 0:
        log.info("%s", report)


def forward(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    if runner.is_draft_worker:  # it may run on fewer ranks, or on another stream
        return original(runner, *args, **kwargs)
    return lost_ranks.step(original, runner, *args, **kwargs)


def fusion_applies(original: Callable[[int], bool], batch_size: int) -> bool:
    """SGLang asks this before it leaves a sum to the next norm."""
    reducers = [REDUCERS.get(tuple(group.ranks)) for group in _groups()] if REDUCERS else []
    if reducers and all(r and (r.is_deterministic or r.takes(batch_size)) for r in reducers):
        return batch_size > 0
    return original(batch_size)


def all_reduce_and_norm(
    original: Callable[..., Any], norm_module: Any, x: Tensor, residual: Tensor | None,
    post_residual_addition: Tensor | None, weight: Tensor, use_attn_tp_group: bool = True,
) -> Any:  # fmt: skip
    """Its callers rely on a new residual, and on their own being left as it was."""
    group = get_parallel().attn_tp_group if use_attn_tp_group else post_experts_reduction_group()
    reducer = REDUCERS.get(tuple(group.ranks))
    if reducer is None or residual is None:
        return original(norm_module, x, residual, post_residual_addition, weight, use_attn_tp_group)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    if norm := ours(norm_module):
        return norm.after_all_reduce(reducer, x, residual)
    return norm_module.forward(reducer.all_reduce(x), residual.clone())


def process_batch_result(
    original: Callable[..., Any], scheduler: Any, batch: Any, result: Any
) -> Any:
    """It would wait for the step first in any case, and then sends the tokens on."""
    if REDUCERS:
        copied = getattr(result, "copy_done", None)
        if copied is not None:
            copied.synchronize()
        lost_ranks.check(wait=copied is None)
    return original(scheduler, batch, result)
