"""SGLang's real models and layers with the plug-in, against the same without."""

import pytest
import torch

from engines.hosts import assert_same_results
from format_oracle import E4M3, E8M0, FP4, assert_format
from normfuse import Fp8, Mx, Nvfp4, Quantized

QWEN = {"rms_norm+prefetch": 1, "qk_rms_norm_rope": 2, "add_rms_norm": 1}
GEMMA = {
    "rms_norm+prefetch": 1, "rms_norm": 4, "sandwich_rms_norm+prefetch": 3, "sandwich_rms_norm": 1,
}  # fmt: skip


@pytest.fixture
def ranks(host):
    return lambda count: host("sglang", count, "qwen3", "gemma3")


@pytest.mark.parametrize(
    ("count", "case", "calls"),
    [
        (1, "qwen3", QWEN | {"add_rms_norm+prefetch": 3}),
        (1, "gemma3", GEMMA),
        (2, "qwen3", QWEN | {"all_reduce_rms_norm+prefetch": 3}),
        (2, "gemma3", GEMMA),
    ],
)
def test_a_model_takes_the_fused_forms_and_keeps_its_results(ranks, count, case, calls):
    for seen in ranks(count):
        ours, stock = seen["normfuse", case], seen["stock", case]
        assert (ours["calls"], stock["calls"]) == (calls, {})
        assert_same_results(ours["result"], stock["result"])
        assert torch.equal(ours["alone"], ours["result"][:2])


def test_each_form_of_each_module(ranks):
    (seen,) = ranks(1)
    ours, stock = seen["normfuse", "layers"], seen["stock", "layers"]
    wanted = {"rms_norm": 6, "add_rms_norm": 4, "gated_rms_norm": 4, "add_rms_norm+quant": 1}
    assert ours["calls"] == wanted
    assert_same_results(ours["results"], stock["results"])


@pytest.mark.parametrize("count", [1, 2])
def test_a_projection_with_a_static_scale_is_given_fp8(ranks, count):
    seen = ranks(count)[0]
    # The CPU's code leaves the quantisation to the projection.
    pair = seen.get("fp8") or [seen[side, "layers"]["fp8"] for side in ("normfuse", "stock")]
    ((values, scale, dtype), total), (y, wanted_total) = pair
    assert dtype == y.dtype and scale.item() == pytest.approx(0.02)
    wanted = (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert (values.float() == wanted.float()).float().mean() > 0.99
    assert torch.equal(total, wanted_total)


def test_a_projection_is_given_its_own_format(ranks):
    seen = ranks(1)[0]["formats"]
    kind, (values, scales), _ = seen["MXFP8"]
    assert (kind, scales.dtype) == ("Mxfp8SwizzledInput", torch.uint8)
    assert_format(Quantized(values, scales.view(E8M0)), seen["y"], Mx("fp8"))
    assert_format(Quantized(*seen["packed"][1]), seen["y"], Fp8(group_size=32, packed=True))
    _, (values, scales), opted_in = seen["NVFP4"]
    assert opted_in and values.dtype == torch.uint8 and scales.shape == (128, 16)
    assert_format(Quantized(values.view(FP4), scales.flatten().view(E4M3)), seen["y"], Nvfp4(300.0))
    for name in "AWQ", "sharded", "LoRA", "replaced":
        assert seen[name][1].equal(seen["y"]) and not seen[name][2]


def test_it_logs_once_what_it_took_and_left(ranks):
    (seen,) = ranks(1)
    (report,), (warning,) = (seen["normfuse", "layers"][key] for key in ("log", "warnings"))
    assert "took 3: norm + gate" in report and "left 1: RMSNorm: its mean is over a part" in report
    assert "leaves some calls of a RMSNorm to the engine: the residual is torch.float32" in warning
    assert "took 2: q/k norm + RoPE" in seen["normfuse", "qwen3"]["log"][0]
    assert [len(each["normfuse", "qwen3"]["log"]) for each in ranks(2)] == [1, 0]


def test_a_deterministic_engine_gets_our_sum_at_every_size(ranks):
    for many in (seen["many"] for seen in ranks(2)):
        assert many["applies"] and many["kept"]
        assert many["calls"] == {"all_reduce": 2, "add_rms_norm": 1}
        assert_same_results(many["results"], many["wanted"])


def test_a_lost_rank_is_an_error_before_tokens_leave(ranks):
    before, *after = ranks(2)[0]["lost"]
    assert before == "sent" and len(after) == 2
    assert all(each.startswith("CollectiveError") and "rank 1 did not" in each for each in after)


def test_switched_off_it_imports_nothing(ranks):
    (seen,) = ranks(1)
    assert (seen["stock"]["imported"], seen["normfuse"]["imported"]) == (False, True)
