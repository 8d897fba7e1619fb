"""The formats under torch.compile and torch.export, with one graph for any row count."""

import pytest
import torch

from format_oracle import FORMATS, assert_format
from normfuse import Fp8, Mx, Nvfp4, add_rms_norm, rms_norm
from oracle import assert_same_bits, bits, randn


@pytest.fixture
def device(use_backend):
    torch.compiler.reset()
    return use_backend("aot")


def backend_for(device, name="MXFP4"):
    """On a CPU, Inductor spends seconds in a C++ compiler for each graph."""
    return "inductor" if device.type == "cuda" or name in ("MXFP4", "packed") else "aot_eager"


@pytest.mark.parametrize("name", FORMATS)
def test_compiled(device, name):
    def call(x, weight):
        return add_rms_norm(x, x, weight, quant=FORMATS[name])[0]

    compiled = torch.compile(call, backend=backend_for(device, name), fullgraph=True)
    weight = randn(640, device=device)
    for rows in (7, 5, 130):
        x = randn(rows, 640, device=device)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            assert_format(compiled(x, weight), add_rms_norm(x, x, weight)[0], FORMATS[name])


@pytest.mark.parametrize("quant", [Mx("fp4"), Fp8(packed=True)], ids=["MXFP4", "packed"])
def test_a_compiled_call_writes_an_earlier_result(device, quant):
    x, other = randn(2, 3, 640, device=device)
    out = rms_norm(other, quant=quant)
    call = torch.compile(lambda x, out: rms_norm(x, quant=quant, out=out), fullgraph=True)
    if isinstance(quant, Mx):
        with pytest.raises(Exception, match="cannot write e8m0 scales that it is given"):
            call(x, out)
        call(x, out._replace(scales=out.scales.view(torch.uint8)))
    else:
        call(x, out)
    assert_format(out, rms_norm(x), quant)


@pytest.mark.parametrize("strict", [False, True])
def test_exported(device, strict):
    class Module(torch.nn.Module):
        def forward(self, x, scale):
            quants = Nvfp4(scale), Fp8(group_size=32, packed=True, pad_rows=True)
            return [part for quant in quants for part in rms_norm(x, quant=quant)[:2]]

    scale, shapes = torch.tensor([300.0], device=device), ({0: torch.export.Dim.DYNAMIC}, None)
    arguments = randn(5, 256, device=device), scale
    program = torch.export.export(Module(), arguments, dynamic_shapes=shapes, strict=strict)
    x = randn(130, 256, device=device)
    for found, wanted in zip(program.module()(x, scale), Module()(x, scale), strict=True):
        assert_same_bits(bits(found), bits(wanted))
