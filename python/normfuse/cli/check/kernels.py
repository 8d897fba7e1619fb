"""Each forward kernel by name, whether or not this GPU's rules would choose it for a few rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from normfuse import Fp8
from normfuse.cli.check.cases import ROWS, Case, Results, draw, draw_fused, expect_same_results
from normfuse.cli.check.exact import INTEGERS
from normfuse.cli.check.formats import EVERY_FORMAT
from normfuse.cli.check.machine import Machine, NotApplicable
from normfuse.cli.check.world import NotRun
from normfuse.ops.options import option_flags
from normfuse.ops.outputs import with_out
from normfuse.ops.quant import Quant
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.request import Request, job_flags, outputs_of, to_ffi
from normfuse.spec import rules
from normfuse.spec.constants import MAX_CLUSTER, SCALE_BLOCK, VECTOR
from normfuse.spec.flags import (
    PASS_THROUGH,
    ROUND_BEFORE_WEIGHT,
    ROUND_SUM,
    UNROUNDED_SUM,
)
from normfuse.spec.natives import NATIVE_KERNELS, NativeKernel, NativeRecipe
from normfuse.spec.operands import FORWARD, HAS, IS_FP32, STAGE_FLAGS
from normfuse.spec.stages import FAMILIES, FUSIONS
from normfuse.spec.variants import VARIANTS, Variant

CLUSTERS = 1, 2, 4, MAX_CLUSTER
TRITON = "kernel", rules.TRITON
FUSION_FLAGS = sum(STAGE_FLAGS[stage] for stage in FUSIONS)
QUANTS = (
    Fp8(0.01, keep_unquantized=True),
    Fp8("row", keep_unquantized=True),
    Fp8("block", keep_unquantized=True, least_scale=0.01),  # above about half
    *EVERY_FORMAT,
)


def _quant_for(recipe: NativeRecipe, turn: int) -> Quant | None:
    """The formats that it serves take turns."""

    def is_served(quant: Quant) -> bool:
        x = torch.empty(ROWS, SCALE_BLOCK, device="meta")
        asked = job_flags(with_out(Request(), x, x.shape, quant, None)[0]) & STAGE_FLAGS["quantize"]
        return asked & ~recipe.maybe == recipe.always & STAGE_FLAGS["quantize"]

    served = [quant for quant in QUANTS if is_served(quant)]
    keeps_y = bool(recipe.maybe & HAS.out)
    return replace(served[turn % len(served)], keep_unquantized=keeps_y) if served else None


def _mixes(always: int, maybe: int) -> list[int]:
    """A job's flags with all of the optional ones, with none, and with each alternate half."""
    bits = [1 << bit for bit in range(maybe.bit_length()) if maybe >> bit & 1]
    return list(dict.fromkeys(always | sum(some) for some in (bits, [], bits[::2], bits[1::2])))


def _run(cases: Sequence[Case], *choice: object) -> list[Results]:
    """One norm, or the two of a dual norm, with a choice of kernel in the FFI's named tail."""
    norms, results = [], []
    for case in cases:
        x, residual, weight, quant, options = case
        operands = dict(options)
        roundings = (operands.pop(name, False) for name in ("round_sum", "round_before_weight"))
        flags = option_flags(next(roundings), next(roundings), True)
        flags |= UNROUNDED_SUM if operands.pop("unrounded_sum", False) else 0
        total = None if residual is None else torch.empty_like(residual)
        only_rotates = weight is None and "cos_sin" in operands
        flags |= PASS_THROUGH if only_rotates else 0
        request, y = Request(residual, weight, residual_out=total, flags=flags, **operands), None
        if weight is not None or only_rotates:
            request, y = with_out(request, x, case.shape, quant, None, total)
        # Or a kernel that wrote nothing would pass, on what the one before left in freed memory.
        for written in outputs_of(request):
            written.view(INTEGERS[written.itemsize]).fill_(-1)  # NaN, in a dtype that has one
        norms.append((x, request))
        results.append((y, total))
    backend = BACKENDS[cases[0].x.device]
    (backend.norm if len(norms) == 1 else backend.dual_norm)(*to_ffi(*norms), *choice)
    return results


def _fused_cases(machine: Machine, variant: Variant, width: int, turn: int) -> list[Case]:
    """Between them they have all its stages, which in a dual norm may be of two families."""
    cases, stages = [], list(variant.stages)
    families = sorted(FAMILIES.values(), key=lambda own: not set(own) & set(stages) & set(FUSIONS))
    for _ in range(2 if variant.kernel == "dual" else 1):
        family = next(own for own in families if set(own) & set(stages))
        asked = [stage for stage in stages if stage in family]
        stages = [stage for stage in stages if stage not in family] or stages
        # A stage's first operand is the one that turns it on.
        always = sum(next(r.given_flag for r in FORWARD.rows if r.stage == s) for s in asked)
        always |= HAS.weight | (IS_FP32.weight if variant.any_weight else 0)
        always |= IS_FP32.residual if variant.residual == "fp32" else 0
        maybe = ROUND_SUM | ROUND_BEFORE_WEIGHT | sum(STAGE_FLAGS[s] for s in asked) & FUSION_FLAGS
        maybe &= ~(always if variant.any_weight else always | IS_FP32.post_weight)
        mixes = _mixes(always, maybe)
        # A row's scale would span its groups, and so take a second kernel.
        quant = Fp8(0.01 if "group" in asked else "row", keep_unquantized=True)
        flags, dtype = mixes[turn % len(mixes)], DTYPES[variant.dtype]
        fp8 = quant if "quantize" in asked else None
        cases.append(draw_fused(machine, (ROWS, width), dtype, flags, fp8, whole=False))
    return cases


def _cases_for(machine: Machine, variant: Variant, turn: int) -> list[Case]:
    """A call for which no earlier variant in the table will do."""
    tile = variant.tile
    width = tile.columns - (not tile.aligned)
    if tile.loops:
        resident = (v.tile for v in VARIANTS if not v.tile.loops and v.kernel != "backward")
        width = max(t.columns for t in resident if t.aligned) + (VECTOR if tile.aligned else 1)
    if set(variant.stages) & set(FUSIONS):
        return _fused_cases(machine, variant, width, turn)
    dtypes = (
        DTYPES[variant.dtype],
        DTYPES[variant.residual] if variant.residual else None,
        torch.float32 if variant.any_weight else None,
    )
    quant: Quant | None = QUANTS[1] if "quantize" in variant.stages else None
    if variant.any_format and not variant.is_general:
        quant = EVERY_FORMAT[turn % len(EVERY_FORMAT)]
    count = 2 if variant.kernel == "dual" else 1
    return [draw(machine, (ROWS, width), *dtypes, quant) for _ in range(count)]


def triton(machine: Machine) -> str:
    machine.expect_kernels()
    every = [variant for variant in VARIANTS if variant.kernel in ("forward", "dual")]
    chosen = every[:: machine.sizes.variant_step]
    for turn, variant in enumerate(chosen):
        cases = _cases_for(machine, variant, turn)
        results = _run(cases, *(TRITON if machine.backend == "aot" else ()))
        for case, result in zip(cases, results, strict=True):
            case.verify(*result, label=f"{variant.name}, ")
    return f"{len(chosen)} of the {len(every)} forward kernels against fp64"


def _native_cases(
    machine: Machine, kernel: NativeKernel, dtype: torch.dtype, width: int, turn: int
) -> list[Case]:
    (_, always, maybe), shape = kernel.recipe, (ROWS, width)
    needs, count = always | maybe, 2 if kernel.entry == "dual" else 1
    quant = _quant_for(kernel.recipe, turn)
    if not needs & FUSION_FLAGS:
        residual = torch.float32 if always & IS_FP32.residual else dtype
        options = {"round_sum": True} if maybe & ROUND_SUM else {}
        added = residual if needs & HAS.residual else None
        return [draw(machine, shape, dtype, added, None, quant, **options) for _ in range(count)]
    mixes = _mixes(always, maybe)
    flags, whole = mixes[turn % len(mixes)], kernel.fit == "exact" or turn % 2 == 0
    return [draw_fused(machine, shape, dtype, flags, quant, whole) for _ in range(count)]


def _native_widths(machine: Machine, kernel: NativeKernel) -> list[int]:
    """A fusion's kernel for one head has few widths to try, so it takes each mix at its own."""
    _, always, maybe = kernel.recipe
    if kernel.lanes and (always | maybe) & FUSION_FLAGS:
        return [kernel.lanes * kernel.vectors * VECTOR] * len(_mixes(always, maybe))
    return [width for width in machine.sizes.widths if width % SCALE_BLOCK == 0]


def _native_forms(machine: Machine, kernel: NativeKernel, dtype: torch.dtype) -> int:
    """Check each width and cluster that the kernel can serve, and return how many there were."""
    clusters = CLUSTERS if machine.has_clusters and kernel.ctas != "one" else (1,)
    forms = 0
    for turn, width in enumerate(_native_widths(machine, kernel)):
        cases = _native_cases(machine, kernel, dtype, width, turn)
        tritons: list[Results] = []
        for index, cluster in enumerate(clusters):
            release = kernel.releases[index % len(kernel.releases)]
            try:
                results = _run(cases, "kernel", kernel.name, "cluster", cluster, "release", release)
            except ValueError as error:
                if "cannot serve this call" not in str(error):
                    raise
                continue
            forms, tritons = forms + 1, tritons or _run(cases, *TRITON)
            label = f"{kernel.name} in clusters of {cluster}, "
            for case, result, its_twin in zip(cases, results, tritons, strict=True):
                case.verify(*result, label=label)
                expect_same_results(f"{label}{case} against Triton's", result, its_twin)
    return forms


def native(machine: Machine) -> str:
    machine.expect_kernels()
    if machine.is_amd:
        raise NotApplicable("the few-row kernels are only for NVIDIA's GPUs")
    if machine.backend != "aot":
        raise NotRun(f"they need the aot backend, and this is {machine.backend}: {machine.reason}")
    kernels = [
        kernel
        for kernel in NATIVE_KERNELS
        if kernel.module == "few_rows" and (machine.has_clusters or kernel.ctas != "many")
    ]
    forms = {
        f"{kernel.name} in {dtype}": _native_forms(machine, kernel, DTYPES[dtype])
        for kernel in kernels
        for dtype in kernel.dtypes
        if DTYPES[dtype] in machine.sizes.dtypes
    }
    idle = [name for name, count in forms.items() if not count]
    if len(idle) == len(forms):
        raise NotRun("this install has none that this GPU and driver can load")
    if idle:
        raise NotRun(f"{len(forms) - len(idle)} passed, but no call could take {', '.join(idle)}")
    return f"{len(forms)} few-row kernels in {sum(forms.values())} forms against fp64 and Triton"
