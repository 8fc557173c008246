from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.v2.functional import resize

from baselines import blocks, detectors
from baselines.detectors import baseline_of
from fastdet import models
from harness.case import Setting
from harness.checks import Tolerance, check_close, check_same_detections
from harness.inputs import generated_image, object_boxes
from harness.measure import measure
from harness.race import Race
from harness.weights import vary_norms
from harness.workload import batches_of, choose_images, commonest_shape
from tests.benchmarks.results import result_of
from tests.stand_in_gpu import StandInGpu

CPU = torch.device("cpu")
SMALL = {"short_side": 96, "long_side": 160, "neck_channels": 16, "head_channels": 32}
STRICT = Tolerance.of(CPU, torch.float32)


class Watched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.name())
        return op(*args, **(kwargs or {}))


def calibrated(name, **options):
    torch.manual_seed(0)
    model = vary_norms(models.create(name, 20, **options)).eval()
    images = [generated_image(*model.input_size(90, width)) for width in (150, 140)]  # which neither side resizes
    return model, choose_images(model, images, 1e9, calibrate=True)


@pytest.fixture(scope="module")
def cascade():
    return calibrated("hr-cascade-rcnn-w18", **SMALL)


def raced(model, images):
    work, result = Race(model, batches_of(images, 2), Setting(CPU, torch.float32, ["eager"])).work, result_of()
    measure(work, result)
    return result, work.notes


def test_the_cascade_agrees_with_its_baseline_under_a_real_load(cascade):
    result, notes = raced(cascade[0], [resize(image, [90, 150]) for image in cascade[1]])
    assert result.error is None and abs(notes["candidates"] - 3000) < 300 and notes["detections"] == 100
    assert [(entry.library, entry.figures["calls"]) for entry in result.entries] == [("fastdet", 5), ("eager", 5)]


@pytest.mark.parametrize("fault", ["network", "threshold"])
def test_a_baseline_that_differs_is_not_timed(cascade, monkeypatch, fault):
    def faulty(model):
        baseline = baseline_of(model)
        if fault == "network":
            baseline.layers.backbone.bn2.running_mean.zero_()
        else:
            baseline.config = model.config.updated({"nms_iou": 0.3})
        return baseline

    monkeypatch.setattr("harness.race.baseline_of", faulty)
    result, _ = raced(cascade[0], cascade[1][:1])
    assert "outputs differ" in result.error and result.peers() == []


@pytest.mark.parametrize("name", ["afe-ssd300", "rmfe-ssd300", "hr-cascade-rcnn-w18"])
def test_a_baseline_calls_no_fastdet_op_and_folds_its_norms(name):
    model = models.create(name, **(SMALL if "cascade" in name else {}))
    baseline = baseline_of(model).optimize(torch.float32, torch.channels_last)
    with Watched() as mode:
        baseline.predict([generated_image(60, 80)])
    assert {op.partition("::")[0] for op in mode.seen} - {"profiler"} == {"aten", "torchvision"}
    # A dilated chain's first norms come before their convolutions.
    assert any("batch_norm" in op for op in mode.seen) == (name == "afe-ssd300")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cascade-rcnn-r50", SMALL | {"backbone": "resnet10t"}),
        ("cascade-rcnn-r50", SMALL | {"backbone": "resnet10t", "nms": "hard"}),
        ("ssd300", {"nms": "linear", "top_k": 20, "max_detections": 50}),
    ],
)
def test_replayed_graphs_detect_in_other_images_than_they_captured(name, options, monkeypatch):
    model, images = calibrated(name, **options)
    expected = model.predict(images)
    assert all(len(found["scores"]) == model.config.max_detections for found in expected)
    gpu = StandInGpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", mock.Mock())
    baseline = baseline_of(model).optimize(torch.float32, torch.contiguous_format, graphs=True)
    assert check_same_detections(expected, [baseline.predict([image])[0] for image in images], STRICT) > 0.95
    assert len(gpu.searched) == (2 if "cascade" in name else 1)


def test_the_compiled_cascade_compiles_each_kind_of_region_once(cascade, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    (model, images), graphs = cascade, []
    monkeypatch.setattr(
        detectors, "compiled", lambda f: torch.compile(f, fullgraph=True, dynamic=False, backend=backend)
    )
    baseline = baseline_of(model).optimize(torch.float32, torch.channels_last, compile=True)
    found = [baseline.predict([image])[0] for image in images]
    assert check_same_detections(model.predict(images), found, STRICT) > 0.95
    assert len(graphs) == 12  # of which 3 serve HRNet's 8 modules, and 1 the 100 steps of Soft-NMS


def test_stacked_levels_pool_as_the_levels_do_up_to_the_edges():
    strides = 4, 8, 16, 32
    maps = [torch.randn(2, 3, 512 // stride, 640 // stride) for stride in strides]
    corners = torch.tensor([[0.0, 0, 640, 512], [0, 0, 9, 9], [500, 400, 640, 512], [330, 212, 640, 512]])
    boxes = torch.cat([object_boxes(40, 512, 640), corners]).expand(2, -1, -1)
    rois = torch.cat([torch.arange(2.0).repeat_interleave(44)[:, None], boxes.flatten(0, 1)], 1)
    pooled = blocks.stacked_roi_align(blocks.stack_levels(maps), blocks.level_geometry(maps, strides), boxes)
    assert blocks.roi_levels(rois, 4).unique().tolist() == [0, 1, 2, 3]
    check_close(pooled, blocks.pyramid_roi_align(maps, rois, strides, 0), 1e-4)


def test_only_images_of_the_commonest_shape_are_timed(cascade):
    images = [torch.zeros(3, *size, dtype=torch.uint8) for size in [(150, 90), (90, 150), (90, 90), (45, 75)]]
    assert [image.shape[1:] for image in commonest_shape(cascade[0], images)] == [(90, 150), (45, 75)]
