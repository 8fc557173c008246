"""Applying either dehazing method to a list of images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdet.dehaze.aod_net import AODNet
from fastdet.dehaze.dark_channel import DarkChannelPrior
from fastdet.errors import FastdetError

_BATCH_PIXELS = 4_000_000


class Dehazer:
    """Maps a list of uint8 `[3, H, W]` `images` of any sizes to dehazed ones. Small ones of a size share a batch.

    Args:
        network: A module over float `[B, 3, H, W]` in 0 to 1. It is moved to `device` and put in eval mode.
        device: Where it runs, and where the results are.
    """

    def __init__(self, network: nn.Module, device: torch.device | str = "cpu") -> None:
        self.network, self.device = network.to(device).eval(), device

    @torch.no_grad()
    def __call__(self, images: Sequence[Tensor]) -> list[Tensor]:
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            if image.dtype != torch.uint8 or image.ndim != 3 or image.shape[0] != 3:
                raise FastdetError(f"a dehazer takes uint8 [3, H, W] images, not {image.dtype} {list(image.shape)}")
            by_size[image.shape].append(index)
        results: dict[int, Tensor] = {}
        for (_, height, width), alike in by_size.items():
            step = max(1, _BATCH_PIXELS // max(1, height * width))
            for indices in (alike[start : start + step] for start in range(0, len(alike), step)):
                batch = torch.stack([images[index].to(self.device) for index in indices]) / 255
                results.update(zip(indices, self.network(batch).mul(255).round().to(torch.uint8), strict=True))
        return [results[index] for index in range(len(images))]


def load_dehazer(method: str | Path = "dcp", device: torch.device | str = "cpu") -> Dehazer:
    """A dehazer on `device`. `method` is `"dcp"` for the dark channel prior, or the path of AOD-Net's weights."""
    if str(method).lower() == "dcp":
        return Dehazer(DarkChannelPrior(), device)
    if not Path(method).is_file():
        raise FastdetError(
            f"{method}: no such dehazer; give dcp, or the file of AOD-Net weights that `fastdet train-dehazer` writes"
        )
    return Dehazer(AODNet.load(method), device)
