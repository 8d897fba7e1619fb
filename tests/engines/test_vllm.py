"""vLLM's real models and layers with the plug-in, against the same without."""

import pytest
import torch

from engines.hosts import assert_same_results
from format_oracle import FP4, assert_format
from normfuse import Nvfp4, Quantized
from oracle import assert_same_bits

FIRST, ROPE = {"rms_norm+prefetch": 1}, {"qk_rms_norm_rope": 2}


def between_gemms(function):
    """Two layers have four such sites, of which the last has no GEMM after it."""
    return {f"{function}+prefetch": 3, function: 1}


ADDS, SANDWICHES, SUMS = map(
    between_gemms, ["add_rms_norm", "sandwich_rms_norm", "all_reduce_rms_norm"]
)
ONE_RANK = {
    "qwen3.eager": FIRST | ROPE | ADDS,
    "gemma3.eager": FIRST | ROPE | SANDWICHES,
    "gemma3.eager.offloaded": FIRST | ROPE | {
        "sandwich_rms_norm+prefetch": 2, "rms_norm": 2,
        "add_rms_norm+prefetch": 1, "add_rms_norm": 1,
    },
    "llama.eager": {"rms_norm+prefetch": 4, "rms_norm": 1},
    "layers.eager": {"rms_norm": 1, "gated_rms_norm": 3, "add_rms_norm": 3},
    "qwen3.compile.cold": ROPE | ADDS,
    "qwen3.compile.warm": ROPE | ADDS,
    "gemma3.compile": ROPE | SANDWICHES,
    "llama.compile": ADDS,
    "layers.compile": {"rms_norm": 1, "gated_rms_norm": 3, "add_rms_norm+quant": 3},
}  # fmt: skip
TWO_RANKS = {
    "qwen3.eager": FIRST | ROPE | SUMS,
    "gemma3.eager": FIRST | ROPE | SUMS,
    "qwen3.eager.off": FIRST | ROPE | ADDS,
    "qwen3.eager.invariant": FIRST | ROPE | SUMS,
    "qwen3.compile.invariant": ROPE | SUMS | {"all_reduce_rms_norm+prefetch": 4},
    "llama.compile": SUMS | {"all_reduce_rms_norm+prefetch": 4},
}
CASES = {1: ONE_RANK, 2: TWO_RANKS}


@pytest.fixture
def ranks(host):
    return lambda count: host("vllm", count, *CASES[count])


@pytest.mark.parametrize(("count", "case"), [(n, case) for n in CASES for case in CASES[n]])
def test_a_model_takes_the_fused_forms_and_keeps_its_results(ranks, count, case):
    for seen in ranks(count):
        ours, stock = seen["normfuse", case], seen["stock", case.split(".")[0] + ".eager"]
        roll_call = {"all_reduce": 1} if count > 1 and not case.endswith(".off") else {}
        assert (ours["calls"], stock["calls"]) == (CASES[count][case] | roll_call, {})
        assert_same_results(ours["result"], stock["result"])


@pytest.mark.parametrize("case", [case for case in TWO_RANKS if case.endswith("invariant")])
def test_a_token_has_the_same_bits_in_any_batch_and_on_each_rank(ranks, case):
    first, second = (seen["normfuse", case] for seen in ranks(2))
    assert torch.equal(first["result"], second["result"])
    assert torch.equal(first["alone"], first["result"][:2])
    assert "before a norm, at every size" in first["log"][0]


@pytest.mark.parametrize(("case", "calls"), [("qwen3.eager", 2), ("gemma3.eager", 1)])
def test_the_helpers_of_uncompiled_models(ranks, case, calls):
    for seen in ranks(2):
        ours, stock = (seen[side, case]["helpers"] for side in ("normfuse", "stock"))
        assert ours["calls"] == {"all_reduce_rms_norm+prefetch": calls}
        assert_same_results(ours["results"], stock["results"])


@pytest.mark.parametrize("count", CASES)
def test_a_projection_is_given_its_own_format(ranks, count):
    seen = ranks(count)[0]["formats"]
    y, values, scales = seen["NVFP4"]
    assert values.dtype == torch.uint8 and scales.shape == (128, 16)
    assert_format(Quantized(values.view(FP4), scales.flatten()), y, Nvfp4(300.0))
    for ours, vllms in zip(seen["MXFP8"][1:], seen["vLLM's"], strict=True):
        assert_same_bits(ours, vllms)


def test_a_lost_rank_is_an_error_before_tokens_leave(ranks):
    before, *after = ranks(2)[0]["lost"]
    assert before == "tokens" and len(after) == 3
    assert all(each.startswith("CollectiveError") and "rank 1 did not" in each for each in after)


def test_one_rank_logs_once_what_it_took_and_left(ranks):
    (seen,) = ranks(1)
    (eager,), (compiled,) = (seen["normfuse", f"layers.{m}"]["log"] for m in ("eager", "compile"))
    assert "took 3: norm + gate" in eager
    assert "left 1: RMSNorm: its mean is over a part of the row" in eager
    assert "took 3: add + norm + FP8" in compiled and "left 1: its rsqrt scales" in compiled
    assert [len(each["normfuse", "llama.compile"]["log"]) for each in ranks(2)] == [1, 0]


def test_a_start_from_the_cache_logs_the_same(ranks):
    (seen,) = ranks(1)
    cold, warm = (seen["normfuse", f"qwen3.compile.{each}"] for each in ("cold", "warm"))
    assert cold["compiled"] and not warm["compiled"]
    assert warm["log"] == cold["log"] and "took 2: q/k norm + RoPE" in cold["log"][0]


def test_switched_off_it_imports_nothing_and_shares_no_cache(ranks):
    (seen,) = ranks(1)
    assert (seen["stock"]["imported"], seen["normfuse"]["imported"]) == (False, True)
    assert seen["normfuse"]["key"].keys() - seen["stock"]["key"].keys() == {"NORMFUSE_PLUGIN"}
