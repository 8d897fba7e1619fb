"""Bad input gets the same error from Python and from the object, and nothing is written."""

import itertools
from fractions import Fraction

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from normfuse import Fp8, Quantized, add_rms_norm, dual_rms_norm, rms_norm, rms_norm_fp8
from normfuse.ops import norm
from normfuse.runtime import eager, overlap
from oracle import assert_same_bits, randn

pytestmark = pytest.mark.quick

E4M3 = torch.float8_e4m3fn
APART = ", but an output must be apart from every argument, or exactly the input it replaces"


def misaligned(row):
    """A tensor like `row` that starts on an odd address."""
    memory = torch.zeros(row.nbytes + 1, dtype=torch.uint8, device=row.device)
    return row.new_empty(0).set_(memory.untyped_storage()[1:], 0, row.shape)


# Each call gets x, r and y of [4, 256] and w of [256], all bf16.
CASES = [
    (lambda x, r, w, y: rms_norm(x.int(), out=y), TypeError, "x has dtype int32, but must be bfloat16, float16 or float32"),
    (lambda x, r, w, y: rms_norm(x.double()), TypeError, "x has dtype float64, but must be bfloat16, float16 or float32"),
    (lambda x, r, w, y: rms_norm(x[0, 0]), ValueError, "x has no dimensions, but must have at least one"),
    (lambda x, r, w, y: rms_norm(w[:1].expand(2**20 + 1)), ValueError, "x has width 1048577, but may have at most 1048576"),
    (lambda x, r, w, y: rms_norm(x, w.half(), out=y), TypeError, "weight has dtype float16, but must be bfloat16 or float32"),
    (lambda x, r, w, y: rms_norm(x.float(), w), TypeError, "weight has dtype bfloat16, but must be float32"),
    (lambda x, r, w, y: rms_norm(x, w[1:], out=y), ValueError, "weight has shape [255], but must have shape [256]"),
    (lambda x, r, w, y: rms_norm(x[:0], w[None]), ValueError, "weight has shape [1, 256], but must have shape [256]"),
    (lambda x, r, w, y: rms_norm(x, out=y.float()), TypeError, "out has dtype float32, but must be bfloat16"),
    (lambda x, r, w, y: rms_norm(x, out=y[:3]), ValueError, "out has shape [3, 256], but must have shape [4, 256]"),
    (lambda x, r, w, y: rms_norm(x, w, -1.5, out=y), ValueError, "eps is -1.5, but must be finite and not negative"),
    (lambda x, r, w, y: rms_norm(x, w, float("nan"), out=y), ValueError, "eps is nan, but must be finite and not negative"),
    (lambda x, r, w, y: rms_norm(x, w, Fraction(-1, 2), out=y), ValueError, "eps is -0.5, but must be finite and not negative"),
    (lambda x, r, w, y: rms_norm(w.view([1] * 64 + [256])), ValueError, "x has 65 dimensions, but may have at most 64"),
    (lambda x, r, w, y: rms_norm(x, misaligned(w), out=y), ValueError, "weight starts at an address that is no multiple of its element size"),
    (lambda x, r, w, y: rms_norm(x, out=y, rstd_out=w[:4]), TypeError, "rstd has dtype bfloat16, but must be float32"),
    (lambda x, r, w, y: rms_norm(x, w, None, out=y), TypeError, "eps must be a number"),
    (lambda x, r, w, y: rms_norm(x, w, weight_offset=1e39), ValueError, "weight_offset is 1e+39, but must be finite"),
    (lambda x, r, w, y: add_rms_norm(x, r, multiplier=float("inf")), ValueError, "multiplier is inf, but must be finite"),
    (lambda x, r, w, y: add_rms_norm(x, r[:1], out=y), ValueError, "residual has shape [1, 256], but must have shape [4, 256]"),
    (lambda x, r, w, y: add_rms_norm(x, r.float(), out=y, residual_out=r), TypeError, "residual_out has dtype bfloat16, but must be float32"),
    (lambda x, r, w, y: add_rms_norm(x, r, out=r), ValueError, "out overlaps residual" + APART),
    (lambda x, r, w, y: add_rms_norm(x, r, residual_out=x), ValueError, "residual_out overlaps x" + APART),
    (lambda x, r, w, y: add_rms_norm(x, x, out=x, residual_out=x), ValueError, "out overlaps residual" + APART),
    (lambda x, r, w, y: add_rms_norm(x, r, out=y, residual_out=y), ValueError, "out overlaps residual_out" + APART),
    (lambda x, r, w, y: rms_norm(x[:3], out=x[1:]), ValueError, "out overlaps x" + APART),
    (lambda x, r, w, y: rms_norm(x, y[2], out=y), ValueError, "out overlaps weight" + APART),
    (lambda x, r, w, y: rms_norm(x, out=y[:1].expand(4, 256)), ValueError, "out has elements that share memory, but an output's must be distinct"),
    (lambda x, r, w, y: dual_rms_norm(x, w, r.half(), None, out1=y), TypeError, "x2 has dtype float16, but must be bfloat16"),
    (lambda x, r, w, y: dual_rms_norm(x, w, r, w[:8], out1=y), ValueError, "weight2 has shape [8], but must have shape [256]"),
    (lambda x, r, w, y: dual_rms_norm(x, w, r, w, eps2=-1, out1=y), ValueError, "eps2 is -1, but must be finite and not negative"),
    (lambda x, r, w, y: dual_rms_norm(x, w, r, w, out1=r, out2=y), ValueError, "out1 overlaps x2" + APART),
    (lambda x, r, w, y: rms_norm_fp8(x[:, :200]), ValueError, "block scales need a width that is a multiple of 128, but the width is 200"),
    (lambda x, r, w, y: rms_norm_fp8(x[:, :0], quant=Fp8("row")), ValueError, "row scales need at least one column, but the width is 0"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(0.0)), ValueError, "scale is 0, but must be from 2^-126 to 2^126"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(w.float())), ValueError, "scale has 256 elements, but must have one"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(w[0])), TypeError, "scale has dtype bfloat16, but must be float32"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(1.0, power_of_two=True)), ValueError, "a static scale cannot be rounded to a power of two"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(1.0, least_scale=0.5)), ValueError, "a static scale cannot have a least_scale"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8("row", least_scale=-1.0)), ValueError, "least_scale is -1, but must be finite and not negative"),
    (lambda x, r, w, y: rms_norm_fp8(x, out=Quantized(y)), TypeError, "values has dtype bfloat16, but must be float8_e4m3fn"),
    (lambda x, r, w, y: rms_norm_fp8(x, out=Quantized(y.to(E4M3), y.float())), ValueError, "scales has shape [4, 256], but must have shape [4, 2]"),
]  # fmt: skip

# These never reach the object.
PYTHON_CASES = [
    (lambda x, r, w, y: rms_norm([1.0]), TypeError, "x must be a tensor, not list"),
    (lambda x, r, w, y: rms_norm(x, 1e-6, out=y), TypeError, "weight must be a tensor, not float"),
    (lambda x, r, w, y: add_rms_norm(x, None, out=y), TypeError, "residual must be a tensor, not None"),
    (lambda x, r, w, y: dual_rms_norm(x, w, None, w), TypeError, "x2 must be a tensor, not None"),
    (lambda x, r, w, y: rms_norm(x, w.to_sparse(), out=y), TypeError, "weight is sparse or nested, but must be a dense tensor"),
    (lambda x, r, w, y: rms_norm(x.to_sparse()), TypeError, "x is sparse or nested, but must be a dense tensor"),
    (lambda x, r, w, y: add_rms_norm(x.float().to_sparse_csr(), r), TypeError, "x is sparse or nested, but must be a dense tensor"),
    (lambda x, r, w, y: rms_norm(x, w.to("meta"), out=y), ValueError, "weight is on meta, but must be on {device}"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant="row"), TypeError, "quant must be a normfuse.Fp8, Mx, Nvfp4 or Int8, not str"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8("tile")), ValueError, 'scale is "tile", but must be "block", "row", a number or a tensor'),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(e5m2=True)), ValueError, 'e5m2 needs a static scale, but scale is "block"'),
    (lambda x, r, w, y: rms_norm_fp8(x, out=y), TypeError, "out must be a normfuse.Quantized, not Tensor"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(1.0, e5m2=True), out=Quantized(y.to(E4M3))), TypeError, "values has dtype float8_e4m3fn, but must be float8_e5m2"),
    (lambda x, r, w, y: rms_norm_fp8(x, quant=Fp8(1.0), out=Quantized(None, None, y)), TypeError, "values must be a tensor, not None"),
    (lambda x, r, w, y: rms_norm(x, w, 10**30, out=y), ValueError, "eps does not fit in 64 bits, so it must be given as a float"),
    (lambda x, r, w, y: add_rms_norm(x, r, out=False, residual_out=False), TypeError, "out must be a tensor, not bool"),
    (lambda x, r, w, y: rms_norm(x, w.clone().requires_grad_(), out=False), TypeError, "out must be a tensor, not bool"),
]  # fmt: skip


def assert_refused(device, call, kind, message):
    memory = randn(13, 256, device=device)
    before = memory.clone()
    with pytest.raises(kind) as caught:
        call(memory[:4], memory[4:8], memory[8], memory[9:])
    assert str(caught.value) == message.format(device=device)
    assert_same_bits(memory, before)


@pytest.fixture
def objects_own_errors(monkeypatch):
    """Python would otherwise look for a clearer error, and so hide the object's."""
    for module in (eager, norm):
        monkeypatch.setattr(module, "explain", lambda error, *_: error)


@pytest.mark.parametrize("case", CASES + PYTHON_CASES, ids=lambda case: case[2][:40])
def test_every_path_gives_the_same_error(device, case):
    assert_refused(device, *case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[2][:40])
def test_the_object_gives_that_error_by_itself(use_backend, objects_own_errors, case):
    assert_refused(use_backend("aot"), *case)


def test_any_real_number_serves_as_a_scalar(device):
    x = randn(2, 64, device=device)
    for eps in (Fraction(1, 4), numpy.float32(0.25)):
        assert_same_bits(
            rms_norm(x, None, eps, multiplier=2), rms_norm(x, None, 0.25, multiplier=2.0)
        )


@pytest.mark.parametrize("role", ["x", "residual", "weight"])
def test_a_wrapper_subclass_in_any_role_gets_to_run_the_call(device, role):
    """It has no memory of its own to hand to a kernel."""
    x, residual, other = randn(3, 4, 256, device=device)
    tensors = {"x": x, "residual": residual, "weight": x[0].clone()}
    second = other[0] if role == "weight" else other
    y, _ = add_rms_norm(**tensors | {role: TwoTensor(tensors[role].clone(), second.clone())})
    assert_same_bits(y.a, add_rms_norm(**tensors)[0])
    assert_same_bits(y.b, add_rms_norm(**tensors | {role: second})[0])


def views(sizes):
    strides = st.lists(st.integers(0, 14), min_size=len(sizes), max_size=len(sizes))
    return st.tuples(strides, st.integers(0, 40))


def elements(sizes, strides, start):
    indices = itertools.product(*map(range, sizes))
    return [start + sum(map(int.__mul__, index, strides)) for index in indices]


@settings(max_examples=300)
@given(data=st.data())
def test_overlap_is_decided_exactly(use_backend, objects_own_errors, data):
    """Against a list of every element, for Python's check and for the object's."""
    device = use_backend("aot")
    sizes = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    first, second = data.draw(views(sizes)), data.draw(views(sizes))
    read, written = elements(sizes, *first), elements(sizes, *second)
    legal = len(set(written)) == len(written) and (read == written or not set(read) & set(written))
    memory = randn(200, device=device)
    x, out = memory.as_strided(sizes, *first), memory.as_strided(sizes, *second)
    uses = overlap.Use("x", x), overlap.Use("out", out, True, "x")
    for call in (lambda: overlap.check_overlaps(uses), lambda: rms_norm(x, out=out)):
        if legal:
            call()
        else:
            with pytest.raises(ValueError, match=r"overlaps|share memory"):
                call()
