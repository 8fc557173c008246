import json
import os
import signal
import socket

import pytest
import torch

import fastdet
from fastdet.errors import FastdetError
from tests.training import toy

# One step of plain SGD, so that the change of the weights is the gradient.
ONE_STEP = {"steps": 1, "batch_size": 4, "optimizer": "sgd", "lr": 1.0, "clip_norm": 0, "frozen_bn": True}
SMALL_CASCADE = {"pretrained": False, "frozen_stages": 3, "short_side": 64, "neck_channels": 8, "head_channels": 16}


def as_rank(rank, size, port, out, data, arguments, stop_at):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    toy.register()
    try:
        toy.train(out, data, reporter=toy.At(stop_at, lambda: signal.raise_signal(signal.SIGINT)), **arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except FastdetError:
        raise SystemExit(2) from None


@pytest.fixture
def launch(processes):
    """Trains in several processes with torchrun's variables, and returns their exit codes."""

    def run(out, data=None, size=2, stop_at=None, **arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = size, port, out, data or toy.sets(), arguments, stop_at
        ranks = [processes.Process(target=as_rank, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(600)
            process.kill()
        return [process.exitcode for process in ranks]

    return run


@pytest.mark.parametrize(
    ("model", "options"),
    [(toy.NAME, {}), ("hr-cascade-rcnn-w18", SMALL_CASCADE | {"validations": 0})],
    ids=["ssd", "cascade"],
)
def test_two_processes_get_the_gradients_of_one(tmp_path, launch, model, options):
    one = toy.train(tmp_path / "one", model=model, overrides=ONE_STEP | options)
    assert launch(tmp_path / "two", model=model, overrides=ONE_STEP | options) == [0, 0]
    two = fastdet.load(tmp_path / "two")
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=1e-4, atol=1e-5)
    biases = [value for name, value in two.head.named_parameters() if name.endswith("bias") and "predictor" in name]
    assert biases[0][:4].abs().max() > 1e-3  # they start at zero


def test_each_validation_image_counts_once(tmp_path, launch):
    data = (toy.sets(5)[0],) * 2  # an odd number, and ones that the model will have learnt
    assert launch(tmp_path, data, overrides={"steps": 40, "lr": 0.02, "validations": 1}) == [0, 0]
    (score,) = json.loads((tmp_path / "validation.json").read_text())
    found = fastdet.load(tmp_path).predict([data[1][index][0] for index in range(5)])
    assert score["images"] == 5
    assert score["ap"] == pytest.approx(fastdet.evaluation.evaluate(data[1], found).ap, abs=1e-6)
    assert score["ap"] > 0.02


def test_a_signal_to_one_process_stops_all_and_they_resume_exactly(tmp_path, launch):
    # Three, since a sum of two does not depend on its order.
    assert launch(tmp_path / "unbroken", size=3) == [0] * 3
    assert launch(tmp_path / "run", size=3, stop_at=2) == [130] * 3
    assert launch(tmp_path / "run", size=3, resume=True) == [0] * 3
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def test_processes_validate_one_average_and_resume_it_exactly(tmp_path, launch):
    data = (toy.sets(5)[0],) * 2
    full = {"recipe": "full", "overrides": {"steps": 40, "batch_size": 4, "lr": 0.02, "validations": 2}}
    assert launch(tmp_path / "unbroken", data, **full) == [0, 0]
    assert launch(tmp_path / "run", data, stop_at=30, **full) == [130, 130]
    assert launch(tmp_path / "run", data, resume=True, **full) == [0, 0]
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    score = json.loads((tmp_path / "run/validation.json").read_text())[-1]["ap"]
    saved = fastdet.load(tmp_path / "run/last.safetensors")
    assert 0.01 < score == pytest.approx(fastdet.evaluation.evaluate(data[1], saved).ap, abs=1e-6)


def test_a_mistake_ends_every_process(tmp_path, launch):
    assert launch(tmp_path, overrides={"batch_size": 3}) == [2, 2]
    toy.train(tmp_path)
    assert launch(tmp_path) == [2, 2]
