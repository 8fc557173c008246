"""One device's results as a picture. Its file holds a digest of what it shows, since pixels vary with matplotlib."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from harness.results import Result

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


def is_current(results: Sequence[Result], path: Path) -> bool:
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get("Digest") == _digest(results)


def _rows(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    several_dtypes = len({result.dtype for result in results}) > 1
    return {
        ", ".join(filter(None, [result.title, ours.variant, result.dtype if several_dtypes else ""])): {
            peer.library: peer.figures["median_ms"] / ours.figures["median_ms"] for peer in result.peers()
        }
        for result in results
        for ours in result.ours
    }


def _digest(results: Sequence[Result]) -> str:
    return hashlib.sha256(repr(_rows(results)).encode()).hexdigest()
