"""The stages of the epilogue, in order.

Each is a function `stage_<name>` in kernels/, in csrc/epilogue/ or csrc/source/, and in
runtime/reference.py.
"""

from typing import NamedTuple

from normfuse.spec import flags
from normfuse.spec.formats import FORMAT_FLAGS


class Stage(NamedTuple):
    name: str
    # A Triton kernel has an optional stage only if its recipe names it.
    optional: bool = False
    # Under a sharded residual, a row's owner applies the stage, or else every rank does. Rows that
    # pass through skip the owner's stages.
    by_owner: bool = True
    options: int = 0  # the flags that only this stage reads
    reduces_with: int = 0  # options that make it reduce over the row, besides the sum of squares
    reduces: bool = False  # it does so whatever the options
    is_source: bool = False  # it makes the rows, so in a collective it comes before they are sent


STAGES = (
    Stage("experts", optional=True, by_owner=False, is_source=True),
    Stage("post_norm", optional=True, reduces=True),
    Stage("add", optional=True, options=flags.ROUND_SUM),
    Stage("scale", optional=True),
    Stage("group", optional=True),
    Stage("norm"),
    Stage("weight", options=flags.ROUND_BEFORE_WEIGHT),
    Stage("gate", optional=True),  # or before the norm, with gate_first
    Stage("round", by_owner=False),
    Stage("rotate", optional=True, by_owner=False),
    Stage(
        "quantize",
        optional=True,
        by_owner=False,
        options=FORMAT_FLAGS | flags.POWER_OF_TWO | flags.FP8_E5M2,
        reduces_with=flags.SCALE_PER_ROW,
    ),
)
STAGE = {stage.name: stage for stage in STAGES}
OPTIONAL = tuple(stage.name for stage in STAGES if stage.optional)

# A request's optional stages all come from one family, since no model mixes them and a kernel with
# every stage would spill. A stage that none of these names belongs to them all.
_OWN_STAGES = {
    "residual": ("experts", "post_norm", "add", "scale", "quantize"),
    "gate": ("group", "gate", "quantize"),
    "rotate": ("rotate",),
}
_NAMED = {stage for stages in _OWN_STAGES.values() for stage in stages}
FAMILIES = {
    family: tuple(stage for stage in OPTIONAL if stage in own or stage not in _NAMED)
    for family, own in _OWN_STAGES.items()
}
# Those that only their own recipes have, and that a kernel's name therefore lists.
FUSIONS = tuple(stage for stage in OPTIONAL if stage in _NAMED - {"add", "quantize"})
