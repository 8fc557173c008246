"""A trained model as `detect`, `eval` and `export` use it: with the options of `--set`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fastdet.cli.text import echo
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fastdet.models import Detector


def load_with_options(checkpoint: str, assignments: list[str] | None, device: str | None = "cpu") -> "Detector":
    from fastdet.fields import convert_all, field_types, parse_assignments
    from fastdet.loading import load

    given = parse_assignments(assignments or [])
    model = load(checkpoint, device)
    kinds = field_types(type(model.config))
    free = {name: kind for name, kind in kinds.items() if name in model.config.detection_options}
    if fixed := [name for name in given if name in kinds and name not in free]:
        raise FastdetError(
            f"{fixed[0]} belongs to the training of {model.name}, and cannot change afterwards; give it to fastdet "
            f"train. Here --set takes {', '.join(sorted(free))}"
        )
    return model.with_options(**convert_all(given, free)) if given else model


class Finder:
    """An optimised model, and the dehazer that runs before it."""

    def __init__(
        self,
        checkpoint: str,
        assignments: list[str] | None,
        dehaze: str | None,
        device: str | None,
        dtype: "torch.dtype",
    ) -> None:
        from fastdet.dehaze import load_dehazer
        from fastdet.loading import size_advice

        self.model = load_with_options(checkpoint, assignments, device).optimize(dtype)
        self._dehazer = load_dehazer(dehaze, self.model.device) if dehaze else None
        self._advice, self._advised = size_advice(checkpoint, self.model.config), False

    def each(self, images: Iterable["Tensor"]) -> Iterator[tuple["Tensor", dict[str, "Tensor"]]]:
        """Each image as the model saw it, and its detections."""
        from fastdet.inference.batching import predict_each

        return predict_each(self.model.predict, images, self._dehazer)

    def together(self, images: list["Tensor"]) -> Iterator[tuple["Tensor", dict[str, "Tensor"]]]:
        """As `each`, for images that fit in memory at once. The results may be on the model's device."""
        images = self._dehazer(images) if self._dehazer else images
        return zip(images, self.model.predict(images), strict=True)

    def advise(self, path: Path, image: "Tensor") -> None:
        """Names the first image that is far larger than those that the model was trained on."""
        if not self._advised and (advice := self._advice(*image.shape[1:])):
            echo(f"{path} {advice}", err=True)
            self._advised = True
