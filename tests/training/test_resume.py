"""Whatever ends a run, and wherever, resuming it must leave exactly what an unbroken run leaves."""

import errno
import itertools
import json
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastdet
from fastdet.errors import FastdetError
from fastdet.models.checkpoint import saved_step
from fastdet.training import interruption, validation
from tests.training import toy


@pytest.fixture
def unbroken(tmp_path):
    toy.train(tmp_path / "unbroken")
    return toy.outcome(tmp_path / "unbroken")


def resumed(folder):
    for checkpoint in folder.glob("*.safetensors"):
        fastdet.load(checkpoint)
    toy.train(folder, resume=True)
    return toy.outcome(folder)


def signalled_at(step, number=signal.SIGINT, times=1):
    return toy.At(step, lambda: [signal.raise_signal(number) for _ in range(times)])


@pytest.mark.parametrize(
    ("number", "overrides"),
    [
        (signal.SIGINT, {}),
        (signal.SIGTERM, {"optimizer": "sgd", "views": 0, "fog": 0.5, "accumulate": 2}),
        (signal.SIGINT, {"precision": "fp16"}),
    ],
)
def test_a_signal_saves_the_step_and_resuming_needs_no_settings(tmp_path, number, overrides):
    handler = signal.getsignal(number)
    toy.train(tmp_path / "unbroken", overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", overrides=overrides, reporter=signalled_at(2, number))
    assert saved_step(tmp_path / "run/last.safetensors") == 2
    assert signal.getsignal(number) == handler
    assert resumed(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def test_a_second_ctrl_c_stops_at_once_and_the_curves_show_each_step_once(tmp_path, monkeypatch, unbroken):
    monkeypatch.setattr(interruption, "_ECHO_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", reporter=signalled_at(5, times=2))
    assert saved_step(tmp_path / "run/last.safetensors") == 3
    assert resumed(tmp_path / "run") == unbroken
    assert [point.step for point in EventAccumulator(str(tmp_path / "run")).Reload().Scalars("lr")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


def test_an_interrupted_validation_is_redone(tmp_path, monkeypatch, unbroken):
    def interrupting(*arguments):
        signal.raise_signal(signal.SIGINT)
        return predict_each(*arguments)

    predict_each = validation.predict_each
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(validation, "predict_each", interrupting)
        toy.train(tmp_path / "run")
    assert not (tmp_path / "run/validation.json").exists()
    assert resumed(tmp_path / "run") == unbroken


@pytest.mark.parametrize(
    "write", range(7)
)  # the images and the record, then last, best and the scores, then last and the next
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch, unbroken, write):
    def fsync(descriptor):
        if next(writes) >= write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    writes = itertools.count()
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*\.(json|safetensors)"):
        patch.setattr(os, "fsync", fsync)
        toy.train(tmp_path / "run")
    assert not list((tmp_path / "run").glob("*.partial"))
    assert resumed(tmp_path / "run") == unbroken


def train_until(folder, data, threads, fault, count):
    """A process that is killed in its `count`-th write, or whose files can grow no more after step `count`."""

    def replace(partial, target):
        if next(writes) == count:
            os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        os.replace(partial, target)

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    toy.register()
    torch.set_num_threads(threads)
    writes = itertools.count()
    if fault == "kill":
        Path.replace = replace
    try:
        toy.train(
            folder, data, overrides={"save_seconds": 0}, reporter=toy.At(count, fill_disk) if fault == "full" else None
        )
    except OSError as error:
        raise SystemExit(error.errno) from None


@pytest.mark.parametrize(("fault", "count"), [*(("kill", write) for write in (0, 1, 3, 5, 6, 8, 10)), ("full", 5)])
def test_a_process_that_dies_while_writing_resumes_exactly(tmp_path, processes, unbroken, fault, count):
    arguments = tmp_path / "run", toy.sets(), torch.get_num_threads(), fault, count
    process = processes.Process(target=train_until, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if fault == "kill" else errno.EFBIG)
    assert resumed(tmp_path / "run") == unbroken


def test_resuming_a_finished_run_changes_nothing(tmp_path, unbroken):
    assert resumed(tmp_path / "unbroken") == unbroken


def test_resuming_refuses_whatever_would_make_it_another_run(tmp_path, unbroken):
    folder = tmp_path / "unbroken"
    changes = {
        "has lr=": {"overrides": {"lr": 1.0}},
        "data differs": {"data": toy.sets(5)},
        "quick recipe": {"recipe": "paper"},
        f"run of {toy.NAME}": {"model": "ssd300"},
    }
    for message, change in changes.items():
        with pytest.raises(FastdetError, match=message):
            toy.train(folder, resume=True, **change)
    for damaged in ("{", json.dumps({"model": toy.NAME}), "{}", "[]"):
        (folder / "run.json").write_text(damaged)
        with pytest.raises(FastdetError, match=r"run\.json"):
            toy.train(folder, resume=True)
    assert toy.outcome(folder) == unbroken


def train_until_the_group_is_signalled(folder, data):
    def as_timeout_does():
        os.kill(os.getpid(), signal.SIGTERM)
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.2)  # for a worker that would die of it

    os.setsid()
    toy.register()
    with suppress(KeyboardInterrupt):
        toy.train(folder, data, overrides={"workers": 1}, reporter=toy.At(2, as_timeout_does))


def test_sigterm_to_the_loaders_workers_too_saves_the_step(tmp_path, processes):
    process = processes.Process(target=train_until_the_group_is_signalled, args=(tmp_path, toy.sets()))
    process.start()
    process.join()
    assert (process.exitcode, saved_step(tmp_path / "last.safetensors")) == (0, 2)


@pytest.mark.parametrize("step", [2, 4])  # before and after the first validation
def test_a_run_that_has_lost_its_last_checkpoint_does_not_start_again(tmp_path, step):
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path, reporter=signalled_at(step))
    (tmp_path / "last.safetensors").unlink()
    with pytest.raises(FastdetError, match=r"last\.safetensors is gone"):
        toy.train(tmp_path, resume=True)
