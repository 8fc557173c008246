"""Ultralytics' oriented boxes give the same results patched and unpatched."""

import pytest
import torch
import yaml
from PIL import Image
from torch.testing import assert_close

import fastdet
from harness.inputs import clustered_rotated_boxes, distinct_scores, generated_image
from harness.weights import rescale_layers
from tests.patching.watching import both_ways, calls, gradients, require_library

ultralytics = require_library("ultralytics")
from ultralytics.cfg import get_cfg  # noqa: E402
from ultralytics.utils.metrics import batch_probiou  # noqa: E402
from ultralytics.utils.nms import non_max_suppression  # noqa: E402

IMAGE = generated_image(96, 96)


@pytest.fixture
def model():
    model = ultralytics.YOLO("yolo11n-obb.yaml")
    network = model.model.eval()
    head = network.model[-1]
    distribution = head.dfl.conv.weight.clone()  # constants, in the form of a layer
    outputs = {branch[-1]: 1.0 for branch in [*head.cv2, *head.cv3, *head.cv4]}
    rescale_layers(network, lambda: network(IMAGE[None] / 255), outputs)
    head.dfl.conv.weight.data = distribution
    return model


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "max_det": 40}, {"agnostic": True}], ids=str)
def test_suppression(options):
    boxes, scores = clustered_rotated_boxes(400, 256, 10), distinct_scores(1200).view(400, 3)
    raw = torch.cat([boxes[:, :4], scores, boxes[:, 4:]], 1).T[None]

    def work():
        return non_max_suppression(raw.clone(), 0.5, 0.6, nc=3, rotated=True, **options)

    found, expected = both_ways("ultralytics", work, ["nms_rotated"])
    assert 10 < len(found[0]) < 300
    assert_close(found, expected, rtol=0, atol=0)


def test_thin_boxes_get_the_originals_value_in_fp64():
    boxes = clustered_rotated_boxes(50, 100, 1) * torch.tensor([1, 1, 10, 0.01, 0.001]) + torch.tensor(
        [0, 0, 0, 0, 0.7]
    )
    exact, rounded = batch_probiou(boxes.double(), boxes.double()), batch_probiou(boxes, boxes)
    with fastdet.patch("ultralytics"):
        found = batch_probiou(boxes, boxes)
    assert (found - exact).abs().max() < 2e-4
    assert not (rounded - exact).abs().max() < 2e-3


def test_prediction_and_validation(model, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda name: None)  # which downloads one
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    Image.fromarray(IMAGE.permute(1, 2, 0).numpy()).save(file := tmp_path / "images/one.png")
    options = {"imgsz": 96, "verbose": False, "device": "cpu", "project": str(tmp_path), "conf": 0.9}

    found, expected = both_ways("ultralytics", lambda: model.predict(file, **options)[0].obb, ["nms_rotated"])
    assert len(found) > 5
    assert_close(found.data, expected.data)

    rows = [[int(box.cls), *box.xyxyxyxyn.clamp(0, 1).flatten().tolist()] for box in expected]
    (tmp_path / "labels/one.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
    (data := tmp_path / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "nc": 80}))

    def validate():
        return model.val(data=str(data), plots=False, workers=0, rect=False, **options).results_dict

    found, expected = both_ways("ultralytics", validate, ["nms_rotated", "box_iou_rotated"])
    assert found == expected and found["metrics/mAP50(B)"] > 0


def test_a_training_step(model):
    network = model.model.train().requires_grad_()
    network.args = get_cfg()
    boxes = torch.tensor([[0.3, 0.4, 0.5, 0.2, 0.3], [0.6, 0.6, 0.3, 0.6, 1.2], [0.5, 0.5, 0.7, 0.4, 0.8]])
    batch = {"img": torch.stack([IMAGE, IMAGE.flip(1)]) / 255, "bboxes": boxes}
    batch |= {"batch_idx": torch.tensor([0.0, 0, 1]), "cls": torch.tensor([[3.0], [7], [3]])}

    def step():
        loss = network(batch)[0]
        return loss, gradients(network.model[-1], loss.sum())

    expected = step()
    with fastdet.patch("ultralytics") as patch:
        found = step()
    assert calls(patch, "probiou") == 2  # in the assigner and in the loss
    assert expected[0][0] > 0
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
