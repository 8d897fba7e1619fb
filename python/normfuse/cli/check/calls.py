"""Collective calls on known inputs, and what each rank should get from them.

A rank's inputs are views of its pool: [its own x, or what all ranks share][element].
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import Communicator, Experts, Fp8, Quantized
from normfuse.cli.check.cases import Case, tensors_in

OF_EXPERTS = "experts' "  # begins the kinds whose x is a sum of experts
SUMS = "all_reduce", "reduce_scatter"
PLAIN = *SUMS, "all_gather", "all_to_all", *(OF_EXPERTS + kind for kind in SUMS)
# Each with the plain collective that it starts with.
FUSED = {
    "norm": "all_reduce",
    "sharded norm": "all_reduce",
    "fp8 norm": "all_reduce",
    "scattered norm": "reduce_scatter",
    "dual norm": "all_gather",
    "first norm": "all_reduce",  # with no residual
    "sandwich": "all_reduce",
    "scattered sandwich": "reduce_scatter",
    OF_EXPERTS + "norm": OF_EXPERTS + "all_reduce",
    OF_EXPERTS + "scattered norm": OF_EXPERTS + "reduce_scatter",
}
TOP_K = 3
FP8 = Fp8("row")
KINDS = *PLAIN, *FUSED


def draw_pools(n: int, size: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Every rank's, on the CPU, so that each process can draw the same."""
    numbers = torch.randn(n + 1, size, generator=generator).to(dtype)
    return torch.stack([numbers[:n], numbers[n].expand(n, size)], 1)


class Call(NamedTuple):
    kind: str
    width: int
    counts: list[int]  # each rank's rows
    starts: list[int]  # of x, the residual and the weight in a pool

    def __str__(self) -> str:
        return f"{self.kind} of {sum(self.counts)} x {self.width}"

    def _inputs(self, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(x, residual, weight)"""
        (x, residual, weight), rows = self.starts, sum(self.counts)
        return (
            pool[0, x : x + rows * self.width].view(rows, self.width),
            pool[1, residual : residual + rows * self.width].view(rows, self.width),
            pool[1, weight : weight + self.width],
        )

    @property
    def _form(self) -> str:
        return self.kind.removeprefix(OF_EXPERTS)

    def _post_weight(self, pool: Tensor) -> Tensor:
        return pool[1].narrow(0, self.starts[0], self.width)

    def _experts(self, pools: Tensor) -> Experts:
        """Of one pool, or stacked for each of several. Some choices are -1, and some repeat."""
        (x, shared, gates), rows = self.starts, sum(self.counts)

        def own(start: int, width: int) -> Tensor:
            return torch.unflatten(pools[..., 0, start : start + rows * width], -1, (rows, width))

        index = torch.arange(x, x + rows * TOP_K, dtype=torch.int32, device=pools.device)
        index = (index % (rows + 1) - 1).view(rows, TOP_K)
        return Experts(own(x, self.width), index, own(gates, TOP_K), own(shared, self.width), 0.5)

    def _sent(self, pools: Tensor) -> list[Tensor]:
        """Each rank's x."""
        if self._form == self.kind:
            return [self._inputs(pool)[0] for pool in pools]
        rows, index, gates, shared, factor = self._experts(pools)
        assert shared is not None
        terms = (rows[:, index].float() * gates[..., None]).where(index[..., None] >= 0, 0)
        return list((sum(terms.unbind(2)) * factor + shared).to(pools.dtype))

    def _dual_weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        quarter = self.width // 4
        return weight[: 2 * quarter], weight[2 * quarter : 3 * quarter]

    def plain(self) -> "Call":
        return self._replace(kind=FUSED.get(self.kind, self.kind))

    def arriving(self, pools: Tensor, rank: int) -> Tensor:
        """What the plain collective gives, by torch's sums and copies."""
        kind, xs = self.plain()._form, self._sent(pools)
        if kind == "all_to_all":
            return torch.cat([x.tensor_split(len(xs))[rank] for x in xs])
        if kind == "all_gather":
            return torch.cat([self.own(x, sender) for sender, x in enumerate(xs)])
        total = sum((x.float() for x in xs[1:]), xs[0].float()).to(pools.dtype)
        return total if kind == "all_reduce" else self.own(total, rank)

    def own(self, rows: Tensor, rank: int) -> Tensor:
        return rows.narrow(0, sum(self.counts[:rank]), self.counts[rank])

    def norms(self, arrived: Tensor, pool: Tensor, rank: int) -> list[Case]:
        """The local norms that a fused call stands for."""
        _, residual, weight = self._inputs(pool)
        if self.kind in PLAIN:
            return []
        if self.kind == "dual norm":
            w1, w2 = self._dual_weights(weight)
            first, second = arrived[:, : len(w1)], arrived[:, len(w1) : len(w1) + len(w2)]
            return [Case(first, None, w1, None, {}), Case(second, None, w2, None, {})]
        if self.kind == "first norm":
            return [Case(arrived, None, weight, None, {})]
        residual = self.own(residual, rank) if "scattered" in self.kind else residual
        options = {"post_weight": self._post_weight(pool)} if "sandwich" in self.kind else {}
        return [Case(arrived, residual, weight, FP8 if self.kind == "fp8 norm" else None, options)]

    def unfused(self, arrived: Tensor, pool: Tensor, rank: int) -> list[Tensor]:
        """The rank's outputs, by the local norms, in the order that `bind` takes them."""
        outs = [t for case in self.norms(arrived, pool, rank) for t in tensors_in(case.run())]
        if self.kind == "sharded norm":
            return [outs[0], self.own(outs[1], rank)]
        if self.kind == "first norm":
            return [*outs, arrived]
        return [arrived, *outs] if self.kind in (*PLAIN, "dual norm") else outs

    def expected(self, pools: Tensor, rank: int) -> list[Tensor]:
        return self.unfused(self.arriving(pools, rank), pools[rank], rank)

    def bind(
        self, comm: Communicator, pool: Tensor, outs: Sequence[Tensor]
    ) -> Callable[[], object]:
        (x, residual, weight), counts = self._inputs(pool), self.counts
        own_x, own_residual = self.own(x, comm.rank), self.own(residual, comm.rank)
        source: Any = x if self._form == self.kind else self._experts(pool)
        out, last, post_weight = outs[0], outs[-1], self._post_weight(pool)
        into: dict[str, Any] = {"weight": weight, "out": out, "residual_out": last}
        # One fused call in four has so few SMs that it streams its rows, and one has a hint.
        style = self.starts[0] // 8 % 4
        into |= {"max_sms": 2} if style == 0 else {"prefetch": pool} if style == 1 else {}
        fused = partial(comm.all_reduce_rms_norm, source, **into)
        scattered = partial(comm.reduce_scatter_rms_norm, source, own_residual, **into)
        w1, w2 = self._dual_weights(weight)
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: comm.all_reduce(source, out=out),
            "reduce_scatter": lambda: comm.reduce_scatter(source, counts=counts, out=out),
            "all_gather": lambda: comm.all_gather(own_x, counts=counts, out=out),
            "all_to_all": lambda: comm.all_to_all(x, out=out),
            "norm": lambda: fused(residual),
            "sharded norm": lambda: fused(own_residual, sharded_residual=True, counts=counts),
            "fp8 norm": lambda: fused(residual, quant=FP8, out=Quantized(*outs[:2])),
            "first norm": lambda: fused(None),
            "sandwich": lambda: fused(residual, post_weight=post_weight),
            "scattered norm": lambda: scattered(counts=counts),
            "scattered sandwich": lambda: scattered(counts=counts, post_weight=post_weight),
            "dual norm": lambda: comm.all_gather_dual_rms_norm(
                own_x, w1, w2, counts=counts, out=out, out1=outs[1], out2=last
            ),
        }
        return calls[self._form]


def draw_call(rng: random.Random, kind: str, rows: int, width: int, n: int, pool: int) -> Call:
    """With random owners of its rows, and random inputs from pools of `pool` elements."""
    owners = rng.choices(range(n), k=-(-rows // n) * n if kind == "all_to_all" else rows)
    starts = [rng.randrange(0, pool // 2, 8) for _ in range(3)]
    return Call(kind, width, [owners.count(rank) for rank in range(n)], starts)


def lay_out(calls: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[list[Tensor]]]:
    """One zeroed arena of int64 words, and views of it like these tensors, with gaps between."""

    def room(tensor: Tensor) -> int:
        return (tensor.nbytes + 31) // 16 * 16

    size = sum(room(tensor) for tensors in calls for tensor in tensors)
    rest = arena = calls[0][0].new_zeros(size, dtype=torch.uint8)
    views: list[list[Tensor]] = []
    for tensors in calls:
        views.append([])
        for tensor in tensors:
            views[-1].append(rest[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            rest = rest[room(tensor) :]
    return arena.view(torch.int64), views
