"""The formulas in fp64, and comparisons element by element. It shares no code with the package."""

import torch

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [*HALVES, torch.float32]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def randn(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def bits(tensor):
    return tensor.detach().view(INTEGERS[tensor.element_size()]).contiguous()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differs = bits(actual).cpu() != bits(expected).cpu()
    assert not differs.any(), f"{differs.sum()} elements differ, first at {differs.nonzero()[0]}"


def norm(
    x,
    residual=None,
    weight=None,
    eps=1e-6,
    *,
    multiplier=1.0,
    weight_offset=0.0,
    round_sum=False,
    round_before_weight=False,
):
    """(y, the sum), both fp64, and neither rounded at the end."""
    u = total = multiplier * x.double()
    if residual is not None:
        u = total = total + residual.double()
        if round_sum:
            u = total.to(residual.dtype).double()
    n = u / (u.square().mean(-1, keepdim=True) + eps).sqrt()
    if round_before_weight:
        n = n.to(x.dtype).double()
    return n if weight is None else n * (weight.double() + weight_offset), total


def ulps(actual, exact):
    """Each element's distance from the exact value, in units of its own last place."""
    info = torch.finfo(actual.dtype)
    unit = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return (actual.double() - exact).abs() / unit


def assert_accurate(actual, exact, dtype, round_before_weight=False):
    """16 bits: within one ulp (two if rounded twice), 99.9% exactly rounded. fp32: eight ulps."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    if actual.numel() == 0:
        return
    worst = ulps(actual, exact).max().item()
    assert worst <= (8 if dtype == torch.float32 else 2.5 if round_before_weight else 1), worst
    if dtype != torch.float32:
        assert ulps(actual, exact.to(dtype).double()).max() <= 1 + round_before_weight
        misrounded = (actual != exact.to(dtype)).sum().item()
        assert misrounded <= max(2, actual.numel() // 1000), f"{misrounded} of {actual.numel()}"


def assert_norm(y, x, residual=None, weight=None, eps=1e-6, residual_out=None, **options):
    exact, total = norm(x, residual, weight, eps, **options)
    assert_accurate(y, exact, x.dtype, options.get("round_before_weight", False))
    if residual_out is not None:
        assert_same_bits(residual_out, total.to(residual.dtype))


def scales_of(y, block, power_of_two=False, largest=448.0, least=0.0):
    """[rows, width / block]: the dynamic scales of a rounded y."""
    peaks = y.float().cpu().reshape(-1, y.shape[-1] // block, block).abs().amax(-1)
    scales = (peaks.clamp(min=1e-10).double() / largest).float()
    scales = scales.clamp(min=least)
    return scales.double().log2().ceil().exp2().float() if power_of_two else scales


def assert_fp8(values, y, scales):
    """The bytes are those of y / scales, but where the quotient is within 1e-6 of a tie."""
    assert values.shape == y.shape
    if y.numel() == 0:
        return
    largest, scales = torch.finfo(values.dtype).max, torch.as_tensor(scales).cpu().double()
    scales = scales.reshape(1, 1) if scales.dim() < 2 else scales
    quotient = y.cpu().double().reshape(-1, scales.shape[1], y.shape[-1] // scales.shape[1])
    quotient = (quotient / scales[..., None]).reshape(y.shape)
    low, high = (
        bits((quotient * nudge).clamp(-largest, largest).float().to(values.dtype))
        for nudge in (1 - 1e-6, 1 + 1e-6)
    )
    wrong = (bits(values).cpu() != low) & (bits(values).cpu() != high)
    assert not wrong.any(), f"{wrong.sum()} bytes are wrong, first at {wrong.nonzero()[0]}"


def assert_quantized(result, y, quant):
    """Check a normfuse.Quantized against the rounded y that it stands for."""
    scales = quant.scale
    if isinstance(scales, str):
        block = 128 if scales == "block" else y.shape[-1]
        largest = torch.finfo(result.values.dtype).max
        scales = scales_of(y, block, quant.power_of_two, largest, quant.least_scale)
        assert_same_bits(result.scales, scales)
    elif not isinstance(scales, torch.Tensor):
        scales = torch.tensor(scales, dtype=torch.float32)
    assert_fp8(result.values, y, scales)
    if quant.keep_unquantized:
        assert_same_bits(result.unquantized, y)


def expert_sum(rows, index, gates, shared=None, factor=1.0):
    """In fp32, in order, with each product rounded. Every index is -1 or a row."""
    total = torch.zeros(len(index), rows.shape[1], device=rows.device)
    for chosen, gate in zip(index.t(), gates.t(), strict=True):
        term = rows[chosen].float() * gate[:, None]
        total = torch.where(chosen[:, None] >= 0, total + term, total)
    return (total * factor if shared is None else total * factor + shared).to(rows.dtype)


def rank_sum(terms):
    """The sum over ranks: in fp32, in rank order, rounded once."""
    total = terms[0].float()
    for term in terms[1:]:
        total = total + term.float()
    return total.to(terms[0].dtype)
