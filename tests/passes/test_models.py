"""The pass in torch.compile itself: whole models, training, the cache, and all-reduces."""

import copy

import pytest
import torch
import transformers
from torch.distributed._functional_collectives import all_reduce

import normfuse
from engines.hosts import MODELS, count_calls
from normfuse.passes import FuseNorms
from passes.graphs import Tensors, assert_same_rounding, gemma, llama, through_pass


@pytest.fixture
def device(use_backend):
    torch.compiler.reset()
    return use_backend("aot")


def compiled(function, fuse, **options):
    return torch.compile(function, fullgraph=True, options=fuse.options | options)


@pytest.mark.parametrize(
    ("name", "taken"),
    [("llama", {"add + norm + hint": 4}), ("gemma3", {"sandwich + hint": 4})],
)
def test_a_hugging_face_model(device, name, taken):
    config = transformers.AutoConfig.for_model(**MODELS[name] | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16).eval()
    ids, fuse = torch.arange(5, device=device)[None], FuseNorms()
    with torch.no_grad(), torch.compiler.config.patch(force_disable_caches=True):
        found, wanted = compiled(model, fuse)(ids).logits, model(ids).logits
        exact = copy.deepcopy(model).float()(ids).logits
    assert fuse.taken == taken
    assert (found - exact).norm() < 1.3 * (wanted - exact).norm()


def test_a_norm_that_needs_a_gradient_is_left_and_a_frozen_one_taken(device):
    t, fuse = Tensors(device), FuseNorms()
    t.w2.requires_grad_()

    def loss(t):
        return llama(llama(t.x, t.w) @ t.up.t() @ t.up, t.w2).float().sum()

    with torch.compiler.config.patch(force_disable_caches=True):
        (found,) = torch.autograd.grad(compiled(loss, fuse)(t), t.w2)
    assert fuse.taken == {"norm + hint": 1} and sum(fuse.left.values()) == 1
    torch.testing.assert_close(found, torch.autograd.grad(loss(t), t.w2)[0], rtol=0.05, atol=0.1)


def test_a_training_graph_with_a_size_that_depends_on_data(device):
    def step(x, matrix):
        y = x[x[:, 0] > -10] @ matrix
        return y.view(y.shape[0], 2, 4) * 2

    x, matrix = torch.ones(5, 8, device=device), torch.ones(8, 8, device=device, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled(step, FuseNorms())(x, matrix).sum().backward()
    assert matrix.grad.eq(10).all()


def test_inductors_cache_keeps_the_sites_and_keeps_them_apart(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    t, seen = Tensors(device), []
    for fuse in (FuseNorms(), FuseNorms(), None):
        torch.compiler.reset()
        step = torch.compile(lambda t: llama(t.x + t.r, t.w), options=fuse and fuse.options)
        step(t)
        with count_calls() as calls:
            step(t)
        seen.append((str(fuse), calls["add_rms_norm"]))
    assert seen == [("took 1: add + norm", 1), ("saw no norms", 1), ("None", 0)]


@pytest.fixture
def comm(group, use_backend, monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    with normfuse.Communicator(max_tokens=6, hidden=256, device="cpu") as comm:
        yield comm


def summed(t, name, op="sum"):
    return all_reduce(t.x, op, name)


def first_layer(t, name):
    total = summed(t, name)
    return llama(total, t.w), total


@pytest.mark.parametrize("repeats", [1, 2], ids=["fits", "too many rows"])
@pytest.mark.parametrize(
    ("form", "function"),
    [
        ("all-reduce + add + norm", lambda t, name: llama(t.r[None] + summed(t, name)[None], t.w)),
        ("all-reduce + sandwich", lambda t, name: gemma(t.r + gemma(summed(t, name), t.w2), t.w)),
        ("all-reduce + norm", first_layer),
    ],
)
def test_an_all_reduce_joins_the_norm(group, comm, form, function, repeats):
    t, name = Tensors("cpu"), group.group_name
    t.x, t.r = t.x.repeat(repeats, 1), t.r.repeat(repeats, 1)
    with count_calls() as calls:
        fuse, found = through_pass(function, t, name, communicators={name: comm})
    assert fuse.taken == {form: 1}
    assert calls["all_reduce_rms_norm"] == (repeats == 1)
    assert_same_rounding(found, function(t, name))


def kept(t, name):
    total = summed(t, name)
    return llama(total + t.r, t.w), total


@pytest.mark.parametrize(
    ("is_ours", "function"),
    [
        (False, first_layer),
        (True, lambda t, name: llama(summed(t, name, "max"), t.w)),
        (True, kept),
    ],
    ids=["another group", "a maximum", "a sum that is kept"],
)
def test_any_other_all_reduce_stays(group, comm, is_ours, function):
    t, name = Tensors("cpu"), group.group_name
    fuse, found = through_pass(function, t, name, communicators={name if is_ours else "?": comm})
    assert fuse.taken and "all-reduce" not in str(fuse)
    assert_same_rounding(found, function(t, name))


def test_bad_arguments_are_named(comm):
    with pytest.raises(TypeError, match=r"a group's name to a normfuse\.Communicator, not int to"):
        FuseNorms(communicators={0: comm})
    with pytest.raises(TypeError, match="all_reduce must be an operator's overload"):
        FuseNorms(all_reduce=print)
