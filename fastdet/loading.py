"""`fastdet.load`: a detector from a checkpoint of ours or of another library, a run's folder, or a short name."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastdet import interop
from fastdet.devices import pick_device
from fastdet.errors import FastdetError
from fastdet.interop.coco import COCO_CLASSES, coco_classes_by_id
from fastdet.models import Detector, DetectorConfig
from fastdet.models.checkpoint import load_model, read_header
from fastdet.training.folder import RunFolder
from fastdet.training.images import Seen
from fastdet.training.migration import seen_by

_FAR_LARGER = 2.5  # the ratio of sides above which an image counts as far larger than the training images
_USUAL_SIZE = (480, 640)  # the typical size of COCO's images


def load(source: str | Path, device: str | torch.device | None = "cpu") -> Detector:
    """Reads a detector, and returns it in eval mode.

    Args:
        source: A checkpoint of fastdet, torchvision or MMDetection. A run's folder means its best checkpoint, or its
            last one if it used the paper recipe. A short name such as `ssd300-coco` downloads its publisher's file.
        device: The device to load it on. None means the GPU, if there is one.
    """
    target, path = pick_device(device), _locate(source)
    model = load_model(path) if path and read_header(path) else interop.load_foreign(path or source)
    return model.to(target)


def category_ids(source: str | Path, class_names: list[str]) -> list[int | str] | None:
    """The ids that the classes of the detector in `source` had in its training data, where they are known."""
    header = _header(_locate(source))
    by_id = coco_classes_by_id()
    if "category_ids" not in header and tuple(class_names) in (COCO_CLASSES, by_id):
        return [by_id.index(name) + 1 for name in class_names]
    return header.get("category_ids")


def seen_images(source: str | Path, data: str, image_folder: str | None = None) -> Seen | None:
    """The images that the detector in `source` was trained and validated on, or None if that is unknown.

    A run of fastdet 0.1.0 listed none. They are worked out from its data, which may have moved to `data`.
    """
    header = _header(path := _locate(source))
    if "trained_on" in header:
        return Seen.from_header(header)
    if not path or "step" not in header or not (folder := RunFolder(path.parent)).record.exists():
        return None
    listed = folder.read_images()
    return Seen.from_list(listed) if listed else seen_by(folder.read_record(), data, image_folder)


def size_advice(source: str | Path, config: DetectorConfig) -> Callable[[int, int], str | None]:
    """What to say after an image's name, for its height and width, if it is far too large for the detector in `source`.

    Without a record of the training images' size, they are taken to be like COCO's, or as large as the model's input.
    """
    recorded = _header(_locate(source)).get("trained_size")
    known = recorded or max(_USUAL_SIZE, config.input_size(*_USUAL_SIZE), key=math.prod)
    scale = math.sqrt(math.prod(config.input_size(*known)) / math.prod(known))
    side = math.sqrt(math.prod(config.input_size(min(known), min(known))))
    tile = 16 * max(2, round(side / scale / 16))  # shows objects as large as training did
    origin = "this model was trained on" if recorded else "such a model is made for"

    def advice(height: int, width: int) -> str | None:
        if config.tile or height * width < _FAR_LARGER**2 * math.prod(known):
            return None
        return (
            f"is {width}×{height}, far larger than the images of about {known[1]}×{known[0]} that {origin}. "
            f"It is shrunk to fit, so small objects are missed. To find them, add --set tile={tile}"
        )

    return advice


def _header(path: Path | None) -> dict[str, Any]:
    return (read_header(path) if path else None) or {}


def _locate(source: str | Path) -> Path | None:
    """The file that `source` means, or None for a short name."""
    path = Path(source).expanduser()
    if path.is_dir() and (RunFolder(path).holds_a_run() or str(source) not in interop.PUBLISHED):
        return RunFolder(path).checkpoint()
    if path.is_file():
        return path
    if str(source) not in interop.PUBLISHED:
        names = ", ".join(interop.PUBLISHED)
        raise FastdetError(f"{source} is no checkpoint file, run folder or short name; the short names are {names}")
    return None
