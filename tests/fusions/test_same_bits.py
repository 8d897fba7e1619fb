"""What every fusion has in common: a token's result depends on that token alone."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusions.samples import CALLS, assert_same_results, inputs, spread

HAS_GPU = torch.cuda.is_available()
every_call = pytest.mark.parametrize("name", CALLS)


def usual_width(name):
    return 128 if name.startswith(("gate", "groups", "rope")) else 2048


def tokens_of(results, part):
    return tree_map_only(torch.Tensor, lambda tensor: tensor[part], results)


@every_call
def test_at_any_batch_size(device, name):
    """A GPU changes kernels as the rows grow, which the simulator is too slow to follow."""
    counts = [1, 3, 16, 64, 200, 600, 5000] if HAS_GPU else [1, 3]
    by_token, others = inputs(name, counts[-1], usual_width(name), device)
    whole = CALLS[name](*by_token, *others)
    for count in counts[:-1]:
        part = slice(-count, None)
        found = CALLS[name](*tokens_of(by_token, part), *others)
        assert_same_results(found, tokens_of(whole, part))


@every_call
def test_on_both_kernel_paths(use_backend, name):
    device = use_backend("aot")
    widths = [usual_width(name), 256] if usual_width(name) == 128 else [2048, 5376]
    given = [tree_leaves(inputs(name, 64 if HAS_GPU else 2, width, device)) for width in widths]
    ahead_of_time = [CALLS[name](*tensors) for tensors in given]
    use_backend("jit")
    assert_same_results([CALLS[name](*tensors) for tensors in given], ahead_of_time)


@every_call
def test_with_any_strides(device, name):
    tensors = tree_leaves(inputs(name, 2, 128, device))
    if name.startswith("rope"):
        tensors[:2] = (heads[:, :2] for heads in tensors[:2])
    assert_same_results(CALLS[name](*map(spread, tensors)), CALLS[name](*tensors))


@pytest.mark.parametrize("name", ["sandwich", "gate", "rope", "experts"])
def test_with_any_one_tensor_strided(use_backend, name):
    """Each tensor by itself must keep a call from the kernels that need it aligned."""
    tensors = tree_leaves(inputs(name, 2, 128, use_backend("aot")))
    expected = CALLS[name](*tensors)
    for index, tensor in enumerate(tensors):
        found = CALLS[name](*tensors[:index], spread(tensor), *tensors[index + 1 :])
        assert_same_results(found, expected)


@every_call
def test_with_no_tokens(device, name):
    by_token, others = inputs(name, 0, 128, device)
    shapes = [y.shape for y in tree_leaves(CALLS[name](*by_token, *others)) if y is not None]
    assert shapes[0] == by_token[0].shape


@pytest.mark.parametrize("name", ["sandwich", "gate", "rope", "experts"])
def test_with_no_columns(device, name):
    by_token, others = inputs(name, 2, 0, device)
    assert tree_leaves(CALLS[name](*by_token, *others))[0].shape == by_token[0].shape


@every_call
@pytest.mark.parametrize("backend", ["aot", "jit"])
def test_each_call_is_one_launch(simulator, use_backend, backend, name):
    device, simulator.executes = use_backend(backend), False
    for tokens in (1, 300):
        simulator.launches.clear()
        CALLS[name](*tree_leaves(inputs(name, tokens, usual_width(name), device)))
        assert len(simulator.launches) == 1


@pytest.mark.gpu
@every_call
def test_a_cuda_graph_replays_on_new_inputs(kernel_device, name):
    captured, fresh = (tree_leaves(inputs(name, 5, usual_width(name), kernel_device)) for _ in "ab")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = CALLS[name](*captured)
    for tensor, new in zip(captured, fresh, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_same_results(results, CALLS[name](*fresh))
