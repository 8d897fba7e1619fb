"""Make workspaces ahead of a graph capture, in which none can be made.

Every rank of the group makes the same call. The workspaces are on the current GPU.
"""

import torch

from normfuse.compat.comm_ops.backend import HALVES, LARGEST_SIZE, CommBackend, get_global_backend
from normfuse.compat.comm_ops.groups import Group
from normfuse.compat.comm_ops.workspaces import reserve
from normfuse.runtime.expect import expect_integer


def prepare_all_reduce_fusion(
    group: Group, hidden_dim: int, max_token_num: int, *, dtype: torch.dtype | None = None
) -> bool:
    """Prepare for the fused collectives of up to that size. Returns True, or raises.

    TokenSpeed's one workspace serves bf16 and fp16, so without `dtype` each of them gets one.
    """
    expect_integer("hidden_dim", hidden_dim, 1, LARGEST_SIZE)
    expect_integer("max_token_num", max_token_num, 1, LARGEST_SIZE)
    for each in HALVES if dtype is None else [dtype]:
        reserve(group, max_token_num, hidden_dim, each)
    return True


def prepare_all_reduce_lane(
    group: Group, hidden_dim: int, backend: CommBackend | None = None
) -> bool:
    """Prepare for 16-bit all-reduces of that width, of up to COMM_ONESHOT_MAX_BYTES or one row."""
    return (backend or get_global_backend()).prepare_all_reduce_lane(group, hidden_dim)


def prepare_all_reduce_buffers(
    group: Group,
    *,
    staged_max_numel: int,
    producer_direct_max_numel: int,
    attnres_max_numel: int,
    attnres_max_rows: int,
    enable_lamport: bool,
    moe_tail_max_rows: int,
    dtype: torch.dtype,
    backend: CommBackend | None = None,
) -> bool:
    """Prepare for all-reduces of any shape, up to the largest of the three numbers of elements.

    False means that they need no workspace: all three are 0, or the dtype is not one for a kernel.
    """
    return (backend or get_global_backend()).prepare_all_reduce_buffers(
        group,
        staged_max_numel=staged_max_numel,
        producer_direct_max_numel=producer_direct_max_numel,
        attnres_max_numel=attnres_max_numel,
        attnres_max_rows=attnres_max_rows,
        enable_lamport=enable_lamport,
        moe_tail_max_rows=moe_tail_max_rows,
        dtype=dtype,
    )
