"""Training AOD-Net on pairs made by fogging clear photographs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Event

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fastdet.data import Fog, read_image
from fastdet.dehaze.aod_net import AODNet
from fastdet.dehaze.dark_channel import estimate_airlight
from fastdet.errors import FastdetError

_BATCH = 8
_CROP = 64
_SHORT_SIDE = 256
_CACHED_IMAGES = 2048  # about 500 MB
_LEARNING_RATE = 5e-3


def train_aod_net(
    images: Sequence[Path],
    steps: int = 1000,
    *,
    published: bool = False,
    fog: Fog | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    on_step: Callable[[float], None] | None = None,
    stop: Event | None = None,
) -> AODNet:
    """Minimises the squared error on random crops, each with fresh fog, and returns the network in eval mode.

    Args:
        images: The files of clear photographs.
        steps: The number of training steps. Each uses 8 crops of 64×64 pixels.
        published: Trains the network as its authors published it; see `AODNet`.
        fog: The fog to learn. By default `Fog()`.
        seed: The random seed for the initial weights, the crops, and any fog with no seed of its own.
        device: Where to train.
        on_step: Is called with each step's loss.
        stop: Once this is set, training ends after the step.
    """
    if steps < 1 or not images:
        raise FastdetError("training a dehazer needs at least one image and one step")
    fog, read = fog or Fog(), lru_cache(_CACHED_IMAGES)(_read_small)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = AODNet(published).to(device)
        optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            paths = [images[index] for index in torch.randint(len(images), (_BATCH,)).tolist()]
            samples = [_sample(fog(read(path), path), read(path)) for path in paths]
            hazy, clear, airlight = (torch.cat(column).to(device) for column in zip(*samples, strict=True))
            loss = F.mse_loss(network(hazy, airlight), clear)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            if on_step:
                on_step(loss.item())
            if stop and stop.is_set():
                break
    return network.eval()


def _read_small(path: Path) -> Tensor:
    image = read_image(path)
    short = min(image.shape[1:])
    return resize(image, [min(_SHORT_SIDE * side // short, 8 * _SHORT_SIDE) for side in image.shape[1:]])


def _sample(hazy: Tensor, clear: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same crop of both images, and the airlight of the whole, estimated at a quarter of the size for speed."""
    top, left = (int(torch.randint(side - _CROP + 1, ())) for side in clear.shape[-2:])
    window = (None, slice(None), slice(top, top + _CROP), slice(left, left + _CROP))
    return hazy[window] / 255, clear[window] / 255, estimate_airlight(hazy[None, :, ::4, ::4] / 255, patch=5)
