"""Counts the kernel launches of one image on a GPU, and the memory traffic outside its convolutions and GEMMs.

It needs no GPU: the models are traced on the meta device. The baseline is fps.py's network of plain layers. It keeps
fastdet's box ops and losses, since torchvision's read values that a trace does not have, so it is counted too low.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import torch

from baselines.layers import plain_layers
from fastdet import models
from harness import options
from harness.tables import markdown
from harness.traffic import Traffic

# The most launches and MB that inference should take.
TARGETS = {"afe-ssd300": (95, 260), "rmfe-ssd300": (200, 340), "hr-cascade-rcnn-w40": (750, 7000)}


def count(name: str) -> list[dict[str, Any]]:
    with torch.device("meta"):
        model = models.create(name)
        batch = torch.empty(1, 3, *model.padded_size(*model.input_size(800, 1333)))
        targets = models.Targets(torch.empty(1, 8, 4), torch.empty(1, 8).long(), torch.empty(1).long())
    fast, plain = model.optimize(), plain_layers(model)

    def step(trained: models.Detector) -> None:
        trained.backbone.freeze(model.backbone.frozen_stages, model.backbone.frozen_bn)
        torch.stack(list(trained.train().loss(batch, targets).values())).sum().backward()

    def row(work: str, ours: Callable[[], object], theirs: Callable[[], object]) -> dict[str, Any]:
        figures: dict[str, Any] = {"model": name, "work": work}
        for prefix, traffic in {"": Traffic.of(ours), "baseline_": Traffic.of(theirs)}.items():
            figures |= {f"{prefix}launches": traffic.launches.total(), f"{prefix}mb": traffic.bytes.total() / 1e6}
        return figures

    inference = row("inference", lambda: fast(batch), lambda: plain(batch))
    training = row("training step", lambda: step(model), lambda: step(plain.requires_grad_()))
    return [inference | {"target": TARGETS.get(name)}, training | {"target": None}]


def cells(row: dict[str, Any]) -> list[str]:
    figures = [f"{row[key]:,.0f}" for key in ("launches", "baseline_launches", "mb", "baseline_mb")]
    if row["target"] is None:
        return [row["model"], row["work"], *figures, ""]
    launches, megabytes = row["target"]
    outcome = "met" if row["launches"] <= launches and row["mb"] <= megabytes else "**missed**"
    return [row["model"], row["work"], *figures, f"{launches:,} and {megabytes:,} MB: {outcome}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", metavar="NAME", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--json", action="store_true", help="print a JSON list of rows")
    args = parser.parse_args()
    names = options.pick_names(args.models or list(TARGETS), models.NAMES, "--models")
    rows = [row for name in names for row in count(name)]
    header = ["Model", "Work", "Launches", "Baseline's", "MB moved", "Baseline's", "Target"]
    print(json.dumps(rows, indent=1) if args.json else markdown(header, list(map(cells, rows))))
    return 0


if __name__ == "__main__":
    options.run_script(main)
