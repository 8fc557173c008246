"""Results as pictures."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from harness.case import COMPILED, COPY, FLOOR, ONNX, OURS
from harness.measure import Record
from harness.tables import name_of, row_title

# Okabe and Ito's colours, with a marker each, so that the peers differ for every reader and in grey.
STYLES = {
    OURS: ("#000000", "o"),
    "torchvision": ("#0072B2", "o"),
    "mmcv": ("#D55E00", "s"),
    "mmdet": ("#E69F00", "P"),
    ONNX: ("#56B4E9", "v"),
    "eager": ("#009E73", "^"),
    COMPILED: ("#CC79A7", "D"),
    COPY: ("#999999", "x"),
}


def draw_speedups(results: Sequence[Record], caption: str, path: Path) -> None:
    """For each row, a mark at fastdet's speed-up over each peer, and a bar in the peer's colour at its target."""
    rows = [(result, row) for result in results for row in result["rows"]]
    figure = Figure(figsize=(10, 1.8 + 0.29 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (_, row) in enumerate(rows):
        for peer in row["peers"]:
            colour, marker = STYLES[peer["library"]]
            axes.plot(peer["speedup"], y, marker, color=colour, markersize=7, label=peer["library"])
        for target in row["targets"]:
            if target["against"] and target["measure"] == "median_ms" and target["peer"] not in (COPY, FLOOR):
                axes.plot(target["ratio"], y, "|", color=STYLES[target["peer"]][0], markersize=14, markeredgewidth=2)
    axes.plot([], [], "k|", markersize=12, markeredgewidth=2, label="target, in its peer's colour")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), [row_title(result, row) for result, row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("fastdet's speed-up over the peer in its best layout (right of the line is faster)")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(caption, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)


def draw_sweep(results: Sequence[Record], caption: str, path: Path) -> None:
    """For each case, time against size on logarithmic axes."""
    titles = list(dict.fromkeys(result["title"] for result in results))
    columns = min(4, len(titles))
    lines = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(8, 3.4 * columns), 0.6 + 2.6 * lines), layout="constrained")
    for index, title in enumerate(titles):
        axes = figure.add_subplot(lines, columns, index + 1, xscale="log", yscale="log")
        sizes = [result for result in results if result["title"] == title]
        curves: dict[tuple[str, str], dict[float, float]] = {}
        for result in sizes:
            for entry in result["contenders"]:
                if entry["status"] == "ok":
                    curves.setdefault((entry["library"], name_of(entry)), {})[result["scale"]] = entry["median_ms"]
        for (library, name), points in curves.items():
            colour, marker = STYLES[library]
            dashes = "--" if "NCHW" in name else "-"
            axes.plot([*points], [*points.values()], dashes, color=colour, marker=marker, markersize=4, label=name)
        scales = [result["scale"] for result in sizes]
        axes.set_xticks(scales, [f"{scale:g}×" for scale in scales])
        axes.set_xticks([], minor=True)
        axes.set_title(title, fontsize=9)
        axes.tick_params(which="both", labelsize=8)
        axes.legend(fontsize=6.5, framealpha=0.6)
    figure.supxlabel("size")
    figure.supylabel("median time, ms")
    figure.suptitle(caption, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=100)
