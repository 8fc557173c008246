import subprocess
import sys

import pytest
import torch

from fastdet.devices import changed, preferred_layout
from fastdet.training.trainer import choose_precision

GPU = torch.device("cuda")


@pytest.fixture
def pretend(monkeypatch):
    def set_gpu(name, major):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)

    return set_gpu


@pytest.mark.parametrize(
    ("name", "major", "precision"),
    [
        ("NVIDIA GeForce GTX 1080", 6, "fp32"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, "fp32"),
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", 7, "fp32"),
        ("Quadro T2000", 7, "fp32"),
        ("NVIDIA T400 4GB", 7, "fp32"),
        ("NVIDIA GeForce MX450", 7, "fp32"),
        ("Tesla T4", 7, "fp16"),
        ("Quadro RTX 4000", 7, "fp16"),
        ("Tesla V100-SXM2-16GB", 7, "fp16"),
        ("NVIDIA H100 80GB HBM3", 9, "bf16"),
    ],
)
def test_half_precision_and_channels_last_go_with_tensor_cores(pretend, name, major, precision):
    pretend(name, major)
    assert choose_precision("auto", GPU) == precision
    assert (preferred_layout(GPU, torch.float16) == torch.channels_last) == (precision != "fp32")
    assert (preferred_layout(GPU, torch.float32) == torch.channels_last) == (major >= 8)


def test_without_tf32_float32_takes_nchw(pretend):
    pretend("NVIDIA H100", 9)
    with changed(torch.backends, fp32_precision="ieee"), changed(torch.backends.cudnn.conv, fp32_precision="ieee"):
        assert preferred_layout(GPU, torch.float32) == torch.contiguous_format


SETTINGS_SCRIPT = """
import sys, torch
from fastdet.diagnostics import checks
from tests.training import toy

backends, cudnn = torch.backends, torch.backends.cudnn
levels = backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul
read = lambda: [flags.fp32_precision for flags in levels] + [cudnn.enabled]
toy.register()
checks.FEATURE_CASES = checks.BOX_CASES = {}
for turn, setting in enumerate([
    "",
    "backends.fp32_precision = 'ieee'; assert cudnn.conv.fp32_precision == inherited; backends.fp32_precision = 'none'",
    "cudnn.allow_tf32 = False",
    "cudnn.allow_tf32 = True; cudnn.conv.fp32_precision = 'ieee'; cudnn.enabled = False",
]):
    if turn == 0:
        backends.fp32_precision = "ieee"
        inherited, backends.fp32_precision = cudnn.conv.fp32_precision, "none"
    exec(setting)
    cudnn.benchmark, before, during = True, read(), []
    reporter = toy.At(1, lambda: during.append(read()))
    toy.train(f"{sys.argv[1]}/{turn}", overrides={"steps": 1, "validations": 0}, reporter=reporter)
    assert all(outcome.passed for outcome in checks.check_ops(torch.device("cpu")))
    assert during == [before] == [read()] and cudnn.benchmark and not cudnn.deterministic, setting
"""


def test_training_and_check_leave_the_users_tf32_settings_as_they_are(tmp_path):
    """In a process of its own, since torch cannot put a setting back to its default."""
    subprocess.run([sys.executable, "-c", SETTINGS_SCRIPT, tmp_path], check=True)
