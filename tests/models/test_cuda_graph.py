"""The cache's bookkeeping: on a GPU where there is one, and on a stand-in that replays by running again."""

import contextlib
from unittest import mock

import pytest
import torch

from fastdet.models.cuda_graph import GraphCache


class StandIn:
    """Replays into the buffers that the capture returned, as a CUDA graph does."""

    capturing = None

    def pool(self):
        return (0, 1)

    def replay(self):
        self.output.copy_(self.input * 2)

    @staticmethod
    @contextlib.contextmanager
    def graph(graph, **options):
        with mock.patch.object(StandIn, "capturing", graph):
            yield


@pytest.fixture(params=["stand-in", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.device("cuda", 0)
    cuda = mock.MagicMock(CUDAGraph=StandIn, graph=StandIn.graph, is_current_stream_capturing=lambda: False)
    monkeypatch.setattr("fastdet.models.cuda_graph.torch", mock.Mock(cuda=cuda))
    return torch.device("cpu")


@pytest.fixture
def double():
    def run(x):
        output = x * 2
        if StandIn.capturing:
            StandIn.capturing.input, StandIn.capturing.output = x, output.zero_()  # capturing computes nothing
        return [output]

    return mock.Mock(side_effect=run)


def test_results_outlive_later_calls_and_inputs_are_left_alone(device, double):
    cache = GraphCache(double, device)
    inputs = [torch.full((3,), value, device=device) for value in (1.0, 2.0, 3.0)]
    results = [cache(x)[0] for x in inputs]
    assert [float(x[0]) for x in inputs + results] == [1, 2, 3, 2, 4, 6]
    assert len(cache) == 1


def test_the_shape_used_longest_ago_makes_room(device, double):
    cache = GraphCache(double, device, capacity=2)
    captured = []
    for size in (1, 2, 1, 3, 1, 2):
        double.reset_mock()
        assert cache(torch.ones(size, device=device))[0].tolist() == [2] * size
        captured.append(double.called)
    assert captured == [True, True, False, True, False, True]
    assert len(cache) == 2
