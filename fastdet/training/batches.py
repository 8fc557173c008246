"""The batches of a run. Which images a step sees, and how they are augmented, depends on the step's number alone."""

import multiprocessing
import signal
from collections.abc import Generator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastdet.data import Augmentation, AugmentationName, Dataset, Fog
from fastdet.data.augment import Transform
from fastdet.errors import FastdetError
from fastdet.models import DetectorConfig, Targets
from fastdet.training import distributed
from fastdet.training.collate import Sample, padded, resized
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import Settings


class View(NamedTuple):
    """One augmented version of one image."""

    image: int
    number: int


class Batch(NamedTuple):
    """What one process sends through the model at once."""

    pixels: Tensor  # uint8 [B, H, W, 3], padded at the right and the bottom
    image_sizes: Tensor
    targets: Targets
    views: list[View]

    def to(self, device: torch.device) -> "Batch":
        pixels, sizes = (tensor.to(device, non_blocking=True) for tensor in self[:2])
        return Batch(pixels, sizes, self.targets.to(device, non_blocking=True), self.views)

    def images(self) -> Tensor:
        """`[B, 3, H, W]` in 0 to 1."""
        return self.pixels.permute(0, 3, 1, 2) / 255


class Batches(torch.utils.data.Dataset[list[Batch] | Exception]):
    """Item `step` is this process's share of that step, in `settings.accumulate` parts."""

    def __init__(
        self, dataset: Dataset, config: DetectorConfig, settings: Settings, transform: Transform | None = None
    ) -> None:
        dataset = replace(dataset, pixel_range=config.pixel_range)
        self.dataset = dataset.with_effect(Fog(probability=settings.fog)) if settings.fog else dataset
        self.settings = settings
        self.config = config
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
        order = _permutation(len(self.dataset), seed_for(self.settings.seed, Draw.ORDER, epoch))
        return View(order[place], epoch % self.settings.views if self.settings.views else epoch)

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
        return Batch(*padded(self.config, [self._sample(view) for view in views], self.max_boxes), views)

    def _sample(self, view: View) -> Sample:
        torch.default_generator.manual_seed(seed := seed_for(self.settings.seed, Draw.AUGMENTATION, *view))
        image, target = self.dataset.sample(view.image, seed)
        single = ~target["iscrowd"]  # a crowd's box is no object's
        return resized(self.config, *self.augment(image, {name: column[single] for name, column in target.items()}))


def require_batches(settings: Settings, transform: Transform | None) -> None:
    """Raises if no data set could give the batches that `settings` ask for."""
    if (settings.augmentation == "custom") != (transform is not None):
        raise FastdetError("a custom augmentation is a transform, passed to train() at the start and on each resume")
    settings.images_per_pass(distributed.processes())


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()


def _ignore_signals(worker: int) -> None:
    """A terminal, `timeout` or a scheduler signals every process, and workers must outlive the main one's last step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
