"""The training recipes of a family of detectors."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.models.config import DetectorConfig

_FEWEST_IMAGES, MOST_QUICK_IMAGES = 600, 3000
_MOST_EPOCHS = 40
_FULL_IMAGES = 100_000  # the size of set for which `full_epochs` holds
_CPU_SHARE = 0.25  # a CPU trains for this fraction of a GPU's epochs
_ADAMW = {"optimizer": "adamw", "weight_decay": 0.05, "clip_norm": 5.0, "schedule": "cosine"}

# Sides of boxes in the network's pixels. The finest priors lie 8 apart in an SSD.
SMALL_BOX = 18  # still easy to see
_TINY_BOX = 12  # a quarter of the boxes in a sample of COCO lie below 14
_SMALLEST_TILE = 256


@dataclass(frozen=True)
class Survey:
    """Statistics of the training set, for a recipe. The tensors have one row per box in a sample of the set.

    Attributes:
        images: The number of images in the set.
        boxes_per_image: The mean number of boxes in an image.
        image_sizes: `[N, 2]`, the `(height, width)` of the box's image.
        box_sizes: `[N, 2]`, the box's own `(height, width)`.
        labels: `[N]` int64.
    """

    images: int
    boxes_per_image: float
    image_sizes: Tensor
    box_sizes: Tensor
    labels: Tensor

    def resized_boxes(self, config: DetectorConfig) -> Tensor:
        """`box_sizes` after the images are resized for the model with `config`."""
        input_size = functools.cache(config.input_size)
        resized = torch.tensor([input_size(*size) for size in self.image_sizes.tolist()])
        return self.box_sizes * resized / self.image_sizes

    def quantile(self, values: Tensor, share: float) -> float:
        """The `share` quantile of `values`, which has one entry per box. Each class has equal weight, as in mAP."""
        order = values.argsort()
        weights = (1 / self.labels.bincount()[self.labels])[order].cumsum(0)
        return float(values[order[torch.searchsorted(weights, weights[-1] * share)]])


class Recipes:
    """A family's `quick`, `full` and `paper` recipes. The defaults suit a small network with nothing pretrained.

    Methods return either options of the model, or fields of `fastdet.training.Settings`, by name.
    """

    procedure: ClassVar[frozenset[str]] = frozenset({"frozen_stages", "nms", "pixel_range"})
    """Options that say how to train or suppress. Fine-tuning does not inherit them."""
    from_scratch: ClassVar[dict[str, Any]] = {"frozen_stages": 0}
    """Options for a run without pretrained weights."""
    quick_options: ClassVar[dict[str, Any]] = {}
    """Options that make a step of the quick recipe cheap."""
    quick_optimizer: ClassVar[dict[str, Any]] = {"batch_size": 4, "lr": 1e-3}
    """The quick recipe's `batch_size`, `lr` and any other settings."""
    boxes_per_class: ClassVar[int] = 9000
    """How many boxes per class the quick recipe aims to train on, so that sets with few objects train longer."""
    full_options: ClassVar[dict[str, Any]] = {"frozen_stages": 0}
    """Options for the full recipe."""
    full_optimizer: ClassVar[dict[str, Any]] = {}
    """The full recipe's changes to `quick_optimizer`. `batch_size` and `lr` are for one process."""
    full_epochs: ClassVar[int] = 24
    """The full recipe's epochs on a GPU for 100,000 images. A set a sixteenth of that size gets twice as many."""
    paper_variants: ClassVar[dict[str, dict[str, Any]]] = {}
    """The paper's other schedules, as changes to `paper_settings`. Their names begin with `paper-`."""
    box_limits: ClassVar[dict[str, int]] = {"max_detections": 1}
    """Options that cap the boxes per image.

    For a dense set, each is raised to this multiple of the detections needed.
    """

    def paper_settings(self, config: Any, images: int) -> dict[str, Any]:
        """The published schedule of the model with `config`, for a training set of `images`."""
        raise FastdetError("this model has no paper recipe: use quick or full, and set what you need")

    def quick_settings(self, config: DetectorConfig, survey: Survey) -> dict[str, Any]:
        """A few hundred small steps of AdamW, for the model with `config` on the set that `survey` describes."""
        wanted = max(config.num_classes * self.boxes_per_class / survey.boxes_per_image, _FEWEST_IMAGES)
        affordable = max(MOST_QUICK_IMAGES / self.cost(config), _FEWEST_IMAGES)
        images = min(wanted, _MOST_EPOCHS * survey.images, affordable)
        steps = math.ceil(images / self.quick_optimizer["batch_size"])
        return {
            **_ADAMW,
            "steps": steps,
            "warmup_steps": steps // 12,
            "augmentation": "light",
            "validations": 2,
            "val_images": 100,
            **self.quick_optimizer,
        }

    def full_settings(
        self, config: DetectorConfig, images: int, device: torch.device, processes: int
    ) -> dict[str, Any]:
        """Whole epochs of AdamW for the model with `config`, over a set of `images`, in `processes` on `device`."""
        epochs = self.full_epochs * (_FULL_IMAGES / images) ** 0.25
        epochs = math.ceil(epochs * _CPU_SHARE if device.type == "cpu" else epochs)
        optimizer = self.quick_optimizer | self.full_optimizer
        batch_size = optimizer["batch_size"] * processes
        steps = math.ceil(epochs * images / batch_size)
        return {
            **_ADAMW,
            "steps": steps,
            "warmup_steps": steps // 20,
            "augmentation": "medium",
            "average_decay": 0.9998,
            "validations": 10,
            "best_by": "ap",
            **optimizer,
            "batch_size": batch_size,
            "lr": optimizer["lr"] * math.sqrt(processes),
        }

    def cost(self, config: Any) -> float:
        """The cost of one image with `config`, relative to the family's cheapest model.

        A higher cost makes a quick run shorter.
        """
        return 1

    def fit_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        """Options that size the images for the boxes in `survey`. The user's own `options` then overrule them."""
        return {}

    def fit_full_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        """As `fit_image_size` with its `survey` and `options`, but for the full recipe, which can afford more."""
        return self.fit_image_size(survey, options)

    def fit_tile(self, config: DetectorConfig, survey: Survey) -> int:
        """The `tile` at which the model with `config` sees the boxes in `survey`, or 0 if it needs none.

        It needs one if a quarter of the boxes would be tiny, and tiles would show them at least twice as large.
        """
        own, seen = (sizes.prod(1).sqrt() for sizes in (survey.box_sizes, survey.resized_boxes(config)))
        short_side = int(survey.image_sizes.amin(1).median())
        side = math.sqrt(math.prod(config.input_size(short_side, short_side)))  # of a tile in the network
        smallest, largest = max(side, _SMALLEST_TILE), side / float((seen / own).median()) / 2
        if survey.quantile(seen, 0.25) >= _TINY_BOX or smallest > largest:
            return 0
        wanted = min(side * survey.quantile(own, 0.1) / SMALL_BOX, largest)
        return round(max(16 * (wanted // 16), smallest))
