"""A collective polls all its peers at once. One that waits for another poll loses a trip."""

import re

from normfuse.spec.targets import target


def waiting_polls(code):
    """Those that follow a use of an earlier one's result, with no branch between."""
    polled, is_used, found = set(), False, []
    for name, written, sources, text in code:
        if re.match("BRA|EXIT|BAR", name):
            polled, is_used = set(), False
        elif name == "LDG.E.128.STRONG.SYS":
            found += [text] if is_used else []
            polled.update(written)
        else:
            is_used |= bool(polled.intersection(sources))
    return found


def test_no_poll_waits_for_another(compile_samples):
    kernels = compile_samples("native", target("sm_90"))
    sums = {name: code for name, code in kernels.items() if re.search("direct|streaming", name)}
    assert len(sums) == 2
    for name, code in sums.items():
        assert sum(each.name == "LDG.E.128.STRONG.SYS" for each in code) >= 3, name
        assert not waiting_polls(code), name
