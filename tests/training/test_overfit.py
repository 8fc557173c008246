"""Each family must learn two images by heart through the real loop, from random weights and in seconds."""

import json

import pytest

from tests.training import toy

SSD = {"steps": 30, "batch_size": 2, "lr": 5e-4, "frozen_stages": 6}
CASCADE = {"steps": 120, "batch_size": 2, "lr": 2e-3, "frozen_stages": 4, "short_side": 128}
CASCADE |= {"neck_channels": 32, "head_channels": 128, "roi_samples": 48, "test_proposals": 50}


@pytest.mark.parametrize(
    ("model", "overrides"), [("afe-ssd300", SSD), ("rmfe-ssd300", SSD), ("hr-cascade-rcnn-w18", CASCADE)]
)
def test_a_detector_overfits_a_few_images(tmp_path, model, overrides):
    images = toy.sets(2)[0]
    common = {"pretrained": False, "augmentation": "none", "views": 1, "validations": 1}
    toy.train(tmp_path, (images, images), model=model, overrides=common | overrides)
    (score,) = json.loads((tmp_path / "validation.json").read_text())
    assert score["ap50"] > 0.9
