"""Compile a variant for a target. The build and the JIT launcher both come through here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from normfuse import abi, catalog
from normfuse.kernels import backward, forward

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


def operand(dtype: str, aligned: bool) -> abi.Operand:
    if not aligned:
        return abi.Operand(Parameter(f"*{dtype}"), INT64, INT64, INT64)
    # FP8 rows claim only 8 bytes, so that a thread holds the same 8 columns of every tensor.
    stride = Parameter("i64", catalog.VECTOR)
    return abi.Operand(Parameter(f"*{dtype}", 8 if dtype == "u8" else 16), stride, stride, INT64)


def _scalars(aligned: bool) -> tuple[Parameter, ...]:
    width = Parameter("i32", catalog.VECTOR if aligned else 1)
    return INT32, INT32, width, INT32, FLOAT, FLOAT, FLOAT, FLOAT


def job_parameters(dtype: str, residual: str | None, aligned: bool) -> abi.Job:
    rows, sums = operand(dtype, aligned), operand(residual or dtype, aligned)
    floats = operand("fp32", False)
    tensors = rows, sums, rows, rows, sums, floats, operand("u8", aligned), floats
    return abi.Job._make((*_scalars(aligned), *tensors, FLOAT, FLOAT))


def parameters(variant: catalog.Variant) -> tuple[Any, ...]:
    """The kernel's run-time parameters, as nested tuples of Parameter."""
    aligned = variant.tile.aligned
    if variant.kernel == "weight_gradient":
        pointers = Parameter("*fp32"), Parameter(f"*{variant.dtype}")
        return (abi.WeightGradientJob(*pointers, INT64, INT32, INT32),)
    job = job_parameters(variant.dtype, variant.residual, aligned)
    if variant.kernel == "backward":
        rows, sums = job.x, job.residual
        tensors = sums, rows, job.rstd, rows, sums, rows, sums, operand("fp32", aligned).data
        return (abi.BackwardJob._make((*_scalars(aligned), *tensors, FLOAT, INT32)),)
    return (job, job) if variant.kernel == "dual" else (job,)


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
    variant: catalog.Variant

    def compile(self, target: catalog.Target, pdl: bool = False) -> CompiledKernel:
        """`pdl` has Triton's own launcher set the launch attribute; the code is the same."""
        names = self.function.arg_names
        signature = dict(zip(names, [*_type_names(self.parameters), "constexpr"], strict=True))
        promises = {
            path: [["tt.divisibility", leaf.multiple]]
            for path, leaf in leaves(self.parameters)
            if leaf.multiple > 1
        }
        constants = {names[-1]: catalog.setup(self.variant, target)}
        options = {
            "num_warps": self.variant.tile.threads // target.lanes,
            # The epilogue must not fuse at the compiler's whim, or tiles would differ in bits.
            "enable_fp_fusion": self.variant.kernel == "backward",
            **({"launch_pdl": True} if pdl and target.pdl else {}),
        }
        backend, arch = ("hip", target.name) if target.amd else ("cuda", target.capability)
        source = ASTSource(self.function, signature, constants, promises)
        return triton.compile(source, GPUTarget(backend, arch, target.lanes), options)


@cache
def specialize(variant: catalog.Variant) -> Specialization:
    return Specialization(KERNELS[variant.kernel], parameters(variant), variant)
