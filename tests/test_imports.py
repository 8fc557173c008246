import os
import subprocess
import sys

import pytest

import fastdet

PROGRAM = """
import sys
import fastdet, fastdet.cli.main
assert "torch" not in sys.modules, "fastdet --help would wait for torch"
sys.modules["numpy"] = None  # torch does without it, and so must the ops
import torch, fastdet.ops
fastdet.ops.soft_nms(torch.ones(2, 4), torch.ones(2))
heavy = {"torchvision", "timm", "triton", "msgspec", "PIL"} & set(sys.modules)
assert not heavy, heavy
"""
REST = """
import sys
import fastdet
assert callable(fastdet.load) and fastdet.models.NAMES and callable(fastdet.data.open_dataset)
optional = {"tensorboard", "pycocotools", "onnx"} & set(sys.modules)
assert not optional, optional
"""


@pytest.mark.parametrize("program", [PROGRAM, REST], ids=["ops", "rest"])
def test_heavy_libraries_load_only_on_first_use(program):
    root = os.path.dirname(os.path.dirname(fastdet.__file__))
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_unknown_attribute_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'lod'"):
        _ = fastdet.lod
    assert "load" in dir(fastdet)
