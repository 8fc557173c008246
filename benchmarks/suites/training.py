"""Training: the loader on one core, the launches of a step, the step's time, and a short run of the default recipe.

A CPU runs the first two by default, and times steps only for the cases that are named.
"""

import argparse
import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor

from baselines.shipped import MmdetCascade
from fastdet import models
from fastdet.data import Augmentation, AugmentationName, Dataset, open_dataset
from fastdet.devices import changed
from fastdet.training import Collate, Reporter, Settings, TrainingStep, train
from fastdet.training.batches import Batches
from harness import inputs, options
from harness.case import Case, Measured, Setting, Suite, Work
from harness.checks import Mismatch
from harness.results import OURS, Entry
from harness.targets import FASTEST, Bound, Target
from harness.timing import interleave, wall_seconds
from harness.traffic import StepTraffic, as_on_a_gpu
from libraries import OBJECTS
from suites.commands import distinct_jpegs, write_set

CASCADE, CLASSES = "hr-cascade-rcnn-w18", 20
GUARDED: dict[str, Any] = {"optimizer": "adamw", "clip_norm": 5, "average_decay": 0.9998, "backbone_lr_factor": 0.2}
PRECISIONS: dict[torch.dtype, Any] = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
RUN_STEPS, WARM_STEPS = 400, 100


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="a data set to load (default: generated JPEGs)")
    parser.add_argument("--batch", type=options.positive_int, help="images in a timed step (default: the paper's)")


@contextmanager
def data_set(path: str | None) -> Iterator[Dataset]:
    with tempfile.TemporaryDirectory() as name:
        if path is None:
            write_set(folder := Path(name, "set"), distinct_jpegs(None, Path(name)), 64)
        yield open_dataset(path) if path else open_dataset(folder / "annotations.json", images=str(folder / "images"))


def load(args: argparse.Namespace, augmentation: AugmentationName, setting: Setting) -> Measured:
    """Both sides make SSD300's batches from the files. The peer is the transforms that define the augmentation."""
    config, size, threads = models.configure("ssd300", num_classes=1000), 16, torch.get_num_threads()
    with data_set(args.data) as dataset:
        batches = Batches(dataset, config, Settings(10**6, size, 1.0, augmentation=augmentation))
        augment, steps, indices = Augmentation(augmentation), itertools.count(), itertools.cycle(range(len(dataset)))
        resize = torchvision.transforms.v2.Resize((300, 300))

        def with_torchvision() -> Tensor:
            return torch.stack([resize(augment(*dataset[next(indices)])[0]) for _ in range(size)])

        torch.set_num_threads(1)
        calls = {OURS: lambda: batches[next(steps)], "torchvision": with_torchvision}
        timings = interleave(list(calls.values()), partial(wall_seconds, device=setting.device), setting.seconds)
        torch.set_num_threads(threads)
    figures = [{"fps": size * 1e3 / timing["mean_ms"], "median_ms": timing["median_ms"]} for timing in timings]
    entries = [Entry(library, figures=own) for library, own in zip(calls, figures, strict=True)]
    return Measured(f"batches of {size} from {Path(args.data).name if args.data else 'generated JPEGs'}", entries)


def batch_for(model: models.Detector, images: int) -> tuple[Tensor, Tensor, models.Targets]:
    size = model.input_size(800, 1333)
    target = {"boxes": inputs.object_boxes(OBJECTS, *size), "labels": torch.arange(OBJECTS)}
    batch, sizes, targets = Collate(model.config)([(inputs.generated_image(*size), target)] * images)
    return batch.to(model.device), sizes.to(model.device), targets.to(model.device)


def count(name: str, options: Mapping[str, Any], setting: Setting) -> Measured:
    """A step as a GPU runs it, with every guard, traced under autocast with tensors that hold no values."""
    model, entries = models.create(name, CLASSES, **options), []
    batch = batch_for(model, 1)
    for precision in ("bf16", "fp16"):
        with as_on_a_gpu():
            trained = copy.deepcopy(model)
            traffic = StepTraffic.of_step(
                TrainingStep(trained, Settings(9, 1, 1e-4, precision=precision, **GUARDED)), batch
            )
        entries.append(Entry(OURS, precision, {"launches": traffic.launches.total(), "own_launches": traffic.own}))
    return Measured(", ".join(f"{key}={value}" for key, value in options.items()), entries)


def steps(args: argparse.Namespace, name: str, images: int, setting: Setting) -> Work:
    """Each side has weights of its own, so the check is only that its loss is finite. Tests compare the training."""

    def check(*losses: Tensor) -> None:
        if not all(loss.isfinite() for loss in losses):
            raise Mismatch(f"the losses are {[float(loss) for loss in losses]}")

    model, images = models.create(name, CLASSES).to(setting.device), args.batch or images
    settings, batch = Settings(10**9, images, 1e-5, precision=PRECISIONS[setting.dtype]), batch_for(model, images)
    work = Work(setting, f"batch {images}", check, images=images)
    variants = {"": (True, True), "eager": (False, True), "non-deterministic cuDNN": (True, False)}
    for variant, (graphs, deterministic) in (
        variants.items() if setting.device.type == "cuda" else [("", (False, True))]
    ):
        step = TrainingStep(copy.deepcopy(model), settings, graphs=graphs)
        flags = partial(changed, torch.backends.cudnn, deterministic=deterministic, benchmark=not deterministic)
        work.add(OURS, lambda step=step: step(*batch)["total"], variant, context=flags)  # type: ignore[misc]
    if name == "ssd300" and "torchvision" in setting.peers:
        work.add("torchvision", torchvision_step(setting, *batch))
    if name == CASCADE and "mmdet" in setting.peers:
        work.add("mmdet", mmdet_step(setting, *batch))
    return work


def plain_step(model: torch.nn.Module, loss_of: Callable[[], Tensor], setting: Setting) -> Callable[[], Tensor]:
    """Autocast and fused SGD, with none of fastdet's guards."""
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-5, 0.9, weight_decay=5e-4, fused=True)
    scaler = torch.amp.GradScaler(setting.device.type, 2.0**12, enabled=setting.dtype == torch.float16)

    def step() -> Tensor:
        with setting.autocast():
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def torchvision_step(setting: Setting, batch: Tensor, _: Tensor, targets: models.Targets) -> Callable[[], Tensor]:
    model = torchvision.models.detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=CLASSES + 1)
    model.to(setting.device, memory_format=torch.channels_last)
    truth = [{"boxes": boxes, "labels": labels + 1} for boxes, labels in zip(*targets[:2], strict=True)]
    return plain_step(model, lambda: torch.stack([*model(list(batch), truth).values()]).sum(), setting)


def mmdet_step(setting: Setting, batch: Tensor, sizes: Tensor, targets: models.Targets) -> Callable[[], Tensor]:
    model = MmdetCascade(CASCADE, batch[0]).model.requires_grad_()
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    samples = [
        DetDataSample(
            metainfo={"img_shape": tuple(size), "pad_shape": tuple(batch.shape[2:])},
            gt_instances=InstanceData(bboxes=boxes, labels=labels),
        )
        for size, boxes, labels in zip(sizes.tolist(), *targets[:2], strict=True)
    ]
    pixels = (batch - 0.45) / 0.225
    return plain_step(model, lambda: model.parse_losses(model(pixels, samples, mode="loss"))[0], setting)


def run(args: argparse.Namespace, name: str, setting: Setting) -> Measured:
    """The device is busy for the share of a run's step that the same step takes when its batch is there already."""
    times, notes = {}, list[str]()

    class Clock(Reporter):
        note = staticmethod(notes.append)  # type: ignore[assignment]

        def started(self, step: int, settings: Settings) -> None:
            self.settings = settings

        def stepped(self, step: int, losses: Mapping[str, float]) -> None:
            times[step] = time.perf_counter()

    overrides, clock = {"steps": RUN_STEPS, "pretrained": False, "validations": 1}, Clock()
    with data_set(args.data) as dataset, tempfile.TemporaryDirectory() as out:
        model = train(name, dataset, dataset, out, overrides=overrides, device=str(setting.device), reporter=clock)
    seconds, images = (times[RUN_STEPS] - times[WARM_STEPS]) / (RUN_STEPS - WARM_STEPS), clock.settings.batch_size
    with changed(torch.backends.cudnn, deterministic=True, benchmark=False):
        step = partial(TrainingStep(model, replace(clock.settings, steps=10**9)), *batch_for(model, images))
        step()
        alone = wall_seconds(lambda: [step() for _ in range(50)], setting.device) / 50
    entry = Entry(OURS, figures={"fps": images / seconds, "median_ms": 1e3 * seconds, "busy": alone / seconds})
    return Measured(f"batch {images}, {clock.settings.workers} workers", [entry], {"said": notes})


def cases(args: argparse.Namespace) -> list[Case]:
    loaders: dict[AugmentationName, Any] = {"ssd": Target("torchvision", 5), "medium": Bound("fps", 400, at_least=True)}
    counted = {"afe": ("afe-ssd300", {}), "w18": (CASCADE, {}), "w18-from-scratch": (CASCADE, {"frozen_bn": False})}
    few, twice, busy = (
        [Bound("own_launches", 40)],
        [Target(FASTEST, 2, variant="")],
        [Bound("busy", 0.9, at_least=True)],
    )
    anywhere = [
        *(
            Case(f"loader-{x}", f"The loader, `{x}`", partial(load, args, x), [t], [t], True)
            for x, t in loaders.items()
        ),
        *(Case(f"launches-{x}", f"A step of {y[0]}", partial(count, *y), few, few, True) for x, y in counted.items()),
    ]
    timed = [
        Case(f"step-{name}", f"A step of {name}", partial(steps, args, name, images), gpu=twice)
        for name, images in {"ssd300": 32, "afe-ssd300": 32, CASCADE: 2}.items()
    ]
    timed.append(Case("run", "The default run of afe-ssd300", partial(run, args, "afe-ssd300"), gpu=busy))
    return timed + anywhere if args.device.type == "cuda" or args.cases else anywhere


SUITE = Suite(cases, add_options, ("torchvision", "mmdet"), gpu_dtypes=[torch.bfloat16], cpu_seconds=4, gpu_seconds=1.5)
