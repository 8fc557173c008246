"""Pins the checkpoint formats. A failure here means that users' files no longer load as they did: do not update the
expected values, but raise `FORMAT` and keep reading these."""

import hashlib
import json
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

import fastdet
from fastdet import models
from fastdet.tensor_files import checksum
from fastdet.training import save_model

COMMON = {"num_classes": 2, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "frozen_stages": 0}
COMMON |= {"score_threshold": 0.01, "nms": "hard", "nms_iou": 0.45, "max_detections": 200}
SSD = COMMON | {"size": 300, "prior_sizes": [30, 60, 111, 162, 213, 264, 315], "prior_ratios": [2, 3]}
SSD |= {"priors_per_cell": [4, 6, 6, 6, 4, 4], "clip_priors": False, "top_k": 400}
CASCADE = COMMON | {"backbone": "hrnet_w18", "frozen_bn": True, "short_side": 64, "long_side": 96, "neck_channels": 8}
CASCADE |= {"head_channels": 16, "anchor_sizes": [8, 16, 32, 64, 128], "anchor_ratios": [0.5, 1, 2]}
CASCADE |= {"border_anchors": False, "rpn_samples": 256, "train_proposals": 20, "test_proposals": 10}
CASCADE |= {"roi_samples": 16, "box_loss": "ciou", "ciou_weight": 10}
CONFIGS = {
    "afe-ssd300": SSD | {"fusion": True, "mfem": "dense"},
    "rmfe-ssd300": SSD | {"efb": True, "efb_split": 0.75, "fusion": "sum", "cfb": "stacked", "attention": "dab"},
    "hr-cascade-rcnn-w18": CASCADE,
}
# The digest of the tensors' names and shapes, then the mean deltas and logits that the weights below give.
EXPECTED = {
    "afe-ssd300": ("2703e299d1259a6a", [0.02753, 0.02688, -0.05246, -0.0919, -0.01751, 0.02147, 0.03307]),
    "rmfe-ssd300": ("440f2e0050d7504a", [0.00137, -0.06617, -0.05067, -0.04672, -0.03701, -0.05597, -0.0134]),
    "hr-cascade-rcnn-w18": ("a93b47dfa4c15db6", [3.84904, -1.70645, 0.88154, -1.75093, 0.24144, 0.16504, 0.17998]),
}


def weight(name, like):
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    cycle = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, 10_007).astype(np.float32)
    values = torch.from_numpy(np.resize(cycle - cycle.mean(), like.shape))
    if like.ndim > 1:
        return values * (4 / like[0].numel()) ** 0.5
    return values * 0.1 + {"weight": 0.6, "running_var": 1.0}.get(name.rpartition(".")[2], 0.0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_format_1_file_still_loads_and_means_the_same(tmp_path, name):
    with torch.device("meta"):
        layout = models.create(name, **CONFIGS[name]).state_dict()
    digest = hashlib.sha256(repr(sorted((key, list(value.shape)) for key, value in layout.items())).encode())
    header = {"format": 1, "model": name, "config": CONFIGS[name], "class_names": ["a", "b"]}
    tensors = {key: weight(key, value) for key, value in layout.items()}
    safetensors.torch.save_file(tensors, tmp_path / "old.safetensors", {"fastdet": json.dumps(header)})
    with torch.no_grad():
        found = fastdet.load(tmp_path / "old.safetensors").network(torch.linspace(0, 1, 3 * 64 * 96).view(1, 3, 64, 96))
    means = torch.cat([found.deltas, found.logits], -1).mean((0, 1)).tolist()
    assert (digest.hexdigest()[:16], means) == (EXPECTED[name][0], pytest.approx(EXPECTED[name][1], abs=2e-4))


def test_the_checksum_of_format_2_stays_as_it_is():
    tensors = {"b": torch.arange(6.0).view(2, 3), "a": torch.tensor(1, dtype=torch.bfloat16), "c": torch.ones(0)}
    assert checksum({"format": 2, "class_names": ["猫"]}, tensors, tensors.get) == "92752c2c"


def test_what_is_written_is_format_2(tmp_path):
    model = models.create("ssd-toy", class_names=["a", "b"])
    save_model(model, tmp_path / "new.safetensors", {"strikes": torch.zeros(())}, step=7)
    with safetensors.safe_open(tmp_path / "new.safetensors", "pt") as file:
        assert set(file.keys()) == {*model.state_dict(), "training/strikes"}
        header = json.loads(file.metadata()["fastdet"])
    config = SSD | {"frozen_bn": False, "pixel_range": "used", "nms_sigma": 0.5, "nms_min_score": 0.001}
    config |= {"class_agnostic": False, "tile": 0, "tile_overlap": 0.2}
    assert (header.pop("module"), header.pop("package")) == ("tests.training.toy", None)  # only for outside models
    assert len(header.pop("checksum")) == 8
    assert header == {"format": 2, "model": "ssd-toy", "config": config, "class_names": ["a", "b"], "step": 7}
