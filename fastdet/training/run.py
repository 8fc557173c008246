"""Starts or resumes a run."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastdet.data import Dataset, as_dataset, check_dataset
from fastdet.data.adapting import names_of
from fastdet.data.augment import Transform
from fastdet.devices import changed, has_graphs
from fastdet.errors import FastdetError
from fastdet.files import write_json
from fastdet.models import Detector
from fastdet.models.checkpoint import load_model, load_state, require_loadable, saved_step
from fastdet.training import distributed
from fastdet.training.batches import Batches, require_batches
from fastdet.training.crops import crops_of
from fastdet.training.description import describe
from fastdet.training.folder import RUN_FORMAT, RunFolder
from fastdet.training.images import Seen, as_listed, fingerprint, list_of
from fastdet.training.interruption import deferred_interrupts
from fastdet.training.loop import Loop
from fastdet.training.migration import migrated
from fastdet.training.plan import Plan, make_plan
from fastdet.training.reporter import Reporter
from fastdet.training.scratch import decoded
from fastdet.training.trainer import Trainer, choose_precision


def train(
    model: str | Detector,
    train_set: Dataset | torch.utils.data.Dataset[Any],
    val_set: Dataset | torch.utils.data.Dataset[Any],
    out: str | Path,
    *,
    recipe: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    augmentation: Transform | None = None,
    weights: Detector | None = None,
    resume: bool = False,
    device: str | None = None,
    reporter: Reporter | None = None,
    origin: Mapping[str, Any] | None = None,
    inherited: Iterable[str] = (),
) -> Detector:
    """Trains a model, writes the run to a folder, and returns the model of the last checkpoint in eval mode.

    Args:
        model: A registered name, whose options the recipe fits to the data. Or a `Detector`, which trains in place,
            from its own weights and with its own options.
        train_set: Any map-style data set of `(image, {"boxes": [N, 4], "labels": [N]})`; see `fastdet.data.as_dataset`.
        val_set: The validation set, of the same kind and with the same classes.
        out: The run's folder.
        recipe: `quick`, `full`, `paper` or a model's variant of that. By default `full` on a GPU or for a large set,
            and else `quick`. On `resume`, the run's own.
        overrides: Values for any of `Settings`, for `epochs`, or for a named model's options.
        class_names: One for each label, from 0. By default the training set's, or else those of `model` or `weights`.
        augmentation: Replaces the recipe's augmentation. It is a `torchvision.transforms.v2` transform, or any such
            callable.
        weights: A detector to fine-tune as the named model. If its classes differ, only the class predictions are
            reinitialised.
        resume: Continues the run in `out`, or starts it if there is none yet.
        device: By default the GPU, if there is one.
        reporter: Receives the run's progress.
        origin: JSON values for the run's record, such as where the data came from.
        inherited: The digests of the images that `weights` were trained on, which count as this run's too.
    """
    folder, overrides = RunFolder(out), dict(overrides or {})
    if callable(overrides.get("augmentation")):
        augmentation = overrides["augmentation"]
    if augmentation is not None:
        overrides["augmentation"] = "custom"
    given, name = (model, model.name) if isinstance(model, Detector) else (None, _checked_name(model))
    if weights and (given or weights.name != name):
        raise FastdetError(
            f"the weights are those of {weights.name}, so they can start only a model given by that name"
        )
    if class_names is None and not names_of(train_set) and (known := given or weights):
        class_names = known.class_names
    train_set = as_dataset(train_set, class_names)
    val_set = as_dataset(val_set, None if names_of(val_set) else train_set.class_names)
    if given:
        _adopt_classes(given, train_set.class_names)
        require_loadable(given)
    if all(record.target(record.size)["iscrowd"].all() for record in train_set.records):
        raise FastdetError("the training set has no objects to learn from")
    if val_set.class_names != train_set.class_names:
        raise FastdetError("the validation set must have the training set's classes, in the same order")
    with distributed.joined(device) as own_device, ExitStack() as held:
        reporter = reporter if reporter and distributed.rank() == 0 else Reporter()
        record = distributed.on_first(lambda: _open(folder, resume, held))
        if record:
            record = distributed.on_first(partial(migrated, folder, origin or {}, train_set, val_set))
            train_set, val_set = _own_sets(folder, record, train_set, val_set, reporter)
        if resume and not folder.last.exists():
            reporter.note(f"{folder.path} holds no checkpoint yet, so the run starts at its first step.")
        facts = {"data": fingerprint(train_set, val_set), "fine_tuned": weights is not None}
        if record:
            plan = _recorded_plan(folder, record, name, recipe, facts).resumed(overrides, train_set)
            if given and given.config != plan.config:
                raise FastdetError(f"the run's model has other options than this one: see {folder.record}")
        else:
            plan = make_plan(model, recipe, train_set, overrides, weights, own_device)
        train_set, val_set = (replace(each, pixel_range=plan.config.pixel_range) for each in (train_set, val_set))
        facts["machine"] = machine = _machine(plan, own_device)
        if record and record.get("machine") != machine:
            reporter.note(f"The run began on {record.get('machine')}, so here its weights will round differently.")
        require_batches(plan.settings, augmentation)
        val_images = _validation_images(val_set, plan)
        distributed.on_first(lambda: _check_data(train_set, val_set, reporter))  # last of the checks, as it is slowest
        samples, few_shapes = _samples(train_set, plan, held), has_graphs(own_device) and distributed.processes() == 1
        batches = Batches(samples, plan.config, plan.settings, augmentation, few_shapes)
        reporter.planned(describe(plan, machine, len(train_set), len(batches.dataset), len(val_images), len(val_set)))
        trainer, step = _start(plan, folder, train_set.class_names, weights, given, own_device, reporter)
        held.callback(trainer.release)
        seen = distributed.on_first(lambda: _list_images(folder, not record, train_set, val_set, inherited))
        if shared := len(seen.trained & seen.validated):
            reporter.note(f"{shared:,} of the validation images are trained on as well, which flatters their scores.")
        if not record:
            record = {
                "format": RUN_FORMAT,
                **asdict(plan),
                "class_names": train_set.class_names,
                **facts,
                "origin": origin or {},
            }
            distributed.on_first(lambda: write_json(folder.record, record))
        held.enter_context(changed(torch.backends.cudnn, benchmark=False, deterministic=True))
        with deferred_interrupts() as stop:
            try:
                Loop(trainer, batches, val_images, folder, reporter, stop, seen).run(step)
            except torch.OutOfMemoryError:
                raise FastdetError("the device ran out of memory; start again with a larger --accumulate") from None
    trainer.model.load_state_dict(trainer.result.state_dict())
    return trainer.model.eval()


def _checked_name(model: object) -> str:
    if not isinstance(model, str):
        raise FastdetError(f"model must be a name or a fastdet.models.Detector, got a {type(model).__name__}")
    return model


def _adopt_classes(model: Detector, names: list[str]) -> None:
    """A model whose classes are only numbered takes the data's names."""
    if model.class_names not in (names, [str(label) for label in range(len(names))]):
        raise FastdetError(
            f"the model has the classes {model.class_names}, and the data {names}: pass "
            "model.with_options(class_names=...) to train it on those"
        )
    model.class_names = names


def _open(folder: RunFolder, resume: bool, held: ExitStack) -> dict[str, Any] | None:
    """Takes the folder for this run, and returns the record of the run to continue, if any."""
    if not resume:
        folder.require_unused()  # before waiting for the lock, and again once no other run can start
    held.enter_context(folder.locked())
    if resume and folder.holds_a_run():
        folder.require_last()
        return folder.read_record()
    folder.require_unused()
    return None


def _own_sets(
    folder: RunFolder, record: Mapping[str, Any], train_set: Dataset, val_set: Dataset, reporter: Reporter
) -> tuple[Dataset, Dataset]:
    """The sets without the images that were added after the run began."""
    if fingerprint(train_set, val_set) != record.get("data") and (listed := distributed.on_first(folder.read_images)):
        own = as_listed(listed, record, train_set, val_set)
        if fingerprint(*own) == record.get("data"):
            added = max(0, len(train_set) + len(val_set) - sum(map(len, own)))
            reporter.note(f"The run goes on with the images that it began with, and without {added:,} others.")
            return own
    return train_set, val_set


def _list_images(folder: RunFolder, new: bool, train_set: Dataset, val_set: Dataset, inherited: Iterable[str]) -> Seen:
    if new or not (listed := folder.read_images()):
        write_json(folder.images, listed := list_of(train_set, val_set, inherited))
    return Seen.from_list(listed)


def _check_data(train_set: Dataset, val_set: Dataset, reporter: Reporter) -> None:
    reporter.checked("Training", check_dataset(train_set))
    reporter.checked("Validation", check_dataset(val_set))


def _samples(train_set: Dataset, plan: Plan, held: ExitStack) -> Dataset:
    if not plan.config.tile:
        return train_set
    images = decoded(train_set, plan.settings.scratch_gb)
    return crops_of(held.enter_context(images), plan.config.tile)


def _recorded_plan(
    folder: RunFolder, record: dict[str, Any], model: str, recipe: str | None, facts: dict[str, Any]
) -> Plan:
    try:
        plan, data, fine_tuned = Plan.from_record(record), record["data"], record["fine_tuned"]
    except (KeyError, TypeError, AttributeError, FastdetError) as error:
        raise FastdetError(f"{folder.record} is not a run's record as fastdet wrote it: {error}") from None
    if (model, recipe or plan.recipe) != (plan.model, plan.recipe):
        raise FastdetError(f"{folder.path} holds a run of {plan.model} with the {plan.recipe} recipe")
    if data != facts["data"]:
        raise FastdetError(f"the data differs from what the run began with, which {folder.record} shows under origin")
    if fine_tuned != facts["fine_tuned"] and not folder.last.exists():
        raise FastdetError(f"the run has no checkpoint yet, and began {'with' if fine_tuned else 'without'} --weights")
    return plan


def _start(
    plan: Plan,
    folder: RunFolder,
    class_names: list[str],
    weights: Detector | None,
    given: Detector | None,
    device: torch.device,
    reporter: Reporter,
) -> tuple[Trainer, int]:
    """The trainer as it was at the last checkpoint, or else new, and the number of steps that it has done."""
    if len(set(distributed.gather(folder.last.exists()))) > 1:
        raise FastdetError(f"to resume on several machines, each needs the run's folder {folder.path}")
    step = saved_step(folder.last) if folder.last.exists() else 0
    model = given or (load_model(folder.last) if step else plan.build(class_names, weights))
    if given and step:
        given.load_state_dict(load_model(folder.last).state_dict())
    trainer = Trainer(model.to(device), plan.settings, reporter.note)
    if 0 < step < plan.settings.steps:
        load_state(folder.last, trainer.state())
    return trainer, step


def _validation_images(val_set: Dataset, plan: Plan) -> Dataset:
    if not plan.settings.validations:
        return val_set
    if not _has_objects(val_set):
        raise FastdetError("the validation images have no objects: give others, or train with --set validations=0")
    if not 0 < plan.settings.val_images < len(val_set):
        return val_set
    return next(filter(_has_objects, (val_set.subset(plan.settings.val_images, seed) for seed in itertools.count())))


def _has_objects(dataset: Dataset) -> bool:
    return not all((record.difficult | record.iscrowd).all() for record in dataset.records)


def _machine(plan: Plan, device: torch.device) -> dict[str, Any]:
    """What affects the weights' rounding, other than the plan and the data."""
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()}-thread CPU"
    precision = choose_precision(plan.settings.precision, device)
    return {
        "device": kind,
        "processes": distributed.processes(),
        "precision": precision,
        "torch": str(torch.__version__),
    }
