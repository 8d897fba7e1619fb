"""The generated tables that the object's host code interprets. csrc/launch/ has their row types."""

from collections.abc import Iterable
from fractions import Fraction
from typing import get_args

from emit import Code, Lines, array, constant, device, mask, source
from normfuse.spec import formats, jobs, rules
from normfuse.spec.natives import NATIVE_KERNELS, NATIVE_MODULES, RELEASES
from normfuse.spec.operands import BACKWARD, FORMAT_OPERANDS, FORWARD, STAGE_FLAGS, TAILS
from normfuse.spec.stages import FAMILIES, OPTIONAL
from normfuse.spec.table import Function, Scalar, Table, Tensor
from normfuse.spec.targets import TARGETS
from normfuse.spec.variants import VARIANTS

NO_LIMIT = 2**31 - 1


def _member(enum: str, name: str | None) -> Code:
    return Code(f"{enum}::{constant(name or 'other')}")


def _set_of(chosen: Iterable[str | None], among: Iterable[str]) -> Code:
    names = set(chosen)
    return mask(sum(1 << index for index, name in enumerate(among) if name in names))


def _dtype_set(names: Iterable[str]) -> Code:
    return _set_of(names, formats.DTYPE)


def _enum(name: str, members: Iterable[str]) -> list[str]:
    return [f"enum class {name} : uint8_t {{ {', '.join(map(constant, members))} }};"]


def dtypes() -> Lines:
    cases = (
        f"    case {d.lanes} << 16 | {d.in_dlpack} << 8 | {d.bits}: "
        f"return {_member('Dtype', d.name)};"
        for d in formats.DTYPES
    )
    return source(
        ["<dlpack/dlpack.h>", "<cstdint>"],
        _enum("Dtype", [*formats.DTYPE, "other"]),
        [f"constexpr uint32_t kFloatDtypes = {_dtype_set(formats.FLOATS)};"],
        [
            "inline Dtype dtype_of(DLDataType type) {",
            "  switch (uint32_t{type.lanes} << 16 | type.code << 8 | type.bits) {",
            *cases,
            "    default: return Dtype::kOther;",
            "  }",
            "}",
        ],
    )


def _index(table: Table, name: str | None) -> Code:
    if name is None or name == table.source:
        return Code("kNoOperand" if name is None else "kSource")
    return Code([tensor.name for tensor in table.tensors].index(name))


def _operand_row(table: Table, row: Tensor | Scalar) -> tuple[object, ...]:
    return (
        row.name,
        _index(table, row.needs),
        _set_of(row.refused_by, get_args(Function)),
        _set_of(row.families, FAMILIES),
        mask(row.given_flag),
        *(row.by_owner, row.positional),
    )


def _tensor_row(
    table: Table, row: Tensor, owner: str, job: str, layout: jobs.Layout
) -> tuple[object, ...]:
    view = Code(f"&{job}::{row.field}") if layout.get(row.field) == "view" else None
    return (
        _operand_row(table, row),
        Code(f"&{owner}::{row.name}"),
        view,
        _member("Shape", row.shape),
        *(_index(table, name) for name in (row.like, row.replaces)),
        _dtype_set(row.dtypes),
        mask(row.wide_flag),
        *(row.written, row.required, row.is_vectorized),
    )


def _table(table: Table, job: str, layout: jobs.Layout) -> Lines:
    name = table.name.capitalize()
    owner = f"{name}Operands"
    yield f"struct {owner} {{"
    yield from (f"  Tensor {row.name};" for row in table.tensors)
    yield from (f"  double {row.name} = {float(row.default)};" for row in table.scalars)
    if table is FORWARD:
        fields = "values", "scales", "static_scale", *(row.name for row in FORMAT_OPERANDS)
        yield f"  void take_format_of(const {owner}& other) {{"
        yield from (*(f"    {field} = other.{field};" for field in fields), "  }")
    yield from ("};", "", f"struct {name}Table {{", f"using Values = {owner};")
    yield f"using Parameters = {job};"
    yield f"static constexpr int kArguments = {len(table.positional)};"
    tensors = (_tensor_row(table, row, owner, job, layout) for row in table.tensors)
    yield from array(f"static constexpr TensorRow<{owner}, {job}> kTensors", tensors)
    scalars = (
        (
            _operand_row(table, row),
            row.label(),
            row.suffixes,
            Code(f"&{owner}::{row.name}"),
            None if row.is_integer else Code(f"&{job}::{row.name}"),
            _member("Domain", row.domain),
            float(row.default),
        )
        for row in table.scalars
    )
    yield from array(f"static constexpr ScalarRow<{owner}, {job}> kScalars", scalars)
    yield "};"


def operands() -> Lines:
    format_rows = (
        (
            f.name,
            mask(f.flag),
            _dtype_set(f.elements),
            _dtype_set((f.takes_fnuz and formats.DTYPE[name].fnuz) or name for name in f.elements),
            _dtype_set(f.scale_dtypes),
            f.groups,
            f.least_scale,
            _set_of(f.takes, (row.name for row in FORMAT_OPERANDS)),
        )
        for f in formats.FORMATS
    )
    format_operands = (
        (row.name, Code(f"[](const ForwardOperands& r) {{ return bool(r.{row.name}); }}"))
        for row in FORMAT_OPERANDS
    )
    return source(
        ["launch/table.h"],
        _table(FORWARD, "Job", jobs.JOB),
        _table(BACKWARD, "BackwardJob", jobs.BACKWARD_JOB),
        array("inline constexpr Format kFormats", format_rows),
        array("inline constexpr FormatOperand kFormatOperands", format_operands),
        array(
            "inline constexpr Flags kOptionalStageFlags", (mask(STAGE_FLAGS[s]) for s in OPTIONAL)
        ),
    )


def kernels() -> Lines:
    return source(
        [],
        [
            f"constexpr int kVariantCount = {len(VARIANTS)};",
            f"constexpr int kNativeKernelCount = {len(NATIVE_KERNELS)};",
            f"constexpr int kNativeModuleCount = {len(NATIVE_MODULES)};",
            f"constexpr int kLocalRecipeCount = {len(rules.RECIPES)};",
            f"constexpr int kReleaseCount = {len(RELEASES)};",
            f"constexpr int kTargetCount = {len(TARGETS)};",
            f"constexpr int kFloatCount = {len(formats.FLOATS)};",
        ],
    )


def _variants() -> Lines:
    rows = (
        (
            v.name,
            _member("Family", v.kernel),
            _member("Dtype", v.dtype),
            _member("Dtype", v.residual),
            _set_of(v.stages, OPTIONAL),
            *(v.any_weight, v.any_format, v.tile.loops, v.tile.aligned),
            *(v.tile.rows, v.tile.columns, v.tile.threads, v.tile.programs_per_sm),
        )
        for v in VARIANTS
    )
    return array("const Variant kVariants", rows)


def _native_kernels() -> Lines:
    rows = (
        (
            k.name,
            _member("Entry", k.entry),
            list(NATIVE_MODULES).index(k.module),
            rules.RECIPES.index(k.recipe.name) if k.module == "few_rows" else -1,
            *map(mask, (k.recipe.always, k.recipe.maybe, device.fixed_release(k))),
            _set_of(k.releases, RELEASES),
            _dtype_set(k.dtypes),
            *(k.vectors, k.terms, k.lanes, k.threads, k.heads, k.senders),
            *(k.ctas != "many", k.ctas != "one", k.fit != "any", k.fit == "exact", k.flat, k.loops),
            *(k.linear, k.takes_hint, k.persistent),
        )
        for k in NATIVE_KERNELS
    )
    return array("const NativeKernel kNativeKernels", rows)


def _rule(rule: rules.Rule) -> tuple[object, ...]:
    shares = Fraction(rule.above_rows_per_sm), Fraction(rule.rows_per_sm or NO_LIMIT)
    names = [kernel.name for kernel in NATIVE_KERNELS]
    index = None if rule.kernel == rules.TRITON else names.index(rule.kernel)
    kernel = None if index is None else Code(f"&kNativeKernels[{index}]")
    limits = *rule.widths, *(share.as_integer_ratio() for share in shares), rule.rows or NO_LIMIT
    return *limits, (kernel, rule.cluster, list(RELEASES).index(rule.release))


def _targets() -> Lines:
    """A list of rules ends with one that gives any call to Triton."""
    files = {target.name: rules.path_for(target.name) for target in TARGETS}
    for path in dict.fromkeys(files.values()):
        for recipe, listed in rules.read(path).items():
            ended = [*listed, rules.Rule(rules.TRITON)]
            yield from array(f"static const Rule {path.stem}_{recipe}", map(_rule, ended))
    rows = (
        (
            *(t.name, t.capability, t.fnuz, t.clusters, t.pdl, t.prefetches),
            [Code(f"{files[t.name].stem}_{recipe}") for recipe in rules.RECIPES],
        )
        for t in TARGETS
    )
    yield from array("const Target kTargets", rows)


def tables() -> Lines:
    dtype_rows = [
        (d.in_torch, d.bits * d.lanes // 8, d.lanes, d.largest, mask(d.flag))
        for d in formats.DTYPES
    ]
    symbols = [name.capitalize() for name in formats.FLOATS]
    tails = [(function, " ".join(names)) for function, names in TAILS.items()]
    return source(
        ["launch/arguments.h", "launch/kernels.h"],
        array("const DtypeRow kDtypes", [*dtype_rows, ("another dtype", 1, 1, 0, 0)]),
        array("const char* const kSymbolSuffixes", symbols),
        array("const Release kReleases", [(name, mask(bits)) for name, bits in RELEASES.items()]),
        array("const Tail kTails", [*tails, (None, None)]),
        _variants(),
        _native_kernels(),
        _targets(),
    )
