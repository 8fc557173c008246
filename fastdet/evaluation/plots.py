"""Precision-recall curves and per-class AP bars. matplotlib is slow to import, so it loads on first use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastdet.evaluation.metrics import ClassScores, Evaluation
from fastdet.fonts import drawable
from fastdet.outputs import free_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.text import Text

_MAX_CURVES = 20
_MAX_BARS = 100
_RECALLS = np.linspace(0, 1, 501)


def save_plots(evaluation: Evaluation, folder: str | Path) -> list[Path]:
    """Draws an `evaluation` into `folder`, and returns the files' paths.

    They are `precision_recall.png` and `class_ap.png`, numbered if those exist.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = []
    for name, plot in (("precision_recall.png", precision_recall_figure), ("class_ap.png", class_ap_figure)):
        paths.append(free_path(Path(folder, name)))
        plot(evaluation).savefig(paths[-1], dpi=120)
    return paths


def precision_recall_figure(evaluation: Evaluation) -> "Figure":
    """Each class's interpolated curve, whose area is its VOC12 AP, and the mean of them all."""
    shown, title = _commonest(evaluation, _MAX_CURVES, f"Precision and recall at IoU {evaluation.iou:g}")
    with _figure(8, 5) as figure:
        axes = figure.subplots()
        lines = [
            axes.plot(_RECALLS, _interpolated(row), color=f"C{i % 10}", linestyle="-" if i < 10 else "--", lw=1.2)[0]
            for i, row in enumerate(shown)
        ]
        mean = np.mean([_interpolated(row) for row in evaluation.classes if row.curve], axis=0)
        lines += axes.plot(_RECALLS, mean, color="black", lw=2.5)
        # Passed directly, since matplotlib leaves out a line's own label if it starts with an underscore.
        labels = [f"{_label(row)}  {row.voc12_ap:.3f}" for row in shown] + [f"all  {evaluation.voc12_map:.3f}"]
        legend = figure.legend(lines, labels, loc="outside right upper", title="AP", fontsize="small", frameon=False)
        _pick_fonts(legend.get_texts())
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
        axes.grid(alpha=0.3)
    return figure


def class_ap_figure(evaluation: Evaluation) -> "Figure":
    """A bar for each class's VOC12 AP, best first, with its number of objects."""
    shown, title = _commonest(evaluation, _MAX_BARS, f"AP at IoU {evaluation.iou:g}, mean {evaluation.voc12_map:.3f}")
    with _figure(7, 1.4 + 0.24 * len(shown)) as figure:
        axes = figure.subplots()
        bars = axes.barh(range(len(shown)), [row.voc12_ap or 0 for row in shown])
        axes.bar_label(bars, fmt="%.3f", padding=3, fontsize="small")
        labels = [f"{_label(row)} ({row.objects:,})" for row in shown]
        axes.set_yticks(range(len(shown)), [drawable(label)[0] for label in labels])
        _pick_fonts(axes.get_yticklabels())
        axes.set(xlabel="AP", ylabel="Class (objects)", xlim=(0, 1.1), ylim=(len(shown) - 0.4, -0.6), title=title)
    return figure


@contextmanager
def _figure(width: float, height: float) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # a $ in a class name is a $
        yield Figure(figsize=(width, height), layout="constrained")


def _pick_fonts(texts: Iterable["Text"]) -> None:
    for text in texts:
        words, font = drawable(text.get_text())
        text.set_text(words)
        text.get_fontproperties().set_file(font)


def _commonest(evaluation: Evaluation, limit: int, title: str) -> tuple[list[ClassScores], str]:
    """The classes to draw, best first, and a title that says if they are not all."""
    scored = sorted((row for row in evaluation.classes if row.curve), key=lambda row: -row.objects)
    if len(scored) > limit:
        title += f"\nthe {limit} commonest of {len(scored):,} classes"
    return sorted(scored[:limit], key=lambda row: -(row.voc12_ap or 0)), title


def _interpolated(row: ClassScores) -> np.ndarray:
    assert row.curve is not None
    envelope = np.append(np.maximum.accumulate(row.curve.precision[::-1])[::-1], 0)
    return envelope[np.searchsorted(row.curve.recall, _RECALLS)]


def _label(row: ClassScores) -> str:
    return row.name if len(row.name) <= 32 else f"{row.name[:31]}…"
