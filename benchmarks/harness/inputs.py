"""Generated inputs that load the ops as real ones do. All draw from torch's global generator, on the CPU."""

import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.errors import FastdetError


def object_boxes(count: int, height: int, width: int) -> Tensor:
    """`[count, 4]` boxes inside an image, with sides from a twentieth to a half of its shorter side, mostly small."""
    limit = torch.tensor([width, height])
    side = min(height, width) * 0.05 * 10 ** torch.rand(count, 1)
    aspect = 2 ** (torch.rand(count, 1) - 0.5)
    size = torch.cat([side * aspect, side / aspect], dim=1)
    corner = torch.rand(count, 2) * (limit - size)
    return torch.cat([corner, corner + size], dim=1)


def jitter(boxes: Tensor, amount: float) -> Tensor:
    """`boxes` moved and resized by about `amount` of their size."""
    size = boxes[:, 2:] - boxes[:, :2]
    centre = boxes[:, :2] + size * (0.5 + amount * torch.randn_like(size))
    size = size * (amount * torch.randn_like(size)).exp()
    return torch.cat([centre - size / 2, centre + size / 2], dim=1)


def clustered_boxes(count: int, height: int = 800, width: int = 1344, objects: int = 50) -> tuple[Tensor, Tensor]:
    """Boxes `[count, 4]` that crowd around `objects` objects, as a detector's do, and the object of each."""
    owners = torch.randint(objects, (count,))
    # With this spread about 57% survive NMS at 0.7. Of a trained SSD's best 5,000 boxes, 60% do.
    boxes = jitter(object_boxes(objects, height, width)[owners], 0.25)
    return boxes.clamp(torch.zeros(4), torch.tensor([width, height, width, height])), owners


def spread_rotated_boxes(count: int, side: int) -> Tensor:
    """`[count, 5]` boxes all over an image, at any angle, 16 to 160 pixels long and at least a quarter as wide."""
    length = 16 * 10 ** torch.rand(count, 1)
    sizes = torch.cat([length, length / 4 ** torch.rand(count, 1)], dim=1)
    return torch.cat([torch.rand(count, 2) * side, sizes, (torch.rand(count, 1) - 0.5) * torch.pi], dim=1)


def clustered_rotated_boxes(count: int, side: int, objects: int = 50) -> Tensor:
    """`[count, 5]` boxes that crowd around `objects` such boxes, as a detector's do."""
    boxes, noise = spread_rotated_boxes(objects, side)[torch.randint(objects, (count,))], 0.25 * torch.randn(count, 5)
    centres, sizes = boxes[:, :2] + noise[:, :2] * boxes[:, 3:4], boxes[:, 2:4] * noise[:, 2:4].exp()
    return torch.cat([centres, sizes, boxes[:, 4:] + noise[:, 4:]], dim=1)


def distinct_scores(count: int) -> Tensor:
    """Scores from 0.05 to 1 in random order. The peers break ties in no fixed way, so there are none."""
    return torch.linspace(0.05, 1, count)[torch.randperm(count)]


def generated_ssd_outputs(images: int = 4, priors: int = 8732, classes: int = 20) -> tuple[Tensor, Tensor]:
    """Boxes `[B, N, 4]` and scores `[B, N, C]`, of which 3,000 an image pass 0.01, mostly in their object's class."""
    boxes, scores = torch.empty(images, priors, 4), torch.rand(images, priors, classes) * 0.009
    for image in range(images):
        boxes[image], owners = clustered_boxes(priors, 300, 300, objects=20)
        rows = torch.randperm(priors)[:3000]
        labels = torch.where(torch.rand(priors) < 0.7, owners % classes, torch.randint(classes, (priors,)))
        scores[image, rows, labels[rows]] = 0.01 + 0.99 * distinct_scores(len(rows)) ** 4
    return boxes, scores


def read_ssd_outputs(path: Path) -> tuple[Tensor, Tensor]:
    """Boxes `[B, N, 4]` and scores `[B, N, C]` that a trained SSD gave before NMS."""
    expected = f"{path} must be an .npz file that holds boxes [B, N, 4] and scores [B, N, C]"
    try:
        with np.load(path) as arrays:
            boxes, scores = torch.from_numpy(arrays["boxes"]).float(), torch.from_numpy(arrays["scores"]).float()
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise FastdetError(expected) from error
    if scores.dim() != 3 or boxes.shape != (*scores.shape[:2], 4) or not scores.numel():
        raise FastdetError(f"{expected}, not {list(boxes.shape)} and {list(scores.shape)}")
    return boxes, scores


def generated_image(height: int = 480, width: int = 800) -> Tensor:
    """A uint8 `[3, H, W]` picture with detail at every scale and a few sharp-edged patches."""
    image = torch.zeros(3, height, width)
    for cells in (3, 9, 27, 81):
        image += F.interpolate(torch.randn(1, 3, cells, cells), (height, width), mode="bilinear")[0] / cells**0.4
    for x1, y1, x2, y2 in object_boxes(12, height, width).long().tolist():
        image[:, y1:y2, x1:x2] += torch.randn(3, 1, 1)
    return (image.sigmoid() * 255).to(torch.uint8)
