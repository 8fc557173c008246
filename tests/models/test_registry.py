import json
from dataclasses import asdict

import pytest
import torch

from fastdet import models
from fastdet.errors import FastdetError

SMALL = [(256, 5), (256, 3), (256, 1)]
SMALL_512 = [(256, 8), (256, 4), (256, 2), (256, 1)]


def weightless(name, **options):
    with torch.device("meta"):
        return models.create(name, **options).eval()


@pytest.mark.parametrize(
    ("name", "maps", "priors"),
    [
        ("ssd300", [(512, 38), (1024, 19), (512, 10), *SMALL], 8732),
        ("ssd512", [(512, 64), (1024, 32), (512, 16), *SMALL_512], 24564),
        ("afe-ssd300", [(768, 38), (768, 19), (384, 10), *SMALL], 8732),
        ("rmfe-ssd300", [(512, 38), (512, 19), (512, 10), *SMALL], 11620),
        ("rmfe-ssd512", [(512, 64), (512, 32), (512, 16), *SMALL_512], 32756),
    ],
)
def test_ssds_have_the_published_maps_and_priors(name, maps, priors):
    model = weightless(name, num_classes=20)
    batch = torch.empty(2, 3, *model.input_size(375, 500), device="meta")
    levels = [x.shape for key, x in models.feature_maps(model, batch).items() if key.startswith("level")]
    assert levels == [(2, channels, side, side) for channels, side in maps]
    assert [x.shape for x in model.network(batch)[:3]] == [(priors, 4), (2, priors, 4), (2, priors, 21)]
    assert [x.shape for x in model(batch)] == [(2, 200, 4), (2, 200), (2, 200), (2,)]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("cascade-rcnn-r50", 69_394_766),
        ("hr-cascade-rcnn-w18", 55_124_386),
        ("hr-cascade-rcnn-w32", 74_921_422),
        ("hr-cascade-rcnn-w40", 91_167_822),
    ],
)
def test_cascades_have_as_many_parameters_as_mmdetections(name, count):
    assert sum(p.numel() for p in weightless(name, num_classes=80).parameters()) == count


def test_a_full_size_cascade_has_five_levels_of_anchors():
    model = weightless("cascade-rcnn-r50")
    assert model.input_size(480, 640) == (800, 1067)
    assert model.input_size(1000, 100) == (1333, 133)
    levels = model.pyramid(model.backbone([model.normalize(torch.empty(1, 3, 800, 1333, device="meta"))]))
    assert [x.shape[1:] for x in levels] == [
        (256, 200, 336),
        (256, 100, 168),
        (256, 50, 84),
        (256, 25, 42),
        (256, 13, 21),
    ]
    assert sum(map(len, model.rpn.anchors(levels))) == 268_569


@pytest.mark.parametrize("name", models.NAMES)
def test_a_configuration_survives_json(name):
    config = models.configure(name, num_classes=7, score_threshold=0)
    assert models.configure(name, **json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ssd", {}, "unknown model 'ssd'.*ssd300"),
        ("ssd300", {"fusion": False}, "unknown model option 'fusion'"),
        ("afe-ssd300", {"fusoin": False}, "Did you mean 'fusion'"),
        ("afe-ssd300", {"fusion": "false"}, "fusion must be true or false"),
        ("afe-ssd300", {"mfem": True}, "mfem must be one of 'dense', 'parallel', 'none'"),
        ("ssd300", {"num_classes": 0}, "num_classes must be from 1"),
        ("ssd300", {"num_classes": 2.5}, "num_classes must be a whole number"),
        ("ssd300", {"num_classes": True}, "num_classes must be a whole number"),
        ("ssd300", {"num_classes": 10**400}, "num_classes must be from 1"),
        ("ssd300", {"nms_iou": float("nan")}, "nms_iou must be a number"),
        ("ssd300", {"std": (1, 1, 0)}, "each of std must be from"),
        ("ssd300", {"mean": 0.5}, "mean must be a list of 3"),
        ("ssd300", {"frozen_stages": 7}, "frozen_stages must be from 0 to 6"),
        ("ssd300", {"size": 512}, "prior_sizes must be 8 rising"),
        ("ssd300", {"prior_sizes": (7, 6, 5, 4, 3, 2, 1)}, "prior_sizes must be 7 rising"),
        ("ssd300", {"priors_per_cell": (5, 6, 6, 6, 4, 4)}, r"priors_per_cell must be 6 numbers out of \[2, 4, 6\]"),
        ("rmfe-ssd300", {"efb_split": 1.5}, "efb_split must be from"),
        ("cascade-rcnn-r50", {"short_side": 1400}, "must not exceed long_side"),
        ("cascade-rcnn-r50", {"anchor_ratios": []}, "anchor_ratios must be a list of one or more"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(FastdetError, match=message):
        models.create(name, **options)


def test_class_names_set_the_class_count_and_must_match_it():
    model = weightless("ssd300", class_names=["cat", "dog"])
    assert (model.config.num_classes, model.class_names) == (2, ["cat", "dog"])
    for names in (["cat"], "ab"):
        with pytest.raises(FastdetError, match="list of 2 names"):
            model.class_names = names


def test_a_failed_download_names_the_weights(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr("timm.create_model", refuse)
    with pytest.raises(FastdetError, match=r"hrnet_w18\.ms_aug_in1k.*no route"):
        models.create("hr-cascade-rcnn-w18", pretrained_backbone=True)
