from dataclasses import replace

import pytest
import torch

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.models.registry import entry_of
from fastdet.training import Settings
from fastdet.training.plan import make_plan
from tests.training import toy


def plan(name, recipe="quick", dataset=None, weights=None, **overrides):
    return make_plan(name, recipe, dataset or toy.sets(16)[0], overrides, weights, torch.device("cpu"))


def with_smaller_boxes(dataset, factor):
    return replace(dataset, records=[replace(record, boxes=record.boxes / factor) for record in dataset.records])


@pytest.mark.parametrize(
    ("name", "steps", "batch_size", "rates"),
    [
        ("ssd300", 120_000, 32, {79_999: 1e-3, 80_000: 1e-4, 100_000: 1e-5}),
        ("afe-ssd300", 25_000, 32, {499: 4e-3, 500: 1e-3, 14_999: 1e-3, 15_000: 1e-4, 20_000: 1e-5}),
        ("rmfe-ssd300", 120_000, 32, {249: 1.75e-4, 500: 3.5e-4, 60_000: 3.5e-5, 80_000: 3.5e-6, 100_000: 3.5e-7}),
        ("rmfe-ssd512", 160_000, 16, {79_999: 3.5e-4, 80_000: 3.5e-5, 120_000: 3.5e-6, 140_000: 3.5e-7}),
        ("hr-cascade-rcnn-w40", 19_200, 2, {12_799: 1.25e-3, 12_800: 1.25e-4, 17_600: 1.25e-5}),
    ],
)
def test_the_paper_recipe_is_the_papers_schedule(name, steps, batch_size, rates):
    settings = Settings(**entry_of(name).recipes.paper_settings(models.configure(name), images=3200))
    assert (settings.steps, settings.batch_size, settings.optimizer) == (steps, batch_size, "sgd")
    assert {step: settings.lr_at(step) for step in rates} == pytest.approx(rates)


def test_rmfe_ssd_alone_has_an_aerial_schedule():
    aerial, voc = (plan("rmfe-ssd300", recipe) for recipe in ("paper-aerial", "paper"))
    assert aerial.settings == replace(voc.settings, steps=120_000, drop_steps=(80_000, 100_000))
    assert (aerial.config, aerial.settings.momentum, aerial.settings.weight_decay) == (voc.config, 0.9, 5e-4)
    with pytest.raises(FastdetError, match="quick, full or paper, not 'paper-aerial'"):
        plan("ssd300", "paper-aerial")


@pytest.mark.parametrize("name", models.NAMES)
def test_the_paper_recipe_leaves_the_model_as_published(name):
    assert plan(name, "paper").config == models.configure(name, num_classes=3)


def test_another_length_or_batch_size_keeps_the_schedules_shape():
    shorter, halved = plan("ssd300", "paper", steps="1200").settings, plan("ssd300", "paper", batch_size=16).settings
    assert (shorter.warmup_steps, shorter.drop_steps) == (5, (800, 1000))
    assert (halved.steps, halved.drop_steps) == (240_000, (160_000, 200_000))
    assert plan("ssd300", "paper", epochs=3, batch_size=4).settings.steps == 12


def test_the_quick_recipe_fits_priors_to_small_boxes_unless_they_are_given():
    small = with_smaller_boxes(toy.sets(16)[0], 4)  # 9 to 30 pixels
    assert plan("afe-ssd300", dataset=small).config.prior_sizes[0] < 20
    given = plan("afe-ssd300", dataset=small, prior_sizes="30,60,111,162,213,264,315")
    assert given.config.prior_sizes == models.configure("ssd300").prior_sizes


def test_a_quick_cascade_shrinks_images_only_as_far_as_the_boxes_allow():
    dataset = toy.sets(16)[0]
    large = replace(dataset, records=[replace(record, stated_size=(1024, 1280)) for record in dataset.records])
    sides = [
        plan("cascade-rcnn-r50", dataset=d).config.short_side for d in (dataset, large, with_smaller_boxes(large, 4))
    ]
    assert sides[0] == 256 < sides[1] < sides[2] == 512


def test_a_quick_run_grows_with_the_set_but_is_bounded():
    dataset = toy.sets(16)[0]
    sets = (replace(dataset, records=dataset.records * copies) for copies in (1, 100, 1000))
    tiny, middling, large = (plan(toy.NAME, dataset=grown).settings.steps for grown in sets)
    assert tiny < middling == large <= 1000


def test_ablations_are_reached_as_text():
    config = plan("rmfe-ssd300", "paper", efb="false", efb_split="0.5", cfb="5x5", attention="cbam").config
    assert (config.efb, config.efb_split, config.cfb, config.attention) == (False, 0.5, "5x5", "cbam")


def test_nothing_is_frozen_without_pretrained_weights():
    config = plan("cascade-rcnn-r50", "paper", pretrained=False).config
    assert (config.frozen_stages, config.frozen_bn) == (0, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weight_decy": 0}, "did you mean weight_decay"),
        ({"mfem": "none"}, "no setting or model option 'mfem'"),
        ({"num_classes": 5}, "--classes"),
        ({"steps": 5, "epochs": 1}, "either steps or epochs"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"nms_iou": 2}, "nms_iou must be"),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(FastdetError, match=message):
        plan("ssd300", "paper", **overrides)


def test_fine_tuning_keeps_what_the_weights_need_but_not_how_they_were_trained():
    dataset, options = toy.sets()[0], {"mean": (0.1, 0.2, 0.3), "nms": "gaussian"}
    weights = models.create(toy.NAME, class_names=dataset.class_names, **options)
    tuned = plan(toy.NAME, dataset=with_smaller_boxes(dataset, 4), weights=weights)
    assert (tuned.config.mean, tuned.config.nms) == (options["mean"], "hard")
    assert tuned.config.prior_sizes == weights.config.prior_sizes
    torch.testing.assert_close(tuned.build(dataset.class_names, weights).state_dict(), weights.state_dict())


@pytest.mark.parametrize("names", [["a"], ["a", "b", "c"]])
def test_fine_tuning_on_other_classes_replaces_only_the_head(names):
    weights, classes = models.create(toy.NAME, class_names=names), toy.sets()[0].class_names
    old, new = weights.state_dict(), plan(toy.NAME, weights=weights).build(classes, weights).state_dict()
    changed = {key.split(".")[0] for key in old if not torch.equal(old[key], new[key])}
    assert changed == {"head"}


@pytest.mark.parametrize(("name", "limit"), [("ssd300", "top_k"), ("hr-cascade-rcnn-w18", "test_proposals")])
def test_the_quick_recipe_has_room_for_the_densest_image(name, limit):
    dataset = toy.sets(2)[0]
    first, rows = dataset.records[0], [0] * 5000
    dense = replace(first, **{key: getattr(first, key)[rows] for key in ("boxes", "labels", "difficult", "iscrowd")})
    config = plan(name, dataset=replace(dataset, records=[dense, dataset.records[1]])).config
    assert getattr(config, limit) >= config.max_detections == 7500
    assert plan(name, dataset=dataset).config.max_detections == models.configure(name).max_detections
