"""Whole detectors under fake tensors, torch.compile and torch.export."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet.models import Targets
from tests.models import small

NAMES = [*small.FAMILIES, pytest.param("cascade-rcnn-r50", marks=pytest.mark.slow)]
DEVICE = torch.device("meta")  # takes every branch that a GPU does, and has a backward pass with no driver


class NoTransfers(TorchDispatchMode):
    """Fails on any tensor that lies on the host. Fake tensors themselves fail on any read of a value."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.device == DEVICE for x in tensors), f"{func} touches the host"
        return result


@contextlib.contextmanager
def unreadable_device():
    with FakeTensorMode(allow_non_fake_inputs=True), NoTransfers():
        yield


@pytest.mark.parametrize("name", NAMES)
def test_inference_and_the_training_step_never_read_from_the_device(name):
    with DEVICE:
        model = small.create(name)
    with unreadable_device():
        batch = torch.empty(2, 3, *model.input_size(48, 72), device=DEVICE)
        integers = [torch.empty(shape, dtype=torch.long, device=DEVICE) for shape in ((2, 2), (2, 5), (2,))]
        sizes, targets = integers[0], Targets(torch.empty(2, 5, 4, device=DEVICE), *integers[1:])
        trained = [p for p in model.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(sum(model.loss(batch, targets, sizes).values()), trained)
        assert [g.shape for g in gradients] == [p.shape for p in trained]
        assert model.eval()(batch, sizes).boxes.shape == (2, model.config.max_detections, 4)


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: x + torch.ones(3).to(x.device)]
)
def test_a_planted_read_or_transfer_is_caught(read):
    caught = (DataDependentOutputException, DynamicOutputShapeException, AssertionError)
    with unreadable_device(), pytest.raises(caught):
        read(torch.empty(3, device=DEVICE))


@pytest.mark.parametrize("name", NAMES)
def test_inference_compiles_with_no_graph_break(name):
    model = small.shared(name)
    batch = small.batch_for(model)
    torch.compiler.reset()
    small.assert_same_detections(torch.compile(model, fullgraph=True, backend="eager")(batch), model(batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["afe-ssd300", "hr-cascade-rcnn-w18"])
def test_a_compiled_detector_takes_other_batches_and_sizes(name):
    model = small.shared(name)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for batch in (small.batch_for(model), torch.rand(2, 3, 90, 120)):
        small.assert_same_detections(compiled(batch), model(batch))


@pytest.mark.parametrize("name", ["ssd300", pytest.param("hr-cascade-rcnn-w18", marks=pytest.mark.slow)])
def test_the_loss_compiles_with_no_graph_break(name):
    model = small.shared(name)
    inputs, losses = (small.batch_for(model), small.targets_for([2])), []
    torch.compiler.reset()
    for loss in (model.loss, torch.compile(model.loss, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(loss(*inputs))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("name", small.FAMILIES)
def test_an_exported_detector_agrees_on_other_input(name):
    model = small.shared(name)
    batch = small.batch_for(model)
    program = torch.export.export(model, (torch.zeros_like(batch), torch.tensor([[30, 30]])))
    sizes = torch.tensor([[60, 90]])
    small.assert_same_detections(program.module()(batch, sizes), model(batch, sizes))
