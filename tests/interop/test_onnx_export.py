import json

import pytest
import torch

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.inference.batching import make_batch
from fastdet.interop import export_onnx
from harness.checks import Tolerance, check_same_detections, unpad
from harness.weights import vary_norms
from harness.workload import choose_images

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SMALL = {"short_side": 96, "long_side": 160, "neck_channels": 16, "head_channels": 32, "test_proposals": 200}
NAMES = ['猫 "$x$"', *"abcdefghijklmnopqrs"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options", "batch"),
    [
        ("cascade-rcnn-r50", SMALL | {"nms": "linear"}, None),
        slow("cascade-rcnn-r50", SMALL | {"nms": "linear", "class_agnostic": True}, 2),
        slow("hr-cascade-rcnn-w18", {"short_side": 224, "long_side": 320}, None),
        ("ssd300", {"class_agnostic": True}, 1),
        slow("ssd300", {}, None),
        slow("afe-ssd300", {}, None),
        slow("rmfe-ssd300", {}, None),
    ],
)
def test_onnxruntime_detects_what_the_model_detects(name, options, batch, photograph, tmp_path):
    model = vary_norms(models.create(name, class_names=NAMES, **options)).eval()
    shapes = [(200, 320), (200, 260), (180, 320)][:batch]
    images = [photograph(index, size).mul(255).byte() for index, size in enumerate(shapes)]
    choose_images(model, images, seconds=0, calibrate=True)
    pixels, sizes = make_batch(model, images)
    inputs = export_onnx(model.train(), tmp_path / "model.onnx", pixels.shape[2:], batch)
    assert model.training

    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    assert [opset.domain for opset in graph.opset_import] == [""] and not graph.functions
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == NAMES
    assert {each.name: each.shape for each in session.get_inputs()} == inputs
    assert [each.shape[0] for each in session.get_outputs()] == [batch or "batch"] * 4

    for count in [batch] if batch else [1, 3]:
        feed = {"images": pixels[:count].contiguous().numpy(), "image_sizes": sizes[:count].numpy()}
        outputs = session.run(list(models.Detections._fields), {key: feed[key] for key in inputs})
        expected = model.eval()(pixels[:count], sizes[:count])
        assert expected.counts.min() == model.config.max_detections
        found = unpad(*map(torch.from_numpy, outputs))
        check_same_detections(found, unpad(*expected), Tolerance(score=1e-3, iou=0.995, share=0.99))


@pytest.fixture(scope="module")
def ssd():
    with torch.device("meta"):
        return models.create("ssd300")


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("best.safetensors", {}, r"ends in \.onnx"),
        ("a.onnx", {"size": (512, 512)}, "300×300 images only"),
        ("a.onnx", {"batch": 0}, "must be positive"),
        ("a.onnx", {"batch": 10**6}, "at most"),
    ],
)
def test_bad_requests_write_nothing(ssd, tmp_path, file, options, message):
    with pytest.raises(FastdetError, match=message):
        export_onnx(ssd, tmp_path / file, **options)
    assert not list(tmp_path.iterdir())


def test_a_model_that_detects_in_tiles_is_refused(tmp_path):
    with torch.device("meta"):
        model = models.create("ssd300", tile=600)
    with pytest.raises(FastdetError, match=r"tiles of 600 pixels.*--set tile=0"):
        export_onnx(model, tmp_path / "new" / "a.onnx")
    assert not list(tmp_path.iterdir())
