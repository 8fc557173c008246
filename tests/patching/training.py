"""Trains a small model on real images, unpatched and patched, and compares the two curves."""

import copy
import functools

import torch
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import resize

import fastdet
from fastdet.data import open_dataset

SIDE, STEPS = 64, 50


@functools.cache
def batches(shared_data):
    """Five batches of two photographs of blood cells, in three classes. One image has its objects taken away."""
    dataset, images, truth = open_dataset(shared_data / "bccd", "train"), [], []
    for index in range(10):
        image, target = dataset[index]
        boxes = target["boxes"].as_subclass(torch.Tensor) * SIDE / torch.tensor(image.shape[:0:-1]).repeat(2)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & (index != 3)
        images.append(resize(image.as_subclass(torch.Tensor), [SIDE, SIDE]) / 255)
        truth.append({"boxes": boxes[kept], "labels": target["labels"][kept]})
    return [(torch.stack(images[i : i + 2]), truth[i : i + 2]) for i in range(0, 10, 2)]


def centred(boxes):
    return box_convert(boxes, "xyxy", "cxcywh") / SIDE


def _curve(model, loss, batches, rate):
    torch.manual_seed(0)
    model = copy.deepcopy(model).train()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.SGD(parameters, rate, foreach=True), []
    for step in range(STEPS):
        losses.append(loss(model, *batches[step % len(batches)]))
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
    return torch.stack(losses).detach().view(-1, len(batches))


def assert_same_training(library, route, model, loss, batches, rate=0.02):
    """Rounding grows once it flips an assignment, so after the first pass only each pass's mean must agree."""
    expected = _curve(model, loss, batches, rate)
    with fastdet.patch(library) as patch:
        found = _curve(model, loss, batches, rate)
    served = sum(row.calls for row in patch.usage if row.name.endswith(route) and row.kind == "fastdet")
    assert served >= STEPS, patch.report()
    torch.testing.assert_close(found[0], expected[0], rtol=2e-3, atol=0)
    torch.testing.assert_close(found.mean(1), expected.mean(1), rtol=0.03, atol=0)
    assert not torch.allclose(expected[-1].mean(), expected[0].mean(), rtol=0.06), "the model did not train"


def assert_same_steps(library, route, model, loss, batches):
    """For a model whose curve a change of one part in 10⁷ moves by several per cent, or whose targets rise as it
    learns. It trains patched, and each step's loss is compared with the unpatched one at the same weights."""
    expected, served = [], []

    def both(*arguments):
        with torch.random.fork_rng([]), torch.no_grad():
            expected.append(loss(*arguments))
        with fastdet.patch(library) as patch:
            found = loss(*arguments)
        served.append(any(row.name.endswith(route) and row.kind == "fastdet" for row in patch.usage))
        return found

    found = _curve(model, both, batches, 0.02).flatten()
    assert all(served) and not found[: len(batches)].equal(found[-len(batches) :])
    torch.testing.assert_close(found, torch.stack(expected), rtol=2e-3, atol=0)
