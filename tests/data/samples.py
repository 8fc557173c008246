"""One tiny scene, written in each annotation format."""

import json
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 80, 40
OBJECTS = [("cat", [10, 5, 30, 25]), ("dog", [40, 10, 70, 30])]
YOLO = "0 0.25 0.375 0.25 0.5\n1 0.6875 0.5 0.375 0.5\n"


def write(path: Path, content) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, ensure_ascii=False)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path: Path, size=(WIDTH, HEIGHT), colour=(90, 120, 150), **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)
    return path


def voc_xml(objects=OBJECTS, size=(WIDTH, HEIGHT)) -> str:
    rows = "".join(
        f"<object>\n<name>{name}</name><difficult>0</difficult>\n"
        f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    dimensions = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>a.jpg</filename>{dimensions}\n{rows}</annotation>\n"


def voc_folder(root: Path, names=("a",), xml=None, **splits) -> Path:
    for name in names:
        write(root / f"Annotations/{name}.xml", xml or voc_xml())
        picture(root / f"JPEGImages/{name}.jpg")
    for split, listed in splits.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(listed))
    return root


def coco_json(files=("a.jpg",), objects=OBJECTS) -> dict:
    """Image ids run from 7, and category ids are 3, 13, and so on."""
    ids = {name: 3 + 10 * i for i, name in enumerate(dict.fromkeys(name for name, _ in objects))}
    return {
        "images": [{"id": 7 + i, "file_name": file, "width": WIDTH, "height": HEIGHT} for i, file in enumerate(files)],
        "annotations": [
            {"image_id": 7 + i, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i in range(len(files))
            for name, (x1, y1, x2, y2) in objects
        ],
        "categories": [{"id": key, "name": name} for name, key in ids.items()],
    }


def objects_of(dataset, index=0):
    """What a model would be shown, in the form of `OBJECTS`."""
    _, target = dataset[index]
    pairs = zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True)
    return [(dataset.class_names[label], [round(value, 2) for value in box]) for label, box in pairs]


def ids_of(dataset):
    return [record.id for record in dataset.records]
