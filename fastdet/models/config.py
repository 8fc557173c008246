"""The options that every detector has."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta

from fastdet.errors import FastdetError
from fastdet.fields import Count, Fraction, Positive, check_fields
from fastdet.pixels import PixelRange

Suppression = Literal["hard", "linear", "gaussian"]

Config = TypeVar("Config", bound="DetectorConfig")

_SMALLEST_TILE = 32


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """Everything needed to rebuild a detector. A family adds its own fields, whose annotations are checked.

    It can be stored as JSON: lists are converted back to tuples.

    Attributes:
        num_classes: The number of classes, not counting the background.
        mean: The mean that is subtracted from RGB values in 0 to 1.
        std: The standard deviation that the result is divided by.
        pixel_range: The values that become black and white in images of more than 8 bits. Training fits them to its
            data. `fastdet.data.read_image` describes the choices.
        frozen_stages: The number of the backbone's first stages that are not trained.
        score_threshold: Only scores above this are candidates for suppression.
        nms: `hard`, or Soft-NMS: `linear` or `gaussian`.
        nms_iou: The IoU threshold of suppression.
        nms_sigma: The σ of gaussian Soft-NMS.
        nms_min_score: Soft-NMS drops a box whose score decays below both this and `score_threshold`.
        class_agnostic: Boxes of different classes suppress each other too.
        max_detections: The maximum number of detections per image, or per tile if `tile` is set.
        tile: `predict` cuts a larger image into tiles of this side, in the image's own pixels. 0 turns tiling off.
        tile_overlap: The minimum overlap of neighbouring tiles, as a fraction of their side.
        detection_options: The names of the options that may change after training. A family adds its own.
    """

    detection_options: ClassVar[tuple[str, ...]] = (
        *("score_threshold", "nms", "nms_iou", "nms_sigma", "nms_min_score", "class_agnostic", "max_detections"),
        *("tile", "tile_overlap", "pixel_range"),
    )

    num_classes: Count = 20
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    pixel_range: PixelRange = "used"
    frozen_stages: int = 0
    score_threshold: Fraction = 0.01
    nms: Suppression = "hard"
    nms_iou: Fraction = 0.45
    nms_sigma: Positive = 0.5
    nms_min_score: Fraction = 1e-3
    class_agnostic: bool = False
    max_detections: Count = 200
    tile: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    tile_overlap: Annotated[float, Meta(ge=0.05, le=0.5)] = 0.2

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.pixel_range, str):
            require_rising("pixel_range", self.pixel_range, 2, "values")
        if 0 < self.tile < _SMALLEST_TILE:
            raise FastdetError(f"tile is a side in pixels: at least {_SMALLEST_TILE}, or 0 for none, got {self.tile}")

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that an image of `height` and `width` is resized to. A family must define it."""
        raise NotImplementedError(f"{type(self).__name__} must define input_size")

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that a resized image of `height` and `width` is padded to."""
        return height, width

    def largest_size(self) -> tuple[int, int] | None:
        """The `(height, width)` of the largest landscape input, or None if every image is stretched to one size."""
        wide = self.input_size(600, 1000)
        return None if wide == self.input_size(1, 1) else self.padded_size(*wide)

    def updated(self: Config, options: Mapping[str, Any]) -> Config:
        """A validated copy in which the fields named in `options` have new values. An unknown name is an error."""
        known = [field.name for field in fields(self)]
        for name in options:
            if name not in known:
                close = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
                raise FastdetError(f"unknown model option {name!r}.{close} This model has: {', '.join(known)}")
        return replace(self, **options)


def require_rising(name: str, sizes: tuple[float, ...], count: int, kind: str = "sizes in pixels") -> None:
    if len(sizes) != count or any(a >= b for a, b in pairwise(sizes)):
        raise FastdetError(f"{name} must be {count} rising {kind}, got {sizes}")
