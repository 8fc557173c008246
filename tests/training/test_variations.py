"""The loader's augmentation against the torchvision transforms that define it."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as F
from torch.testing import assert_close

from fastdet import ops
from fastdet.data import Augmentation
from fastdet.training.variations import Variation, draw_variation
from harness.inputs import generated_image

DRAWS = 600
BOXES = np.array([[6.0, 4, 40, 30], [44, 20, 58, 38], [20, 30, 26, 36]])


def vary(name, image, boxes, seed):
    """What the network would get, at the window's own size, with its boxes and the region that is not fill."""
    variation = draw_variation(Augmentation(name).steps, image.shape[1:], boxes, np.random.default_rng(seed))
    return shown(variation, image, boxes, variation.size)


def shown(variation, image, boxes, size):
    canvas = np.empty((*size, 3), np.uint8)
    boxes, region = variation.place(image, boxes, canvas)
    colours = {
        "color_steps": torch.tensor(variation.colour_steps(image))[None],
        "color_regions": torch.tensor([region]),
    }
    return ops.prepare_images([torch.from_numpy(canvas).permute(2, 0, 1)], [size], **colours)[0] * 255, boxes, region


def statistics(pixels, boxes):
    size, pixels = np.array(pixels.shape[:0:-1]), pixels.float()
    is_fill = ((pixels - torch.tensor([124, 116, 104])[:, None, None]).abs() < 0.01).all(0)
    colours = pixels[:, ~is_fill]
    return {
        "area": size.prod(),
        "aspect": size[0] / size[1],
        "fill": is_fill.float().mean(),
        "boxes": len(boxes),
        **dict(zip(("left", "top", "right", "bottom"), boxes[0] / np.tile(size, 2), strict=True)),
        **dict(zip(("red", "green", "blue"), colours.mean(1), strict=True)),
        "contrast": colours.mean(0).std(),
        "saturation": (colours.amax(0) - colours.amin(0)).mean(),
    }


def distance(one, other):
    """Kolmogorov and Smirnov's."""
    values = np.concatenate([one, other])
    return np.abs(np.subtract(*(np.searchsorted(np.sort(x), values, "right") / len(x) for x in (one, other)))).max()


def distances(ours, theirs):
    """For each statistic, between the loader's draws of one augmentation and torchvision's of another."""
    image, sides = generated_image(40, 60), ([], [])
    for seed in range(DRAWS):
        sides[0].append(statistics(*vary(ours, image, BOXES, seed)[:2]))
        pixels, target = Augmentation(theirs)(image, {"boxes": torch.tensor(BOXES).float()})
        sides[1].append(statistics(pixels, target["boxes"].double().numpy()))
    columns = [{key: np.array([float(row[key]) for row in side]).round(4) for key in side[0]} for side in sides]
    for key in ("red", "green", "blue"):  # torchvision rounds down after each step, which loses up to a level
        columns[1][key] += np.clip(columns[0][key].mean() - columns[1][key].mean(), 0, 1)
    return {key: distance(columns[0][key], columns[1][key]) for key in columns[0]}


@pytest.mark.parametrize("name", ["ssd", "medium", "light"])
def test_boxes_and_colours_are_distributed_as_torchvisions(name):
    """Two samples of one distribution are this far apart once in a thousand times."""
    found = distances(name, name)
    assert max(found.values()) < 1.95 * (2 / DRAWS) ** 0.5, found


def test_that_comparison_tells_two_augmentations_apart():
    found = distances("medium", "light")
    assert min(found["area"], found["fill"], found["saturation"]) > 1.95 * (2 / DRAWS) ** 0.5


@pytest.mark.parametrize(
    "colours",
    [
        [("brightness", 1.12), ("contrast", 1.5), ("saturation", 0.5), ("hue", 0.05), ("order", [2, 0, 1])],
        [("brightness", 1.25), ("saturation", 1.5), ("hue", -0.05), ("contrast", 0.5), ("order", [0, 2, 1])],
        [("hue", 0.03), ("contrast", 1.4)],
    ],
)
def test_each_adjustment_is_torchvisions_and_leaves_the_fill_alone(colours):
    image = generated_image(200, 300)
    wanted = image / 255
    for kind, amount in colours:
        wanted = (F.permute_channels if kind == "order" else getattr(F, f"adjust_{kind}"))(wanted, amount)
    variation = Variation((-20, -10, 150, 120), np.ones(0, bool), fill=(124, 116, 104), colours=colours)
    pixels, _, region = shown(variation, image, np.empty((0, 4)), variation.size)
    assert region == (20, 10, 170, 130)
    assert_close(pixels[:, 10:, 20:], wanted[:, :120, :150] * 255, atol=0.5, rtol=0)  # the mean grey is of a sample
    for fill in (pixels[:, :10], pixels[:, :, :20]):
        assert_close(fill, torch.tensor([124.0, 116, 104])[:, None, None].expand_as(fill))


@pytest.mark.parametrize("name", ["ssd", "medium", "light", "flip"])
def test_boxes_stay_on_their_pixels_at_any_size(name):
    image = torch.zeros(3, 90, 140, dtype=torch.uint8)
    image[:, 20:60, 30:95] = 255
    boxes = np.array([[30.0, 20, 95, 60]])
    for seed in range(40):
        variation = draw_variation(Augmentation(name).steps, (90, 140), boxes, np.random.default_rng(seed))
        variation.colours, variation.fill = [], (0, 0, 0)
        pixels, (box,), _ = shown(variation, image, boxes, (75, 111))
        rows, columns = (pixels[0] > 127).nonzero().T
        assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 2)])
@pytest.mark.parametrize("count", [0, 1])
def test_tiny_and_thin_images_with_and_without_objects(size, count):
    image, boxes = torch.zeros(3, *size, dtype=torch.uint8), np.array([[0.0, 0, size[1], size[0]]])[:count]
    for seed in range(20):
        variation = draw_variation(Augmentation("ssd").steps, size, boxes, np.random.default_rng(seed))
        pixels, found, _ = shown(variation, image, boxes, (8, 8))
        assert pixels.isfinite().all() and len(found) == count and (found[:, 2:] > found[:, :2]).all()
