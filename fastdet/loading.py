"""`fastdet.load`: a detector from a checkpoint of ours or of another library, a run's folder, or a short name."""

from pathlib import Path

import torch

from fastdet import interop
from fastdet.devices import pick_device
from fastdet.errors import FastdetError
from fastdet.interop.coco import COCO_CLASSES, coco_classes_by_id
from fastdet.models import Detector
from fastdet.models.checkpoint import load_model, read_header
from fastdet.training.folder import RunFolder
from fastdet.training.images import Seen
from fastdet.training.migration import seen_by


def load(source: str | Path, device: str | torch.device | None = "cpu") -> Detector:
    """Reads a detector, and returns it in eval mode.

    Args:
        source: A checkpoint of fastdet, torchvision or MMDetection. A run's folder stands for its best checkpoint, or
            with the paper recipe for its last. A short name such as `ssd300-coco` downloads its publisher's file.
        device: Where to put it. None is the GPU, if there is one.
    """
    target, path = pick_device(device), _locate(source)
    model = load_model(path) if path and read_header(path) else interop.load_foreign(path or source)
    return model.to(target)


def category_ids(source: str | Path, class_names: list[str]) -> list[int | str] | None:
    """The ids that the classes of the detector in `source` had in its training data, where they are known."""
    path = _locate(source)
    header = (read_header(path) if path else None) or {}
    by_id = coco_classes_by_id()
    if "category_ids" not in header and tuple(class_names) in (COCO_CLASSES, by_id):
        return [by_id.index(name) + 1 for name in class_names]
    return header.get("category_ids")


def seen_images(source: str | Path, data: str, image_folder: str | None = None) -> Seen | None:
    """The images that the detector in `source` was trained and validated on, or None if that is unknown.

    A run of fastdet 0.1.0 listed none. They are worked out from its data, which may have moved to `data`.
    """
    path = _locate(source)
    header = (read_header(path) if path else None) or {}
    if "trained_on" in header:
        return Seen.from_header(header)
    if not path or "step" not in header or not (folder := RunFolder(path.parent)).record.exists():
        return None
    listed = folder.read_images()
    return Seen.from_list(listed) if listed else seen_by(folder.read_record(), data, image_folder)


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
