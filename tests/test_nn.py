"""The module against torch's, and swapped models against unswapped ones."""

import copy
import importlib
import inspect
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from normfuse import nn
from oracle import DTYPES, assert_accurate, assert_norm, assert_same_bits, norm, randn

BF16, FP32 = torch.bfloat16, torch.float32
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "arguments", [(64,), (64, 1e-5), ((4, 16),), ([2, 4, 16], None, False)], ids=str
)
def test_it_stands_in_for_torchs(device, dtype, arguments):
    theirs = randomized(torch.nn.RMSNorm(*arguments, device=device, dtype=dtype))
    ours = nn.RMSNorm(*arguments, device=device, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    # So small that the default eps matters.
    x = randn(3, *theirs.normalized_shape, dtype=dtype, device=device) * 1e-3
    tolerance = 16 * torch.finfo(FP32).eps + torch.finfo(dtype).eps
    torch.testing.assert_close(ours(x), theirs(x), rtol=tolerance, atol=1e-6)


def test_gradients_over_several_dimensions(device):
    theirs = randomized(torch.nn.RMSNorm((4, 16), 0.1, device=device))
    ours = nn.RMSNorm((4, 16), 0.1, device=device)
    ours.load_state_dict(theirs.state_dict())
    x, residual, d_out, d_total = (t.clone() for t in randn(4, 3, 4, 16, dtype=FP32, device=device))
    total = x.requires_grad_() + residual.requires_grad_()
    found, expected = (
        torch.autograd.grad(outputs, (x, residual, module.weight), (d_out, d_total))
        for module, outputs in [(ours, ours(x, residual)), (theirs, (theirs(total), total))]
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("flag", ["round_sum", "round_before_weight"])
def test_options_and_a_residual(device, flag):
    options = {"weight_offset": 1.0, flag: True}
    module = nn.RMSNorm(256, 0.1, device=device, dtype=BF16, **options)
    assert not module.weight.any() and f"{flag}=True" in repr(module)
    x, residual = randn(2, 3, 256, device=device)
    with torch.no_grad():
        y, total = randomized(module)(x, residual)
        assert_norm(y, x, residual, module.weight, 0.1, total, **options)


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "weight_dtype"),
    [(BF16, FP32, FP32), (FP32, BF16, BF16), (torch.float16, BF16, BF16)],
    ids=str,
)
def test_the_dtypes_that_autocast_mixes(device, dtype, residual_dtype, weight_dtype):
    module = randomized(nn.RMSNorm(64, 1e-6, device=device, dtype=weight_dtype))
    x, residual = (randn(3, 64, dtype=each, device=device) for each in (dtype, residual_dtype))
    with torch.autocast(device.type, BF16):
        y, total = module(x, residual)
    assert_accurate(y.detach(), norm(x, residual, module.weight.detach())[0], dtype)
    assert_same_bits(total, x + residual)
    y.sum().backward()
    expected = norm(x, residual)[0].sum(0).to(weight_dtype)
    torch.testing.assert_close(module.weight.grad, expected)


def test_bad_input():
    with pytest.raises(ValueError, match=r"x has shape \[16, 4\], but must end in \[4, 16\]"):
        nn.RMSNorm((4, 16))(torch.ones(16, 4))
    with pytest.raises(ValueError, match="must end in"):
        nn.RMSNorm(8, elementwise_affine=False)(torch.ones(2, 4))
    with pytest.raises(ValueError, match="residual has shape"):
        nn.RMSNorm(8)(torch.ones(2, 8), torch.ones(1, 8))
    with pytest.raises(TypeError, match="weight has dtype float64"):
        nn.RMSNorm(8, dtype=torch.float64)(torch.ones(2, 8))
    with pytest.raises(TypeError, match="model must be"):
        nn.swap_norms(None)


def test_the_report_says_what_was_left_and_why():
    class LlamaRMSNorm(torch.nn.Module):
        """Only the name is Hugging Face's."""

    shared = torch.nn.RMSNorm((1, 4), 0.5).eval()
    reasons = {
        LlamaRMSNorm(): "arithmetic of LlamaRMSNorm",
        torch.nn.LayerNorm(8): "arithmetic of LayerNorm",
        torch.nn.RMSNorm(8, dtype=torch.float64): "float64",
        nn.RMSNorm(8): "already",
    }
    bare = torch.nn.RMSNorm(8, elementwise_affine=False)
    model = torch.nn.Sequential(*reasons, shared, shared, bare, torch.nn.Linear(8, 8))
    weight, report = shared.weight, nn.swap_norms(model, memory_efficient=True)
    assert report.swapped == dict.fromkeys("456", "RMSNorm") and "swapped 3 RMSNorm" in str(report)
    for index, ((module, cause), reason) in enumerate(
        zip(reasons.items(), report.left.values(), strict=True)
    ):
        assert model[index] is module and cause in reason and reason in str(report)
    new = model[4]
    assert new is model[5] and new.weight is weight and model[6].weight is None
    assert (new.eps, new.normalized_shape, new.training) == (0.5, (1, 4), False)
    assert isinstance(new, nn.RMSNorm) and new.memory_efficient


def test_the_report_has_a_line_for_each_reason():
    report = nn.swap_norms(torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(200))))
    (line,) = str(report).splitlines()
    assert len(report.left) == 200 and line.startswith("left 0 and 199 more: the arithmetic of")


def test_importing_normfuse_imports_neither_transformers_nor_triton():
    script = "import sys, normfuse; print({'transformers', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.fixture(scope="module")
def transformers(need):
    need(find_spec("transformers"), "transformers")
    return importlib.import_module("transformers")


def norm_classes(transformers):
    """One of each distinct `forward` among transformers' classes with RMSNorm in their name."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name, body in re.findall(r"(?ms)^class (\w*RMSNorm\w*)(.*?)^(?=\S)", path.read_text()):
            found.setdefault(body.partition("def forward")[2], (path, name))
    for path, name in found.values():
        module = f"transformers.models.{path.parent.name}.{path.stem}"
        yield getattr(importlib.import_module(module), name)


def test_each_family_keeps_its_rounding(transformers):
    taken = 0
    for kind in norm_classes(transformers):
        first = list(inspect.signature(kind).parameters)[:1]
        try:
            module = kind() if first in ([], ["eps"]) else kind(512)
        except Exception:  # it needs a configuration
            continue
        module = randomized(module).to(DEVICE, BF16)
        inputs = randn(len(inspect.signature(module.forward).parameters), 64, 512, device=DEVICE)
        original = copy.deepcopy(module)
        if nn.swap_norms(torch.nn.Sequential(torch.nn.Linear(1, 1, dtype=BF16), module)).swapped:
            # The wrong order of rounding changes about a quarter of the elements.
            assert (module(*inputs) != original(*inputs)).float().mean() < 0.002, kind
            taken += 1
    assert taken >= 10


def test_the_census(transformers):
    def census(*types):
        command = [sys.executable, "-m", "normfuse", "census", *types]
        return subprocess.run(command, capture_output=True, text=True)

    result = census()
    assert result.returncode == 0, result.stderr
    *lines, last = result.stdout.splitlines()
    fully, counted = map(int, re.search(r"(\d+) of (\d+) model types", last).groups())
    assert counted >= 109 and fully / counted >= 105 / 109, last
    for name in "deepseek_v3", "phi3", "gpt_oss", "olmo2", "qwen3_next", "mamba2":
        assert any(line.startswith(f"{name}: fully swapped") for line in lines), name
    result = census("lama")
    assert result.returncode == 1 and "no causal language model of type 'lama'" in result.stderr


def small_model(transformers, family):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    return getattr(transformers, f"{family}ForCausalLM")(config).to(DEVICE)


def train(model, optimizer, autocast):
    """The loss at each step of learning to count."""
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(50 if HAS_GPU else 8):
        tokens = (torch.randint(64, (4, 1), generator=generator) + torch.arange(16)).to(DEVICE) % 64
        with torch.autocast(DEVICE, BF16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "norms"), [("Llama", 5), ("Qwen3", 9), ("Gemma", 5)])
def test_a_swapped_model_follows_the_loss_curve(transformers, family, norms, autocast):
    original = small_model(transformers, family)
    swapped, start = copy.deepcopy(original), original.model.norm.weight.detach().clone()
    # Made before the swap, which must leave them holding the right parameters.
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-3) for each in (original, swapped)]
    report = nn.swap_norms(swapped)
    assert (len(report.swapped), report.left) == (norms, {})
    assert list(swapped.state_dict()) == list(original.state_dict())

    expected = train(original, optimizers[0], autocast)
    assert expected[-1] < 0.9 * expected[0]
    found = train(swapped, optimizers[1], autocast)
    torch.testing.assert_close(found, expected, rtol=0.02 if autocast else 1e-3, atol=0)
    learnt, missed = (
        (start - original.model.norm.weight),
        (swapped.model.norm.weight - original.model.norm.weight),
    )
    assert missed.norm() < 0.1 * learnt.norm()


def test_a_real_model_gives_the_same_greedy_tokens(transformers):
    dtype = BF16 if HAS_GPU else FP32
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be had: {error}")
    model.to(DEVICE)
    prompt = tokenizer("The planets, in order from the Sun, are Mercury,", return_tensors="pt")

    def greedy_tokens():
        return model.generate(**prompt.to(DEVICE), max_new_tokens=12, do_sample=False)[0].tolist()

    expected = greedy_tokens()
    assert "Venus" in tokenizer.decode(expected)
    report = nn.swap_norms(model)
    assert (len(report.swapped), report.left) == (61, {})
    assert greedy_tokens() == expected
