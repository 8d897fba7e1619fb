"""The generated headers that device code includes."""

from functools import reduce
from operator import and_, or_

from emit import Lines, constant, literal, mask, public, source
from normfuse.spec import constants, flags, formats
from normfuse.spec import jobs as layouts
from normfuse.spec.natives import NATIVE_KERNELS, RELEASES, NativeKernel
from normfuse.spec.operands import ANY_FORMAT_FLAGS, EVERY_RANK_FLAGS, FORWARD, REDUCING_FLAGS

TYPES = {
    "i32": "int32_t",
    "u32": "uint32_t",
    "i64": "int64_t",
    "fp32": "float",
    "pointer": "void*",
    "strides": "Strides",
    "view": "View",
}


def _constants() -> Lines:
    for name, value in vars(constants).items():
        if name.isupper() and name not in public.PUBLIC:
            kind, suffix = ("float", "f") if isinstance(value, float) else ("int", "")
            yield f"constexpr {kind} {constant(name)} = {value}{suffix};"


def _flags() -> Lines:
    named = {
        name: value
        for name, value in vars(flags).items()
        if name.isupper() and isinstance(value, int) and name not in flags.OPTIONS
    }
    named |= {f"has_{name}": flag for name, flag in vars(FORWARD.has).items()}
    named |= {f"{name}_fp32": flag for name, flag in vars(FORWARD.is_fp32).items()}
    named |= {f"{name}_int64": flag for name, flag in vars(FORWARD.is_int64).items()}
    named |= {
        "format_flags": formats.FORMAT_FLAGS,
        "computed_scale_flags": formats.COMPUTED_SCALE_FLAGS,
        "any_format_flags": ANY_FORMAT_FLAGS,
        "every_rank_flags": EVERY_RANK_FLAGS,
        "reducing_flags": REDUCING_FLAGS,
    }
    yield "using Flags = uint64_t;"
    yield from (f"constexpr Flags {constant(name)} = {mask(bits)};" for name, bits in named.items())


def _all_flags(prefix: str = "") -> str:
    return f"{prefix}flags | Flags{{{prefix}high_flags}} << 32"


def _struct(name: str, layout: layouts.Layout) -> Lines:
    yield f"struct {name} {{"
    yield from (f"  {TYPES[kind]} {field};" for field, kind in layout.items())
    if "flags" in layout:
        yield f"  Flags get_flags() const {{ return {_all_flags()}; }}"
        yield "  void set_flags(Flags all) { flags = uint32_t(all), high_flags = all >> 32; }"
    yield "};"
    if name != "CompactJob":  # Triton lays these out too, and with no padding
        size = sum(layouts.BYTES[kind] for kind in layout.values())
        yield f"static_assert(sizeof({name}) == {size});"


def _compact() -> Lines:
    yield "// For an aligned job. Returns false if a stride is too large."
    yield "inline bool compact(const Job& job, CompactJob& result) {"
    yield "  bool fits = true;"
    yield "  auto narrow = [&](int64_t n) { return fits &= n == int32_t(n), int32_t(n); };"
    for field, kind in layouts.COMPACT_JOB.items():
        view = f"job.{field.removesuffix('_strides')}"
        by_kind = {
            "pointer": f"{view}.data",
            "strides": f"{{narrow({view}.outer), narrow({view}.inner)}}",
        }
        by_name = {"outers": "job.rows / job.heads", "others_share": "0", "ctas": "0"}
        if field.endswith("_column"):
            by_name[field] = f"narrow({view.removesuffix('_column')}.column)"
        yield f"  result.{field} = {by_kind.get(kind) or by_name.get(field, view)};"
    yield from ("  return fits;", "}")


def jobs() -> Lines:
    return source(
        ["normfuse/constants.h"],
        _constants(),
        _flags(),
        _struct("View", {"data": "pointer"} | dict.fromkeys(layouts.View._fields[1:], "i64")),
        _struct("Strides", {"outer": "i32", "inner": "i32"}),
        _struct("Job", layouts.JOB),
        _struct("BackwardJob", layouts.BACKWARD_JOB),
        _struct("WeightGradientJob", layouts.WEIGHT_GRADIENT_JOB),
        _struct("CompactJob", layouts.COMPACT_JOB),
        _compact(),
    )


def _expanded(field: str, kind: str) -> str:
    compact = layouts.COMPACT_JOB
    if kind != "view":
        return {"rows": "c.outers * c.heads", "padding": "0"}.get(field, f"c.{field}")
    strides = [f"c.{field}_strides.{axis}" for axis in ("outer", "inner")]
    strides = strides if f"{field}_strides" in compact else ["0", "0"]
    column = f"c.{field}_column" if f"{field}_column" in compact else "1"
    return f"View{{c.{field}, {', '.join(strides)}, {column}}}"


def expand() -> Lines:
    all_flags = _all_flags("job.")
    return source(
        ["platform/device.h", "spec/jobs.h"],
        [f"NORMFUSE_DEVICE Flags all_flags(const Job& job) {{ return {all_flags}; }}"],
        [
            "// Costs nothing: the compiler reads each field from the parameters where it is used.",
            "NORMFUSE_DEVICE Job expand(const CompactJob& c) {",
            "  return {",
            *(f"      {_expanded(field, kind)}," for field, kind in layouts.JOB.items()),
            "  };",
            "}",
        ],
    )


def fixed_release(kernel: NativeKernel) -> int:
    """The flags that all its releases share, which it is compiled with."""
    return reduce(and_, (RELEASES[name] for name in kernel.releases))


def _definition(k: NativeKernel) -> str:
    always = k.recipe.always | fixed_release(k)
    maybe = reduce(or_, (RELEASES[name] for name in k.releases), k.recipe.maybe) & ~always
    threads = f"Cluster<{k.vectors}, Ctas::{constant(k.ctas)}, {k.terms}>"
    threads = f"WarpTile<{k.vectors}, {k.lanes}>" if k.lanes else threads
    threads = f"ContiguousCta<{k.vectors}, {k.terms}>" if k.persistent else threads
    # Only a whole warp can leave early, so smaller tiles past the last row need their masks.
    fit = "aligned" if 0 < k.lanes < 32 else k.fit
    recipe = (
        f"Recipe<NORMFUSE_DTYPE, {threads}, {mask(always)}, {mask(maybe)}, {literal(k.loops)}, "
        f"Fit::{constant(fit)}, {literal(k.defers_weight)}>"
    )
    overruns = k.lanes or k.entry == "dual"
    grid = "kLinear" if k.linear else "kOverruns" if overruns else "kFlat" if k.flat else "kFits"
    parameters, body = {
        "norm": ("Jobs<1>", f"norm<{recipe}, Grid::{grid}, {literal(k.takes_hint)}>"),
        "dual": ("Jobs<2>", f"dual_norm<{recipe}, Grid::{grid}, {k.heads}>"),
        "direct_sum": ("SumPlan", f"direct_sum<{recipe}, {k.senders}>"),
        "streaming_sum": ("SumPlan", f"streaming_sum<{recipe}, {k.senders}>"),
        "direct_gather": ("GatherPlan", f"direct_gather<{recipe}, {k.senders}>"),
        "push": ("Plan", f"run_collective<{recipe}, PushChannel>"),
        "pull": ("Plan", f"run_collective<{recipe}, PullChannel>"),
    }[k.entry]
    body = f"persistent_norm<{recipe}>" if k.persistent else body
    return f"NORMFUSE_KERNEL({k.name}, {parameters}) {{ {body}(p); }}"


def kernel_list(module: str) -> Lines:
    """Included at the end of the module's source, which is compiled once for each dtype."""

    def definitions() -> Lines:
        for kernel in NATIVE_KERNELS:
            if kernel.module == module:
                tests = (f"defined(NORMFUSE_{dtype.upper()})" for dtype in kernel.dtypes)
                yield from (f"#if {' || '.join(tests)}", _definition(kernel), "#endif")

    return source([], definitions())
