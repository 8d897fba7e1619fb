"""What must hold of the spec's tables, whatever rows they gain."""

import json
import os
import re
import subprocess
import sys
from itertools import combinations, product
from pathlib import Path

import pytest

from normfuse.spec import formats, rules, variants
from normfuse.spec.constants import MAX_WIDTH
from normfuse.spec.jobs import BYTES, COMPACT_JOB
from normfuse.spec.stages import FAMILIES, STAGES
from normfuse.spec.targets import TARGETS, target

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
IN_A_DUAL = {"rotate", "quantize"}


@pytest.mark.parametrize(
    "files",
    ["python/normfuse/kernels/*.py", "csrc/*/*.h", "python/normfuse/runtime/*.py"],
)
def test_each_language_has_the_same_stages(files):
    text = "".join(path.read_text() for path in ROOT.glob(files))
    defined = re.findall(r"(?:def|NORMFUSE_DEVICE [\w ]+) stage_(\w+)\(", text)
    assert sorted(defined) == sorted(stage.name for stage in STAGES)


def test_every_legal_call_has_an_image():
    subsets = {
        frozenset(stages)
        for family in FAMILIES.values()
        for count in range(len(family) + 1)
        for stages in combinations(family, count)
    }
    for stages, dtype, width, aligned in product(subsets, formats.FLOATS, (8, MAX_WIDTH), (0, 1)):
        calls = [("forward", None, stages)]
        if "add" in stages:
            calls += [("forward", dtype, stages), ("forward", "fp32", stages)]
        if stages <= IN_A_DUAL:
            calls += [("dual", None, stages | other) for other in subsets if other <= IN_A_DUAL]
        for kernel, residual, needed in calls:
            chosen = variants.choose(
                kernel, dtype, residual, width, aligned, True, needed, "quantize" in needed
            )
            assert needed <= set(chosen.stages)


def test_variants_have_distinct_names():
    assert len({variant.name for variant in variants.VARIANTS}) == len(variants.VARIANTS)


def test_what_every_native_call_reads_is_in_the_first_64_bytes():
    hot = (
        "x residual weight out residual_out width flags eps inverse_width multiplier weight_offset"
    )
    assert list(COMPACT_JOB)[:11] == hot.split()
    assert sum(BYTES[COMPACT_JOB[name]] for name in hot.split()) == 64


def test_a_gpu_with_no_row_can_do_what_the_one_before_it_can():
    assert target("sm_110").clusters and target("sm_110").shared_kib == 99
    assert not target("sm_88").fp8
    for name in ("sm_75", "sm_88", "sm_95", "sm_110", "sm_130", "gfx90a"):
        assert not target(name).is_prebuilt and not target(name).is_released
    assert target("gfx90a").lanes == 64


@pytest.mark.parametrize("bit", [26, 17, 31, 63])
def test_a_bit_that_is_taken_or_a_sign_is_refused(bit):
    source = (ROOT / "python/normfuse/spec/operands.py").read_text()
    with pytest.raises(ValueError, match=f"bit {bit} of the flags is taken"):
        exec(source.replace("bit=18", f"bit={bit}"), {})


KEY = """
from normfuse.spec import flags, operands
from normfuse.kernels.iris import layout
from normfuse.kernels import compiler
from normfuse.spec.targets import target
from normfuse.spec.variants import VARIANTS

compiler.triton.compile = lambda source, *_: print(source.hash())
kernel, has = compiler.specialize(VARIANTS[0]), operands.HAS
for change in [
    "",
    "",
    "flags.ROUND_SUM, flags.ROUND_BEFORE_WEIGHT = flags.ROUND_BEFORE_WEIGHT, flags.ROUND_SUM",
    "has.out, has.rstd = has.rstd, has.out",
    "layout.BROKEN += 1",
]:
    exec(change)
    kernel.compile(target("sm_90"))
"""


def test_tritons_cache_key_follows_the_constants_that_kernels_read():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = f"import sys; sys.path.append({str(ROOT / 'tools')!r}); import spec_only\n{KEY}"
    keys = subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.mark.parametrize("path", sorted(rules.FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_rules_are_written_as_they_were_read(path, tmp_path):
    assert path.stem in [gpu.name for gpu in TARGETS]
    rules.write(tmp_path / "copy.json", rules.read(path))
    assert (tmp_path / "copy.json").read_text() == path.read_text()


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ({"kernel": "norm_1"}, "no kernel of that recipe"),
        ({"kernel": "add_1", "release": "start"}, "release must be one of sum"),
        ({"kernel": "add_1", "cluster": 2}, "no such cluster"),
        ({"kernel": "add_1", "widths": [9, 8]}, "matches no call"),
        ({"kernel": "add_1", "rows_per_sm": "1/2", "above_rows_per_sm": "1"}, "matches no call"),
    ],
)
def test_a_rule_that_can_never_apply_is_refused(tmp_path, rule, fault):
    path = tmp_path / "rules.json"
    path.write_text(json.dumps({recipe: [] for recipe in rules.RECIPES} | {"add": [rule]}))
    with pytest.raises(ValueError, match=fault):
        rules.read(path)
