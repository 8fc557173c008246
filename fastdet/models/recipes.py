"""How a family of detectors wants to be trained."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.models.config import DetectorConfig

_FEWEST_IMAGES, _MOST_IMAGES = 600, 3000
_MOST_EPOCHS = 40


@dataclass(frozen=True)
class Survey:
    """What a recipe knows of the training set. The tensors have a row for each box of a sample.

    Attributes:
        images: How many the set has.
        boxes_per_image: Their mean number of boxes.
        image_sizes: `[N, 2]`, the `(height, width)` of the box's image.
        box_sizes: `[N, 2]`, its own `(height, width)`.
        labels: `[N]` int64.
    """

    images: int
    boxes_per_image: float
    image_sizes: Tensor
    box_sizes: Tensor
    labels: Tensor


class Recipes:
    """The `quick` and `paper` recipes of a family. As it is, it suits a small network with nothing pretrained.

    Methods return either options of the model, or fields of `fastdet.training.Settings`, by name.
    """

    procedure: ClassVar[frozenset[str]] = frozenset({"frozen_stages", "nms", "pixel_range"})
    """Options that say how to train or suppress. Fine-tuning does not inherit them."""
    from_scratch: ClassVar[dict[str, Any]] = {"frozen_stages": 0}
    """Options for a run without pretrained weights."""
    quick_options: ClassVar[dict[str, Any]] = {}
    """Options that make a step of the quick recipe cheap."""
    quick_optimizer: ClassVar[dict[str, Any]] = {"batch_size": 4, "lr": 1e-3}
    """Its `batch_size`, its `lr` and any other settings."""
    boxes_per_class: ClassVar[int] = 9000
    """How many it aims to see, so that sets with few objects in an image train longer."""
    box_limits: ClassVar[dict[str, int]] = {"max_detections": 1}
    """Options that limit an image's boxes, each with its multiple of the detections that a dense set needs."""

    def paper_settings(self, config: Any, images: int) -> dict[str, Any]:
        """The published schedule of the model with `config`, for a training set of `images`."""
        raise FastdetError("this model has no paper recipe: use quick, and set what you need")

    def quick_settings(self, config: DetectorConfig, survey: Survey) -> dict[str, Any]:
        """A few hundred small steps of AdamW, for the model with `config` on the set that `survey` describes."""
        wanted = max(config.num_classes * self.boxes_per_class / survey.boxes_per_image, _FEWEST_IMAGES)
        images = min(wanted, _MOST_EPOCHS * survey.images, max(_MOST_IMAGES / self.cost(config), _FEWEST_IMAGES))
        steps = math.ceil(images / self.quick_optimizer["batch_size"])
        return {
            "steps": steps,
            "optimizer": "adamw",
            "weight_decay": 0.05,
            "clip_norm": 5.0,
            "schedule": "cosine",
            "warmup_steps": steps // 12,
            "augmentation": "light",
            "validations": 2,
            "val_images": 100,
            **self.quick_optimizer,
        }

    def cost(self, config: Any) -> float:
        """The work for an image with `config`, relative to the family's cheapest. A quick run shrinks as it grows."""
        return 1

    def fit_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        """Options that size the images for the boxes in `survey`. The user's own `options` then overrule them."""
        return {}
