"""The configurations that a GPU runs, on the emulator."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.inference.batching import View, frames_of, pixels_of
from fastdet.inference.configuration import LAYOUTS, Folded, InferenceConfig
from fastdet.nn import Conv
from fastdet.nn.streams import lending
from tests.models import small
from tests.models.gpu_path import gpu_path

CPU = torch.device("cpu")
CASCADE = "hr-cascade-rcnn-w18"
NAMES = [*small.FAMILIES, "cascade-rcnn-r50"]


def with_biases(name):
    """New convolutions have none, so one that went missing would not show."""
    model = copy.deepcopy(small.shared(name))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            layer.bias.data += 0.05 * torch.randn_like(layer.bias)
    return model


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[pytest.mark.slow] * ("ssd" in name and (index + turn) % 2))
        for index, name in enumerate(NAMES)
        for turn, layout in enumerate(LAYOUTS)
    ],
)
def test_the_gpu_path_detects_as_the_model_does(name, layout, emulated):
    model = with_biases(name)
    batch, sizes = small.batch_for(model), torch.tensor([[60, 250]])
    with gpu_path(), emulated() as emulator, torch.no_grad():
        found = Folded(model, CPU, torch.float32, InferenceConfig(layout)).model(batch, sizes)
        assert emulator.launches > 30 and emulator.reads == 0
    small.assert_same_detections(found, model(batch, sizes))


@pytest.mark.parametrize(
    ("name", "chain"), [("afe-ssd300", "cuDNN"), *((name, None) for name in NAMES if name != "afe-ssd300")]
)
def test_the_padded_and_parallel_configuration_detects_the_same_from_bytes(name, chain, emulated, stand_in_gpu):
    model, image = with_biases(name), torch.randint(0, 256, (3, 48, 70), dtype=torch.uint8)
    views = [View(image, model.input_size(48, 70), (0, 0, 70, 48))]
    config = InferenceConfig("channels_last", padded=True, parallel=True, chain=chain)
    with gpu_path(), emulated() as emulator, torch.no_grad(), lending([torch.cuda.Stream() for _ in range(3)]):
        folded = Folded(model, CPU, torch.float32, config)
        pixels = pixels_of(views, model.padded_size(*views[0].size), CPU, **folded.pixel_format)
        ((rows,),) = folded.detect_in_frames(pixels, frames_of(views, CPU))
        assert emulator.reads == 0 and pixels.shape[1] == 8
    (wanted,) = model.predict(image)
    rows = rows[rows[:, 5] >= 0]
    assert_close(rows[:, 4], wanted["scores"], atol=1e-4, rtol=1e-3)
    boxes = torch.cat([wanted["boxes"], wanted["labels"][:, None]], 1)
    assert len(rows) > 1 and torch.cdist(rows[:-1, [0, 1, 2, 3, 5]], boxes, p=torch.inf).amin(1).max() < 1e-2
    convs = {key: layer for key, layer in folded.model.named_modules() if isinstance(layer, Conv)}
    unpadded = [key for key, conv in convs.items() if conv.weight.shape[0] % 8 or conv.weight.shape[1] % 8]
    assert all(key.startswith("attentions.") for key in unpadded)


def test_a_padded_configuration_also_takes_an_ordinary_batch():
    model = with_biases(CASCADE)
    batch = small.batch_for(model, images=2)
    with gpu_path(), torch.no_grad():
        found = Folded(model, CPU, torch.float32, InferenceConfig("NCHW", padded=True)).model(batch)
    small.assert_same_detections(found, model(batch))


@pytest.mark.parametrize(
    ("name", "layout"),
    [pytest.param(name, layout, marks=[pytest.mark.slow] * ("ssd" in name)) for name in NAMES for layout in LAYOUTS],
)
def test_the_gpu_path_has_the_same_losses_and_gradients(name, layout, emulated):
    """In float64, where rounding flips no ReLU and picks no other box."""

    def step(model):
        torch.manual_seed(0)
        losses = model.train().loss(small.batch_for(model), small.targets_for([2]))
        return losses, torch.autograd.grad(sum(losses.values()), [p for p in model.parameters() if p.requires_grad])

    model = with_biases(name).double()
    wanted, model.layout = step(copy.deepcopy(model)), LAYOUTS[layout]
    with gpu_path(), emulated():
        assert_close(step(model), wanted, rtol=1e-6, atol=1e-8)
