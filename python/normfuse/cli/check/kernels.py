"""Each forward kernel by name, whether or not this GPU's rules would choose it for a few rows."""

from collections.abc import Sequence

import torch

from normfuse import Fp8
from normfuse.cli.check.local import ROWS, Case, Results, draw, expect_same_results
from normfuse.cli.check.machine import Machine, NotApplicable
from normfuse.cli.check.world import NotRun
from normfuse.ops.options import option_flags
from normfuse.ops.outputs import with_out
from normfuse.runtime.backends import BACKENDS
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.request import Request, outputs_of, to_ffi
from normfuse.spec import rules
from normfuse.spec.constants import MAX_CLUSTER, SCALE_BLOCK, VECTOR
from normfuse.spec.flags import ROUND_SUM
from normfuse.spec.kernels import NATIVE_KERNELS, NativeKernel
from normfuse.spec.operands import HAS
from normfuse.spec.variants import VARIANTS, Variant

CLUSTERS = 1, 2, 4, MAX_CLUSTER
TRITON = "kernel", rules.TRITON


def _run(cases: Sequence[Case], *choice: object) -> list[Results]:
    """One norm, or the two of a dual norm, with a choice of kernel in the FFI's named tail."""
    norms, results = [], []
    for x, residual, weight, quant, options in cases:
        flags = option_flags(options.get("round_sum", False), False, True)
        total = None if residual is None else torch.empty_like(residual)
        request, y = with_out(
            Request(residual, weight, flags=flags), x, x.shape, quant, None, total
        )
        # Or a kernel that wrote nothing would pass, on what the one before left in freed memory.
        for written in outputs_of(request):
            written.fill_(float("nan"))
        norms.append((x, request))
        results.append((y, total))
    backend = BACKENDS[cases[0].x.device]
    (backend.norm if len(norms) == 1 else backend.dual_norm)(*to_ffi(*norms), *choice)
    return results


def _cases_for(machine: Machine, variant: Variant) -> list[Case]:
    """A call for which no earlier variant in the table will do."""
    tile = variant.tile
    width = tile.columns - (not tile.aligned)
    if tile.loops:
        resident = (v.tile for v in VARIANTS if not v.tile.loops)
        width = max(t.columns for t in resident if t.aligned) + (VECTOR if tile.aligned else 1)
    dtypes = (
        DTYPES[variant.dtype],
        DTYPES[variant.residual] if variant.residual else None,
        torch.float32 if variant.any_weight else None,
    )
    quantizes = machine.has_fp8 and "quantize" in variant.stages
    quant = Fp8("row", keep_unquantized=True) if quantizes else None
    count = 2 if variant.kernel == "dual" else 1
    return [draw(machine, (ROWS, width), *dtypes, quant) for _ in range(count)]


def triton(machine: Machine) -> str:
    machine.expect_kernels()
    every = [
        variant
        for variant in VARIANTS
        if variant.kernel in ("forward", "dual")
        and (machine.has_fp8 or variant.is_general or "quantize" not in variant.stages)
    ]
    chosen = every[:: machine.sizes.variant_step]
    for variant in chosen:
        cases = _cases_for(machine, variant)
        results = _run(cases, *(TRITON if machine.backend == "aot" else ()))
        for case, result in zip(cases, results, strict=True):
            case.verify(*result, label=f"{variant.name}, ")
    return f"{len(chosen)} of the {len(every)} forward kernels against fp64"


def _native_forms(machine: Machine, kernel: NativeKernel, dtype: torch.dtype) -> int:
    """Check each width and cluster that the kernel can serve, and return how many there were."""
    needs, forms = kernel.recipe.always | kernel.recipe.maybe, 0
    quant = Fp8(keep_unquantized=True) if needs & HAS.quantized else None
    residual = dtype if needs & HAS.residual else None
    options = {"round_sum": True} if kernel.recipe.maybe & ROUND_SUM else {}
    clusters = CLUSTERS if machine.has_clusters and kernel.ctas != "one" else (1,)
    for width in (width for width in machine.sizes.widths if width % SCALE_BLOCK == 0):
        count = 2 if kernel.entry == "dual" else 1
        cases = [
            draw(machine, (ROWS, width), dtype, residual, None, quant, **options)
            for _ in range(count)
        ]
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
        if kernel.module == "few_rows"
        and (machine.has_clusters or kernel.ctas != "many")
        and (machine.has_fp8 or not kernel.recipe.always & HAS.quantized)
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
