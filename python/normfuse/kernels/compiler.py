"""Compile a variant for a target. The build and the JIT launcher both come through here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from normfuse.kernels import backward, forward
from normfuse.kernels.setup import setup
from normfuse.spec import constants, jobs, targets, variants
from normfuse.spec.jobs import View
from normfuse.spec.operands import BACKWARD, FORWARD
from normfuse.spec.table import Table

KERNELS = {
    "forward": forward.forward,
    "dual": forward.dual,
    "backward": backward.backward,
    "weight_gradient": backward.weight_gradient,
}


class Parameter(NamedTuple):
    """A Triton type name, and what the launcher promises the value is a multiple of."""

    type: str
    multiple: int = 1


INT32, INT64, FLOAT = Parameter("i32"), Parameter("i64"), Parameter("fp32")
_SCALARS = {"i32": INT32, "u32": INT32, "i64": INT64, "fp32": FLOAT}


def _view(dtype: str, aligned: bool) -> View:
    if not aligned:
        return View(Parameter(f"*{dtype}"), INT64, INT64, INT64)
    # FP8 rows claim only 8 bytes, so that a thread holds the same 8 columns of every tensor.
    stride = Parameter("i64", constants.VECTOR)
    return View(Parameter(f"*{dtype}", 8 if dtype == "u8" else 16), stride, stride, INT64)


def _fields(
    table: Table, layout: jobs.Layout, dtype: str, second: str | None, aligned: bool
) -> dict[str, Any]:
    """A tensor that may have several dtypes is typed with its first, and cast where it is read."""
    dtypes = {table.source: dtype, table.second_dtype: second or dtype}
    fields: dict[str, Any] = {name: _SCALARS.get(kind) for name, kind in layout.items()}
    fields["width"] = Parameter("i32", constants.VECTOR if aligned else 1)
    if "pairs" in fields:
        fields["pairs"] = fields["width"]
        fields["place"] = View(INT64, INT64, INT64, INT64)
    fields[table.source] = _view(dtype, aligned)
    for row in table.tensors:
        if layout.get(row.field) == "view":
            first = dtypes[row.like] if row.like else (*row.dtypes, "u8")[0]
            fields[row.field] = _view(dtypes.get(row.name, first), aligned and row.is_vectorized)
    return fields


def job_parameters(dtype: str, residual: str | None, aligned: bool) -> jobs.Job:
    return jobs.Job(**_fields(FORWARD, jobs.JOB, dtype, residual, aligned))


def parameters(variant: variants.Variant) -> tuple[Any, ...]:
    """The kernel's run-time parameters, as nested tuples of Parameter."""
    types = variant.dtype, variant.residual, variant.tile.aligned
    if variant.kernel == "weight_gradient":
        pointers = Parameter("*fp32"), Parameter(f"*{variant.dtype}")
        return (jobs.WeightGradientJob(*pointers, INT64, INT32, INT32),)
    if variant.kernel == "backward":
        fields = _fields(BACKWARD, jobs.BACKWARD_JOB, *types)
        return (jobs.BackwardJob(**fields | {"partials": _view("fp32", types[2]).data}),)
    return (job_parameters(*types),) * (2 if variant.kernel == "dual" else 1)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Parameter]]:
    if isinstance(tree, Parameter):
        yield path, tree
    else:
        for index, branch in enumerate(tree):
            yield from leaves(branch, (*path, index))


def _type_names(tree: Any) -> Any:
    if isinstance(tree, Parameter):
        return tree.type
    return getattr(type(tree), "_make", tuple)(_type_names(branch) for branch in tree)


@dataclass(frozen=True, eq=False)
class Specialization:
    """A kernel with its types and tile fixed. Its last parameter is the constant Setup."""

    function: Any
    parameters: tuple[Any, ...]
    variant: variants.Variant

    def compile(self, target: targets.Target, pdl: bool = False) -> CompiledKernel:
        """`pdl` has Triton's own launcher set the launch attribute; the code is the same."""
        names = self.function.arg_names
        signature = dict(zip(names, [*_type_names(self.parameters), "constexpr"], strict=True))
        promises = {
            path: [["tt.divisibility", leaf.multiple]]
            for path, leaf in leaves(self.parameters)
            if leaf.multiple > 1
        }
        constexprs = {names[-1]: setup(self.variant, target)}
        tile = self.variant.tile
        options = {
            "num_warps": tile.threads // target.lanes,
            # The epilogue must not fuse at the compiler's whim, or tiles would differ in bits.
            "enable_fp_fusion": self.variant.kernel == "backward",
            **({"launch_pdl": True} if pdl and target.pdl else {}),
            **({"maxnreg": tile.registers} if tile.registers and not target.amd else {}),
        }
        backend, arch = ("hip", target.name) if target.amd else ("cuda", target.capability)
        source = ASTSource(self.function, signature, constexprs, promises)
        return triton.compile(source, GPUTarget(backend, arch, target.lanes), options)


@cache
def specialize(variant: variants.Variant) -> Specialization:
    return Specialization(KERNELS[variant.kernel], parameters(variant), variant)
