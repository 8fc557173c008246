"""Results as pictures. A file holds a digest of what it shows, since pixels vary with matplotlib."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from harness import tables
from harness.results import Result

# For each piece of work, and each device with its dtype: the speed-up, and the name of the fastest peer.
Summary = dict[str, dict[str, tuple[float, str]]]

# Okabe and Ito's colours, with a marker each, so that the peers differ for every reader and in grey.
STYLES = {
    "torchvision": ("#0072B2", "o"),
    "mmcv": ("#D55E00", "s"),
    "deformops": ("#E69F00", "P"),
    "eager": ("#009E73", "^"),
    "torch.compile": ("#CC79A7", "D"),
}


def draw(results: Sequence[Result], path: Path) -> None:
    """For each row, a mark at fastdet's speed-up over each peer."""
    rows = _rows(results)
    figure = Figure(figsize=(10, 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, speedups in enumerate(rows.values()):
        for peer, speedup in speedups.items():
            colour, marker = STYLES.get(peer, ("#000000", "x"))
            axes.plot(speedup, y, marker, color=colour, markersize=7, label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("fastdet's speed-up in wall time. The leftmost mark is the fastest peer")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(results[0].device, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=100, metadata={"Digest": _digest(results)})


def draw_summary(summary: Summary, path: Path) -> None:
    """A panel for each device and dtype, with a bar from 1× to the speed-up over the fastest peer."""
    columns = dict.fromkeys(column for row in summary.values() for column in row)
    figure = Figure(figsize=(3 + 6 * len(columns), 1 + 0.28 * len(summary)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        for y, row in enumerate(summary.values()):
            if column in row:
                speedup, peer = row[column]
                axes.barh(y, speedup - 1, left=1, color="#0072B2" if speedup >= 1 else "#D55E00")
                label = f"{tables.ratio(speedup)} {peer}"
                axes.annotate(label, (max(speedup, 1), y), (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_title(column, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    speedups = [speedup for row in summary.values() for speedup, _ in row.values()]
    panels[0].set_xlim(0.8 * min(1, *speedups), 6 * max(speedups))  # with room for the labels
    panels[0].set_yticks(range(len(summary)), [title.replace("`", "") for title in summary])
    panels[0].set_ylim(len(summary) - 0.4, -0.6)
    figure.savefig(path, dpi=100, metadata={"Digest": _digest(summary)})


def is_current(shown: Sequence[Result] | Summary, path: Path) -> bool:
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get("Digest") == _digest(shown)


def _rows(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    several_dtypes = len({result.dtype for result in results}) > 1
    return {
        ", ".join(filter(None, [result.title, ours.variant, result.dtype if several_dtypes else ""])): {
            peer.library: peer.figures["median_ms"] / ours.figures["median_ms"] for peer in result.peers()
        }
        for result in results
        for ours in result.ours
    }


def _digest(shown: Sequence[Result] | Summary) -> str:
    return hashlib.sha256(repr(shown if isinstance(shown, dict) else _rows(shown)).encode()).hexdigest()
