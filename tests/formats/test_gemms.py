"""Each format that Hopper's GEMMs take goes into torch's as it stands."""

import pytest
import torch

from normfuse import Fp8, Int8, Quantized, rms_norm
from oracle import randn

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("rows", [1, 3, 130])]
WIDTH, OUTPUTS = 1024, 256


def assert_near(found, y, weight):
    """Quantising y costs about 3%, and scales in a wrong layout far more."""
    wanted = y.float() @ weight.T
    assert ((found.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 0.05


def inputs(rows):
    """Rows and groups differ in size, so that their scales do."""
    sizes = torch.rand(rows, WIDTH // 128, device="cuda").mul(5).exp2().repeat_interleave(128, 1)
    return randn(rows, WIDTH, device="cuda") * sizes.bfloat16()


@pytest.mark.parametrize("scale", ["static", "row", "block", "power of two"])
def test_scaled_mm(kernel_device, rows, scale):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("which scales torch takes depends on the GPU, and these are Hopper's")
    quant, weight_scales = {
        "static": (Fp8(torch.tensor(0.02, device="cuda")), torch.ones(())),
        "row": (Fp8("row"), torch.ones(1, OUTPUTS)),
        "block": (Fp8(pad_rows=True), torch.ones(OUTPUTS // 128, WIDTH // 128).T),
        "power of two": (
            Fp8(power_of_two=True, pad_rows=True), torch.ones(OUTPUTS // 128, WIDTH // 128).T,
        ),
    }[scale]  # fmt: skip
    x, weight = inputs(rows), randn(OUTPUTS, WIDTH, dtype=torch.float8_e4m3fn, device="cuda")
    values, scales, _ = rms_norm(x, quant=quant)
    found = torch._scaled_mm(values, weight.T, scales, weight_scales.cuda(), out_dtype=x.dtype)
    assert_near(found[:rows], rms_norm(x), weight.float())
    assert not found[rows:].any()


@pytest.mark.parametrize("scale", ["row", 0.08])
def test_int_mm(kernel_device, rows, scale):
    """It takes over 16 rows, so the values are written into the start of a longer buffer."""
    x, weight = inputs(rows), torch.randint(-99, 99, (OUTPUTS, WIDTH), device="cuda").char()
    buffer = weight.new_zeros(max(rows, 32), WIDTH)
    scales = rms_norm(x, quant=Int8(scale), out=Quantized(buffer[:rows])).scales
    found = torch._int_mm(buffer, weight.T)[:rows] * (scale if scales is None else scales)
    assert_near(found, rms_norm(x), weight.float())
