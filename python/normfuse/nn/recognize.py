"""Which of our norms a module is, going by its results and gradients on random inputs."""

import inspect
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from normfuse.nn.module import DEFAULT_EPS
from normfuse.nn.probe import Doubt, Probe
from normfuse.ops.options import option_flags
from normfuse.runtime import reference
from normfuse.runtime.request import Request

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_ROWS = 16
# A module may treat an input by its shape, so the rows come in each of these.
_LEADING = (16,), (2, 8), (16, 1), (1, 16), (2, 2, 4), (2, 2, 2, 2), ()
MOST_LEADING = max(map(len, _LEADING))
_ANY_WIDTHS = 96, 160  # for a norm with no weight


class Form(NamedTuple):
    """What a module computes, in the terms of our functions."""

    eps: float
    weight_offset: float
    group_size: int | None
    second: Literal["residual", "silu", "sigmoid", None]  # its second input, or that gate's kind
    gate_first: bool
    round_before_weight: bool = False
    round_sum: bool = True
    shape: tuple[int, ...] = ()  # the last dimensions of x, or none if any width will do
    names: tuple[str, ...] = ()  # of its inputs
    leading: tuple[int, ...] = ()  # the counts of leading dimensions that it takes
    second_is_optional: bool = False
    rounds_alike: bool = True  # in 16 bits
    takes_weights_dtype: bool = False  # a 16-bit weight gives its result that dtype, as in T5


class _Sample(NamedTuple):
    weight: Any
    inputs: list[Tensor]

    def cast(self, dtype: torch.dtype, weight_dtype: torch.dtype) -> "_Sample":
        weight = None if self.weight is None else self.weight.to(weight_dtype)
        return _Sample(weight, [each.to(dtype) for each in self.inputs])

    def led_by(self, leading: tuple[int, ...]) -> "_Sample":
        rows = [each[: prod(leading)].view(*leading, *each.shape[1:]) for each in self.inputs]
        return _Sample(self.weight, rows)


def _random(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=FP32)


def _sample(shape: tuple[int, ...], has_weight: bool, count: int, exponents: range) -> _Sample:
    """The rows differ in size, so that eps matters in some and not in others. A gate would
    saturate, so the second input only shrinks."""
    sizes = torch.logspace(exponents.start, exponents.stop, _ROWS, dtype=FP32)
    inputs = [_random(_ROWS, *shape, seed=seed) for seed in range(count)]
    for each, size in zip(inputs, (sizes, sizes.clamp(max=1)), strict=False):
        each *= size.view(-1, *[1] * len(shape))
    weight = _random(*shape, seed=2).requires_grad_() if has_weight else None
    return _Sample(weight, [each.requires_grad_() for each in inputs])


def _expected(form: Form, sample: _Sample) -> list[Tensor]:
    like, dims = sample.inputs[0], len(form.shape) or 1
    x, *others = (each.flatten(-dims) for each in sample.inputs)
    r = Request(
        weight=None if sample.weight is None else sample.weight.flatten(), eps=form.eps,
        weight_offset=form.weight_offset, group_size=form.group_size or 0,
        flags=option_flags(form.round_sum, form.round_before_weight, False),
    )  # fmt: skip
    if others and form.second == "residual":
        results = [reference.result(x, r._replace(residual=others[0])), x + others[0]]
    elif others:
        r = r._replace(gate=others[0], gate_first=form.gate_first, sigmoid=form.second == "sigmoid")
        results = [reference.result(x, r)]
    else:
        results = [reference.result(x, r)]
    return [each.view(like.shape) for each in results]


def _agree(found: Any, expected: list[Any], dims: int, tolerance: float = 2e-5) -> bool:
    """In fp32, closely in every row. In 16 bits, nearly always to the bit."""
    found = list(found) if isinstance(found, tuple | list) else [found]
    if len(found) != len(expected):
        return False
    for a, b in zip(found, expected, strict=True):
        if not isinstance(a, Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        a, b = a.flatten(-dims), b.flatten(-dims)
        if b.dtype == FP32:
            is_close = ((a - b).abs() <= tolerance * b.abs().amax(-1, keepdim=True)).all()
        else:  # rounding in another place changes about a quarter of them
            is_close = (a != b).float().mean() < 0.02
        if not is_close:
            return False
    return True


def _gradients(results: Any, sample: _Sample) -> list[Any]:
    results = results if isinstance(results, tuple | list) else [results]
    incoming = [_random(*each.shape, seed=3 + i) for i, each in enumerate(results)]
    leaves = [each for each in (sample.weight, *sample.inputs) if each is not None]
    try:
        return list(torch.autograd.grad(results, leaves, incoming))
    except RuntimeError:  # it cuts one of them off
        return []


def _candidates(probe: Probe, shape: tuple[int, ...], count: int) -> Iterator[Form]:
    width, numbers = prod(shape), sorted(probe.numbers | {0.0})
    groups = [None, *(n for n in sorted(probe.sizes) if 1 < n < width and width % n == 0)]
    seconds: list[Any] = [(None, False)]
    if count == 2:
        seconds = [("residual", False), *product(("silu", "sigmoid"), (False, True))]
    # An eps too small to show in the results still keeps a row of zeros from NaN, so 0 comes last.
    epsilons = [*reversed(numbers), DEFAULT_EPS]
    for eps, offset, group, second in product(epsilons, numbers, groups, seconds):
        if eps >= 0 and not (group and second[0] == "residual"):
            yield Form(eps, offset, group, second[0], second[1], shape=shape)


def _input_names(module: Module) -> tuple[str, ...]:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    are_plain = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    if not are_plain or len(parameters) not in (1, 2):
        raise Doubt("its forward takes more than a tensor and a gate or residual")
    return tuple(each.name for each in parameters)


def _find_formula(probe: Probe, sample: _Sample, shape: tuple[int, ...]) -> Form:
    for leading in _LEADING:
        shaped = sample.led_by(leading)
        if (found := probe(shaped.weight, *shaped.inputs)) is not None:
            break
    else:
        raise Doubt("it does not run on the CPU")
    for form in _candidates(probe, shape, len(sample.inputs)):
        if _agree(found, expected := _expected(form, shaped), len(shape)):
            if _agree(_gradients(found, shaped), _gradients(expected, shaped), len(shape), 1e-3):
                return form
            raise Doubt("its gradients differ")
    raise Doubt("its results differ")


def _with_ways_to_call(probe: Probe, sample: _Sample, form: Form) -> Form:
    """Every way that it can be called must give the formula's results."""

    def runs(one: _Sample, training: bool = True) -> bool:
        found = probe(one.weight, *one.inputs, training=training)
        if found is not None and not _agree(found, _expected(form, one), len(form.shape)):
            raise Doubt("its results depend on the input's shape, or on how it is called")
        return found is not None

    failed = {len(leading) for leading in _LEADING if not runs(sample.led_by(leading))}
    taken = sorted({len(leading) for leading in _LEADING} - failed)
    usual = sample.led_by(next((each for each in _LEADING if len(each) in taken), ()))
    if not runs(usual, training=False):
        raise Doubt("it does not run in eval mode")
    if sample.weight is not None and len(form.shape) == 1:
        for others in (7,), (7, 7):  # it may tell channels that come first by their count
            inputs = [_random(2, *form.shape, *others, seed=0)] * len(sample.inputs)
            if form.shape != (7,) and probe(sample.weight, *inputs) is not None:
                raise Doubt("it also takes inputs whose channels come first")
    is_optional = form.second is not None and runs(usual._replace(inputs=usual.inputs[:1]))
    return form._replace(leading=tuple(taken), second_is_optional=is_optional)


def _with_rounding(probe: Probe, sample: _Sample, form: Form) -> Form:
    sample = sample.led_by(next(each for each in _LEADING if len(each) in form.leading))
    narrow = probe(*_flat(sample.cast(FP32, BF16)))
    form = form._replace(takes_weights_dtype=getattr(narrow, "dtype", None) == BF16)
    halves = [sample.cast(dtype, dtype) for dtype in (BF16, FP16)]
    if form.second_is_optional:
        halves += [each._replace(inputs=each.inputs[:1]) for each in halves]
    found = [probe(*_flat(each)) for each in halves]
    for before_weight, round_sum in product((False, True), (True, False)):
        rounded = form._replace(round_before_weight=before_weight, round_sum=round_sum)
        expected = [_expected(rounded, each) for each in halves]
        if all(_agree(*pair, len(form.shape)) for pair in zip(found, expected, strict=True)):
            return rounded
    return form._replace(rounds_alike=False)


def _flat(sample: _Sample) -> tuple[Any, ...]:
    return sample.weight, *sample.inputs


def recognize(module: Module, probe: Probe, shape: tuple[int, ...], has_weight: bool) -> Form:
    """Raises Doubt if it is none of our norms. An empty `shape` stands for any width."""
    names, forms = _input_names(module), []
    with (
        torch.device("cpu"), torch.inference_mode(False), torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):  # fmt: skip
        for each in [shape] if shape else [(width,) for width in _ANY_WIDTHS]:
            sample = _sample(each, has_weight, len(names), range(-10, 6))
            form = _with_ways_to_call(probe, sample, _find_formula(probe, sample, each))
            form = _with_rounding(probe, _sample(each, has_weight, len(names), range(-1, 1)), form)
            forms.append(form._replace(shape=shape, names=names))
    if len(set(forms)) > 1:
        raise Doubt("its results depend on the input's width")
    return forms[0]
