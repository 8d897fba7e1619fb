"""TokenSpeed's `comm_ops`. A Group is a tuple of global ranks, and `rank` an index within it."""

from torch.distributed import ReduceOp

from normfuse.compat.comm_ops.backend import COMM_ONESHOT_MAX_BYTES, CommBackend, get_global_backend
from normfuse.compat.comm_ops.fused import (
    FusionOp,
    FusionParams,
    fused_all_gather,
    fused_all_reduce,
    fused_reduce_scatter,
)
from normfuse.compat.comm_ops.groups import Group, ProcessGroupManager, process_group_manager
from normfuse.compat.comm_ops.plain import (
    acquire_all_reduce_outputs,
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all_single,
    can_acquire_all_reduce_outputs,
    pp_recv,
    pp_send,
    reduce_scatter,
    token_all_gather,
    token_all_gather_rows,
    token_reduce_scatter,
)
from normfuse.compat.comm_ops.prepare import (
    prepare_all_reduce_buffers,
    prepare_all_reduce_fusion,
    prepare_all_reduce_lane,
)
from normfuse.compat.comm_ops.transposes import all_to_all_head_scatter, all_to_all_transpose

__all__ = [
    "COMM_ONESHOT_MAX_BYTES",
    "CommBackend",
    "FusionOp",
    "FusionParams",
    "Group",
    "ProcessGroupManager",
    "ReduceOp",
    "acquire_all_reduce_outputs",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all_head_scatter",
    "all_to_all_single",
    "all_to_all_transpose",
    "can_acquire_all_reduce_outputs",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_reduce_scatter",
    "get_global_backend",
    "pp_recv",
    "pp_send",
    "prepare_all_reduce_buffers",
    "prepare_all_reduce_fusion",
    "prepare_all_reduce_lane",
    "process_group_manager",
    "reduce_scatter",
    "token_all_gather",
    "token_all_gather_rows",
    "token_reduce_scatter",
]
