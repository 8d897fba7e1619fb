"""A launch's parameters are cold, so a row must not wait for a cache line of them."""

import re

from normfuse.spec.targets import target

LINE = 64  # bytes


def lines_read(code):
    offsets = re.findall(r"c\[0x0\]\[(0x\w+)\]", " ".join(each.text for each in code))
    return {int(offset, 16) // LINE for offset in offsets}


def test_no_new_line_is_read_between_the_wait_and_the_rows_store(compile_samples):
    kernels = compile_samples("native", target("sm_90"))
    for name in "norm_128", "norm_1_deferred", "add_2_clustered":
        code = kernels[f"normfuse_{name}_Bf16"]
        wait = min(at for at, each in enumerate(code) if each.name == "ACQBULK")
        store = max(at for at, each in enumerate(code) if each.name == "STG.E.128")
        assert lines_read(code[wait:store]) <= lines_read(code[:wait]), name
        assert lines_read(code[store:]) - lines_read(code[:wait]), "rstd's line comes after"
