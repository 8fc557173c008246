"""Times other libraries' own models and calls, with and without `fastdet.patch()`.

Both ways run on the same weights and input, and must give the same result before they are timed. A GPU runs them under
autocast, at each library's usual batch size. A library that is not installed is left out. Nothing is downloaded.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import fastdet
from fastdet.errors import FastdetError
from harness import options
from harness.case import Case, Setting, Suite, Work
from harness.results import OURS, slug
from harness.targets import Target
from libraries import Load, installed_libraries


def both_ways(library: str, build: Callable[[Setting], Load], setting: Setting) -> Work:
    def check(ours: object, theirs: object) -> None:
        work.size = f"batch {load.batch}, {load.check(ours, theirs)}"

    with fastdet.patch(library) as patch:
        if patch.refused:
            raise FastdetError(patch.refused[library])
    load, work = build(setting), Work(setting, "", check)
    work.add(OURS, load.call, set_up=load.checked, context=partial(fastdet.patch, library))
    work.add(library, load.call, set_up=load.checked)
    return work


def cases(args: argparse.Namespace) -> list[Case]:
    found = []
    for library, module in installed_libraries(args.peers):
        for title, build in module.LOADS.items():
            targets = [Target(library, module.CPU_TARGETS[title])] if title in module.CPU_TARGETS else []
            found.append(Case(slug(f"{library} {title}"), title, partial(both_ways, library, build), targets))
    return found


LIBRARIES = ("torchvision", "mmdet", "ultralytics", "transformers")
SUITE = Suite(cases, options.add_ssd_outputs, LIBRARIES, gpu_dtypes=[torch.float16], cpu_seconds=3, rounds=1)
