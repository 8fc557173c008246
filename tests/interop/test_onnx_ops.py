"""Each op's ONNX form, run by onnxruntime, against the op."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastdet import ops
from fastdet.interop.onnx_export import to_onnx
from harness.inputs import clustered_boxes

onnxruntime = pytest.importorskip("onnxruntime")


def check(function, *examples):
    """Exports `function` on the first example and compares on all of them."""
    module = torch.nn.Module().eval()
    module.forward = function
    names = [f"input{index}" for index in range(len(examples[0]))]
    session = onnxruntime.InferenceSession(
        to_onnx(module, dict(zip(names, examples[0], strict=True)), []).SerializeToString()
    )
    for inputs in examples:
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})
        assert_close([torch.from_numpy(output) for output in outputs], list(function(*inputs)), rtol=1e-4, atol=1e-4)


def test_upsample_concat():
    def both(a, b, c):
        return ops.upsample_concat([a, b, c]), ops.upsample_concat([a, b, c], (1, 13), align_corners=True)

    check(both, [torch.randn(2, 3, 19, 17), torch.randn(2, 2, 10, 9), torch.randn(2, 1, 1, 30)])


def test_multiscale_roi_align():
    def both(fine, middle, coarse, rois):
        maps, strides = [fine, middle, coarse], (4, 8, 16)
        return (
            ops.multiscale_roi_align(maps, rois, 7, strides, finest_scale=8),
            ops.multiscale_roi_align(maps, rois, (2, 3), strides, sampling_ratio=2, aligned=False, finest_scale=8),
        )

    maps = [torch.randn(2, 3, 96 // stride, 128 // stride) for stride in (4, 8, 16)]
    edges = [[0, 0, 16, 16], [0, 0, 32, 32], [5, 5, 5, 9], [-20, -20, 150, 120], [128, 96, 128, 96]]
    boxes = torch.cat([torch.tensor(edges), clustered_boxes(35, 96, 128)[0]])
    rois = torch.cat([torch.randint(-1, 2, (40, 1)), boxes], dim=1)
    rois[:5, 0] = 1
    one_level, all_padding = rois[:1].repeat(40, 1), F.pad(boxes, (1, 0), value=-1)
    check(both, [*maps, rois], [*maps, one_level], [*maps, all_padding])


@pytest.mark.parametrize(
    ("method", "per_class", "top_k", "limit"),
    [("hard", False, 25, 40), ("hard", True, None, 400), ("linear", False, None, 40), ("gaussian", True, 25, 400)],
)
def test_multiclass_nms(method, per_class, top_k, limit):
    def detect(boxes, scores):
        return ops.multiclass_nms(
            boxes,
            scores,
            score_threshold=0.3,
            iou_threshold=0.4,
            max_detections=limit,
            method=method,
            min_score=0.1,
            top_k=top_k,
        )

    boxes = clustered_boxes(2 * 60 * 3, 100, 100, objects=4)[0].view(2, 60, 3, 4)
    boxes = boxes if per_class else boxes[:, :, 0].contiguous()
    scores = torch.rand(2, 60, 3)
    bad_boxes, bad_scores = boxes.clone(), scores.clone()
    bad_boxes[0, :4, ..., 0], bad_boxes[0, 4:8], bad_boxes[1, :4], bad_scores[:, 9] = torch.nan, 5, torch.inf, torch.nan
    one_empty = scores * torch.tensor([0.0, 1.0])[:, None, None]
    ties = (scores * 4).ceil() / 4
    check(detect, [boxes, scores], [bad_boxes, bad_scores], [boxes, one_empty], [boxes, ties], [boxes, scores * 0])
