"""The worked example in docs/architecture.md: apply it to a copy of the tree, build, and use it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PATCH = re.search(r"```diff\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]

# Other kinds of row, with no arithmetic, for the checks and the jobs. The collective's operator
# has no room for them all.
MORE_ROWS = """
    Tensor("per_row", "per_row", dtypes=FP32, stage="shift", bit=61),
    Scalar("cap", 0.0, domain="not_negative", stage="shift", bit=60),
    Tensor("bias", "columns", like="x", dtypes=FP32, stage="shift", bit=59, fp32_bit=58,
           refused_by=("collective",)),
    Tensor("copy", "rows", like="x", stage="round", written=True, bit=57,
           refused_by=("collective",)),"""

# An editable install would find the package in this tree, and not in the copy.
PYTEST = """
import sys, pytest
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
sys.path.insert(0, "python")
sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_an_operand_takes_at_most_eight_places():
    assert len(re.findall(r"^@@", PATCH, re.MULTILINE)) <= 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="its object is for the mock driver")
def test_the_example_works_on_every_path(tool, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "lib")
    for name in ("cmake", "csrc", "python", "tests", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignored)
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def run(*command, **options):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]

    run(tool("git"), "apply", input=PATCH)
    table = tmp_path / "python/normfuse/spec/operands.py"
    table.write_text(table.read_text().replace("bit=62),", f"bit=62),{MORE_ROWS}"))
    options = "-DCMAKE_BUILD_TYPE=None", "-DNORMFUSE_NAMES_ONLY=ON", "-DNORMFUSE_ARCHS=sm_90"
    run(tool("cmake"), "-B", "object", "-GNinja", f"-DPython_EXECUTABLE={sys.executable}", *options)
    run("cmake", "--build", "object")
    run("cmake", "--install", "object", "--prefix", "installed")
    environment = os.environ | {"NORMFUSE_LIBRARY": str(tmp_path / "installed/lib/libnormfuse.so")}
    files = "with_shift.py", "test_interpreters.py"
    run(sys.executable, "-c", PYTEST, *(f"tests/spec/{name}" for name in files), env=environment)
