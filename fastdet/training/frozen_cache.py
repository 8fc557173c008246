"""Caches the frozen stages' outputs for each view, since on a CPU they cost as much as the layers that train."""

import time

import torch
from torch import Tensor

from fastdet.models import Detector, Frozen
from fastdet.training.batches import Batch, View


class FrozenCache:
    """Fills up and then stays as it is: views come round in turn, so evicting the oldest would never hit."""

    def __init__(self, model: Detector, gigabytes: float) -> None:
        self._model = model
        self._free_bytes = gigabytes * 1e9
        self._maps: dict[tuple[View, tuple[int, int]], list[Tensor]] = {}
        self._misses, self._view_bytes = 0, 1
        self.seconds = 0.0  # spent in the frozen stages

    def __call__(self, batch: Batch) -> Frozen:
        size = batch.pixels.shape[1], batch.pixels.shape[2]
        images = batch.images()
        rows = [self._row(images[[i]], batch.image_sizes[[i]], (view, size)) for i, view in enumerate(batch.views)]
        maps = [torch.cat(column).contiguous(memory_format=torch.channels_last) for column in zip(*rows, strict=True)]
        return Frozen(maps, size)

    def seconds_for(self, images: int, views: int) -> float:
        """What the frozen stages will take for the next `images`, which go round `views` different ones."""
        new = min(images, max(0, views - self._misses))
        held = min(1, (len(self._maps) + self._free_bytes // self._view_bytes) / views)
        return (new + (images - new) * (1 - held)) * self.seconds / self._misses

    def _row(self, image: Tensor, image_size: Tensor, key: tuple[View, tuple[int, int]]) -> list[Tensor]:
        if key in self._maps:
            return self._maps[key]
        # Always one image at a time: a resumed run starts with an empty cache, and must get the same bits.
        start = time.perf_counter()
        maps = self._model.run_frozen(image, image_size).maps
        self.seconds += time.perf_counter() - start
        self._misses, self._view_bytes = self._misses + 1, sum(tensor.nbytes for tensor in maps)
        if self._view_bytes <= self._free_bytes:
            self._maps[key] = maps
            self._free_bytes -= self._view_bytes
        return maps
