"""One collective call of any kind: every rank's inputs, outputs and right results.

Nothing is allocated or computed when a case runs, so cases can follow one another with no host
synchronisation, and can be captured in a graph.
"""

import random

import torch

import normfuse
from oracle import assert_norm, assert_quantized, assert_same_bits, expert_sum, rank_sum

PLAIN = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
FUSED = ["norm", "sharded norm", "fp8 norm", "scattered norm", "dual norm", "sandwich", "experts"]
KINDS = PLAIN + FUSED


class Case:
    """Equal seeds give equal cases in every process. Call it as case(comm, rank)."""

    def __init__(self, kind, n, rows, width, device, seed=0, counts=None, dtype=torch.bfloat16):
        rows = -(-rows // n) * n if kind == "all_to_all" else rows
        owners = random.Random(seed).choices(range(n), k=rows)
        self.kind, self.n = kind, n
        self.counts = counts or [owners.count(rank) for rank in range(n)]
        self.quant = normfuse.Fp8("row" if width % 128 else "block")
        self._generator = torch.Generator().manual_seed(seed)
        self._inputs = torch.empty(n + 3, max(rows, 1), width, dtype=dtype, device=device)
        self.x, (self.residual, self.add_in) = self._inputs[:n, :rows], self._inputs[n:-1, :rows]
        self.weight = self._inputs[-1, 0]
        self.post_weight = self._inputs[0, 0]
        index = torch.randint(-1, rows, (n, rows, 3), generator=self._generator)
        self.index = index.int().to(device)
        self.gates = torch.rand(n, rows, 3, generator=self._generator).to(device)
        self.refill()
        self.outs = [
            [torch.zeros(t.shape, dtype=t.dtype, device=device) for t in results]
            for results in self.expected
        ]

    def refill(self):
        """New inputs at the same addresses."""
        self._inputs.copy_(torch.randn(self._inputs.shape, generator=self._generator))
        self.expected = self._right_results()

    def clear(self):
        for outs in self.outs:
            for out in outs:
                out.zero_()

    def _own(self, tensor, rank):
        return tensor.split(self.counts)[rank]

    def _dual_weights(self):
        quarter = len(self.weight) // 4
        return self.weight[: 2 * quarter], self.weight[2 * quarter : 3 * quarter]

    def _experts(self, rank):
        return normfuse.Experts(self.x[rank], self.index[rank], self.gates[rank], self.add_in)

    def _add_norm(self, total, **options):
        y, residual_out = normfuse.add_rms_norm(total, self.residual, self.weight, **options)
        assert_norm(y, total, self.residual, self.weight, residual_out=residual_out, **options)
        return y, residual_out

    def _right_results(self):
        total, whole, ranks = rank_sum(self.x), self.x[0].clone(), range(self.n)
        match self.kind:
            case "all_reduce":
                return [[total]] * self.n
            case "reduce_scatter":
                return [[self._own(total, rank)] for rank in ranks]
            case "all_gather":
                return [[whole]] * self.n
            case "all_to_all":
                chunks = self.x.unflatten(1, (self.n, len(whole) // self.n))
                return [[chunks[:, rank].flatten(0, 1).clone()] for rank in ranks]
            case "norm":
                return [self._add_norm(total)] * self.n
            case "sandwich" | "fp8 sandwich":
                first = normfuse.rms_norm(total, self.post_weight)
                assert_norm(first, total, None, self.post_weight)
                y, residual_out = self._add_norm(first, round_sum=True)
                if self.kind == "sandwich":
                    return [[y, residual_out]] * self.n
                q, _ = normfuse.add_rms_norm(
                    first, self.residual, self.weight, round_sum=True, quant=self.quant
                )
                assert_quantized(q, y, self.quant)
                return [[q.values, q.scales, residual_out]] * self.n
            case "experts":
                return [
                    self._add_norm(rank_sum([expert_sum(*self._experts(r)) for r in ranks]))
                ] * self.n
            case "sharded norm":
                y, residual_out = self._add_norm(total)
                return [[y, self._own(residual_out, rank)] for rank in ranks]
            case "fp8 norm":
                y, residual_out = self._add_norm(total)
                q, _ = normfuse.add_rms_norm_fp8(
                    total, self.residual, self.weight, quant=self.quant
                )
                assert_quantized(q, y, self.quant)
                return [[q.values, q.scales, residual_out]] * self.n
            case "scattered norm":
                results = self._add_norm(total + self.add_in)
                return [[self._own(result, rank) for result in results] for rank in ranks]
        w1, w2 = self._dual_weights()
        first, second = whole[:, : len(w1)], whole[:, len(w1) : len(w1) + len(w2)]
        y1, y2 = normfuse.dual_rms_norm(first, w1, second, w2)
        assert_norm(y1, first, None, w1)
        assert_norm(y2, second, None, w2)
        if self.kind == "dual norm":
            return [[whole, y1, y2]] * self.n
        q = normfuse.rms_norm(first, w1, quant=self.quant)
        assert_quantized(q, y1, self.quant)
        return [[whole, q.values, y2, q.scales]] * self.n

    def __call__(self, comm, rank):
        x, outs, counts = self.x[rank], self.outs[rank], self.counts
        out, both = {"out": outs[0]}, {"out": outs[0], "residual_out": outs[-1]}
        match self.kind:
            case "all_reduce":
                comm.all_reduce(x, **out)
            case "reduce_scatter":
                comm.reduce_scatter(x, counts=counts, **out)
            case "all_gather":
                comm.all_gather(self._own(self.x[0], rank), counts=counts, **out)
            case "all_to_all":
                comm.all_to_all(x, **out)
            case "norm":
                comm.all_reduce_rms_norm(x, self.residual, self.weight, **both)
            case "sandwich":
                both["post_weight"] = self.post_weight
                comm.all_reduce_rms_norm(x, self.residual, self.weight, **both)
            case "fp8 sandwich":
                both |= {"out": normfuse.Quantized(*outs[:2]), "post_weight": self.post_weight}
                comm.all_reduce_rms_norm(x, self.residual, self.weight, quant=self.quant, **both)
            case "experts":
                comm.all_reduce_rms_norm(self._experts(rank), self.residual, self.weight, **both)
            case "sharded norm":
                own = self._own(self.residual, rank)
                comm.all_reduce_rms_norm(
                    x, own, self.weight, counts=counts, sharded_residual=True, **both
                )
            case "fp8 norm":
                both["out"] = normfuse.Quantized(*outs[:2])
                comm.all_reduce_rms_norm(x, self.residual, self.weight, quant=self.quant, **both)
            case "scattered norm":
                own, add_in = self._own(self.residual, rank), self._own(self.add_in, rank)
                comm.reduce_scatter_rms_norm(
                    x, own, self.weight, counts=counts, add_in=add_in, **both
                )
            case "dual norm" | "fp8 dual norm":
                own, weights = self._own(self.x[0], rank), self._dual_weights()
                out["out1"] = outs[1]
                if self.kind != "dual norm":
                    out |= {"out1": normfuse.Quantized(outs[1], outs[3]), "quant": self.quant}
                comm.all_gather_dual_rms_norm(own, *weights, counts=counts, out2=outs[2], **out)

    def verify(self, *ranks):
        for rank in ranks or range(self.n):
            for out, expected in zip(self.outs[rank], self.expected[rank], strict=True):
                assert_same_bits(out, expected)

    def is_all_nan(self, rank):
        return all(out.cpu().float().isnan().all() for out in self.outs[rank])


def mixed_cases(count, n, device, most_rows, widths=(128, 256, 96), seed=0):
    """Every kind in turn, in a shuffled order, at random sizes."""
    rng = random.Random(seed)
    kinds = [kind for _ in range(0, count, len(KINDS)) for kind in rng.sample(KINDS, len(KINDS))]
    return [
        Case(kind, n, rng.randint(1, most_rows), rng.choice(widths), device, rng.getrandbits(31))
        for kind in kinds[:count]
    ]
