"""Writes the train, val and test splits of a data set as mosaics, in COCO's layout: large scenes of small objects.

Every image is used once, in order. The last mosaic of a split is filled up with the split's first images.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fastdet.data import Dataset, DataSource, Target, write_image
from fastdet.errors import FastdetError


def mosaics(dataset: Dataset, across: int = 5) -> Iterator[tuple[Tensor, Target]]:
    """Each mosaic with its objects. A cell is as large as the largest image, and no image is resized."""
    height, width = map(max, zip(*(record.size for record in dataset.records), strict=True))
    for first in range(0, len(dataset), across**2):
        mosaic, targets = torch.zeros(3, across * height, across * width, dtype=torch.uint8), []
        for cell in range(across**2):
            image, target = dataset[(first + cell) % len(dataset)]
            top, left = cell // across * height, cell % across * width
            mosaic[:, top : top + image.shape[1], left : left + image.shape[2]] = image
            targets.append(target | {"boxes": target["boxes"] + torch.tensor([left, top] * 2)})
        yield mosaic, {name: torch.cat([target[name] for target in targets]) for name in targets[0]}


def write_split(dataset: Dataset, folder: Path, across: int) -> int:
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for number, (mosaic, target) in enumerate(mosaics(dataset, across)):
        name = f"{folder.name}_{number:04}.jpg"
        write_image(mosaic, folder / name)
        images.append({"id": number, "file_name": name, "height": mosaic.shape[1], "width": mosaic.shape[2]})
        columns = (target[column].tolist() for column in ("boxes", "labels", "iscrowd"))
        for (x1, y1, x2, y2), label, crowd in zip(*columns, strict=True):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": int(crowd)}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": label + 1, **box})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(dataset.class_names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a data set, as for `fastdet train`")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--across", type=int, default=5, help="images along each side (default: 5)")
    arguments = parser.parse_args()
    if arguments.across < 1:
        parser.error("--across must be at least 1")
    try:
        source = DataSource(arguments.data)
        splits = {kind: name for kind in ("train", "val", "test") if (name := source.find_split(kind))}
        for kind, name in (splits or {"train": "train"}).items():
            print(f"{kind}: {write_split(source.open(name), arguments.out / kind, arguments.across)} mosaics")
    except FastdetError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
