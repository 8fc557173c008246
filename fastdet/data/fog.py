"""Fog by the atmospheric scattering model: `foggy = clear · t + airlight · (1 - t)`, `t = exp(-β · depth)`."""

import math
import random
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fastdet.data.depth import DepthMaps, read_depth, stand_in_depth
from fastdet.errors import FastdetError

BETA_RANGE = (0.005, 0.02)  # per metre: visibility of 600 m down to 150 m, the span of Foggy Cityscapes
AIRLIGHT_RANGE = (0.7, 1.0)


def add_fog(image: Tensor, beta: float = 0.01, airlight: float = 0.85, depth: Tensor | None = None) -> Tensor:
    """Fogs images, and returns them in the same dtype and on their own device.

    Args:
        image: `[..., 3, H, W]`, uint8 or floats in 0 to 1.
        beta: Attenuation per metre. Visibility is about `3 / beta` metres.
        airlight: The fog's brightness, 0 to 1.
        depth: Metres, `[H, W]` or `[B, 1, H, W]`. By default 150 at the top of the image, falling to 30 at the bottom.
    """
    _check(beta, airlight)
    depth = stand_in_depth(*image.shape[-2:]) if depth is None else depth
    transmission = torch.exp(-beta * depth.to(image.device))
    white = 255 if image.dtype == torch.uint8 else 1
    foggy = image * transmission + airlight * white * (1 - transmission)
    return (foggy if image.is_floating_point() else foggy.round_()).to(image.dtype)


class Fog:
    """Random fog on an `image`, `[3, H, W]`, given with its `path`: the effect to pass to `Dataset.with_effect`.

    Args:
        beta: As for `add_fog`. None picks a random value for each image, from 0.005 to 0.02.
        airlight: As for `add_fog`. None picks a random value for each image, from 0.7 to 1.
        probability: The probability that an image is fogged.
        seed: Seeds each image's fog together with its name, so the order of the images does not matter. None draws from
            torch's global generator.
        depth: A folder of depth maps. An image without one gets the default depth of `add_fog`.
    """

    def __init__(
        self,
        beta: float | None = None,
        *,
        airlight: float | None = None,
        probability: float = 1.0,
        seed: int | None = None,
        depth: str | Path | None = None,
    ) -> None:
        _check(beta or 0, airlight or 0)
        if not 0 <= probability <= 1:
            raise FastdetError(f"the probability of fog must be from 0 to 1, not {probability}")
        self.beta, self.airlight, self.probability, self.seed = beta, airlight, probability, seed
        self._maps = DepthMaps(depth) if depth else None

    def __call__(self, image: Tensor, path: Path) -> Tensor:
        if self.seed is None:
            chance, thickness, brightness = torch.rand(3).tolist()
        else:
            generator = random.Random(f"{self.seed} {path.stem}".encode(errors="replace"))
            chance, thickness, brightness = (generator.random() for _ in range(3))
        if chance >= self.probability:
            return image
        beta = _within(BETA_RANGE, thickness) if self.beta is None else self.beta
        airlight = _within(AIRLIGHT_RANGE, brightness) if self.airlight is None else self.airlight
        file = self._maps.find(path) if self._maps else None
        return add_fog(image, beta, airlight, read_depth(file, *image.shape[-2:]) if file else None)

    def count_depth_maps(self, images: Iterable[Path]) -> int:
        """How many of the `images` have a depth map. Raises if the folder has a map for none of them."""
        if self._maps is None:
            return 0
        if not (count := sum(self._maps.find(image) is not None for image in images)):
            raise FastdetError("no depth map is named like any of the images")
        return count


def _within(limits: tuple[float, float], fraction: float) -> float:
    return limits[0] + fraction * (limits[1] - limits[0])


def _check(beta: float, airlight: float) -> None:
    if not 0 <= beta < math.inf:
        raise FastdetError(f"the fog's beta must be 0 or more per metre, not {beta}")
    if not 0 <= airlight <= 1:
        raise FastdetError(f"the airlight must be from 0 to 1, not {airlight}")
