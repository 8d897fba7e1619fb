"""The generated headers that C++ hosts include."""

from emit import Lines, constant, literal, source
from normfuse.spec import constants as limits
from normfuse.spec import flags
from normfuse.spec.operands import BACKWARD, CHOICE, FORWARD, TAILS
from normfuse.spec.table import Scalar, Table, Tensor

LIMITS = "ABI_VERSION", "MAX_WIDTH", "MAX_RANKS", "MAX_DEVICES", "SCALE_BLOCK"
COLLECTIVES = "ALL_REDUCE", "REDUCE_SCATTER", "ALL_GATHER", "ALL_TO_ALL"
FAILURES = "RANK_MISSING", "RANK_DISAGREES", "CALLS_OVERLAP", "ABORTED"
PUBLIC = {*LIMITS, *COLLECTIVES, *FAILURES}


def _enum(name: str, values: dict[str, int]) -> Lines:
    yield f"enum {name} {{"
    yield from (f"  {constant(key)} = {value}," for key, value in values.items())
    yield "};"


def constants() -> Lines:
    values = vars(limits)
    yield "// The numbers in normfuse's FFI. docs/ffi.md says what each means."
    yield from source(
        ["<stdint.h>"],
        (f"constexpr int {constant(name)} = {values[name]};" for name in LIMITS),
        _enum("Flag : uint32_t", flags.OPTIONS),
        _enum("Collective : int", {name: values[name] for name in COLLECTIVES}),
        ["// What a failed collective writes to status[rank]."],
        _enum("Failure : int", {name: values[name] for name in FAILURES}),
    )


def _name(row: Tensor | Scalar) -> str:
    return row.label() if isinstance(row, Scalar) and row.positional else row.name


def _field(row: Tensor | Scalar) -> str:
    note = f"  // {row.doc}" if row.doc else ""
    if isinstance(row, Scalar):
        kind = {"switch": "bool", "count": "int"}.get(row.domain, "double")
        return f"  {kind} {_name(row)} = {literal(row.default)};{note}"
    return f"  const DLTensor* {row.name} = nullptr;{note}"


def _struct(name: str, table: Table, last: str, *more: str) -> Lines:
    """A later field goes at the end, since a host may initialise the earlier ones by position."""
    given = [row for row in table.rows if not (isinstance(row, Tensor) and row.required)]
    # The tag keeps code built on two versions of a struct apart, should they meet in one process.
    yield f'struct [[gnu::abi_tag("fields{len(given) + len(more)}")]] {name} {{'
    yield from (_field(row) for row in given if row.positional)
    yield from (last, *more, *map(_field, table.named), "};")


def _tail(name: str, table: Table, *more: str) -> Lines:
    yield f"inline void add_named([[maybe_unused]] Call& call, [[maybe_unused]] const {name}& v,"
    yield '                      [[maybe_unused]] const char* suffix = "") {'
    for row in table.named:
        field = f"v.{row.name}"
        given = f"{field} != {literal(row.default)}" if isinstance(row, Scalar) else field
        yield f'  if ({given}) call.add_named("{row.name}", suffix, {field});'
    yield from (f'  if (v.{key}) call.add_named("{key}", "", v.{key});' for key in more)
    yield "}"


def operands() -> Lines:
    kinds = {str: "const char* {} = nullptr", int: "int {} = 0"}
    choice = [f"  {kinds[kind].format(name)};" for name, kind in CHOICE.items()]
    note = "  // These force a local norm onto one kernel, for tuning."
    hint = "  const DLTensor* prefetch = nullptr;  // a hint of what the next kernel will read"
    yield from source(
        ["normfuse/call.h"],
        ["inline namespace host {"],
        [
            "// What to do with each row. A null tensor is left out of the formula, or unwritten.",
            "//   u = multiplier * x + residual",
            "//   out = u * rsqrt(mean(u * u) + eps) * (weight + weight_offset)",
            *_struct("Norm", FORWARD, "  uint32_t flags = kPdl;", note, *choice, hint),
        ],
        _struct("Gradients", BACKWARD, "  bool pdl = true;"),
        ["namespace detail {"],
        [f"constexpr int kMostNames = {max(map(len, TAILS.values())) + 2 * len(CHOICE) + 1};"],
        ["using Call = PackedCall<kMostNames>;"],
        _tail("Norm", FORWARD, *CHOICE),
        _tail("Gradients", BACKWARD),
        ["}  // namespace detail", "}  // namespace host"],
    )
