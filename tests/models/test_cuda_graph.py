"""The cache's bookkeeping: on a GPU where there is one, and on a stand-in."""

from unittest import mock

import pytest
import torch

from fastdet.inference.cuda_graph import GraphCache


@pytest.fixture(params=["stand-in", "cuda"])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("card")
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


def double(x):
    return [x[None].T.mm(x.new_full((1, 1), 2))[:, 0]]


def test_results_outlive_later_calls_and_inputs_are_left_alone(device):
    cache = GraphCache(double, device)
    inputs = [torch.full((size,), float(value), device=device) for size, value in ((3, 1), (2, 2), (3, 3))]
    results = [cache(x)[0] for x in inputs]
    assert [float(x[0]) for x in inputs + results] == [1, 2, 3, 2, 4, 6]
    assert len({capture.inputs[0].data_ptr() for capture in cache._captures.values()}) == 1


def test_shapes_past_the_capacity_run_without_a_graph_and_the_others_still_replay(device):
    function = mock.Mock(side_effect=double)
    cache, calls = GraphCache(function, device, capacity=2), []
    for size in (1, 2, 1, 3, 3, 1, 2):
        function.reset_mock()
        assert cache(torch.ones(size, device=device))[0].tolist() == [2] * size
        calls.append(function.call_count)
    assert calls == [3, 3, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("alive", [1, 33])
def test_graphs_outlive_other_caches_whatever_their_streams(device, alive):
    x, caches = torch.ones(2, device=device), [GraphCache(double, device) for _ in range(alive)]
    for _ in range(33):
        assert all(cache(x)[0].tolist() == [2, 2] for cache in (*caches, GraphCache(double, device)))


def test_a_failed_capture_leaves_the_other_graphs_whole(card):
    function = mock.Mock(side_effect=double)
    cache = GraphCache(function, torch.device("cpu"))
    cache(torch.ones(1))
    function.side_effect = [None, None, torch.OutOfMemoryError]
    with pytest.raises(torch.OutOfMemoryError):
        cache(torch.ones(2))
    assert cache(torch.ones(1))[0].tolist() == [2]
