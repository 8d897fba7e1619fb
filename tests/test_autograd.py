"""The backward pass against fp64 autograd, and how it behaves inside torch's."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradients import assert_gradient, assert_gradients, exact_gradients, gradients_of
from normfuse import add_rms_norm, dual_rms_norm, rms_norm
from normfuse.kernels.compiler import specialize
from normfuse.runtime import devices, jit
from normfuse.spec import kernels, variants
from normfuse.spec.jobs import WeightGradientJob
from oracle import DTYPES, HALVES, assert_norm, assert_same_bits, randn

BF16, FP32 = torch.bfloat16, torch.float32
DTYPE_PAIRS = [*((dtype, dtype) for dtype in DTYPES), *((dtype, FP32) for dtype in HALVES)]


def leaves(device, *shape, dtype=BF16, residual=None, weight=None):
    """x, a residual and a weight that all need gradients."""
    return [
        randn(*size, dtype=of or dtype, device=device).requires_grad_()
        for size, of in ((shape, dtype), (shape, residual), (shape[-1:], weight))
    ]


def like(tensor):
    return randn(*tensor.shape, dtype=tensor.dtype, device=tensor.device)


def check(x, residual, weight, eps=1e-6, incoming=None, **options):
    """Run both passes, check every gradient, and return them."""
    if residual is None:
        y, total = rms_norm(x, weight, eps, **options), None
    else:
        y, total = add_rms_norm(x, residual, weight, eps, **options)
    incoming = incoming or (like(y), None if total is None else like(total))
    found = gradients_of((y, total), (x, residual, weight), incoming)
    assert_gradients(found, x, residual, weight, eps, *incoming, saved=total, **options)
    return found


@pytest.mark.parametrize(("dtype", "residual"), DTYPE_PAIRS, ids=str)
@pytest.mark.parametrize("weight", [None, FP32], ids=str)
def test_dtypes(device, dtype, residual, weight):
    x, r, w = leaves(device, 3, 200, dtype=dtype, residual=residual, weight=weight)
    check(x, r, w)
    check(x, None, w)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.5},
        {"multiplier": -0.25},
        {"weight_offset": 1.0},
        {"round_sum": True},
        {"round_before_weight": True},
        {"pdl": False},
        {"memory_efficient": True, "eps": 0.5, "multiplier": 2.0, "weight_offset": -0.5},
    ],
    ids=str,
)
def test_options(device, options):
    x, residual, weight = leaves(device, 3, 256)
    check(x, residual, weight, **options)
    check(x, residual, None, **options)
    plain = {name: on for name, on in options.items() if name not in ("multiplier", "round_sum")}
    check(x, None, weight, **plain)


def test_the_forward_bits_are_those_of_inference(device):
    x, residual, weight = leaves(device, 3, 1024)
    options = {"multiplier": 0.5, "weight_offset": 1.0, "round_sum": True}
    y, total = add_rms_norm(x, residual, weight, 0.1, **options)
    with torch.no_grad():
        assert_norm(y, x, residual, weight, 0.1, total, **options)
        assert_same_bits(y, add_rms_norm(x, residual, weight, 0.1, **options)[0])


def width_of(tile):
    """A width that takes this tile, and leaves its last columns empty."""
    width = 2 * tile.columns + 40 if tile.loops else tile.columns - 8
    width -= not tile.aligned
    if tile.rereads:  # and whole chunks
        width = tile.columns // tile.chunks * (tile.chunks // 2 + 1) + 8
    saved = "fp32" if tile.loops else "bf16"  # 16-bit rows loop only when they are far wider
    assert variants.choose("backward", "bf16", saved, width, tile.aligned).tile == tile
    return width


@pytest.mark.parametrize("tile", kernels.BACKWARD_TILES + kernels.HALF_BACKWARD_TILES, ids=str)
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_every_tile_with_programs_that_take_several_turns(
    kernel_device, monkeypatch, tile, memory_efficient
):
    on_gpu = kernel_device.type == "cuda"
    programs = devices.sm_count(kernel_device) * tile.programs_per_sm if on_gpu else 2
    if not on_gpu:  # the scratch space caps the grid, and the simulator is slow
        monkeypatch.setattr("normfuse.runtime.eager.MAX_PARTIAL_ELEMENTS", 2 * width_of(tile))
    rows = (4 if on_gpu else 1) * programs * tile.rows + 1
    for dtype, residual in DTYPE_PAIRS if on_gpu else [(BF16, FP32 if tile.loops else BF16)]:
        tensors = leaves(kernel_device, rows, width_of(tile), dtype=dtype, residual=residual)
        check(*tensors, 0.5, memory_efficient=memory_efficient, multiplier=0.5, weight_offset=1.0)


def test_more_shares_of_the_weight_gradient_than_one_tile_sums(use_backend):
    """A pass with that many programs is slow to simulate, so this gives the sum its shares."""
    device, tile = use_backend("jit"), kernels.WEIGHT_GRADIENT_TILE
    count, width = 2 * tile.rows + 3, tile.columns + 1
    shares, total = (
        randn(count, width, dtype=FP32, device=device),
        torch.empty(width, device=device),
    )
    kernel = specialize(variants.choose("weight_gradient", "fp32", None, width, False))
    job = WeightGradientJob(shares.data_ptr(), total.data_ptr(), 1, count, width)
    jit.start(kernel, total.device, 2, False, job)
    assert_gradient(total, (shares.double().sum(0), shares.double().abs().sum(0)), total)


@pytest.mark.parametrize("shape", [(128,), (3, 1), (2, 7), (2, 3, 64), (2, 1, 2, 3, 40)], ids=str)
def test_shapes(device, shape):
    check(*leaves(device, *shape))


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_dual(device, memory_efficient):
    x1, _, w1 = leaves(device, 3, 384)
    x2, _, w2 = leaves(device, 3, 2, 64, weight=FP32)
    options = {"weight_offset": 1.0, "round_before_weight": True}
    ys = dual_rms_norm(x1, w1, x2, w2, 0.1, eps2=0.7, memory_efficient=memory_efficient, **options)
    incoming = like(x1), like(x2)
    d_x1, d_w1, d_x2, d_w2 = gradients_of(ys, (x1, w1, x2, w2), incoming)
    assert_gradients((d_x1, None, d_w1), x1, None, w1, 0.1, incoming[0], **options)
    assert_gradients((d_x2, None, d_w2), x2, None, w2, 0.7, incoming[1], **options)


def test_dual_with_one_half_unused_or_frozen(device):
    x1, x2, weight = leaves(device, 2, 64)
    d_out = like(x2)
    found = gradients_of(dual_rms_norm(x1, None, x2, weight), (x2, x1, weight), (None, d_out))
    assert_gradients(found, x2, None, weight, 1e-6, d_out)
    y1, y2 = dual_rms_norm(x1.detach(), None, x2, weight)
    assert not y1.requires_grad
    assert_gradients(gradients_of([y2], (x2, None, weight), [d_out]), x2, None, weight, 1e-6, d_out)


def test_either_incoming_gradient_may_be_absent(device):
    x, residual, weight = leaves(device, 3, 128, residual=FP32)
    check(x, residual, weight, incoming=(like(x), None), multiplier=0.5)
    d_total = like(residual)
    outputs = add_rms_norm(x, residual, weight, multiplier=0.5)
    d_x, d_residual, d_weight = gradients_of(outputs, (x, residual, weight), (None, d_total))
    assert_same_bits(d_x, (d_total / 2).to(BF16))
    assert_same_bits(d_residual, d_total)
    assert d_weight is None


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "off by one": lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]],
    "packed heads": lambda t: torch.cat([t, t], -2)[..., : t.shape[-2], :],
    "one row": lambda t: t[:1].expand(t.shape),
    "one element": lambda t: t.flatten()[0].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 2, 64), (2, 2, 2, 16)], ids=str)
def test_any_strides_and_nothing_of_the_callers_is_written(device, layout, shape):
    x, residual, weight = leaves(device, *shape)
    x, residual, d_out, d_total = (LAYOUTS[layout](t) for t in (x, residual, like(x), like(x)))
    weight = weight.repeat_interleave(2)[::2]
    owned = x, residual, weight, d_out, d_total
    before = [tensor.detach().clone() for tensor in owned]
    check(x, residual, weight, incoming=(d_out, d_total))
    check(x, None, weight, incoming=(d_out, None))
    for tensor, old in zip(owned, before, strict=True):
        assert_same_bits(tensor, old)


def test_equal_gradients_accumulate_apart(device):
    x, residual, weight = leaves(device, 2, 64)
    add_rms_norm(x, residual, weight)[0].sum().backward()
    first = residual.grad.clone()
    (3 * x).sum().backward()
    assert_same_bits(residual.grad, first)
    assert_same_bits(x.grad, first + 3)


def test_two_runs_give_the_same_bits(kernel_device):
    shape = (20011, 2048) if kernel_device.type == "cuda" else (20, 512)
    tensors = leaves(kernel_device, *shape, weight=FP32)
    incoming = like(tensors[0]), like(tensors[1])
    first = check(*tensors, incoming=incoming)
    for pdl in (True, False):
        again = gradients_of(add_rms_norm(*tensors, pdl=pdl), tensors, incoming)
        for old, new in zip(first, again, strict=True):
            assert_same_bits(new, old)


def test_the_weight_gradient_is_summed_in_fp32(device):
    x = torch.ones(4, 1024, dtype=BF16, device=device)
    weight = torch.ones_like(x[0], requires_grad=True)
    rms_norm(x, weight, 0.0).backward(x.new_tensor([[256], [1], [1], [-256]]).expand(x.shape))
    assert weight.grad.tolist() == [2] * 1024


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_frozen_inputs(device, needs):
    tensors = [t.requires_grad_(on) for t, on in zip(leaves(device, 2, 64), needs, strict=True)]
    y, total = add_rms_norm(*tensors, multiplier=0.5)
    assert total.requires_grad == any(needs[:2])
    d_out = like(y)
    y.backward(d_out)
    exact = exact_gradients(*tensors, 1e-6, d_out, saved=total, multiplier=0.5)
    for tensor, each in zip(tensors, exact, strict=True):
        assert_gradient(tensor.grad, each if tensor.requires_grad else None, tensor)


def test_frozen_inputs_cost_nothing(simulator):
    x, residual, weight = leaves("cpu", 2, 64)
    y, _ = add_rms_norm(x, residual.detach(), weight.detach(), multiplier=0.5)
    simulator.launches.clear()
    y.backward(like(y))
    (launch,) = simulator.launches
    job = launch.arguments[0]
    assert job.d_x.data and not job.d_residual.data and not job.partials


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_one_activation_and_one_float_a_row_are_saved(device, memory_efficient):
    x, residual, weight = leaves(device, 5, 64)
    options = {"memory_efficient": memory_efficient}

    def saved_bytes(function, *arguments):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            function(*arguments, **options)
        return sum(tensor.nbytes for tensor in saved)

    expected = x.nbytes + weight.nbytes + (0 if memory_efficient else 5 * 4)
    assert saved_bytes(rms_norm, x, weight) == expected
    assert saved_bytes(add_rms_norm, x, residual, weight) == expected
    assert saved_bytes(dual_rms_norm, x, weight, residual, weight) == 2 * expected
    assert saved_bytes(dual_rms_norm, x, weight, residual.detach(), None) == expected


@pytest.mark.parametrize("shape", [(0, 4096), (2, 0, 3, 64)], ids=str)
def test_no_rows(device, shape):
    x, residual, weight = leaves(device, *shape)
    y, total = add_rms_norm(x, residual, weight)
    (y.sum() + total.sum()).backward()
    assert x.grad.shape == residual.grad.shape == shape
    assert_same_bits(weight.grad, torch.zeros_like(weight))


def test_rows_past_the_end_add_nothing_when_eps_is_zero(device):
    check(*leaves(device, 3, 128), eps=0.0, memory_efficient=True)


def test_a_second_derivative_raises(device):
    x, _, weight = leaves(device, 2, 64)
    (d_x,) = torch.autograd.grad(rms_norm(x, weight).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        d_x.sum().backward()


def test_forward_mode_raises(device):
    x = randn(2, 64, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        rms_norm(forward_ad.make_dual(x, like(x)))


def test_out_with_gradients_raises_and_writes_nothing(device):
    x, residual, weight = leaves(device, 2, 64)
    out = torch.zeros_like(x)
    calls = [
        lambda: rms_norm(x, out=out),
        lambda: rms_norm(x.detach(), weight, out=out),
        lambda: rms_norm(x.detach(), out=residual),
        lambda: add_rms_norm(x.detach(), residual, residual_out=out),
        lambda: dual_rms_norm(x, None, residual.detach(), None, out2=out),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"out=\.\.\. arguments don't support automatic"):
            call()
    assert not out.any()
    with torch.no_grad():
        assert_norm(rms_norm(x, weight, out=out), x, None, weight)


@pytest.mark.parametrize("overwritten", [0, 1])
@pytest.mark.parametrize("call", ["norm", "add", "dual"])
def test_autograd_hears_of_writes_in_place(device, call, overwritten):
    a, b = tensors = [randn(2, 64, device=device) for _ in range(2)]
    product = tensors[overwritten] * like(a).requires_grad_()
    if call == "norm":
        rms_norm(a, out=tensors[overwritten])
    elif call == "add":
        add_rms_norm(a, b, out=a, residual_out=b)
    else:
        dual_rms_norm(a, None, b, None, out1=a, out2=b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, use_reentrant):
    def block(x, residual, weight):
        y, total = add_rms_norm(x, residual, weight)
        return rms_norm(y * total, weight)

    tensors = leaves(device, 3, 64)
    d_out = like(tensors[0])
    expected = gradients_of([block(*tensors)], tensors, [d_out])
    checkpoint(block, *tensors, use_reentrant=use_reentrant).backward(d_out)
    for tensor, each in zip(tensors, expected, strict=True):
        assert_same_bits(tensor.grad, each)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_autocast_changes_nothing(device, dtype):
    tensors = leaves(device, 3, 64, dtype=dtype, residual=FP32, weight=FP32)
    with torch.autocast(device.type, BF16):
        check(*tensors)
        assert rms_norm(tensors[0]).dtype == dtype


@pytest.mark.gpu
def test_both_passes_in_a_cuda_graph(kernel_device):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors = leaves(kernel_device, 300, 2048)
        d_out = like(tensors[0])
        check(*tensors, incoming=(d_out, None))
    with torch.cuda.graph(graph, stream=stream):
        outputs = add_rms_norm(*tensors)
        found = gradients_of(outputs, tensors, (d_out, None))
    d_out.copy_(like(d_out))
    graph.replay()
    assert_gradients(found, *tensors, 1e-6, d_out, saved=outputs[1])


@pytest.mark.gpu
def test_offsets_beyond_32_bits(use_backend):
    device = use_backend("aot")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.ones(1048577, 4096, dtype=BF16, device=device)
    x[-1] = like(x[-1])
    weight, row = like(x[-1]), like(x[-1:])
    (d_x,) = torch.autograd.grad(rms_norm(x.requires_grad_(), weight), x, row.expand(x.shape))
    assert_gradient(d_x[-1:], exact_gradients(x[-1:], None, weight, 1e-6, row)[0], row)
