"""Which native kernel takes a local call: a list of rules for each recipe, in <target>.json.

A call takes the first rule that it matches and whose kernel can serve it, and else Triton. Every
kernel gives the same bits, so a rule decides speed alone. tools/tune.py writes these files.
"""

import json
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from normfuse.spec.constants import MAX_CLUSTER, MAX_WIDTH
from normfuse.spec.natives import NATIVE_KERNEL, NATIVE_KERNELS

FOLDER = Path(__file__).parent
DEFAULT = "sm_90"  # serves any target with no file of its own
TRITON = "triton"
RECIPES = tuple(dict.fromkeys(k.recipe.name for k in NATIVE_KERNELS if k.module == "few_rows"))


class Rule(NamedTuple):
    kernel: str  # or TRITON
    widths: tuple[int, int] = (1, MAX_WIDTH)  # both ends included
    rows_per_sm: str | None = None  # at most this fraction, such as "3/2"
    above_rows_per_sm: str = "0"  # and more than this one
    rows: int | None = None  # at most
    cluster: int = 1  # at least: a row that needs more CTAs gets them
    release: str = "sum"


Rules = dict[str, list[Rule]]


def path_for(target: str) -> Path:
    own = FOLDER / f"{target}.json"
    return own if own.exists() else FOLDER / f"{DEFAULT}.json"


def _fault(recipe: str, rule: Rule) -> str | None:
    kernel = NATIVE_KERNEL.get(rule.kernel)
    has_rows = not rule.rows_per_sm or Fraction(rule.rows_per_sm) > Fraction(rule.above_rows_per_sm)
    if not has_rows or not 1 <= rule.widths[0] <= rule.widths[1]:
        return "it matches no call"
    if rule.kernel == TRITON:
        return None
    if kernel is None or (kernel.recipe.name != recipe and not kernel.persistent):
        return f"{rule.kernel} is no kernel of that recipe"
    if rule.release not in kernel.releases:
        return f"its release must be one of {', '.join(kernel.releases)}"
    if not 1 <= rule.cluster <= (1 if kernel.ctas == "one" else MAX_CLUSTER):
        return "its kernel takes no such cluster"
    return None


def read(path: Path) -> Rules:
    listed = json.loads(path.read_text())
    if set(listed) != set(RECIPES):
        raise ValueError(f"{path} must have rules for {', '.join(RECIPES)}, and no others")
    rules: Rules = {recipe: [] for recipe in RECIPES}
    for recipe, entries in listed.items():
        for entry in entries:
            rule = Rule(**entry)
            if fault := _fault(recipe, rule):
                raise ValueError(f"{path} has the rule {entry} for {recipe}, but {fault}")
            rules[recipe].append(rule._replace(widths=(rule.widths[0], rule.widths[1])))
    return rules


def write(path: Path, rules: Rules) -> None:
    """One rule to a line, without the fields that have their defaults."""

    def line(rule: Rule) -> str:
        fields = rule._asdict().items()
        return json.dumps({k: v for k, v in fields if v != Rule._field_defaults.get(k)})

    lists = {recipe: ",\n".join(f"    {line(r)}" for r in rules[recipe]) for recipe in rules}
    body = ",\n".join(f'  "{recipe}": [\n{lines}\n  ]' for recipe, lines in lists.items())
    path.write_text(f"{{\n{body}\n}}\n")
