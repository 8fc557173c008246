"""Counts the launches and waits after the network in other libraries' training, with and without the patch.

It needs no GPU. The count is of the forward pass at batch 8, and an op that is no view counts as one launch. It depends
on the numbers of images, levels and decoder layers and not on their sizes, so the networks and the images are small.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

import fastdet
from harness.case import Case, Measured, Setting, Suite
from harness.results import OURS, Entry, Result, Verdict, slug
from harness.targets import Target
from harness.waits import Waits
from libraries import Forward, installed_libraries

ALWAYS_ALLOWED = 2


@dataclass(frozen=True)
class FewerWaits(Target):
    def judge(self, ours: Entry, result: Result) -> Verdict | None:
        if ours.figures.get("waits", ALWAYS_ALLOWED + 1) <= ALWAYS_ALLOWED:
            return Verdict(ours.variant, f"Waits ≤ {ALWAYS_ALLOWED}", True)
        return super().judge(ours, result)


def count(library: str, build: Callable[[], Forward], _: Setting) -> Measured:
    forward, entries = build(), []
    for name, context in (OURS, partial(fastdet.patch, library)), (library, nullcontext):
        torch.manual_seed(0)
        with context():
            counts = Waits.outside(forward.network, forward.call)
        entries.append(Entry(name, figures={"launches": counts.launches.total(), "waits": counts.waits}))
    return Measured("after the network", entries)


def cases(args: argparse.Namespace) -> list[Case]:
    found = []
    for library, module in installed_libraries(args.peers):
        targets = [Target(library, 3, measure="launches"), FewerWaits(library, 4, measure="waits")]
        for title, build in module.FORWARDS.items():
            found.append(Case(slug(title), title, partial(count, library, build), targets, targets, fp32_only=True))
    return found


SUITE = Suite(cases, peers=("torchvision", "ultralytics", "transformers"))
