"""The bytes of each quantised format, from the formulas in docs/quantization.md.

It shares no code with the package. formats/test_torchao.py holds it to another library.
"""

import torch
from torch.nn.functional import pad

from normfuse import Fp8, Int8, Mx, Nvfp4
from normfuse.ops.outputs import with_out
from normfuse.runtime.eager import run_norms
from normfuse.runtime.request import Request
from normfuse.spec.flags import PASS_THROUGH
from oracle import assert_fp8, assert_same_bits, bits

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

FORMATS = {
    "MXFP8": Mx("fp8"),
    "MXFP8 by row": Mx("fp8", swizzled=False),
    "MXFP4": Mx("fp4"),
    "NVFP4": Nvfp4(300.0),
    "NVFP4 by row": Nvfp4(0.37, swizzled=False),
    "packed": Fp8(packed=True),
    "packed 32": Fp8(packed=True, group_size=32),
    "64, capped": Fp8(group_size=64, amax_limit=2.5),
    "32, padded": Fp8(group_size=32, pad_rows=True),
    "row, padded": Fp8("row", pad_rows=True),
    "static, padded": Fp8(0.02, pad_rows=True),
    "INT8": Int8("row"),
    "static INT8": Int8(0.02),
}


def quantize(y, quant):
    """The quantiser alone, so that a test can choose what it sees."""
    request, result = with_out(Request(flags=PASS_THROUGH), y, y.shape, quant, None)
    run_norms((y, request))
    return result


def up(count, step):
    return -(-count // step) * step


def ceil8(t):
    raw = t.float().view(torch.int32)
    return ((raw >> 23) + (raw & 0x7FFFFF != 0)).clamp(max=254).byte()


def e2m1(values):
    """By comparisons with the ties, of which every other one goes up."""
    size, ties = values.abs()[..., None], (E2M1[1:] + E2M1[:-1]) / 2
    codes = (size > ties[0::2]).sum(-1) + (size >= ties[1::2]).sum(-1) + 8 * values.signbit()
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()


def swizzle(scales):
    rows, count = scales.shape
    r, c = torch.arange(rows)[:, None], torch.arange(count)
    at = (r // 128 * (up(count, 4) // 4) + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    return torch.zeros(up(rows, 128) * up(count, 4), dtype=torch.uint8).index_put((at,), scales)


def whole(scales):
    """With the padding between their columns."""
    if scales.dim() == 1 or scales.stride() != (1, up(len(scales), 4)):
        return scales
    return scales.as_strided((scales.stride(1), scales.shape[1]), scales.stride())


def group_of(quant, width):
    if isinstance(quant, Fp8) and quant.scale == "block":
        return quant.group_size
    return {Mx: 32, Nvfp4: 16}.get(type(quant), width)


def fp32(number):
    return torch.as_tensor(number, dtype=torch.float32).cpu().reshape(())


def microscaled(y, quant):
    """(the values' bytes, the scales' bytes row by row), for finite rows."""
    groups = y.reshape(len(y), -1, group_of(quant, 0))
    amax = groups.abs().amax(-1, keepdim=True)
    if isinstance(quant, Nvfp4):
        factor = fp32(quant.global_scale)
        scales = (factor * (amax.double() / 6).float()).clamp(max=448).to(E4M3)
        scaled = (groups * (factor / scales.float())).where(scales.float() != 0, 0)
    else:
        scales = ceil8(amax.double() / (448 if quant.element == "fp8" else 6))
        scaled = (groups.double() * (127 - scales.double()).exp2()).float()
    scaled = scaled.reshape(y.shape)
    is_fp8 = getattr(quant, "element", None) == "fp8"
    return bits(scaled.to(E4M3)) if is_fp8 else e2m1(scaled), bits(scales)[..., 0]


def float_scales(y, quant, largest):
    amax = y.reshape(len(y), -1, group_of(quant, y.shape[1])).abs().amax(-1)
    if isinstance(quant, Int8):
        return (amax.double() / 127).float().clamp(min=2**-23)
    amax = amax.clamp(max=quant.amax_limit or torch.inf).clamp(min=1e-10)
    scales = (amax.double() / largest).float().clamp(min=quant.least_scale)
    return (
        scales.double().log2().ceil().exp2().float()
        if quant.packed or quant.power_of_two
        else scales
    )


def assert_format(result, y, quant):
    """A normfuse.Quantized against the rounded y that it stands for, padding included."""
    if quant.keep_unquantized:
        assert_same_bits(result.unquantized, y)
    leading, y = y.shape[:-1], y.detach().cpu().float().reshape(-1, y.shape[-1])
    (rows, width), values, scales = y.shape, result.values, result.scales
    if isinstance(quant, Mx | Nvfp4):
        wanted_values, wanted = microscaled(y, quant)
        is_fp8 = wanted_values.shape == y.shape
        assert values.dtype == (E4M3 if is_fp8 else FP4)
        assert scales.dtype == (E8M0 if isinstance(quant, Mx) else E4M3)
        assert_same_bits(scales.view(torch.uint8), swizzle(wanted) if quant.swizzled else wanted)
        assert_same_bits(values.view(torch.uint8), wanted_values.view(*leading, -1))
        return

    padded = up(rows, 4) if getattr(quant, "pad_rows", False) else rows
    assert values.shape == (
        (padded, width) if getattr(quant, "pad_rows", False) else (*leading, width)
    )
    if isinstance(quant.scale, str):
        divisor = float_scales(
            y, quant, 127 if isinstance(quant, Int8) else torch.finfo(values.dtype).max
        )
        wanted = divisor
        if getattr(quant, "packed", False):
            exponents = pad((divisor.log2() + 127).byte(), (0, -divisor.shape[1] % 4))
            wanted = exponents.view(torch.int32)
        assert scales.shape == (padded, wanted.shape[1])
        assert_same_bits(whole(scales), pad(wanted, (0, 0, 0, len(whole(scales)) - rows)))
    else:
        divisor = fp32(quant.scale)
    values = values.cpu().reshape(padded, width)
    assert not bits(values[rows:]).any()
    if isinstance(quant, Int8):
        assert_same_bits(values, (y / divisor).round().clamp(-128, 127).to(torch.int8))
    else:
        assert_fp8(values[:rows], y, divisor)
