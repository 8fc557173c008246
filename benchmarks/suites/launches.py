"""Counts the kernel launches of one image on a GPU, and the memory traffic outside its convolutions and GEMMs.

It needs no GPU: the models are traced on the meta device. The peer is the network in plain layers. It keeps fastdet's
box ops and losses, since torchvision's read values that a trace does not have, so it is counted too low.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from baselines.layers import plain_layers
from fastdet import models
from harness import options
from harness.case import Case, Measured, Setting, Suite
from harness.results import OURS, Entry
from harness.targets import Bound
from harness.traffic import Traffic

# The most launches and MB that inference should take.
LIMITS = {"afe-ssd300": (95, 260), "rmfe-ssd300": (200, 340), "hr-cascade-rcnn-w40": (750, 7000)}


def count(name: str, training: bool, _: Setting) -> Measured:
    with torch.device("meta"):
        model = models.create(name)
        batch = torch.empty(1, 3, *model.padded_size(*model.input_size(800, 1333)))
        targets = models.Targets(torch.empty(1, 8, 4), torch.empty(1, 8).long(), torch.empty(1).long())

    def step(trained: models.Detector) -> None:
        trained.backbone.freeze(model.backbone.frozen_stages, model.backbone.frozen_bn)
        torch.stack(list(trained.train().loss(batch, targets).values())).sum().backward()

    def entry(library: str, call: Callable[[], object]) -> Entry:
        traffic = Traffic.of(call)
        return Entry(library, figures={"launches": traffic.launches.total(), "moved_mb": traffic.bytes.total() / 1e6})

    plain = plain_layers(model).requires_grad_(training)
    ours = partial(step, model) if training else partial(model.optimize(), batch)
    theirs = partial(step, plain) if training else partial(plain, batch)
    return Measured("training step" if training else "inference", [entry(OURS, ours), entry("eager", theirs)])


def cases(args: argparse.Namespace) -> list[Case]:
    found = []
    for name in options.pick_names(args.models, models.NAMES, "--models"):
        bounds = [Bound(*pair) for pair in zip(("launches", "moved_mb"), LIMITS.get(name, ()), strict=False)]
        found.append(Case(name, name, partial(count, name, False), bounds, bounds, fp32_only=True))
        found.append(Case(f"{name}-training", name, partial(count, name, True), fp32_only=True))
    return found


SUITE = Suite(cases, lambda parser: parser.add_argument("--models", nargs="+", metavar="NAME", default=list(LIMITS)))
