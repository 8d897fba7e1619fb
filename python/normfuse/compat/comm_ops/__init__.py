"""TokenSpeed's `comm_ops`. A Group is a tuple of global ranks, and `rank` an index within it."""

from torch.distributed import ReduceOp

from normfuse.compat.comm_ops.backend import CommBackend, get_global_backend
from normfuse.compat.comm_ops.fused import (
    FusionOp,
    FusionParams,
    fused_all_gather,
    fused_all_reduce,
    fused_reduce_scatter,
)
from normfuse.compat.comm_ops.groups import Group, ProcessGroupManager, process_group_manager
from normfuse.compat.comm_ops.plain import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    reduce_scatter,
    token_all_gather,
    token_reduce_scatter,
)

__all__ = [
    "CommBackend",
    "FusionOp",
    "FusionParams",
    "Group",
    "ProcessGroupManager",
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_reduce_scatter",
    "get_global_backend",
    "process_group_manager",
    "reduce_scatter",
    "token_all_gather",
    "token_reduce_scatter",
]
