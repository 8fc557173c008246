"""The cache's bookkeeping: on a GPU where there is one, and on a stand-in."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fastdet import ops
from fastdet.inference.cuda_graph import GraphCache
from fastdet.nn.streams import lending, parallel_map


@pytest.fixture(params=["stand-in", "cuda"])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in_gpu")
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


def double(x):
    return [x[None].T.mm(x.new_full((1, 1), 2))[:, 0]]


def test_results_outlive_later_calls_and_inputs_are_left_alone(device):
    cache = GraphCache(device)
    inputs = [torch.full((size,), float(value), device=device) for size, value in ((3, 1), (2, 2), (3, 3))]
    results = [cache(double, x)[0] for x in inputs]
    assert [float(x[0]) for x in inputs + results] == [1, 2, 3, 2, 4, 6]
    assert len({capture.inputs[0].data_ptr() for capture in cache._captures.values()}) == 1


def test_shapes_past_the_capacity_run_without_a_graph_and_the_others_still_replay(device):
    function = mock.Mock(side_effect=double)
    cache, calls = GraphCache(device, capacity=2), []
    for size in (1, 2, 1, 3, 3, 1, 2):
        function.reset_mock()
        assert cache(function, torch.ones(size, device=device))[0].tolist() == [2] * size
        calls.append(function.call_count)
    assert calls == [3, 3, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("alive", [1, 33])
def test_graphs_outlive_other_caches_whatever_their_streams(device, alive):
    x, caches = torch.ones(2, device=device), [GraphCache(device) for _ in range(alive)]
    for _ in range(33):
        assert all(cache(double, x)[0].tolist() == [2, 2] for cache in (*caches, GraphCache(device)))


def test_a_failed_capture_leaves_the_other_graphs_whole(stand_in_gpu):
    function = mock.Mock(side_effect=double)
    cache = GraphCache(torch.device("cpu"))
    cache(function, torch.ones(1))
    function.side_effect = [None, None, torch.OutOfMemoryError]
    with pytest.raises(torch.OutOfMemoryError):
        cache(function, torch.ones(2))
    assert cache(function, torch.ones(1))[0].tolist() == [2]


@pytest.mark.parametrize(
    "waits", [lambda x: x * x.sum().item(), lambda x: x[x > 0] * 4, lambda x: x * 4 * len(ops.nms(x[None], x[:1], 0.5))]
)
def test_a_function_that_waits_for_the_device_runs_without_a_graph_and_says_why(device, waits):
    cache, x = GraphCache(device), torch.ones(4, device=device)

    def function(x):
        return [waits(x)]

    with pytest.warns(UserWarning, match="without a CUDA graph.*wait for the device") as warned:
        assert [cache(function, x)[0].tolist() for _ in range(2)] == [[4] * 4] * 2
    assert len(warned) == 1 and len(cache) == 0 and cache(double, x)[0].tolist() == [2] * 4


def test_two_threads_never_capture_at_once(device):
    inside, most = [], []

    def slow_double(x):
        inside.append(x)
        time.sleep(0.01)
        most.append(len(inside))
        inside.pop()
        return double(x)

    caches, x = [GraphCache(device) for _ in range(3)], torch.ones(2, device=device)
    with ThreadPoolExecutor(3) as pool:
        assert [result[0].tolist() for result in pool.map(lambda cache: cache(slow_double, x), caches)] == [[2, 2]] * 3
    assert most == [1] * 9


def test_parallel_branches_give_what_a_loop_gives(device):
    def branches(x):
        for _ in range(4):
            x = sum(parallel_map(lambda turns, x=x: functools.reduce(torch.add, [x] * turns).sin(), range(2, 8)))
        return [x]

    cache = GraphCache(device)
    for x in torch.randn(3, 100_000, device=device):
        assert cache(branches, x, parallel=True)[0].equal(branches(x)[0])


def test_every_stream_forks_before_any_branch_runs_and_is_joined_afterwards(stand_in_gpu, monkeypatch):
    log = mock.Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: log.main)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: log.enter(stream) and contextlib.nullcontext())
    with lending([log.first, log.second]):
        assert parallel_map(lambda x: parallel_map(abs, [x, x]), [-1, -2, -3, -4]) == [[x, x] for x in (1, 2, 3, 4)]
    call = mock.call
    assert log.mock_calls == [
        *(call.first.wait_stream(log.main), call.second.wait_stream(log.main)),
        *map(call.enter, (log.main, log.first, log.second, log.first)),
        *(call.main.wait_stream(log.first), call.main.wait_stream(log.second)),
    ]
