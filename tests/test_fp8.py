"""FP8 results against plain PyTorch's quantisation of the 16-bit ones."""

import pytest
import torch

import normfuse
from normfuse import Fp8, Quantized, add_rms_norm_fp8, dual_rms_norm_fp8, rms_norm_fp8
from oracle import DTYPES, assert_norm, assert_quantized, assert_same_bits, bits, randn

RECIPES = {
    "block": Fp8(),
    "block, row-major, kept": Fp8(row_major=True, keep_unquantized=True),
    "block, power of two": Fp8(power_of_two=True),
    "row": Fp8("row", keep_unquantized=True),
    "row, power of two": Fp8("row", power_of_two=True),
    "static, saturating": Fp8(0.004),
    "static e5m2, saturating": Fp8(3e-5, e5m2=True),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, (5, 384)) for dtype in DTYPES), (DTYPES[0], (2, 7168)), (DTYPES[0], (2, 20480))],
    ids=str,
)
def test_add_norm(device, recipe, dtype, shape):
    x, residual = randn(2, *shape, dtype=dtype, device=device)
    weight = randn(shape[-1], dtype=torch.float32 if shape[0] == 5 else dtype, device=device)
    options = {"weight_offset": 1.0, "round_sum": True}
    y, total = normfuse.add_rms_norm(x, residual, weight, **options)
    assert_norm(y, x, residual, weight, **options)
    result, fp8_total = add_rms_norm_fp8(x, residual, weight, quant=RECIPES[recipe], **options)
    assert_quantized(result, y, RECIPES[recipe])
    assert_same_bits(fp8_total, total)
    assert (result.unquantized is not None) == RECIPES[recipe].keep_unquantized


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("scale", ["block", "row"])
def test_a_least_scale_raises_only_smaller_ones(device, scale, power_of_two):
    x = randn(3, 256, device=device) * torch.tensor([[1], [1e-7], [0]], device=device).bfloat16()
    quant = Fp8(scale, power_of_two, least_scale=3e-5)
    result = rms_norm_fp8(x, quant=quant)
    assert_quantized(result, normfuse.rms_norm(x), quant)
    assert result.scales[0].gt(1e-3).all()
    assert result.scales[1:].eq(2**-15 if power_of_two else 3e-5).all()


@pytest.mark.parametrize("scale", ["block", "row", "tensor"])
@pytest.mark.parametrize("columns", [slice(0, 256), slice(1, 257), slice(0, 512, 2)], ids=str)
def test_strided_heads(device, scale, columns):
    x = randn(3, 5, 512, device=device)[:, :2, columns]
    quant = Fp8(torch.tensor([0.01], device=device) if scale == "tensor" else scale)
    assert_quantized(rms_norm_fp8(x, quant=quant), normfuse.rms_norm(x), quant)


@pytest.mark.parametrize("width", [1, 111, 2050])
def test_any_width_takes_a_row_scale_and_nothing_spills(device, width):
    x = randn(3, width, device=device)
    guarded = torch.full((3, width + 16), 7, dtype=torch.uint8, device=device)
    out = Quantized(guarded[:, 8:-8].view(torch.float8_e4m3fn))
    assert_quantized(rms_norm_fp8(x, quant=Fp8("row"), out=out), normfuse.rms_norm(x), Fp8("row"))
    assert guarded[:, :8].eq(7).all() and guarded[:, -8:].eq(7).all()


@pytest.mark.parametrize("quant2", [None, Fp8("row")])
def test_dual(device, quant2):
    x1, x2 = randn(5, 1536, device=device), randn(5, 512, device=device)
    w1, w2 = randn(1536, device=device), randn(512, dtype=torch.float32, device=device)
    y1, y2 = normfuse.dual_rms_norm(x1, w1, x2, w2, eps2=0.1, weight_offset=1.0)
    first, second = dual_rms_norm_fp8(x1, w1, x2, w2, eps2=0.1, weight_offset=1.0, quant2=quant2)
    assert_quantized(first, y1, Fp8())
    assert_same_bits(second, y2) if quant2 is None else assert_quantized(second, y2, quant2)


def test_scale_layouts_hold_the_same_scales(device):
    x = torch.ones(5, 384, dtype=torch.bfloat16, device=device)
    x[:, ::128] = torch.linspace(2, 4, 15, device=device).view(5, 3)
    by_column, by_row = (rms_norm_fp8(x, quant=Fp8(row_major=major)) for major in (False, True))
    assert (by_column.scales.stride(), by_row.scales.stride()) == ((1, 8), (3, 1))
    assert by_row.scales.unique().numel() == 15
    assert_same_bits(by_column.scales, by_row.scales)
    assert_quantized(by_column, normfuse.rms_norm(x), Fp8())


def test_scale_is_rounded_before_quantising(device):
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=device)
    result = rms_norm_fp8(x, quant=Fp8(power_of_two=True))
    assert result.scales.item() == 2**-8
    assert result.values.float().unique().tolist() == [256]


@pytest.mark.parametrize("scale", ["block", "row"])
def test_zeros_get_the_least_scale_and_nan_is_not_hidden(device, scale):
    x = torch.zeros(2, 128, dtype=torch.bfloat16, device=device)
    x[1, 0] = float("nan")
    result = rms_norm_fp8(x, quant=Fp8(scale))
    assert result.scales[0].item() == pytest.approx(1e-10 / 448, rel=1e-6, abs=0)
    assert result.values[0].float().eq(0).all()
    assert result.scales[1].isnan().all() and result.values[1].float().isnan().all()


@pytest.mark.parametrize("scale", ["block", "row"])
def test_bytes_and_scales_do_not_depend_on_the_batch(device, scale):
    x = randn(2000 if device.type == "cuda" else 130, 512, device=device)
    alone, batch = rms_norm_fp8(x[-1:], quant=Fp8(scale)), rms_norm_fp8(x, quant=Fp8(scale))
    assert_same_bits(batch.values[-1:], alone.values)
    assert_same_bits(batch.scales[-1:], alone.scales)


def test_a_result_can_be_written_again(device):
    first, second = randn(2, 3, 256, device=device)
    quant = Fp8(keep_unquantized=True)
    result = rms_norm_fp8(first, quant=quant)
    again = rms_norm_fp8(second, quant=quant, out=result)
    assert all(old is new for old, new in zip(result, again, strict=True))
    assert_quantized(result, normfuse.rms_norm(second), quant)


def test_no_rows(device):
    result = rms_norm_fp8(randn(0, 256, device=device))
    assert (result.values.shape, result.scales.shape) == ((0, 256), (0, 2))


def test_gradients_are_not_dropped(device):
    with pytest.raises(RuntimeError, match="FP8 outputs don't support automatic differentiation"):
        rms_norm_fp8(randn(2, 128, device=device).requires_grad_())


@pytest.fixture
def leftovers(monkeypatch):
    """Makes torch fill each new tensor with NaN, as the worst that freed memory could hold."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_zero_padding(scales):
    rows, groups = scales.shape
    padded = scales.as_strided((groups, -(-rows // 4) * 4), (scales.stride(1), 1))
    assert (padded[:, :rows] > 0).all() and not bits(padded[:, rows:]).any()


@pytest.mark.parametrize("rows", [1, 4, 7])
def test_block_scales_are_padded_with_zeros(device, group, leftovers, rows):
    x, weight = randn(rows, 256, device=device), randn(128, device=device)
    results = [rms_norm_fp8(x), add_rms_norm_fp8(x, x)[0], rms_norm_fp8(x, out=rms_norm_fp8(x))]
    results += dual_rms_norm_fp8(x, None, x, None, quant2=Fp8())
    settings = {"max_tokens": rows, "hidden": 256, "device": device, "transport": "torch"}
    with normfuse.Communicator(group, **settings) as comm:
        results += [comm.all_reduce_rms_norm(x, x, None, quant=Fp8())[0]]
        results += [comm.reduce_scatter_rms_norm(x, x, None, quant=Fp8())[0]]
        results += [comm.all_gather_dual_rms_norm(x, weight, weight, quant=Fp8())[1]]
    for result in results:
        assert_zero_padding(result.scales)


def test_one_compiled_graph_pads_any_row_count_with_zeros(use_backend, leftovers):
    device = use_backend("aot")
    torch.compiler.reset()
    compiled = torch.compile(rms_norm_fp8, backend="aot_eager", dynamic=True, fullgraph=True)
    for rows in (8, 5, 2):
        with torch.compiler.set_stance("default" if rows == 8 else "fail_on_recompile"):
            assert_zero_padding(compiled(randn(rows, 256, device=device)).scales)
