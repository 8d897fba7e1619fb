"""TokenSpeed's Iris collectives, each over a Communicator of its own.

A communicator sizes and tunes itself, so `heap_size` and `config` are only kept as attributes.
Every result is a new tensor, which serves `safe=False` too. Autograd sees no call.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled

from normfuse import Communicator
from normfuse.comm.call import balanced_split
from normfuse.compat.gradients import detached
from normfuse.compat.liveness import is_alive, when_destroyed
from normfuse.compat.reshaping import ROW_WIDTH, from_rows, to_rows
from normfuse.runtime.expect import expect_integer, expect_tensor

__all__ = [
    "IRIS_AR_RMSNORM_STATES",
    "IrisAllReduce",
    "IrisAllReduceResidualRMSNorm",
    "IrisRSAG",
    "create_iris_ar_rmsnorm_state",
    "create_iris_rsag_state",
    "create_iris_state",
    "iris_all_reduce",
    "iris_allreduce_residual_rmsnorm",
]

Device = torch.device | str | int | None


class _State:
    def __init__(
        self, group: dist.ProcessGroup, rank_in_group: int, heap_size: int | None, **settings: Any
    ) -> None:
        self.communicator = comm = Communicator(group, **settings)
        # Checked only now, so that the other ranks are not left waiting for this one.
        if rank_in_group != comm.rank:
            comm.close()
            raise ValueError(
                f"rank_in_group is {rank_in_group}, but this is rank {comm.rank} of the group"
            )
        self.group, self.rank_in_group, self.world_size = group, rank_in_group, comm.world_size
        self.dtype, self.device, self.heap_size = comm.dtype, comm.device, heap_size


class IrisAllReduce(_State):
    """Sums tensors of any shape, of up to `max_numel` elements.

    tokenspeed-kernel 0.1.4 calls that limit `staged_max_numel`. Its other keywords size paths
    that normfuse lacks, and have no effect.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        rank_in_group: int,
        max_numel: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        heap_size: int | None = None,
        device: Device = None,
        config: object = None,
        *,
        staged_max_numel: int | None = None,
        producer_direct_max_numel: int = 0,
        attnres_max_numel: int = 0,
        attnres_max_rows: int = 0,
        enable_lamport: bool = False,
        moe_tail_max_rows: int = 0,
    ) -> None:
        if max_numel is not None and staged_max_numel is None:
            expect_integer("max_numel", max_numel, 1, ROW_WIDTH << 30)
        elif max_numel is None and staged_max_numel is not None:
            expect_integer("staged_max_numel", staged_max_numel, 0, ROW_WIDTH << 30)
            max_numel = staged_max_numel
        else:
            raise TypeError("exactly one of max_numel and staged_max_numel must be given")
        size = max(max_numel, 1)
        limits = {"max_tokens": -(-size // ROW_WIDTH), "hidden": min(size, ROW_WIDTH)}
        super().__init__(group, rank_in_group, heap_size, dtype=dtype, device=device, **limits)
        self.max_numel, self.staged_max_numel, self.config = max_numel, max_numel, config

    def all_reduce(
        self, tensor: Tensor, op: object = None, safe: bool = True, async_op: bool = False
    ) -> Tensor:
        if op is not None and op is not dist.ReduceOp.SUM and op != dist.ReduceOp.SUM:
            raise ValueError(f"op is {op}, but must be ReduceOp.SUM or None")
        if async_op:
            raise ValueError("async_op must be False: the call is ordered on the current stream")
        comm, size = self.communicator, expect_tensor("tensor", tensor).numel()
        if size > self.max_numel:
            raise ValueError(f"tensor has {size} elements, but max_numel is {self.max_numel}")
        # Its own rows, where they fit, need no padding.
        width = tensor.shape[-1] if size and tensor.dim() else 1
        if width > comm.hidden or size > width * comm.max_tokens:
            width = min(size, comm.hidden)
        return from_rows(comm.all_reduce(to_rows(detached(tensor), width)), tensor.shape)


class IrisRSAG(_State):
    """Reduce-scatter and all-gather of bf16 tokens. A call takes a total or a list of counts."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        rank_in_group: int,
        max_tokens: int,
        hidden_size: int,
        device: Device = None,
        heap_size: int | None = None,
    ) -> None:
        super().__init__(
            group,
            rank_in_group,
            heap_size,
            max_tokens=max_tokens,
            hidden=hidden_size,
            device=device,
        )
        self.max_tokens, self.hidden_size = max_tokens, hidden_size

    def get_token_dist(self, total_tokens_in_group: int) -> list[int]:
        """Each rank's tokens in the balanced split."""
        return balanced_split(total_tokens_in_group, self.world_size)

    def get_context(self, token_list_in_group: Sequence[int]) -> tuple[int, int, int]:
        """(all tokens, this rank's, the index of this rank's first)"""
        counts, rank = token_list_in_group, self.rank_in_group
        return sum(counts), counts[rank], sum(counts[:rank])

    def _counts(self, total: int | None, counts: Sequence[int] | None) -> Sequence[int]:
        if counts is not None:
            return counts
        if total is None:
            raise ValueError("either tp_num_tokens or token_list_in_group must be given")
        return self.get_token_dist(total)

    def reduce_scatter(
        self,
        hidden_states: Tensor,
        tp_num_tokens: int | None = None,
        token_list_in_group: Sequence[int] | None = None,
        safe: bool = True,
    ) -> Tensor:
        counts = self._counts(tp_num_tokens, token_list_in_group)
        return self.communicator.reduce_scatter(detached(hidden_states), counts=counts)

    def all_gather(
        self,
        hidden_states: Tensor,
        tp_num_tokens: int | None = None,
        token_list_in_group: Sequence[int] | None = None,
        safe: bool = True,
    ) -> Tensor:
        counts = self._counts(tp_num_tokens, token_list_in_group)
        return self.communicator.all_gather(detached(hidden_states), counts=counts)


class IrisAllReduceResidualRMSNorm(_State):
    """All-reduce, residual add and norm. `persistent` caps the grid and loops over rows."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        rank_in_group: int,
        max_token_num: int,
        hidden_dim: int,
        dtype: torch.dtype = torch.bfloat16,
        heap_size: int | None = None,
        device: Device = None,
        persistent: bool = False,
    ) -> None:
        limits = {"max_tokens": max_token_num, "hidden": hidden_dim, "dtype": dtype}
        super().__init__(
            group, rank_in_group, heap_size, device=device, persistent=persistent, **limits
        )
        self.max_token_num, self.hidden_dim, self.persistent = max_token_num, hidden_dim, persistent

    def fused(
        self,
        input_tensor: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        norm_out: Tensor | None = None,
        residual_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """(norm_out, residual_out)"""
        x, r, w, out, r_out = input_tensor, residual, weight, norm_out, residual_out
        if is_grad_enabled():
            x, r, w = detached(x), detached(r), detached(w)
            out, r_out = detached(out), detached(r_out)
        y, total = self.communicator.all_reduce_rms_norm(x, r, w, eps, out=out, residual_out=r_out)
        return y if norm_out is None else norm_out, total if residual_out is None else residual_out


class _LiveStates(dict[Any, Any]):
    """A state whose group was destroyed counts as missing, so that its caller makes another."""

    def _forget(self, pg: dist.ProcessGroup) -> None:
        for key, state in list(self.items()):
            if isinstance(state, _State) and state.group is pg:
                del self[key]

    def _drop_if_stale(self, key: Any) -> None:
        state = super().get(key)
        if isinstance(state, _State) and not is_alive(state.group):
            del self[key]

    def __contains__(self, key: Any) -> bool:
        self._drop_if_stale(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._drop_if_stale(key)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, state: Any) -> None:
        super().__setitem__(key, state)
        if isinstance(state, _State):
            pg = state.group
            when_destroyed(pg, lambda: self._forget(pg))

    def get(self, key: Any, default: Any = None) -> Any:
        self._drop_if_stale(key)
        return super().get(key, default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


# For callers to keep their states in, under keys of their own.
IRIS_AR_RMSNORM_STATES: dict[Any, IrisAllReduceResidualRMSNorm] = _LiveStates()

create_iris_rsag_state = IrisRSAG
create_iris_ar_rmsnorm_state = IrisAllReduceResidualRMSNorm


def create_iris_state(
    group: dist.ProcessGroup,
    rank_in_group: int,
    max_numel: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    heap_size: int | None = None,
    device: Device = None,
    **keywords: Any,
) -> IrisAllReduce:
    return IrisAllReduce(group, rank_in_group, max_numel, dtype, heap_size, device, **keywords)


def iris_all_reduce(
    state: IrisAllReduce,
    tensor: Tensor,
    op: object = None,
    safe: bool = True,
    async_op: bool = False,
) -> Tensor:
    return state.all_reduce(tensor, op, safe, async_op)


def iris_allreduce_residual_rmsnorm(
    state: IrisAllReduceResidualRMSNorm,
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    norm_out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return state.fused(input_tensor, residual, weight, eps, norm_out, residual_out)
