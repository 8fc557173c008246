import copy

import pytest
import timm
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou

from fastdet.errors import FastdetError
from fastdet.models import Detections, Detector
from tests.models import small

CASCADE = "hr-cascade-rcnn-w18"


def image(height, width):
    return torch.randint(0, 256, (3, height, width), dtype=torch.uint8)


@pytest.mark.parametrize("name", small.FAMILIES)
def test_emulated_kernels_detect_what_the_cpu_does(name, emulated):
    model = small.shared(name)
    batch = small.batch_for(model)
    wanted = model(batch)
    with emulated() as emulator:
        found = model(batch)
        assert emulator.launches > 0 and emulator.reads == 0
    small.assert_same_detections(found, wanted)


def test_emulated_kernels_give_the_cascades_gradients(emulated):
    model = small.create(CASCADE, frozen_stages=4)

    def step():
        torch.manual_seed(0)
        losses = model.loss(small.batch_for(model), small.targets_for([2]))
        return losses, torch.autograd.grad(sum(losses.values()), model.neck.reduce.weight)

    wanted = step()
    with emulated() as emulator:
        assert_close(step(), wanted, atol=1e-4, rtol=1e-3)
        assert emulator.launches > 0 and emulator.reads == 0


def test_what_lies_in_the_padding_does_not_matter_and_boxes_stay_out_of_it():
    model = small.shared(CASCADE)
    picture, batch = torch.rand(1, 3, 40, 70), torch.full((1, 3, 64, 96), torch.nan)
    batch[..., :40, :70] = picture
    found = model(batch, torch.tensor([[40, 70]]))
    assert_close(found, model(picture))
    assert found.counts > 0 and found.boxes[..., 2].max() <= 70 and found.boxes[..., 3].max() <= 40


def test_an_ssd_stretches_a_batch_and_answers_in_its_pixels():
    model = small.shared("ssd300")
    found = model(torch.full((1, 3, 150, 600), 0.8))
    wanted = model(torch.full((1, 3, 300, 300), 0.8))
    small.assert_same_detections(found._replace(boxes=found.boxes / torch.tensor([2, 0.5, 2, 0.5])), wanted)


def test_missing_proposals_are_never_detections():
    model = small.create(CASCADE, test_proposals=2000, score_threshold=0, nms_iou=1, max_detections=6000).eval()
    found = model(torch.rand(1, 3, 32, 32))
    count = int(found.counts)
    assert 0 < count < 3000
    assert (found.boxes[0, :count, 2:] > 0).all() and (found.labels[0, count:] == -1).all()


def test_soft_nms_keeps_at_a_lower_score_what_hard_nms_drops():
    candidates = small.shared(CASCADE).network(small.batch_for(small.shared(CASCADE)))
    found = {
        nms: small.create(CASCADE, nms=nms, nms_iou=0.1, score_threshold=0.001).postprocess(candidates)
        for nms in ("hard", "linear", "gaussian")
    }
    assert found["hard"].counts < found["linear"].counts
    assert not found["linear"].scores.equal(found["gaussian"].scores)


@pytest.mark.parametrize("name", ["afe-ssd300", "rmfe-ssd300", CASCADE])
def test_an_empty_batch_has_no_detections(name):
    model = small.shared(name)
    assert [x.shape for x in model(small.batch_for(model, 0))] == [(0, 20, 4), (0, 20), (0, 20), (0,)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_boxes_and_priors_keep_full_precision_in_any_dtype(dtype):
    model = copy.deepcopy(small.shared(CASCADE)).to(dtype)
    assert model.rpn.cell_anchors.value.equal(small.shared(CASCADE).rpn.cell_anchors.value)
    found = model(small.batch_for(model))
    assert found.boxes.dtype == torch.promote_types(dtype, torch.float32) and found.counts > 0


def test_predict_scales_boxes_to_each_image_and_ignores_its_companions():
    model = small.shared(CASCADE)
    first = torch.full((3, 64, 96), 200, dtype=torch.uint8)
    images = [first, image(90, 50), torch.full((3, 192, 288), 200, dtype=torch.uint8), image(30, 30)]
    results = model.predict(images)
    direct = model(first[None] / 255)
    assert_close(results[0]["scores"], direct.scores[0, : direct.counts], atol=1e-4, rtol=0)
    assert_close(results[2]["boxes"], 3 * results[0]["boxes"], atol=1e-2, rtol=0)
    assert_close(results[1], model.predict([images[1]])[0])


@pytest.mark.parametrize("name", ["ssd300", CASCADE])
def test_predict_takes_tiny_and_extreme_images(name):
    images = [image(1, 1), image(1, 3000), image(3000, 2)]
    for picture, result in zip(images, small.shared(name).predict(images), strict=True):
        limits = torch.tensor([picture.shape[2], picture.shape[1]] * 2)
        assert len(result["boxes"]) == len(result["scores"]) == len(result["labels"]) > 0
        assert ((result["boxes"] >= 0) & (result["boxes"] <= limits)).all()


def test_predict_runs_many_images_a_few_at_a_time_and_keeps_their_order(monkeypatch):
    batches = []

    def brightness(self, batch, image_sizes):
        batches.append(len(batch))
        ones = torch.ones(len(batch), 1)
        return Detections(ones[..., None].repeat(1, 1, 4), batch[:, :1, 0, 0], ones.long(), ones[:, 0].long())

    monkeypatch.setattr(Detector, "forward", brightness)
    images = (torch.full((3, 4, 4 + value % 3), value, dtype=torch.uint8) for value in range(100))
    results = small.shared(CASCADE).predict(images)
    assert [round(float(result["scores"]) * 255) for result in results] == list(range(100))
    assert max(batches) == 8
    assert small.shared(CASCADE).predict([]) == []


def test_predict_on_a_training_model_changes_neither_its_modes_nor_its_statistics():
    model = small.create(CASCADE, frozen_bn=False, frozen_stages=1)
    modes, state, picture = [m.training for m in model.modules()], copy.deepcopy(model.state_dict()), image(64, 64)
    result = model.predict([picture])
    assert [m.training for m in model.modules()] == modes
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert not result[0]["scores"].requires_grad
    with pytest.raises(FastdetError, match=r"model\.eval\(\)"):
        model(picture[None] / 255)
    assert_close(result, model.eval().predict([picture]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict([image(8, 8), torch.rand(3, 8, 8)]), r"image 1 must be a uint8.*float32 \[3, 8, 8\]"),
        (lambda m: m.predict([image(8, 8).permute(1, 2, 0)]), r"\[3, H, W\], got uint8 \[8, 8, 3\]"),
        (lambda m: m.predict([image(0, 8)]), "image 0"),
        (lambda m: m.predict([image(8, 8)], batch_size=0), "batch_size"),
        (lambda m: m(image(8, 8)[None]), "float tensor.*got uint8"),
        (lambda m: m([torch.rand(3, 8, 8)]), "got a list"),
        (lambda m: m(torch.rand(1, 3, 0, 8)), "no pixels"),
        (lambda m: m(torch.rand(1, 3, 8, 8, device="meta")), "batch is on meta but the model is on cpu"),
        (lambda m: m(torch.rand(1, 3, 8, 8), torch.tensor([8, 8])), r"image_sizes must be a tensor \[1, 2\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(FastdetError, match=message):
        call(small.shared(CASCADE))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["ssd300", CASCADE])
def test_a_model_built_on_the_meta_device_takes_its_weights_and_keeps_its_constants(name, assign):
    model = small.shared(name)
    with torch.device("meta"):
        empty = small.create(name, max_detections=20).eval()
    (empty if assign else empty.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    batch = small.batch_for(model)
    torch.testing.assert_close(empty(batch), model(batch), atol=0, rtol=0)


def test_class_agnostic_suppression_leaves_no_overlap_between_classes():
    candidates = small.shared(CASCADE).network(small.batch_for(small.shared(CASCADE)))
    for class_agnostic in (False, True):
        found = small.create(CASCADE, nms="hard", class_agnostic=class_agnostic).postprocess(candidates)
        boxes = found.boxes[0, : found.counts]
        assert len(boxes) > 1 and (box_iou(boxes, boxes).triu(1).max() <= 0.5) == class_agnostic


def test_bilinear_upsampling_equals_timms_hrnet_with_its_layers_set_so():
    model = small.create(CASCADE, upsampling="bilinear").eval()
    theirs = timm.create_model("hrnet_w18_small", features_only=True, feature_location="", out_indices=(1, 2, 3, 4))
    theirs.eval().load_state_dict(model.backbone.state_dict())
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.Upsample):
            layer.mode = "bilinear"
    batch = small.batch_for(model)
    ours, wanted = model.backbone([batch]), theirs(batch)
    assert_close(ours, wanted, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(x[0].square().sum(), m.conv1.weight) for x, m in [(ours, model.backbone), (wanted, theirs)]
    ]
    assert_close(*gradients, atol=1e-2, rtol=1e-3)
    assert_close(model.optimize().network(batch).logits, model.network(batch).logits, atol=1e-3, rtol=1e-3)
    with pytest.raises(FastdetError, match=r"upsampling=bilinear is for the backbones hrnet_w18.*not resnet50"):
        small.create("cascade-rcnn-r50", upsampling="bilinear")
