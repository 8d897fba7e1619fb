"""The inline PTX that only sm_89 and Blackwell are given, run on whichever NVIDIA GPU is here."""

import dataclasses
from functools import cache

import pytest
import torch

import normfuse
from normfuse import Fp8
from normfuse.runtime import devices
from oracle import assert_norm, assert_quantized, assert_same_bits, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("quant", [Fp8("row"), Fp8(3e-5, e5m2=True)], ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("width", [128, 4096, 1001, 20480])
def test_it_gives_the_same_bits(use_backend, monkeypatch, width, quant):
    from normfuse.kernels import compiler, setup
    from normfuse.runtime import jit

    device = use_backend("aot")
    target = devices.target_of(device)
    if target.amd or not target.fp8:
        pytest.skip("needs an NVIDIA GPU with FP8")
    (x, residual), weight = randn(2, 37, width, device=device), randn(width, device=device)

    def run():
        rstd = torch.empty(37, device=device)
        y, _ = normfuse.add_rms_norm(x, residual, weight, rstd_out=rstd)
        return y, rstd, normfuse.add_rms_norm_fp8(x, residual, weight, quant=quant)[0]

    compiled = []

    def with_workarounds(variant, target):
        compiled.append(variant)
        usual = setup.setup(variant, target)
        return dataclasses.replace(usual, fuses_pairs=True, casts_fp8_twice=True)

    _, usual_rstd, usual = run()
    use_backend("jit")
    monkeypatch.setattr(compiler, "setup", with_workarounds)
    monkeypatch.setattr(jit, "_compiled", cache(jit._compiled.__wrapped__))
    y, rstd, result = run()
    assert compiled
    assert_norm(y, x, residual, weight)
    assert_quantized(result, y, quant)
    assert_same_bits(rstd, usual_rstd)
    assert_same_bits(result.values, usual.values)
