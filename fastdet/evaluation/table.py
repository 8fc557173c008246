"""An evaluation as a table for the terminal."""

from rich.box import SIMPLE
from rich.table import Column, Table
from rich.text import Text

from fastdet.data.classes import listing
from fastdet.evaluation.coco import COCO_CAP
from fastdet.evaluation.metrics import Evaluation


def evaluation_table(evaluation: Evaluation) -> Table:
    """An `evaluation` as a table for rich: a row for each class that has objects, and their means, as fractions."""
    scored = [row for row in evaluation.classes if row.objects]
    means = (evaluation.ap, evaluation.ap50, evaluation.ap75, evaluation.voc07_map, evaluation.voc12_map)
    footers = [f"{sum(row.objects for row in scored):,}", *map(_fraction, means)]
    headers = ("Objects", "AP", "AP50", "AP75", "VOC07", "VOC12")
    table = Table(
        Column("Class", "all", overflow="fold"),
        *(Column(header, footer, justify="right") for header, footer in zip(headers, footers, strict=True)),
        box=SIMPLE,
        show_footer=True,
        caption=Text(_caption(evaluation)),
        caption_justify="left",
    )
    for row in scored:
        scores = (row.ap, row.ap50, row.ap75, row.voc07_ap, row.voc12_ap)
        table.add_row(Text(row.name), f"{row.objects:,}", *map(_fraction, scores))  # Text is never read as markup
    return table


def _fraction(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _caption(evaluation: Evaluation) -> str:
    lines = [f"{evaluation.images:,} images. VOC07 and VOC12 are at IoU {evaluation.iou:g}."]
    if evaluation.max_detections != COCO_CAP:
        lines.append(f"AP counts every detection, where COCO counts {COCO_CAP} of a class in an image.")
    sizes = {"small": evaluation.ap_small, "medium": evaluation.ap_medium, "large": evaluation.ap_large}
    if any(value is not None for value in sizes.values()):
        lines.append("AP by size: " + ", ".join(f"{size} {_fraction(value)}" for size, value in sizes.items()) + ".")
    if evaluation.unknown_classes:
        lines.append(f"The model has no class for: {listing(evaluation.unknown_classes)}. See --classes and --rename.")
    return "\n".join(lines)
