"""The checks of the sandwich, the gate, the rotation and the sum of experts, on one GPU."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import normfuse
from normfuse import Fp8
from normfuse.cli.check import exact, formulas
from normfuse.cli.check.cases import ROWS, WIDEST_HEAD, Case, draw_fused, expect_same_results
from normfuse.cli.check.exact import FP32_NOISE, Exact, expect_rounded
from normfuse.cli.check.formats import EVERY_FORMAT
from normfuse.cli.check.machine import Machine
from normfuse.spec.constants import SCALE_BLOCK
from normfuse.spec.flags import ROUND_BEFORE_WEIGHT, ROUND_SUM
from normfuse.spec.operands import HAS, IS_FP32, IS_INT64

# Each operation's forms, as the flags of a job. The first is the usual one.
_SUM = HAS.post_weight | HAS.residual | ROUND_SUM
SANDWICHES = (
    _SUM | HAS.weight,
    _SUM | HAS.weight | HAS.residual_scale | ROUND_BEFORE_WEIGHT,
    _SUM | HAS.weight | HAS.residual_multiplier | IS_FP32.post_weight | IS_FP32.residual,
    _SUM,
    _SUM - ROUND_SUM | HAS.weight,
)
_GATE = HAS.gate | HAS.weight
GATES = (
    _GATE,
    _GATE | HAS.gate_first | HAS.group_size,
    _GATE | HAS.sigmoid | ROUND_BEFORE_WEIGHT | IS_FP32.weight,
    HAS.weight | HAS.group_size,
)
_ROPE = HAS.cos_sin | HAS.weight
ROPES = (
    _ROPE | IS_FP32.cos_sin | IS_INT64.positions,
    _ROPE | HAS.interleaved | ROUND_BEFORE_WEIGHT,
    _ROPE | HAS.axes | IS_FP32.cos_sin | IS_FP32.weight,
)
_EXPERTS = HAS.expert_index | HAS.residual | HAS.weight
EXPERTS = (
    _EXPERTS | HAS.expert_shared | IS_FP32.expert_gates,
    _EXPERTS | ROUND_SUM,
    _EXPERTS | HAS.post_weight | ROUND_SUM,
)


def _cases(machine: Machine, forms: Sequence[int]) -> Iterator[Case]:
    """Every form in the first dtype. In the others, the usual one and one more in turn."""
    machine.expect_kernels()
    others = cycle(forms[1:])
    for dtype in machine.sizes.dtypes:
        for width in machine.sizes.widths:
            for flags in forms if dtype == machine.sizes.dtypes[0] else (forms[0], next(others)):
                yield draw_fused(machine, (ROWS, width), dtype, flags, whole=not flags & HAS.axes)


def _quantized(machine: Machine, forms: Sequence[int]) -> Iterator[Case]:
    dtype, scales = machine.sizes.dtypes[0], cycle([Fp8(), Fp8("row"), Fp8(0.01), *EVERY_FORMAT])
    for width in machine.sizes.widths:
        for flags in forms[:2]:
            quant = Fp8("row") if width % SCALE_BLOCK else next(scales)
            yield draw_fused(machine, (ROWS, width), dtype, flags, quant)


def _check(machine: Machine, cases: Sequence[Case], what: str) -> str:
    results = [case.run() for case in cases]
    for case, result in zip(cases, results, strict=True):
        case.verify(*result)
    if machine.device.type != "cuda":
        return f"{len(cases)} {what} against fp64"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has a watchdog
        replayed = [case.run() for case in cases]
    graph.replay()
    for case, found, wanted in zip(cases, replayed, results, strict=True):
        expect_same_results(f"{case} in a graph against the eager call", found, wanted)
    return f"{len(cases)} {what} against fp64, and the same bits in a graph"


def sandwich(machine: Machine) -> str:
    cases = [*_cases(machine, SANDWICHES), *_quantized(machine, SANDWICHES)]
    return _check(machine, cases, "sandwiches")


def gate(machine: Machine) -> str:
    cases = [*_cases(machine, GATES), *_quantized(machine, GATES)]
    return _check(machine, cases, "gated or grouped norms")


def experts(machine: Machine) -> str:
    cases = [*_cases(machine, EXPERTS), *_quantized(machine, EXPERTS)]
    return _check(machine, cases, "sums of experts")


def rope(machine: Machine) -> str:
    cases = list(_cases(machine, ROPES))
    for case in (case for case in cases if case.shape[-1] <= WIDEST_HEAD):
        # As a model calls it: in place on one projection, and with a weight for each.
        packed, k_weight = case.x.clone(), machine.random(case.x.dtype, case.shape[-1])
        q, k = packed[:, 1:], packed[:, :1]
        normfuse.qk_rms_norm_rope(q, k, case.weight, k_weight, q_out=q, k_out=k, **case.options)
        case._replace(x=case.x[:, 1:]).verify(q, label="q in place, ")
        case._replace(x=case.x[:, :1], weight=k_weight).verify(k, label="k in place, ")
    return _check(machine, cases, "rotations")


def for_batches(machine: Machine, rows: int, width: int, dtype: torch.dtype) -> list[Case]:
    """A batch of each operation, and in the first dtype of a second form too."""
    kinds = SANDWICHES, GATES, EXPERTS, ROPES if width <= WIDEST_HEAD else ()
    count = 2 if dtype == machine.sizes.dtypes[0] else 1
    forms = [flags for forms in kinds for flags in forms[:count]]
    return [draw_fused(machine, (rows, width), dtype, flags) for flags in forms]


def with_their_parts(machine: Machine) -> Iterator[tuple[Case, str, tuple[Tensor, ...]]]:
    """(a call, the plain calls that define it, their results)"""
    for case in _cases(machine, (SANDWICHES[0], SANDWICHES[0] | ROUND_BEFORE_WEIGHT)):
        assert case.residual is not None
        options = dict(case.options)
        post_weight, post_eps = options.pop("post_weight"), options.pop("post_eps")
        x = normfuse.rms_norm(case.x, post_weight, post_eps, **options)
        apart = normfuse.add_rms_norm(x, case.residual, case.weight, round_sum=True, **options)
        yield case, "a norm and then add + norm", apart


def _with_leaves(case: Case, make: Any) -> tuple[Case, dict[str, Tensor]]:
    named = {"x": case.x, "residual": case.residual, "weight": case.weight}
    named |= {name: case.options.get(name) for name in ("post_weight", "gate")}
    leaves = {name: make(t).requires_grad_() for name, t in named.items() if t is not None}
    options = {name: leaves.get(name, value) for name, value in case.options.items()}
    return Case(leaves["x"], leaves.get("residual"), leaves.get("weight"), None, options), leaves


def _differentiable(case: Case) -> tuple[Any, Any]:
    if "cos_sin" not in case.options:
        return case.run()
    q, k = case.x[:, :-1], case.x[:, -1:]
    heads = normfuse.qk_rms_norm_rope(q, k, case.weight, case.weight, **case.options)
    return torch.cat(heads, 1), None


def _check_gradients(machine: Machine, case: Case, steps: float) -> None:
    """Each may be out by that many steps of its row's largest value, besides its own rounding."""
    own, leaves = _with_leaves(case, Tensor.detach)
    (x, residual, weight, _, options), wide_leaves = _with_leaves(case, exact.wide)
    count = 1 if residual is None else 2
    incoming = [machine.random(dtype, *case.shape) for dtype in case.dtypes[:count]]
    found = torch.autograd.grad(_differentiable(own)[:count], list(leaves.values()), incoming)
    outputs = [e.value for e in formulas.fusion(x, residual, weight, options, case.dtypes)[:count]]
    wanted = torch.autograd.grad(outputs, [*wide_leaves.values()], [*map(exact.wide, incoming)])
    share = 4 * FP32_NOISE + steps * torch.finfo(case.x.dtype).eps
    for name, got, want in zip(leaves, found, wanted, strict=True):
        slack = share * want.abs().amax(-1, keepdim=True)
        expect_rounded(f"{case}, d_{name}", got, Exact(want, slack))


def gradients(machine: Machine) -> str:
    machine.expect_kernels()
    count, first = 0, machine.sizes.dtypes[0]
    # The gate's is one kernel. The others are chains, which round between their kernels.
    gates = cycle([(flags & ~ROUND_BEFORE_WEIGHT, 0) for flags in GATES[1:]])
    chains = cycle([(flags, 2) for flags in (*SANDWICHES[:3], *ROPES[:2])])
    with torch.enable_grad():
        for dtype in machine.sizes.dtypes:
            for width in machine.sizes.widths:
                # With many rows, the weight's gradient has many partial sums.
                many = min(machine.row_counts(width)[-1], (1 << 17) // width)
                calls = [(many if dtype == first else ROWS, GATES[0], 0), (ROWS, *next(gates))]
                calls += [(ROWS, *next(chains)) for _ in range(4 if dtype == first else 1)]
                for rows, flags, steps in calls:
                    case = draw_fused(machine, (rows, width), dtype, flags)
                    _check_gradients(machine, case, steps)
                count += len(calls)
    return f"{count} gradients of sandwiches, gates and rotations against fp64"
