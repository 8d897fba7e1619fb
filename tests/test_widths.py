"""What keeps every width fast: prefetches, the kernel for wide rows, and their benchmark."""

import json

import pytest
import torch

from gradients import assert_gradients, gradients_of
from normfuse import add_rms_norm, rms_norm, rms_norm_backward
from normfuse.cli import main
from normfuse.kernels import backward, forward
from normfuse.runtime import devices
from oracle import assert_norm, randn

WIDE = 8200  # the narrowest that is read twice


@pytest.fixture
def prefetched(simulator, monkeypatch):
    """prefetched(tensor) gives the ranges of its elements that kernels have asked the L2 for."""
    requests = []

    def number(value):
        value = getattr(value, "value", value)
        return value if isinstance(value, int) else value.handle.data.item()

    def prefetch(view, place, start, end, setup):
        row = number(place[0]) * number(view.outer) + number(place[1]) * number(view.inner)
        if number(end) > number(start):
            requests.append((number(view.data), row + number(start), row + number(end)))

    monkeypatch.setenv("NORMFUSE_BACKEND", "jit")
    monkeypatch.setattr(forward, "prefetch", prefetch)
    monkeypatch.setattr(backward, "prefetch", prefetch)
    return lambda tensor: sorted(span for data, *span in requests if data == tensor.data_ptr())


def test_the_forward_pass_prefetches_only_packed_rows_that_exist(prefetched, monkeypatch):
    width = 576
    monkeypatch.setattr(forward, "LEAD", 16 * (2 * width + 8))  # two rows, which are one tile
    packed, spaced, full = randn(7, width), randn(7, 2 * width)[:, :width], randn(7, 1024)
    for x in packed, spaced, full:
        assert_norm(rms_norm(x), x, None, None)
    assert prefetched(packed) == [[2 * width, 4 * width], [4 * width, 6 * width]]
    assert prefetched(spaced) == prefetched(full) == []


def test_wide_rows_are_prefetched_once_and_within_bounds(prefetched, monkeypatch):
    monkeypatch.setattr("normfuse.runtime.eager.MAX_PARTIAL_ELEMENTS", WIDE)  # so one program
    d_out, saved, d_total = (randn(2, WIDE + 8)[:, :WIDE] for _ in range(3))
    rms_norm_backward(d_out, saved, randn(WIDE), has_residual=True, d_residual_out=d_total)
    second, step = WIDE + 8, 4096
    spans = [[step, WIDE], [second, second + step], [second + step, second + WIDE]]
    assert prefetched(saved) == prefetched(d_out) == spans
    assert prefetched(d_total) == [[0, 2 * step], [second, second + 2 * step]]


@pytest.mark.parametrize("weight_dtype", [torch.float32, None], ids=str)
def test_wide_rows_with_heads_and_an_fp32_weight_or_none(kernel_device, weight_dtype):
    x, residual, d_out = randn(3, 2, 2, WIDE, device=kernel_device).transpose(1, 2)
    weight = weight_dtype and randn(WIDE, dtype=weight_dtype, device=kernel_device)
    inputs = [t if t is None else t.detach().requires_grad_() for t in (x, residual, weight)]
    y, total = add_rms_norm(*inputs)
    found = gradients_of([y], inputs, [d_out])
    assert_gradients(found, *inputs, 1e-6, d_out, saved=total)


def test_the_suite_times_each_pass_beside_a_copy(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "resolve", lambda device: torch.device("cpu"))
    path = tmp_path / "widths.json"
    assert main(["bench", "widths", "--rows", "3", "--widths", "65", "--json", str(path)]) == 0
    results = json.loads(path.read_text())["results"]
    passes = "forward", "add forward", "backward", "add backward"
    assert [result["label"] for result in results] == [f"3 x 65 {name}" for name in passes]
    assert all(result["times"].keys() == {"normfuse", "copy"} for result in results)
