"""From images with their objects to one padded batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.data.samples import as_columns, as_pixels
from fastdet.inference.batching import resize
from fastdet.models import DetectorConfig, Targets

Sample = tuple[Tensor, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Collate:
    """A `DataLoader`'s `collate_fn` for the model with this `config`.

    It takes a list of `items` from any data set that `fastdet.data.as_dataset` accepts. It returns the arguments of the
    model's call: fp32 `batch [B, 3, H, W]` in 0 to 1, int64 `image_sizes [B, 2]` and `Targets`, without crowds.
    """

    config: DetectorConfig

    def __call__(self, items: Sequence[tuple[Any, Any]]) -> tuple[Tensor, Tensor, Targets]:
        samples: list[Sample] = []
        for image, target in items:
            columns = as_columns(target, self.config.num_classes, "an item of the batch")
            single = {name: torch.from_numpy(columns[name][~columns["iscrowd"]]) for name in ("boxes", "labels")}
            samples.append(_resized(self.config, as_pixels(image, "an item of the batch"), single))
        sizes = torch.tensor([image.shape[1:] for image, _ in samples])
        pixels = torch.zeros(len(samples), *self.config.padded_size(*sizes.amax(0).tolist()), 3, dtype=torch.uint8)
        for slot, (image, _) in zip(pixels, samples, strict=True):
            slot[: image.shape[1], : image.shape[2]] = image.permute(1, 2, 0)
        return pixels.permute(0, 3, 1, 2) / 255, sizes, padded_targets([target for _, target in samples])


def _resized(config: DetectorConfig, image: Tensor, target: Mapping[str, Tensor]) -> Sample:
    height, width = config.input_size(image.shape[1], image.shape[2])
    scale = torch.tensor([width / image.shape[2], height / image.shape[1]] * 2)
    return resize(image, (height, width)), {"boxes": target["boxes"] * scale, "labels": target["labels"]}


def padded_targets(targets: Sequence[Mapping[str, Tensor]], rows: int = 1) -> Targets:
    """Pads the targets to at least `rows` rows."""
    boxes, labels, counts = Targets.pad(targets)
    spare = max(0, rows - labels.shape[1])
    return Targets(F.pad(boxes, (0, 0, 0, spare)), F.pad(labels, (0, spare)), counts)
