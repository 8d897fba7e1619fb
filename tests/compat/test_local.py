"""The drop-in modules for local norms: h4096, fused_parallel and flashinfer."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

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


WRITERS = {name: getattr(flashinfer, name) for name in flashinfer.__all__}
WRITERS["fused_parallel"] = rmsnorm_fused_parallel


def writers_arguments(name, device):
    """Those of a call that writes to the caller's tensors, the same ones every time."""
    torch.manual_seed(0)
    out, _, y, x, residual, weight = arguments = block_quant_arguments(device)
    out.zero_()
    scale = torch.tensor([0.01], device=device)
    codes = torch.zeros(5, 192, dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    block_scales = torch.zeros(5, 24, device=device).to(torch.float8_e4m3fn)
    return {
        "rmsnorm": (x, weight, 0.1, y),
        "gemma_rmsnorm": (x, weight, 0.1, y),
        "fused_add_rmsnorm": (x, residual, weight),
        "gemma_fused_add_rmsnorm": (x, residual, weight),
        "rmsnorm_quant": (out, x, weight, scale),
        "fused_add_rmsnorm_quant": (out, x, residual, weight, scale),
        "fused_add_rmsnorm_fp8_block_quant": arguments,
        "rmsnorm_fp4quant": (x, weight, codes, block_scales),
        "add_rmsnorm_fp4quant": (x, residual, weight, codes, block_scales),
        "fused_parallel": (x, weight, y, residual, weight, residual),
    }[name]


@pytest.mark.parametrize(("enable_pdl", "expected"), [(None, True), (True, True), (False, False)])
def test_pdl(simulator, enable_pdl, expected):
    simulator.executes = False
    for name, function in WRITERS.items():
        function(*writers_arguments(name, "cpu"), enable_pdl=enable_pdl)
    assert [launch.pdl for launch in simulator.launches] == [expected] * len(WRITERS)


def check_parameters(name, function, device, is_chosen):
    """The other tests hold the calls on plain tensors to the oracle."""
    plain = writers_arguments(name, device)
    given = [
        torch.nn.Parameter(each) if torch.is_tensor(each) and is_chosen(each) else each
        for each in writers_arguments(name, device)
    ]
    result = function(*given)
    if isinstance(returned := WRITERS[name](*plain), tuple):
        assert result[0] is given[-2] and result[1] is given[-1]
    else:
        assert result is (None if returned is None else given[-1])
    for found, expected in zip(given, plain, strict=True):
        if torch.is_tensor(found):
            assert_same_bits(found, expected)


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_that_writes_takes_parameters_with_grad_mode_on(device, name):
    check_parameters(name, WRITERS[name], device, lambda tensor: True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_that_writes_compiles_with_parameters_as_weights(use_backend, name):
    torch.compiler.reset()
    compiled = torch.compile(WRITERS[name], fullgraph=True, backend="aot_eager")
    check_parameters(name, compiled, use_backend("torch"), lambda tensor: tensor.dim() == 1)


def test_flashinfer_runs_between_layers_and_spoils_no_saved_tensor_silently():
    layer, weight = torch.nn.Linear(64, 64), torch.nn.Parameter(torch.randn(64))
    x, residual = layer(torch.randn(3, 64)).exp(), torch.randn(3, 64)  # exp saves its result
    before = x.detach().clone(), residual.clone()
    flashinfer.fused_add_rmsnorm(x, residual, weight)
    assert_norm(x, *before, weight, 1e-6, residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer(x).sum().backward()


def test_flashinfer_keeps_gradients_where_it_allocates(device):
    x, d_out = randn(2, 3, 256, device=device)
    tensors = [t.clone().requires_grad_() for t in (x, x[0])]
    d_x, d_weight = gradients_of([flashinfer.rmsnorm(*tensors)], tensors, [d_out])
    assert_gradients((d_x, None, d_weight), tensors[0], None, tensors[1], 1e-6, d_out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_flashinfer_takes_a_scale_of_any_dtype_on_any_device(device, dtype, shape):
    out, _, _, x, residual, weight = block_quant_arguments(device)
    for place in {device, torch.device("cpu")}:
        scale = torch.full(shape, 2, dtype=dtype, device=place)
        flashinfer.rmsnorm_quant(out.zero_(), x, weight, scale)
        assert_fp8(out, flashinfer.rmsnorm(x, weight), 2)
        y = x.clone()
        flashinfer.fused_add_rmsnorm(y, residual.clone(), weight)
        flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, scale)
        assert_fp8(out, y, 2)


def test_flashinfer_moves_a_scale_to_the_inputs_device():
    """The test above shows this only where there is a GPU."""
    with FakeTensorMode():
        out, _, _, x, _, weight = block_quant_arguments("meta")
        flashinfer.rmsnorm_quant(out, x, weight, torch.ones(1))
        with pytest.raises(ValueError, match="scale"):
            flashinfer.rmsnorm_quant(out, x, weight, torch.ones(2))


def test_flashinfer_backends():
    x, weight = randn(3, 64), randn(64)
    for backend in ("auto", "specialized", "cuda", "cute-dsl"):
        assert_norm(flashinfer.rmsnorm(x, weight, backend=backend), x, None, weight)
    with pytest.raises(ValueError, match="backend is 'triton', but must be one of"):
        flashinfer.rmsnorm(x, weight, backend="triton")


def test_flashinfer_bad_input():
    out, scales, y, x, residual, weight = block_quant_arguments("cpu")
    with pytest.raises(ValueError, match=r"block_scale has shape \[8, 3\], but .* \[3, 8\]"):
        flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scales.t(), y, x, residual, weight)
    with pytest.raises(TypeError, match="scale must be a number"):
        flashinfer.rmsnorm_quant(out, x, weight, "row")
    with pytest.raises(TypeError, match="has dtype bfloat16, but must be float8_e4m3fn"):
        flashinfer.rmsnorm_quant(y, x, weight, 1.0)
