"""Which CUDA or HIP kernels exist. rules/ says when one takes a local call."""

from typing import Literal, NamedTuple

from normfuse.spec import flags
from normfuse.spec.constants import VECTOR
from normfuse.spec.formats import COMPUTED_SCALE_FLAGS, FLOATS, FORMAT, HALVES
from normfuse.spec.operands import HAS, IS_FP32, IS_INT64, STAGE_FLAGS
from normfuse.spec.stages import FAMILIES, FUSIONS, OPTIONAL


class NativeRecipe(NamedTuple):
    """The jobs that a CUDA or HIP kernel is compiled for: those with all the flags in `always`, any
    of those in `maybe`, and no others. The branches for the rest fold away."""

    name: str
    always: int
    maybe: int = 0


_NORM = HAS.weight | HAS.out
_SUM = HAS.residual | HAS.residual_out
_ROUNDING = flags.ROUND_SUM | flags.ROUND_BEFORE_WEIGHT
_BLOCK_FP8 = HAS.quantized | HAS.scales | flags.SCALE_PER_BLOCK

_LIGHT = HAS.weight | HAS.rstd  # a test of either costs nothing, as no row waits for it
_FP8_OPTIONS = _SUM | _LIGHT | HAS.out | _ROUNDING
_BLOCK_OPTIONS = flags.POWER_OF_TWO | HAS.pad_scales

NORM = NativeRecipe("norm", HAS.out, _LIGHT)
ADD = NativeRecipe("add", HAS.out | _SUM, _LIGHT)
ADD_FP32 = NativeRecipe(
    "add_fp32", ADD.always | IS_FP32.residual, _LIGHT | IS_FP32.weight | _ROUNDING
)
OPTIONS = NativeRecipe("options", HAS.out, _SUM | _LIGHT | IS_FP32.weight | _ROUNDING)
STATIC_FP8 = NativeRecipe("static_fp8", HAS.quantized, _FP8_OPTIONS | HAS.scales | flags.FP8_E5M2)
ROW_FP8 = NativeRecipe(
    "row_fp8", HAS.quantized | HAS.scales | flags.SCALE_PER_ROW, _FP8_OPTIONS | flags.POWER_OF_TWO
)
ADD_FP8 = NativeRecipe(
    "add_fp8", HAS.weight | _SUM | _BLOCK_FP8, HAS.out | _BLOCK_OPTIONS | _ROUNDING
)
NORM_FP8 = NativeRecipe(
    "norm_fp8", _BLOCK_FP8, _LIGHT | HAS.out | _BLOCK_OPTIONS | flags.ROUND_BEFORE_WEIGHT
)
_MXFP8 = HAS.quantized | HAS.scales | FORMAT["MXFP8"].flag
NORM_MXFP8 = NativeRecipe("norm_mxfp8", HAS.weight | _MXFP8, HAS.swizzled | HAS.out)
MICROSCALED = NativeRecipe(
    "microscaled",
    _BLOCK_FP8,
    _FP8_OPTIONS | flags.MX_SCALES | flags.FP4 | HAS.swizzled | HAS.global_scale,
)
QUANTIZED = NativeRecipe(
    "quantized", HAS.quantized, _FP8_OPTIONS | STAGE_FLAGS["quantize"] - HAS.quantized
)
DUAL = NativeRecipe("dual", _NORM)
PLAIN = NativeRecipe("plain", flags.PASS_THROUGH | HAS.out, _ROUNDING)
ROUNDED_ADD = NativeRecipe("rounded_add", _NORM | _SUM, _ROUNDING)
COMMON = NativeRecipe("common", 0, _NORM | _SUM | _ROUNDING | flags.PASS_THROUGH)
GATHERED = NativeRecipe("gathered", 0, _NORM | flags.ROUND_BEFORE_WEIGHT | flags.PASS_THROUGH)
_OTHER_FAMILIES = sum(STAGE_FLAGS[stage] for stage in OPTIONAL if stage not in FAMILIES["residual"])
GENERAL = NativeRecipe("general", 0, 2**64 - 1 - _OTHER_FAMILIES)
_FUSED = sum(STAGE_FLAGS[stage] for stage in FUSIONS) & GENERAL.maybe
UNFUSED = NativeRecipe("unfused", 0, GENERAL.maybe - _FUSED)
COMMON_FUSED = NativeRecipe("common_fused", 0, COMMON.maybe | _FUSED)

_POST_SUM = HAS.post_weight | _SUM
_WEIGHT_OPTIONS = IS_FP32.weight | flags.ROUND_BEFORE_WEIGHT
_POST_OPTIONS = IS_FP32.post_weight | _ROUNDING | STAGE_FLAGS["scale"]
_TABLE_DTYPES = IS_FP32.cos_sin | IS_INT64.positions
_PAIRINGS = HAS.interleaved | HAS.axes | IS_INT64.axes

SANDWICH = NativeRecipe("sandwich", _NORM | _POST_SUM, flags.ROUND_SUM)
SANDWICH_OPTIONS = NativeRecipe(
    "sandwich_options", SANDWICH.always, _POST_OPTIONS | _WEIGHT_OPTIONS
)
POST_NORM = NativeRecipe("post_norm", _POST_SUM, _POST_OPTIONS)
EXPERTS = NativeRecipe(
    "experts",
    _NORM | _SUM | HAS.expert_index,
    _ROUNDING | STAGE_FLAGS["experts"] - HAS.expert_index,
)
GATE = NativeRecipe("gate", _NORM | HAS.gate, HAS.sigmoid)
GATE_OPTIONS = NativeRecipe(
    "gate_options", _NORM, STAGE_FLAGS["gate"] | STAGE_FLAGS["group"] | _WEIGHT_OPTIONS
)
ROPE = NativeRecipe("rope", _NORM | HAS.cos_sin, _TABLE_DTYPES | flags.ROUND_BEFORE_WEIGHT)
ROPE_OPTIONS = NativeRecipe(
    "rope_options", ROPE.always, _TABLE_DTYPES | _PAIRINGS | _WEIGHT_OPTIONS
)
ROTATE_BACK = NativeRecipe(
    "rotate_back",
    flags.PASS_THROUGH | HAS.out | HAS.cos_sin | HAS.rotate_back,
    _TABLE_DTYPES | _PAIRINGS,
)

# When a kernel lets its PDL dependents start. "prefetch" is "start", for rows that come from
# memory and not the cache: it also fetches them while the kernel before is ending.
RELEASES = {
    "sum": 0,
    "shuffled": flags.RELEASE_ONCE_SHUFFLED,
    "loaded": flags.RELEASE_ONCE_LOADED,
    "start": flags.RELEASE_AT_START,
    "prefetch": flags.RELEASE_AT_START | flags.PREFETCH,
}
_EARLY = "sum", "shuffled", "loaded", "start"


Ctas = Literal["one", "many", "either"]
Entry = Literal["norm", "dual", "push", "pull", "direct_sum", "streaming_sum", "direct_gather"]


class NativeKernel(NamedTuple):
    name: str
    entry: Entry
    recipe: NativeRecipe
    vectors: int  # that a thread holds
    ctas: Ctas = "one"  # that share a row
    terms: int = 32  # bounds warps x vectors over those CTAs
    releases: tuple[str, ...] = ("sum",)
    # "aligned": it moves whole vectors. "exact": and no thread lies past the row's end, or past the
    # columns that rotate.
    fit: Literal["any", "aligned", "exact"] = "aligned"
    flat: bool = False  # the rows must be evenly spaced
    takes_hint: bool = True  # of `prefetch=`; the test for it costs a hot loop about 0.03 us
    loops: bool = False
    defers_weight: bool = False  # until the rows are in, as a full SM would make them wait for it
    lanes: int = 0  # if a tile of a warp takes a row, its lanes
    threads: int = 0  # and then those of a CTA
    linear: bool = False  # its tiles take the rows in turn, so no count of heads leaves any idle
    # Each CTA takes many rows. It may stand in the rules of any recipe whose calls it can serve.
    persistent: bool = False
    heads: int = 1  # of one token, that such a tile takes
    senders: int = 0  # the most ranks of a direct or a streaming kernel
    dtypes: tuple[str, ...] = HALVES

    @property
    def module(self) -> str:
        return "few_rows" if self.entry in ("norm", "dual") else "collectives"

    def symbol(self, dtype: str) -> str:
        return f"normfuse_{self.name}_{dtype.capitalize()}"


def _exact(name: str, recipe: NativeRecipe, ctas: Ctas, *releases: str) -> NativeKernel:
    """For a hot loop, where each instruction shows."""
    terms = 16 if ctas == "one" else 32
    kernel = NativeKernel(f"{recipe.name}_1_{name}", "norm", recipe, 1, ctas, terms, releases)
    return kernel._replace(fit="exact", flat=True, takes_hint=False)


def _wide(recipe: NativeRecipe) -> NativeKernel:
    return NativeKernel(f"{recipe.name}_wide", "norm", recipe, 2, "many", 256, tuple(RELEASES))


def _local(recipe: NativeRecipe) -> tuple[NativeKernel, ...]:
    name, every = recipe.name, tuple(RELEASES)
    return (
        NativeKernel(f"{name}_1", "norm", recipe, 1, terms=16),
        _exact("clustered", recipe, "many", *_EARLY),
        NativeKernel(f"{name}_2", "norm", recipe, 2),
        NativeKernel(f"{name}_streaming", "norm", recipe, 2, releases=("prefetch",)),
        NativeKernel(f"{name}_2_clustered", "norm", recipe, 2, "many", 32, every),
        _wide(recipe),
    )


def _routed(name: str, entry: Literal["push", "pull"], aligned: bool) -> NativeKernel:
    kernel = NativeKernel(name, entry, GENERAL, 2, "either", 256, loops=True, dtypes=FLOATS)
    return kernel if aligned else kernel._replace(fit="any")


def _sums(
    name: str, recipe: NativeRecipe, *releases: str, entry: Entry = "direct_sum"
) -> list[NativeKernel]:
    kernel = NativeKernel(name, entry, recipe, 1, "either", releases=("sum", *releases))
    return [kernel._replace(name=f"{name}_{n}", senders=n) for n in (2, 4, 8)]


_NARROW = NativeKernel("", "norm", NORM, 1, releases=tuple(RELEASES))
_GATHER = NativeKernel(
    "", "direct_gather", GATHERED, 1, "either", releases=("sum", "start"), senders=8
)
_VARIANTS_OF_ADD = ADD_FP32, STATIC_FP8, ROW_FP8
_SANDWICH_SUM = SANDWICH._replace(name="rounded_sandwich", maybe=_ROUNDING)


def _head(recipe: NativeRecipe, lanes: int, vectors: int = 1, heads: int = 1) -> NativeKernel:
    """With two vectors, a thread holds both halves of each pair that it rotates."""
    rotates = recipe.always & HAS.cos_sin
    name = f"{recipe.name}_{lanes * vectors * VECTOR}" + ("_2" if vectors == 2 else "")
    return _NARROW._replace(
        name=name + (f"_by_{heads}" if heads > 1 else ""), entry="dual" if rotates else "norm",
        recipe=recipe, vectors=vectors, fit="exact" if rotates and vectors == 2 else "aligned",
        lanes=lanes, threads=128, heads=heads, linear=True,
    )  # fmt: skip


def _any_row(recipe: NativeRecipe) -> NativeKernel:
    return NativeKernel(recipe.name, "norm", recipe, 1, "either", releases=tuple(RELEASES))


def _persistent(name: str, always: int, maybe: int = 0) -> NativeKernel:
    """One for each format, as a branch round another's code would stall its few warps."""
    always |= HAS.weight | HAS.quantized | (HAS.scales if always & COMPUTED_SCALE_FLAGS else 0)
    recipe = QUANTIZED._replace(always=always, maybe=maybe | flags.ROUND_BEFORE_WEIGHT)
    vectors = 2 if always & HAS.residual else 4
    kernel = NativeKernel(f"persistent_{name}", "norm", recipe, vectors, terms=16 * vectors)
    return kernel._replace(flat=True, takes_hint=False, persistent=True)


_FP8_SCALES = flags.POWER_OF_TWO | HAS.amax_limit | HAS.pad_scales | HAS.pad_values
_FP4_SCALES = HAS.swizzled | HAS.global_scale
_PERSISTENT = (
    _persistent("static", FORMAT["static"].flag, HAS.scales | HAS.pad_values),
    _persistent("row", FORMAT["row"].flag, _FP8_SCALES),
    _persistent("block", FORMAT["block"].flag, _FP8_SCALES),
    _persistent("small_block", FORMAT["block"].flag | HAS.scale_group, _FP8_SCALES),
    _persistent("packed", FORMAT["packed"].flag, _FP8_SCALES | HAS.scale_group),
    _persistent("mxfp8", FORMAT["MXFP8"].flag, HAS.swizzled),
    _persistent("mxfp4", FORMAT["MXFP4"].flag, HAS.swizzled),
    _persistent("nvfp4", FORMAT["NVFP4"].flag, _FP4_SCALES),
    _persistent("static_int8", FORMAT["static INT8"].flag, HAS.scales),
    _persistent("row_int8", FORMAT["INT8 row"].flag),
    # With a residual, Triton keeps up with the memory in the other formats.
    _persistent(
        "add_fp4", _SUM | FORMAT["NVFP4"].flag, _FP4_SCALES | flags.MX_SCALES | flags.ROUND_SUM
    ),
)

# A local call takes the recipe of the first kernel that serves its flags, and then that recipe's
# rules. A collective takes the first kernel that can serve it.
NATIVE_KERNELS = (
    *_local(NORM),
    *_local(ADD),
    *(_exact("shuffled", recipe, "one", "shuffled") for recipe in (NORM, ADD)),
    *(_exact("deferred", r, "many", "start")._replace(defers_weight=True) for r in (NORM, ADD)),
    _NARROW._replace(name="norm_128", lanes=16, threads=256),
    _NARROW._replace(
        name="norm_512", lanes=32, threads=128, vectors=2, fit="exact", takes_hint=False
    ),
    *_local(ROUNDED_ADD),
    NativeKernel("norm_options", "norm", OPTIONS, 1, "either", releases=_EARLY),
    NativeKernel("add_fp8", "norm", ADD_FP8, 1, "either", releases=_EARLY),
    NativeKernel("norm_fp8", "norm", NORM_FP8, 1, "either", releases=_EARLY),
    *map(_any_row, _VARIANTS_OF_ADD),
    *(_exact("exact", recipe, "one", *_EARLY) for recipe in _VARIANTS_OF_ADD),
    *(_exact("clustered", recipe, "many", *_EARLY) for recipe in _VARIANTS_OF_ADD),
    _wide(OPTIONS),
    NativeKernel("dual", "dual", DUAL, 1, terms=16),
    NativeKernel("dual_128", "dual", DUAL, 1, lanes=16, threads=128),
    *_local(SANDWICH),
    *map(_any_row, (SANDWICH_OPTIONS, POST_NORM, EXPERTS)),
    *(_head(GATE, lanes) for lanes in (16, 32)),
    _head(GATE_OPTIONS, 16),
    _head(GATE_OPTIONS, 32, vectors=2),
    *map(_any_row, (GATE, GATE_OPTIONS)),
    *(_head(r, n, heads=h) for r in (ROPE, ROPE_OPTIONS) for n in (16, 32) for h in (1, 4)),
    _head(ROPE, 16, heads=2),
    *(_head(ROPE, 8, vectors=2, heads=heads) for heads in (2, 4)),
    *(_head(ROTATE_BACK, lanes, heads=4) for lanes in (16, 32)),
    *map(_any_row, (NORM_MXFP8, MICROSCALED, QUANTIZED)),
    *_PERSISTENT,
    *_sums("direct_plain", PLAIN),
    *_sums("direct_add", ROUNDED_ADD, "start"),
    *_sums("direct_sandwich", _SANDWICH_SUM, "start"),
    *_sums("direct_experts", EXPERTS, "start"),
    *_sums("direct_any", UNFUSED),
    *_sums("direct_fused", GENERAL),
    *_sums("streaming_common", COMMON, entry="streaming_sum"),
    # In two shots few warps sum, so a kernel for more ranks than there are costs little.
    *_sums("streaming_any", UNFUSED, entry="streaming_sum")[::2],
    _sums("streaming_fused", GENERAL, entry="streaming_sum")[-1],
    _GATHER._replace(name="gather_common"),
    _GATHER._replace(name="gather_any", recipe=UNFUSED),
    NativeKernel("push_common", "push", COMMON, 2, "either"),
    NativeKernel("pull_common", "pull", COMMON, 2, "either"),
    NativeKernel("pull_fused", "pull", COMMON_FUSED, 2, "either"),
    _routed("push", "push", aligned=True),
    _routed("pull", "pull", aligned=True),
    _routed("push_unaligned", "push", aligned=False),
    _routed("pull_unaligned", "pull", aligned=False),
)
NATIVE_KERNEL = {kernel.name: kernel for kernel in NATIVE_KERNELS}
NATIVE_MODULES = {"few_rows": "norm/few_rows.cu", "collectives": "collective/kernels.cu"}
