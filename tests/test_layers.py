"""Which modules may import which, read from the source, and what using the package loads."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import normfuse

PACKAGE = Path(normfuse.__file__).parent

# Lowest first. A module may import from its own entry and from the lines above, never from a
# neighbour on its line. "" is the package itself.
LAYERS = [
    ["_torch", "_version", "spec"],
    ["kernels"],
    ["runtime"],
    ["torch_ops"],
    ["ops"],
    ["comm", "nn"],
    ["testing"],
    [""],
    ["compat", "passes"],
    ["cli", "engines"],
    ["__main__"],
]
LEVELS = {entry: level for level, entries in enumerate(LAYERS) for entry in entries}
EXCEPTIONS = {("normfuse.runtime.objects", "normfuse")}  # it reads only __path__


def module_name(path):
    return ".".join(("normfuse", *path.relative_to(PACKAGE).with_suffix("").parts))


FILES = {module_name(path).removesuffix(".__init__"): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Every module that it names in an import, those inside functions included."""
    package = module_name(FILES[module]).rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else base for name in names}
    return found


IMPORTS = {module: imports_of(module) for module in FILES}


def entry_of(module):
    return f"{module}.".split(".")[1]


def test_the_table_names_every_module():
    assert {entry_of(module) for module in FILES} == set(LEVELS)


def test_imports_point_to_lower_layers():
    upward = {
        (module, target)
        for module, targets in IMPORTS.items()
        for target in targets & FILES.keys()
        if entry_of(target) != entry_of(module)
        and LEVELS[entry_of(target)] >= LEVELS[entry_of(module)]
    }
    assert upward == EXCEPTIONS


@pytest.mark.parametrize("entry", ["_version", "spec", "kernels"])
def test_what_the_build_imports_needs_no_torch(entry):
    modules = [module for module in FILES if entry_of(module) == entry]
    assert modules
    for module in modules:
        assert "torch" not in {name.partition(".")[0] for name in IMPORTS[module]}, module


def test_the_spec_is_plain_data():
    outside = {name for m in FILES if entry_of(m) == "spec" for name in IMPORTS[m] - FILES.keys()}
    assert {name.partition(".")[0] for name in outside} <= sys.stdlib_module_names


def test_the_root_holds_only_what_users_import():
    files = {path.stem for path in PACKAGE.glob("*.py") if not path.stem.startswith("_")}
    assert files == {"testing"}


def test_drop_in_modules_run_everything_through_the_public_api():
    allowed = {
        "normfuse",
        "normfuse.testing",
        "normfuse.runtime.expect",  # so that their errors have the same wording
    }
    # The adapters of other libraries' collectives share three helpers, and none runs a kernel.
    helpers = {"normfuse.comm.backends", "normfuse.comm.call", "normfuse.comm.rendezvous"}
    for module in (module for module in FILES if entry_of(module) == "compat"):
        used = {name for name in IMPORTS[module] & FILES.keys() if entry_of(name) != "compat"}
        is_collective = "comm_ops" in module or module.endswith("iris")
        assert used <= allowed | (helpers if is_collective else set()), module


@pytest.mark.parametrize(
    ("entry", "allowed"),
    [("passes", {"normfuse", "normfuse._torch"}), ("engines", {"normfuse", "normfuse.passes"})],
)
def test_the_pass_and_the_plug_ins_use_only_the_public_api(entry, allowed):
    names = {name for m in FILES if entry_of(m) == entry for name in IMPORTS[m] & FILES.keys()}
    assert {name for name in names if entry_of(name) != entry} == allowed


def test_torchs_private_names_are_in_one_file():
    private = re.compile(r"\b(torch|dist|forward_ad)(\.\w+)*\._[A-Za-z]")
    assert [m for m, path in FILES.items() if private.search(path.read_text())] == [
        "normfuse._torch"
    ]


USE = """
import sys, torch, normfuse
x = torch.randn(2, 128, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
normfuse.rms_norm(x)
normfuse.add_rms_norm(x, x)
normfuse.dual_rms_norm(x, None, x, None)
if normfuse.supports(128, quant=normfuse.Fp8()):
    normfuse.rms_norm_fp8(x)
normfuse.nn.RMSNorm(128, device=x.device)(x).sum().backward()
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_using_the_package_loads_nothing_optional():
    output = subprocess.check_output([sys.executable, "-c", USE], text=True)
    assert set(output.split()) & {"normfuse", "triton", "transformers", "iris"} == {"normfuse"}
