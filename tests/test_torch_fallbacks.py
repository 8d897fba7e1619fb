"""normfuse on a torch that lacks the private names which it uses."""

import re
import subprocess
import sys
from pathlib import Path

import torch

from normfuse import _torch, rms_norm

PRIVATE = re.findall(r'_private\(\s*"([\w.]+)"', Path(_torch.__file__).read_text())

# torch needs the names itself, so they are hidden only while normfuse looks for them.
SCRIPT = """
import operator, sys, warnings
import pytest, torch
from torch.autograd import forward_ad

def lacking(path, *more, get=operator.attrgetter):
    return get("no_such_name") if path in sys.argv else get(path, *more)

operator.attrgetter = lacking
with pytest.warns(RuntimeWarning, match="lacks torch._C._any_requires_grad"):
    import normfuse
from normfuse import _torch
from oracle import assert_norm, randn

device = "cuda" if torch.cuda.is_available() else "cpu"
x, residual = randn(2, 4, 64, device=device)
y, total = normfuse.add_rms_norm(x, residual)
assert_norm(y, x, residual, residual_out=total)

version = y._version
normfuse.rms_norm(x, out=y)
assert y._version > version
assert _torch._any_requires_grad(None, x.clone().requires_grad_(), 3)
assert normfuse.rms_norm(x.clone().requires_grad_()).grad_fn
with forward_ad.dual_level(), pytest.raises(NotImplementedError):
    normfuse.rms_norm(forward_ad.make_dual(x, x))
if device == "cuda":
    assert _torch.current_raw_stream(0) == torch.cuda.current_stream().cuda_stream
"""


def test_every_fallback_works():
    assert len(PRIVATE) >= 7
    subprocess.run([sys.executable, "-c", SCRIPT, *PRIVATE], cwd=Path(__file__).parent, check=True)


def test_a_labelled_parameter_stays_on_the_short_path():
    class Labelled(torch.nn.Parameter):
        pass

    x, weight = torch.randn(2, 8), torch.randn(8)
    labelled = Labelled(weight, requires_grad=False)
    assert not _torch.needs_operator(x, labelled, None)
    assert torch.equal(rms_norm(x, labelled), rms_norm(x, weight))
