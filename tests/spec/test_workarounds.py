"""The inline PTX that only sm_89 and Blackwell are given, and the arithmetic that stands for an
instruction that a GPU lacks, run on whichever NVIDIA GPU is here."""

import dataclasses
from functools import cache

import pytest
import torch

import normfuse
from format_oracle import assert_format, quantize
from normfuse import Fp8, Mx, Nvfp4
from normfuse.runtime import devices
from oracle import assert_norm, assert_quantized, assert_same_bits, randn


@pytest.mark.gpu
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


@pytest.mark.parametrize("quant", [Fp8(1.0), Fp8(1.0, e5m2=True), Mx("fp8"), Nvfp4(1.7)], ids=str)
def test_fp8_by_arithmetic_is_the_instructions(use_backend, monkeypatch, quant):
    """As sm_80 converts, on every fp16 and each fp32 next to one, which takes in all the ties."""
    from normfuse.kernels import compiler, setup
    from normfuse.runtime import jit

    device = use_backend("jit")
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    halves = halves.where(halves.isfinite(), 0)
    y = torch.stack([halves, *(halves.nextafter(torch.tensor(to)) for to in (-1e9, 1e9))])
    y, odd = (
        y.view(-1, 8192).to(device),
        torch.tensor([[torch.nan, -torch.inf] * 16], device=device),
    )
    usual = [quantize(rows, quant) for rows in (y, odd)]
    asked = []

    def without_fp8(variant, target):
        asked.append(variant)
        return dataclasses.replace(setup.setup(variant, target), converts_fp8=False)

    monkeypatch.setattr(compiler, "setup", without_fp8)
    if device.type == "cpu":
        monkeypatch.setattr("simulator.interpreter.setup", without_fp8)
    else:
        monkeypatch.setattr(jit, "_compiled", cache(jit._compiled.__wrapped__))
    found = [quantize(rows, quant) for rows in (y, odd)]
    assert asked
    if quant.__class__ is not Fp8:
        assert_format(found[0], y, quant)
    for ours, theirs in zip(found, usual, strict=True):
        assert_same_bits(ours.values, theirs.values)
