"""A user's module with the ops in it, through plain `torch.onnx.export` and onnxruntime, against the ops."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from fastdet import ops
from tests.ops.boxes import INF, NAN, clustered_boxes, lattice_boxes
from tests.torchscript import needs_torchscript

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(*inputs)))


def export(function, *examples, dynamo=True, **options):
    """Traces the first example. An axis is left open if its size differs among them."""
    names = [f"input{index}" for index in range(len(examples[0]))]
    sizes = [zip(*(each.shape for each in column), strict=True) for column in zip(*examples, strict=True)]
    axes = [[axis for axis, values in enumerate(each) if len(set(values)) > 1] for each in sizes]
    arguments = Module(function).eval(), tuple(examples[0])
    if dynamo:
        shapes = (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes),)
        return torch.onnx.export(*arguments, input_names=names, dynamic_shapes=shapes, verbose=False).model_proto
    file, axes = io.BytesIO(), dict(zip(names, axes, strict=True))
    torch.onnx.export(*arguments, file, input_names=names, dynamic_axes=axes, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def check(function, *examples, **options):
    graph = export(function, *examples, **options)
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for inputs in examples:
        outputs = session.run(None, {f"input{index}": tensor.numpy() for index, tensor in enumerate(inputs)})
        tolerance = 2e-3 if inputs[0].dtype == torch.half else 1e-4
        expected = tree_leaves(function(*inputs))
        assert_close(list(map(torch.from_numpy, outputs)), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def candidates(count):
    return clustered_boxes(count), torch.rand(count), torch.randint(-1, 2, (count,))


def hard_lists():
    """Lists of several lengths, with ties, and with every kind of unusual box."""
    boxes, scores, classes = candidates(60)
    boxes[:3, 0], boxes[3, 2], scores[4], boxes[5:15], boxes[15, 2:] = NAN, INF, NAN, boxes[5:15].roll(2, 1), 3e38
    ties = lattice_boxes(80) - 4, (torch.rand(80) * 3).ceil() / 4, torch.randint(2, (80,)) * 2**40
    return candidates(30), candidates(300), candidates(1), candidates(0), (boxes, scores, classes), ties


def regions(count, images=2, size=(24, 32)):
    rois = torch.cat([torch.randint(images, (count, 1)), clustered_boxes(count, extent=120)], dim=1)
    return torch.randn(images, 3, *size), rois


def unusual_regions():
    features, rois = regions(10)
    rois[:5, 1:] = torch.tensor([[5, 5, 5, 9], [-20, -20, 150, 120], [60, 9, 8, 50], [60, 50, 8, 9], [0, 0, NAN, 9]])
    rois[5:8, 0], rois[6, 1], rois[8, 4] = torch.tensor([-1, -1, NAN]), NAN, INF
    return features, rois


@both_exporters
def test_hard_suppression(dynamo):
    def suppress(boxes, scores, classes):
        return (
            ops.nms(boxes, scores, 0.5),
            ops.nms(boxes, scores.log() / (scores > 0.3), 1.5),  # some scores are -inf
            ops.batched_nms(boxes, scores, classes, 0.25),
            ops.batched_nms(boxes, scores, classes / 2, 0),
        )

    check(suppress, *hard_lists(), dynamo=dynamo)


@both_exporters
def test_soft_suppression(dynamo):
    def suppress(boxes, scores, classes):
        return (
            ops.soft_nms(boxes, scores, 0.25),
            ops.soft_nms(boxes, scores, sigma=0.3, min_score=0.1, method="gaussian", idxs=classes, max_output=20),
            ops.soft_nms(boxes, scores, 0.5, min_score=0, method="naive", offset=1),
        )

    check(suppress, *hard_lists(), dynamo=dynamo)


@both_exporters
def test_roi_align(dynamo):
    def pool(features, rois):
        return (
            ops.roi_align(features, rois, 3, 0.25),
            ops.roi_align(features, rois, (2, 3), 0.25, aligned=True),
            ops.RoIAlign(2, 0.25, 2, aligned=True)(features, rois),
            ops.roi_align(features, [rois[:, 1:]], 2, 0.25, 1),
        )

    check(pool, regions(7), regions(40, 3, (9, 50)), regions(1, 1), regions(0), unusual_regions(), dynamo=dynamo)


@both_exporters
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64), slow(torch.float16)], ids=str)
def test_a_head_whose_counts_depend_on_the_data(dynamo, dtype):
    def head(features, boxes, scores, classes):
        rows = (scores > 0.5).nonzero()[:, 0]
        rows = rows[ops.batched_nms(boxes[rows], scores[rows], classes[rows], 0.7)]
        dets, _ = ops.soft_nms(boxes[rows], scores[rows], min_score=0.3)
        return dets, ops.roi_align(features, [dets[:, :4]], 2, 0.1, 2)

    features = torch.randn(1, 3, 30, 30, dtype=dtype)
    examples = [(features, boxes.to(dtype), scores.to(dtype), classes) for boxes, scores, classes in hard_lists()[:4]]
    check(head, *examples, (*examples[0][:2], examples[0][2] * 0, examples[0][3]), dynamo=dynamo)


def test_upsample_concat():
    def both(a, b, c):
        return ops.upsample_concat([a, b, c]), ops.upsample_concat([a, b, c], (1, 13), align_corners=True)

    check(
        both,
        [torch.randn(2, 3, 19, 17), torch.randn(2, 2, 10, 9), torch.randn(2, 1, 1, 13)],
        [torch.randn(3, 3, 8, 17), torch.randn(3, 2, 4, 9), torch.randn(3, 1, 1, 13)],
    )


def test_multiscale_roi_align():
    def both(fine, middle, coarse, rois):
        maps, strides = [fine, middle, coarse], (4, 8, 16)
        return (
            ops.multiscale_roi_align(maps, rois, 7, strides, finest_scale=8),
            ops.multiscale_roi_align(maps, rois, (2, 3), strides, sampling_ratio=2, aligned=False, finest_scale=8),
        )

    maps = [torch.randn(2, 3, 96 // stride, 128 // stride) for stride in (4, 8, 16)]
    edges = [[0, 0, 16, 16], [0, 0, 32, 32], [5, 5, 5, 9], [-20, -20, 150, 120], [128, 96, 128, 96]]
    boxes = torch.cat([torch.tensor(edges), clustered_boxes(35, extent=110)])
    rois = torch.cat([torch.randint(-1, 2, (40, 1)), boxes], dim=1)
    rois[:5, 0] = 1
    one_level, all_padding = rois[:1].repeat(40, 1), F.pad(boxes, (1, 0), value=-1)
    check(both, *([*maps, each] for each in (rois, one_level, all_padding, rois[:0], unusual_regions()[1])))


@pytest.mark.parametrize(
    ("method", "per_class", "top_k", "limit"),
    [
        ("hard", False, 25, 40),
        ("hard", True, None, 400),
        ("linear", False, None, 40),
        ("gaussian", True, 25, 400),
        slow("naive", False, 100, 40),
    ],
)
def test_multiclass_nms(method, per_class, top_k, limit):
    options = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_detections": limit, "min_score": 0.1, "top_k": top_k}

    def detect(boxes, scores):
        both = [{"class_agnostic": on, "return_indices": on} for on in (False, True)]
        return [ops.multiclass_nms(boxes, scores, method=method, **own, **options) for own in both]

    boxes = clustered_boxes(2, 60, 3, objects=4, extent=100)
    boxes = boxes if per_class else boxes[:, :, 0].contiguous()
    scores = torch.rand(2, 60, 3)
    bad_boxes, bad_scores = boxes.clone(), scores.clone()
    bad_boxes[0, :4, ..., 0], bad_boxes[0, 4:8], bad_boxes[1, :4], bad_scores[:, 9] = NAN, 5, INF, NAN
    one_empty = scores * torch.tensor([0.0, 1.0])[:, None, None]
    ties = (scores * 4).ceil() / 4
    examples = [[boxes, each] for each in (scores, one_empty, ties, scores * 0)]
    fewer = [[boxes[:1, :rows], scores[:1, :rows]] for rows in (7, 0)]
    check(detect, *examples, [bad_boxes, bad_scores], *fewer)


@needs_torchscript
@pytest.mark.parametrize("opset", [11, 13, 15, 16])
def test_the_torchscript_exporter_takes_scripted_callers_and_older_opsets(opset):
    @torch.jit.script
    def survivors(boxes, scores, classes):
        return boxes[ops.batched_nms(boxes, scores, classes, 0.5)]

    def pool(features, *lists):
        return ops.roi_align(features, [survivors(*lists)], 2, 0.1)

    features = torch.randn(1, 2, 30, 30)
    check(pool, *[(features, *each) for each in hard_lists()[:4]], dynamo=False, opset_version=opset)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes, scores: ops.nms(boxes, scores, -1), "iou_threshold must not be negative"),
        (ops.soft_nms, "soft_nms needs opset_version=18 or more, got 15"),
        (lambda boxes, _: ops.roi_align(boxes[None, None], [boxes], 2, aligned=True), "needs opset_version=16"),
    ],
)
def test_what_onnx_cannot_express_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        export(function, candidates(5)[:2], dynamo=False, opset_version=15)


def test_the_translations_are_imported_with_their_exporter_and_no_sooner():
    program = """
import sys, torch, fastdet.ops
assert not {"onnx", "onnxscript", "torch.onnx"} & set(sys.modules)
import torch.onnx
assert "fastdet.ops._onnx.torchscript" in sys.modules and not {"onnx", "onnxscript"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dynamo", [slow(True), False], ids=["dynamo", "torchscript"])
def test_ops_that_export_as_their_references(dynamo):
    def compare(boxes, scores, classes):
        others, logits = boxes.flip(0) + 5, (scores[:, None] - boxes / 300) * 4
        value, weights = logits[:6].view(1, 6, 1, 4), logits[None, :, None, None, :2]
        return (
            ops.box_iou(boxes, others),
            ops.generalized_box_iou(boxes, others),
            ops.complete_box_iou(boxes, others),
            ops.distance_box_iou_loss(boxes, others),
            ops.sigmoid_focal_loss(logits, classes + 3, reduction="sum"),
            ops.deformable_attention(value, [(3, 2)], (boxes / 300).view(1, -1, 1, 1, 2, 2), weights),
        )

    check(compare, candidates(6), candidates(40), dynamo=dynamo)
