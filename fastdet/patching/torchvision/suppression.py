"""torchvision's suppression, and the post-processing of its SSD."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import ssd

from fastdet import ops
from fastdet.patching.coverage import (
    FULL,
    INTEGERS,
    MAX_BOXES,
    require,
    require_integer,
    require_number,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.routes import Route

BY_CLASS = [
    f"torchvision.ops.boxes:{name}" for name in ("nms", "_batched_nms_coordinate_trick", "_batched_nms_vanilla")
]


def _covers_nms(boxes: Any, scores: Any, iou_threshold: Any) -> None:
    require_tensor("boxes", boxes, (None, 4), FULL)
    require_tensor("scores", scores, boxes.shape[:1], same_under_autocast(boxes))
    require_number("iou_threshold", iou_threshold, 0)
    require(torch.compiler.is_dynamo_compiling() or len(boxes) <= MAX_BOXES, "there are too many boxes")


def _covers_batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: Any) -> None:
    _covers_nms(boxes, scores, iou_threshold)
    require_tensor("idxs", idxs, boxes.shape[:1], INTEGERS)


def _covers_ssd(self: Any, head_outputs: Any, image_anchors: Any, image_shapes: Any) -> None:
    require(isinstance(head_outputs, dict), "head_outputs is not a dict")
    deltas, logits = head_outputs.get("bbox_regression"), head_outputs.get("cls_logits")
    require_tensor("bbox_regression", deltas, (None, None, 4), FULL)
    require_tensor("cls_logits", logits, (*deltas.shape[:2], None), (deltas.dtype,))
    require(not (deltas.requires_grad or logits.requires_grad), "the detections need a gradient")
    require(logits.numel() > 0 and logits.shape[2] > 1, "there are no images, anchors or classes")
    require(len(deltas) == len(image_anchors) == len(image_shapes), "the images are not all given")
    for anchors in image_anchors:
        require_tensor("each of image_anchors", anchors, deltas.shape[1:], FULL)
    require_number("score_thresh", self.score_thresh, -1e38)
    require_number("nms_thresh", self.nms_thresh, 0)
    require_integer("detections_per_img", self.detections_per_img, 1, MAX_BOXES)
    require_integer("topk_candidates", self.topk_candidates, 1)


def _ssd_detections(
    self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: list[tuple[int, int]]
) -> list[dict[str, Tensor]]:
    images = zip(head_outputs["bbox_regression"], image_anchors, image_shapes, strict=True)
    decode, clip = self.box_coder.decode_single, ssd.box_ops.clip_boxes_to_image
    *padded, counts = ops.multiclass_nms(
        torch.stack([clip(decode(deltas, anchors), shape) for deltas, anchors, shape in images]),
        head_outputs["cls_logits"].softmax(-1)[..., 1:],
        score_threshold=self.score_thresh,
        iou_threshold=self.nms_thresh,
        max_detections=self.detections_per_img,
        top_k=self.topk_candidates,
    )
    return [
        {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count] + 1}
        for boxes, scores, labels, count in zip(*padded, counts.tolist(), strict=True)
    ]


ROUTES = [
    Route("torchvision.ops:nms", _covers_nms, ops.nms),
    Route("torchvision.ops:batched_nms", _covers_batched_nms, ops.batched_nms, BY_CLASS),
    Route(
        "torchvision.models.detection.ssd:SSD.postprocess_detections",
        _covers_ssd,
        _ssd_detections,
        [":det_utils._topk_min", ":box_ops.batched_nms", *BY_CLASS],
    ),
]
