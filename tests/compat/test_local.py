"""The drop-in modules for local norms: h4096, fused_parallel and flashinfer."""

import pytest
import torch

from gradients import assert_gradients, gradients_of
from normfuse.compat import flashinfer, h4096
from normfuse.compat.fused_parallel import rmsnorm_fused_parallel
from normfuse.runtime import objects
from normfuse.runtime.backends import BACKENDS
from oracle import assert_fp8, assert_norm, assert_same_bits, randn, scales_of


@pytest.fixture
def requests(device, monkeypatch):
    """The flat arguments of each norm that reaches the backend."""
    seen, backend = [], BACKENDS[device]
    spy = backend._replace(norm=lambda *flat: (seen.append(flat), backend.norm(*flat)))
    monkeypatch.setitem(BACKENDS, device, spy)
    return seen


def test_h4096_writes_only_its_output(device, requests):
    x, residual = randn(2, 3, 4096, device=device) * 0.002  # small, so that eps matters
    weight, before = randn(4096, device=device), torch.stack([x, residual])
    y = h4096.fused_add_rmsnorm_h4096(x, residual, weight)
    assert_norm(y, x, residual, weight, 1e-5)
    assert_same_bits(h4096.run(weight=weight, residual=residual, hidden_states=x), y)
    assert_same_bits(torch.stack([x, residual]), before)
    assert sum(isinstance(argument, torch.Tensor) for argument in requests[0]) == 4


def test_h4096_keeps_gradients(device):
    x, residual, d_out = randn(3, 2, 4096, device=device)
    tensors = [t.clone().requires_grad_() for t in (x, residual, x[0])]
    found = gradients_of([h4096.run(*tensors)], tensors, [d_out])
    assert_gradients(found, *tensors, 1e-5, d_out, saved=x + residual)


def test_h4096_on_the_cpu_and_with_bad_input():
    x = randn(2, 4096)
    assert_norm(h4096.run(x, x, x[0]), x, x, x[0], 1e-5)
    assert h4096.run(x[:0], x[:0], x[0]).shape == (0, 4096)
    with pytest.raises(TypeError, match="hidden_states has dtype float16, but must be bfloat16"):
        h4096.run(x.half(), x.half(), x[0].half())
    with pytest.raises(TypeError, match="weight has dtype float32"):
        h4096.run(x, x, x[0].float())
    with pytest.raises(ValueError, match=r"hidden_states has shape .* width 4096"):
        h4096.run(x[:, :2048], x[:, :2048], x[0, :2048])
    with pytest.raises(ValueError, match="residual has shape"):
        h4096.run(x, x[:1], x[0])


def check_fused_parallel(function, device, *eps_and_pdl):
    packed = randn(3, 2112, device=device) * 0.01
    before, w1, w2 = packed.clone(), randn(1536, device=device), randn(512, device=device)
    x1, x2, y1 = packed[:, :1536], packed[:, 1536:2048], packed.new_empty(3, 1536)
    assert function(x1, w1, y1, x2, w2, x2, *eps_and_pdl) is None
    assert_norm(y1, x1, None, w1, *eps_and_pdl[:1])
    assert_norm(x2, before[:, 1536:2048], None, w2, *eps_and_pdl[:1])
    x2.copy_(before[:, 1536:2048])
    assert_same_bits(packed, before)
    with pytest.raises(TypeError, match="output1 must be a tensor"):
        function(x1, w1, None, x2, w2, x2, *eps_and_pdl)


@pytest.mark.parametrize("eps_and_pdl", [(), (1e-3, True)], ids=str)
def test_fused_parallel(device, eps_and_pdl):
    check_fused_parallel(rmsnorm_fused_parallel, device, *eps_and_pdl)


@pytest.mark.parametrize("pdl", [False, True])
def test_the_object_exports_fused_parallel(use_backend, pdl):
    device = use_backend("aot")
    check_fused_parallel(objects.require().rmsnorm_fused_parallel, device, 1e-3, pdl)


@pytest.mark.parametrize(("prefix", "offset"), [("", 0.0), ("gemma_", 1.0)])
def test_flashinfer_norms(device, prefix, offset):
    rmsnorm, fused = (getattr(flashinfer, prefix + n) for n in ("rmsnorm", "fused_add_rmsnorm"))
    x, residual = randn(2, 3, 2, 256, device=device)
    weight, out = randn(256, device=device), torch.empty_like(x)
    assert_norm(rmsnorm(x * 1e-3, weight), x * 1e-3, None, weight, weight_offset=offset)
    assert rmsnorm(x, weight, 0.1, out) is out
    assert_norm(out, x, None, weight, 0.1, weight_offset=offset)
    y, total = x.clone(), residual.clone()
    assert fused(y, total, weight, 0.1) is None
    assert_norm(y, x, residual, weight, 0.1, total, weight_offset=offset)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("on_device", [False, True])
def test_flashinfer_static_scales(device, dtype, on_device):
    x, residual = randn(2, 3, 200, device=device)
    weight, out = randn(200, device=device), torch.empty_like(x, dtype=dtype)
    scale = torch.tensor([2**-7], device=device) if on_device else 2**-7
    assert flashinfer.rmsnorm_quant(out, x, weight, scale, 0.1) is None
    assert_fp8(out, flashinfer.rmsnorm(x, weight, 0.1), 2**-7)

    y, total, before = x.clone(), residual.clone(), x.clone()
    flashinfer.fused_add_rmsnorm(y, total, weight, 0.1)
    assert flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, scale, 0.1) is None
    assert_fp8(out, y, 2**-7)
    assert_same_bits(residual, total)
    assert_same_bits(x, before)


def block_quant_arguments(device, rows=5, width=384):
    x, residual, y = randn(3, rows, width, device=device)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = torch.full((width // 128, (rows + 3) // 4 * 4), -1.0, device=device)
    return out, scales, y, x, residual, randn(width, device=device)


@pytest.mark.parametrize("rows", [0, 4, 5])
def test_flashinfer_block_scales(device, rows):
    out, scales, y, x, residual, weight = arguments = block_quant_arguments(device, rows)
    old_x, old_residual = x.clone(), residual.clone()
    assert flashinfer.fused_add_rmsnorm_fp8_block_quant(*arguments, 0.1) is None
    assert_norm(y, old_x, old_residual, weight, 0.1, residual)
    assert_same_bits(x, old_x)
    assert_same_bits(scales[:, :rows].t(), scales_of(y, 128))
    assert_fp8(out, y, scales_of(y, 128))
    assert scales[:, rows:].eq(-1).all()


@pytest.mark.parametrize(("enable_pdl", "expected"), [(None, True), (True, True), (False, False)])
def test_flashinfer_pdl(simulator, enable_pdl, expected):
    simulator.executes = False
    out, _, _, x, residual, weight = arguments = block_quant_arguments("cpu")
    calls = {
        "rmsnorm": (x, weight),
        "gemma_rmsnorm": (x, weight),
        "fused_add_rmsnorm": (x, residual, weight),
        "gemma_fused_add_rmsnorm": (x, residual, weight),
        "rmsnorm_quant": (out, x, weight, 1.0),
        "fused_add_rmsnorm_quant": (out, x, residual, weight, 1.0),
        "fused_add_rmsnorm_fp8_block_quant": arguments,
    }
    for name in flashinfer.__all__:
        getattr(flashinfer, name)(*calls[name], enable_pdl=enable_pdl)
    assert [launch.pdl for launch in simulator.launches] == [expected] * len(calls)


def test_flashinfer_bad_input():
    out, scales, y, x, residual, weight = block_quant_arguments("cpu")
    with pytest.raises(ValueError, match=r"block_scale has shape \[8, 3\], but .* \[3, 8\]"):
        flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scales.t(), y, x, residual, weight)
    with pytest.raises(TypeError, match="scale must be a number"):
        flashinfer.rmsnorm_quant(out, x, weight, "row")
    with pytest.raises(TypeError, match="has dtype bfloat16, but must be float8_e4m3fn"):
        flashinfer.rmsnorm_quant(y, x, weight, 1.0)
