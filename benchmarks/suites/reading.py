"""Opens a generated file of COCO's size, and one of a tenth of it, with fastdet and with pycocotools.

Each reading has a process of its own. The figures are its CPU time and how far its peak memory rose, the best of
--rounds. fastdet also finds every image's file, which pycocotools does not.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from fastdet.data import open_dataset
from harness import options
from harness.case import Case, Measured, Setting, Suite
from harness.checks import Mismatch
from harness.results import OURS, Entry

BOXES_PER_IMAGE = 860_000 / 118_000


def write_set(folder: Path, images: int, points: int) -> Path:
    """COCO's layout with empty image files. Each object has a polygon of so many points."""
    generator, names = random.Random(0), [f"{number:012}.jpg" for number in range(images)]
    (folder / "train2017").mkdir(parents=True)
    for name in names:
        (folder / "train2017" / name).touch()

    def lengths(count: int) -> list[float]:
        return [(100 + int(generator.random() * 20_000)) / 100 for _ in range(count)]

    annotations = [
        {"id": number, "image_id": generator.randrange(images), "category_id": 1 + number % 80, "iscrowd": 0}
        | {"bbox": lengths(4), "area": lengths(1)[0], "segmentation": [lengths(2 * points)] if points else []}
        for number in range(round(images * BOXES_PER_IMAGE))
    ]
    content = {
        "images": [{"id": i, "file_name": name, "height": 480, "width": 640} for i, name in enumerate(names)],
        "annotations": annotations,
        "categories": [{"id": key, "name": f"class {key}"} for key in range(1, 81)],
    }
    (folder / "annotations").mkdir()
    (file := folder / "annotations/instances_train2017.json").write_text(json.dumps(content))
    return file


def with_fastdet(file: Path) -> int:
    return sum(len(record.labels) for record in open_dataset(file).records)


def with_pycocotools(file: Path) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        return len(COCO(file).anns)


def measure(read: Callable[[Path], int], file: Path) -> tuple[float, float, int]:
    """Seconds, MiB, and the boxes read."""
    gc.freeze()  # or collections would scan torch's objects, which pycocotools alone would not have loaded
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    boxes = read(file)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024, boxes


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def read_both_ways(images: int, points: int, setting: Setting) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        file = apart(write_set, Path(folder), images, points)
        readers = {OURS: with_fastdet, "pycocotools": with_pycocotools}
        best = {name: min(apart(measure, read, file) for _ in range(setting.rounds)) for name, read in readers.items()}
    ours, theirs = (boxes for _, _, boxes in best.values())
    if ours != theirs:
        raise Mismatch(f"fastdet read {ours:,} boxes, and pycocotools {theirs:,}")
    entries = [Entry(name, figures={"cpu_seconds": row[0], "peak_mib": row[1]}) for name, row in best.items()]
    return Measured(f"{images:,} images, {ours:,} boxes" + f", {points} points each" * bool(points), entries)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=options.positive_int, default=118_000, help="in the larger file")
    parser.add_argument("--points", type=options.whole_number, default=0, help="in each object's polygon (default: 0)")


def cases(args: argparse.Namespace) -> list[Case]:
    return [
        Case(name, "A COCO file", partial(read_both_ways, images, args.points), fp32_only=True)
        for name, images in {"tenth": max(1, args.images // 10), "whole": args.images}.items()
    ]


SUITE = Suite(cases, add_options)
