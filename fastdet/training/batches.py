"""The batches of a run. Which images a step sees, and how they are augmented, depends on the step's number alone."""

import multiprocessing
import signal
from collections.abc import Generator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastdet import ops
from fastdet.data import Augmentation, AugmentationName, Dataset, Fog
from fastdet.data.augment import Transform
from fastdet.errors import FastdetError
from fastdet.models import DetectorConfig, Targets
from fastdet.training import distributed
from fastdet.training.collate import padded_targets
from fastdet.training.order import Order, rounded_up
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import Settings
from fastdet.training.variations import draw_variation


class View(NamedTuple):
    """One augmented version of one image."""

    image: int
    number: int


class Batch(NamedTuple):
    """What one process sends through the model at once."""

    pixels: Tensor  # uint8 [B, H, W, 3], padded at the right and the bottom
    image_sizes: Tensor
    color_steps: Tensor  # with `color_regions`, as `ops.prepare_images` takes them
    color_regions: Tensor
    targets: Targets
    views: list[View]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self[:-1]), self.views)  # type: ignore[call-arg, arg-type]

    def images(self) -> Tensor:
        """`[B, 3, H, W]` in 0 to 1, with the augmentation's colours."""
        images, size = self.pixels.permute(0, 3, 1, 2).unbind(), (self.pixels.shape[1], self.pixels.shape[2])
        colours: dict[str, Any] = {"color_steps": self.color_steps, "color_regions": self.color_regions}
        return ops.prepare_images(images, [size] * len(images), memory_format=torch.channels_last, **colours)


class _Sample(NamedTuple):
    pixels: np.ndarray
    color_steps: np.ndarray
    color_region: tuple[int, int, int, int]
    target: dict[str, Tensor]


class Batches(torch.utils.data.Dataset[list[Batch] | Exception]):
    """Item `step` is this process's share of that step, in `settings.accumulate` parts.

    With `few_shapes`, batches are padded to one of a few sizes, so that a few CUDA graphs serve them all.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: DetectorConfig,
        settings: Settings,
        transform: Transform | None = None,
        few_shapes: bool = False,
    ) -> None:
        self.dataset = dataset.with_effect(Fog(probability=settings.fog)) if settings.fog else dataset
        self.settings = settings
        self.config, self.few_shapes = config, few_shapes
        self.order = Order(dataset, config, settings)
        self.augment = Augmentation(transform or cast(AugmentationName, settings.augmentation))
        self.max_boxes = max(len(record.labels) for record in dataset.records)  # one shape for the whole run
        self.part_size = settings.images_per_pass(distributed.processes())
        self.offset = distributed.rank() * settings.accumulate * self.part_size

    def __getitem__(self, step: int) -> list[Batch] | Exception:
        first = step * self.settings.batch_size + self.offset
        starts = (first + part * self.part_size for part in range(self.settings.accumulate))
        try:
            return [self._batch([self.view_at(start + i) for i in range(self.part_size)]) for start in starts]
        except (FastdetError, OSError) as error:  # raised in a worker, it would arrive with a traceback as its message
            return error

    def view_at(self, position: int) -> View:
        """The `position`-th image that the run sees. Epochs follow each other with no short batch between."""
        epoch, place = divmod(position, len(self.dataset))
        return View(self.order.of(epoch)[place], epoch % self.settings.views if self.settings.views else epoch)

    def load(self, first_step: int, device: torch.device) -> Generator[list[Batch], None, None]:
        """The steps from `first_step` on, prepared by loader workers."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(first_step, self.settings.steps),
            num_workers=self.settings.workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_signals,
        )
        others = set(multiprocessing.active_children())
        steps = iter(loader)
        workers = set(multiprocessing.active_children()) - others
        try:
            for parts in steps:
                if isinstance(parts, Exception):
                    raise parts
                yield [part.to(device) for part in parts]
        finally:
            del steps  # asks the workers to end. The loader's last resort is SIGTERM, which they ignore
            for worker in workers:
                worker.kill()

    def _batch(self, views: list[View]) -> Batch:
        samples = [self._sample(view) for view in views]
        sizes = torch.tensor([sample.pixels.shape[:2] for sample in samples])
        size = self.config.padded_size(*sizes.amax(0).tolist())
        pixels = np.zeros((len(samples), *(rounded_up(size, self.config) if self.few_shapes else size), 3), np.uint8)
        for slot, sample in zip(pixels, samples, strict=True):
            slot[: len(sample.pixels), : sample.pixels.shape[1]] = sample.pixels
        steps = torch.from_numpy(np.stack([sample.color_steps for sample in samples]))
        regions = torch.tensor([sample.color_region for sample in samples])
        targets = padded_targets([sample.target for sample in samples], self.max_boxes)
        return Batch(torch.from_numpy(pixels), sizes, steps, regions, targets, views)

    def _sample(self, view: View) -> _Sample:
        torch.default_generator.manual_seed(seed := seed_for(self.settings.seed, Draw.AUGMENTATION, *view))
        image, target = self.dataset._sample(view.image, seed)
        single = ~target["iscrowd"].numpy()  # a crowd's box is no object's
        target = {name: torch.from_numpy(target[name].numpy()[single]) for name in ("boxes", "labels")}
        if self.augment.transform is not None:
            image, target = self.augment(image.contiguous(), target)
        boxes, size = target["boxes"].numpy().astype(float), (image.shape[1], image.shape[2])
        variation = draw_variation(self.augment.steps, size, boxes, np.random.default_rng(seed))
        pixels = np.empty((*self.config.input_size(*variation.size), 3), np.uint8)
        boxes, region = variation.place(image, boxes, pixels)
        target = {
            "boxes": torch.from_numpy(boxes),
            "labels": torch.from_numpy(target["labels"].numpy()[variation.kept]),
        }
        return _Sample(pixels, variation.colour_steps(image), region, target)


def require_batches(settings: Settings, transform: Transform | None) -> None:
    """Raises if no data set could give the batches that `settings` ask for."""
    if (settings.augmentation == "custom") != (transform is not None):
        raise FastdetError("a custom augmentation is a transform, passed to train() at the start and on each resume")
    settings.images_per_pass(distributed.processes())


def _ignore_signals(worker: int) -> None:
    """A terminal, `timeout` or a scheduler signals every process, and workers must outlive the main one's last step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
