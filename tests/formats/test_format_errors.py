"""Bad input to a format gets one message on every path, and nothing is written."""

import re

import pytest
import torch

from format_oracle import E4M3, E8M0, FP4
from normfuse import Fp8, Int8, Mx, Nvfp4, Quantized, add_rms_norm
from oracle import randn

pytestmark = pytest.mark.quick

# The format, the width, and a part of the message.
BAD_FORMATS = [
    (Mx("fp8"), 48, "MXFP8 scales need a width that is a multiple of 32, but the width is 48"),
    (Mx("fp4"), 33, "MXFP4 scales need a width that is a multiple of 32, but the width is 33"),
    (Nvfp4(1.0), 24, "NVFP4 scales need a width that is a multiple of 16, but the width is 24"),
    (Fp8(group_size=64), 96, "block scales need a width that is a multiple of 64"),
    (Fp8(packed=True), 64, "packed scales need a width that is a multiple of 128"),
    (Int8(), 0, "INT8 row scales need at least one column"),
    (Mx("fp6"), 64, 'element is \'fp6\', but must be "fp8" or "fp4"'),
    (Fp8(group_size=16), 64, "group_size is 16, but must be 32, 64 or 128"),
    (Fp8("row", packed=True), 64, 'group_size and packed need scale="block"'),
    (Fp8(0.1, group_size=32), 64, 'group_size and packed need scale="block"'),
    (Fp8(0.1, amax_limit=2.0), 64, "static scales take no amax_limit"),
    (Fp8("row", amax_limit=0), 64, "amax_limit is 0, but must be positive"),
    (Fp8("row", amax_limit=-1.0), 64, "amax_limit is -1, but must be finite and not negative"),
    (Int8("block"), 64, 'scale is "block", but must be "row", a number or a tensor'),
    (Int8(0.0), 64, "scale is 0, but must be from 2^-126 to 2^126"),
    (Nvfp4(-2.0), 64, "global_scale is -2, but must be from 2^-126 to 2^126"),
    (Nvfp4(float("nan")), 64, "global_scale is nan"),
    (Nvfp4(None), 64, "global_scale must be a number"),
    ("nvfp4", 64, "quant must be a normfuse.Fp8, Mx, Nvfp4 or Int8, not str"),
]


def assert_refused(device, width, message, **options):
    x, residual = randn(2, 3, width, device=device)
    before = residual.clone()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        add_rms_norm(x, residual, residual_out=residual, **options)
    assert residual.equal(before)


@pytest.mark.parametrize(("quant", "width", "message"), BAD_FORMATS, ids=str)
def test_a_bad_format(device, quant, width, message):
    assert_refused(device, width, message, quant=quant)


def test_bad_tensors(device):
    def new(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device=device)

    fp4, fp8, packed = new(FP4, 3, 32), new(E4M3, 3, 256), Fp8(group_size=32, packed=True)
    short = new(torch.int32, 7).as_strided((3, 2), (1, 4))
    for quant, out, message in [
        (Mx("fp4"), (new(FP4, 3, 64),), "values has shape [3, 64], but must have shape [3, 32]"),
        (Mx("fp4"), (new(E4M3, 3, 32),), "dtype float8_e4m3fn, but must be float4_e2m1fn_x2"),
        (Mx("fp4"), (fp4, new(E8M0, 3, 2)), "scales has shape [3, 2], but must have shape [512]"),
        (Mx("fp4"), (fp4, new(E4M3, 512)), "dtype float8_e4m3fn, but must be float8_e8m0fnu"),
        (Mx("fp4"), (fp4, new(E8M0, 1024)[::2]), "scales is swizzled, so it must be contiguous"),
        (Mx("fp4"), (fp4, new(E8M0, 513)[1:]), "4-byte aligned"),
        (Nvfp4(new(torch.float32, 2)), (fp4,), "global_scale has 2 elements, but must have one"),
        (Nvfp4(new(torch.float16, 1)), (fp4,), "global_scale has dtype float16"),
        (Int8(), (new(torch.uint8, 3, 64),), "values has dtype uint8, but must be int8"),
        (Fp8("row", pad_rows=True), (fp8[:, :64],), "but must have shape [4, 64]"),
    ]:
        assert_refused(device, 64, message, quant=quant, out=Quantized(*out))
    message = "its memory ends before its last column's padding"
    assert_refused(device, 256, message, quant=packed, out=Quantized(fp8, short))


def test_gradients_are_not_dropped(device):
    x = randn(2, 64, device=device).requires_grad_()
    with pytest.raises(RuntimeError, match="quantised outputs don't support automatic diff"):
        add_rms_norm(x, x, quant=Mx("fp8"))
