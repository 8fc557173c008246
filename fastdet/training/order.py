"""The order of a run's images, and the few sizes that its batches may be padded to."""

import numpy as np
import torch

from fastdet.data import Dataset
from fastdet.models import DetectorConfig
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import Settings


class Order:
    """Shuffles each epoch. For a model that keeps an image's aspect, a batch is all landscape or all portrait."""

    def __init__(self, dataset: Dataset, config: DetectorConfig, settings: Settings) -> None:
        self._settings, self._count = settings, len(dataset)
        sizes = (record.size for record in dataset.records) if config.largest_size() else ()
        self._is_portrait = np.array([height > width for height, width in sizes], bool)
        self._epochs: dict[int, list[int]] = {}

    def of(self, epoch: int) -> list[int]:
        if epoch not in self._epochs:
            self._epochs = {number: order for number, order in self._epochs.items() if number == epoch - 1}
            self._epochs[epoch] = self._shuffled(epoch)
        return self._epochs[epoch]

    def _shuffled(self, epoch: int) -> list[int]:
        """Only the batches between two epochs, and one between the two kinds, hold both."""
        generator = torch.Generator().manual_seed(seed_for(self._settings.seed, Draw.ORDER, epoch))
        order, size = torch.randperm(self._count, generator=generator).numpy(), self._settings.batch_size
        if self._is_portrait.any() and not self._is_portrait.all():
            first = min(-epoch * self._count % size, self._count)  # what completes the last epoch's last batch
            whole = order[first : self._count - (self._count - first) % size]
            batches = whole[np.argsort(self._is_portrait[whole], kind="stable")].reshape(-1, size)
            whole[:] = batches[torch.randperm(len(batches), generator=generator).numpy()].ravel()
        return order.tolist()


def rounded_up(size: tuple[int, int], config: DetectorConfig) -> tuple[int, int]:
    """Each side grows to the model's short side, its long side, or halfway between."""
    if (largest := config.largest_size()) is None:
        return size
    middle = sum(largest) // 2
    sides = largest[0], config.padded_size(middle, middle)[0], largest[1]
    height, width = (min((each for each in sides if each >= side), default=side) for side in size)
    return height, width
