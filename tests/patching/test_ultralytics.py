"""Ultralytics gives the same results patched and unpatched."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from torch.testing import assert_close

import fastdet
from harness.checks import check_close
from harness.inputs import clustered_boxes, distinct_scores, generated_image, read_ssd_outputs
from harness.weights import rescale_layers
from tests.patching.training import SIDE, assert_same_training, batches, centred
from tests.patching.watching import OpNames, both_ways, gradients, require_library

ultralytics = require_library("ultralytics")
from ultralytics.cfg import get_cfg  # noqa: E402
from ultralytics.nn import tasks  # noqa: E402
from ultralytics.nn.modules.transformer import MSDeformAttn  # noqa: E402
from ultralytics.utils.nms import non_max_suppression  # noqa: E402


def prediction(boxes, scores, extras=0):
    low, high = boxes.split(2, 2)
    return torch.cat([(low + high) / 2, high - low, scores, torch.rand(*boxes.shape[:2], extras)], 2).mT.contiguous()


def compare(raw, **options):
    expected = non_max_suppression(raw.clone(), **options)
    with fastdet.patch("ultralytics"), OpNames() as seen:
        found = non_max_suppression(raw, **options)
    assert seen.names and all(name.startswith("fastdet") for name in seen.names)
    if options.get("return_idxs"):
        assert [own.tolist() for own in found[1]] == [own.tolist() for own in expected[1]]
        found, expected = found[0], expected[0]
    assert_close(found, expected, rtol=0, atol=0)
    return found


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    ("extras", "options"),
    [
        (0, {}),
        (0, {"agnostic": True}),
        (0, {"classes": [0, 2, 7]}),
        (0, {"max_det": 7}),
        (0, {"max_det": 10**9}),
        (0, {"max_nms": 40}),
        (0, {"return_idxs": True}),
        (5, {"agnostic": True, "max_det": 30}),
        (5, {"return_idxs": True, "classes": [1], "max_nms": 40}),
    ],
)
def test_suppression(backend, multi_label, extras, options):
    boxes = torch.stack([clustered_boxes(200, 320, 320, objects=8)[0] for _ in range(3)])
    scores = distinct_scores(3 * 200 * 3).view(3, 200, 3) * torch.tensor([1, 0.1, 0.6])[:, None, None]
    raw = prediction(boxes, scores, extras).to(backend.device)
    found = compare(raw, nc=3, multi_label=multi_label, **options)
    assert len(found[0]) > 5 and len(found[1]) == 0


def test_suppression_of_one_class():
    assert len(compare(prediction(clustered_boxes(200)[0][None], distinct_scores(200).view(1, 200, 1)))[0]) > 5


def test_suppression_of_real_outputs(shared_data):
    raw = prediction(*read_ssd_outputs(shared_data / "ssd_outputs.npz"))
    found = compare(raw, conf_thres=0.001, iou_thres=0.7, multi_label=True, max_time_img=100)
    assert [len(image) for image in found] == [300] * 4


def test_end_to_end_outputs_go_to_the_original():
    rows = torch.rand(1, 20, 6)
    assert_close(*both_ways("ultralytics", lambda: non_max_suppression(rows), []))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 7, 0), {}), ((0, 7, 9), {}), ((2, 7, 9), {"max_det": None}), ((2, 7, 9), {"labels": None})],
    ids=["no anchors", "no images", "max_det", "labels"],
)
def test_unusual_arguments_get_the_originals_answer(shape, options):
    raw = torch.rand(shape)

    def work():
        try:
            return [(each.shape, each.tolist()) for each in non_max_suppression(raw.clone(), **options)]
        except TypeError as error:  # newer releases have no `labels`
            return str(error)

    expected = work()
    with fastdet.patch("ultralytics"):
        assert work() == expected and ("labels" in options or not isinstance(expected, str))


def test_an_edited_checkout_keeps_its_edit_and_one_line_says_so(tmp_path, monkeypatch):
    source = Path(ultralytics.utils.nms.__file__).read_text()
    (file := tmp_path / "nms.py").write_text(source.replace("[:max_det]", "[:1]"))
    spec = importlib.util.spec_from_file_location("ultralytics.utils.nms", file)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, spec.name, edited)
    raw = prediction(clustered_boxes(200)[0][None], distinct_scores(200).view(1, 200, 1))
    with pytest.warns(UserWarning, match="non_max_suppression runs as its owner wrote it") as said:
        patch = fastdet.patch("ultralytics")
    assert len(said) == 1 and len(edited.non_max_suppression(raw)[0]) == 1
    assert "ultralytics.utils.nms.non_max_suppression" not in patch.replaced
    assert "ultralytics.nn.modules.utils.multi_scale_deformable_attn_pytorch" in patch.replaced


def test_a_replaced_torchvision_nms_is_used(monkeypatch):
    raw = prediction(clustered_boxes(200)[0][None], distinct_scores(200).view(1, 200, 1))
    with fastdet.patch("ultralytics"), pytest.warns(UserWarning, match=r"helper torchvision\.ops\.nms"):
        monkeypatch.setattr("torchvision.ops.nms", lambda boxes, scores, threshold: scores.argmax()[None])
        assert len(non_max_suppression(raw)[0]) == 1


def test_prediction_and_validation_of_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda name: None)  # which downloads one
    image = generated_image(96, 96)
    model = ultralytics.YOLO("yolo11n.yaml")
    network = model.model.eval()
    head = network.model[-1]
    head.dfl.conv.weight.data, distribution = head.dfl.conv.weight.clone(), head.dfl.conv.weight.data
    rescale_layers(network, lambda: network(image[None] / 255), {branch[-1]: 1.0 for branch in [*head.cv2, *head.cv3]})
    head.dfl.conv.weight.data = distribution
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := tmp_path / "images/one.png")
    options = {"imgsz": 96, "verbose": False, "device": "cpu", "project": str(tmp_path)}

    found, expected = both_ways("ultralytics", lambda: model.predict(file, **options)[0].boxes, ["batched_nms"])
    assert len(found) > 5
    assert_close(found.data, expected.data)

    rows = [" ".join(map(str, [int(box.cls), *box.xywhn[0].tolist()])) for box in expected[::2]]
    (tmp_path / "labels/one.txt").write_text("\n".join(rows))
    (data := tmp_path / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "nc": 80}))

    def validate():
        return model.val(data=str(data), plots=False, workers=0, rect=False, **options).results_dict

    found, expected = both_ways("ultralytics", validate, ["multiclass_nms_with_indices"])
    assert found == expected and found["metrics/mAP50(B)"] > 0


def test_rt_detrs_attention(backend):
    layer = MSDeformAttn(16, 2, 2, 3).to(backend.device)
    queries, boxes, value = (torch.rand(shape).to(backend.device) for shape in [(2, 5, 16), (2, 5, 1, 4), (2, 30, 16)])

    def work():
        output = layer(queries, boxes, value, [[4, 6], [2, 3]])
        return output, gradients(layer, output.square().sum())

    assert_close(*both_ways("ultralytics", work, ["deformable_attention"]), rtol=1e-3, atol=1e-5)


def small_yolo(head="Detect", *arguments, **options):
    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
    config = {"nc": 3, "backbone": layers, "head": [[[2, 3, 4], 1, head, ["nc", *arguments]]], **options}
    kinds = {"Detect": "DetectionModel", "Segment": "SegmentationModel", "Pose": "PoseModel"}
    model = getattr(tasks, kinds[head])(config, verbose=False)
    model.args = get_cfg(overrides={"overlap_mask": False})
    return model.train()


def yolo_batch(images, truth):
    rows = torch.cat([torch.full((len(own["labels"]),), float(i)) for i, own in enumerate(truth)])
    labels, boxes = (torch.cat([own[name] for own in truth]) for name in ("labels", "boxes"))
    return {"img": images, "batch_idx": rows, "cls": labels[:, None].float(), "bboxes": centred(boxes)}


YOLO26 = {"end2end": True, "reg_max": 1}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("head", "options"),
    [(["Detect"], {}), (["Detect"], YOLO26), (["Segment", 4, 8], {}), (["Pose", [2, 3]], {"kpt_shape": [2, 3]})],
    ids=["yolo11", "yolo26", "segmentation", "pose"],
)
def test_losses_and_gradients(head, options, autocast):
    model, corners = small_yolo(*head, **options), torch.rand(5, 2) * 20
    boxes = torch.cat([corners, corners + 34 + torch.rand(5, 2) * 10], 1)
    truth = [{"boxes": own, "labels": torch.randint(3, (len(own),))} for own in boxes.split([3, 0, 2])]
    batch = yolo_batch(torch.rand(3, 3, SIDE, SIDE), truth)
    batch |= {"masks": torch.rand(5, SIDE // 4, SIDE // 4).round(), "keypoints": torch.rand(5, 2, 3)}

    model.criterion = model.init_criterion()
    if autocast:  # on a CPU the original takes the scores' root in bf16, which reorders near ties
        getattr(model.criterion, "one2many", model.criterion).assigner.alpha = 1.0

    def work():
        with torch.autocast("cpu", enabled=autocast):
            loss, parts = model(batch)
        return loss, parts, gradients(model, loss.sum())

    found, expected = both_ways("ultralytics", work, ["task_aligned_assign", "complete_box_iou_loss"])
    assert_close(found[:2], expected[:2], rtol=0.03 if autocast else 1e-4, atol=0)
    flat = [torch.cat([grad.flatten() for grad in own[2].values()]) for own in (found, expected)]
    check_close(*flat, tolerance=0.1 if autocast else 1e-4)


@pytest.mark.parametrize("branch", ["cv2", "cv3"])
def test_a_diverged_run_has_a_nan_loss(branch):
    model, truth = small_yolo(), [{"boxes": torch.tensor([[5.0, 5, 50, 50]]), "labels": torch.tensor([1])}] * 2
    getattr(model.model[-1], branch)[0][-1].bias.data[:] = torch.nan
    batch = yolo_batch(torch.rand(2, 3, SIDE, SIDE), truth)
    losses = both_ways("ultralytics", lambda: model(batch)[0].sum(), ["task_aligned_assign", "complete_box_iou_loss"])
    assert all(loss.isnan() for loss in losses)


@pytest.mark.parametrize("options", [{}, pytest.param(YOLO26, marks=pytest.mark.slow)], ids=["yolo11", "yolo26"])
def test_training_on_real_images_follows_the_same_curve(shared_data, options):
    def loss(model, images, truth):
        return model(yolo_batch(images, truth))[0].sum()

    assert_same_training("ultralytics", "targets_and_loss", small_yolo(**options), loss, batches(shared_data))
