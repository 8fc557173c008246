"""mmcv's and MMDetection's suppression."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    INTEGERS,
    MAX_BOXES,
    Uncovered,
    require,
    require_eager,
    require_integer,
    require_number,
    require_tensor,
)
from fastdet.patching.mmdet.extension import taken
from fastdet.patching.routes import Route

_SOFT_DEFAULTS = {"iou_threshold": 0.3, "sigma": 0.5, "min_score": 1e-3, "method": "linear"}
_KERNELS = [f"mmcv.ops.nms:{name}" for name in ("nms", "NMSop.forward", "soft_nms", "SoftNMSop.forward")]


def _require_boxes(boxes: Any, scores: Any, score_dtypes: tuple[torch.dtype, ...]) -> None:
    require_tensor("boxes", boxes, (None, 4), taken(torch.float32))
    require_tensor("scores", scores, boxes.shape[:1], score_dtypes)
    require(torch.compiler.is_dynamo_compiling() or len(boxes) <= MAX_BOXES, "there are too many boxes")


def _require_decay(iou_threshold: Any, sigma: Any, min_score: Any, method: Any) -> None:
    require(method in ("naive", "linear", "gaussian"), "method is unknown")
    require_number("iou_threshold", iou_threshold, 0)
    require_number("sigma", sigma, 1e-30)
    require_number("min_score", min_score, 0)


def _covers_nms(bboxes: Any, scores: Any, iou_threshold: Any, offset: Any, **filters: Any) -> None:
    _require_boxes(bboxes, scores, FLOATS)
    require_number("iou_threshold", float(iou_threshold), 0)
    require_integer("offset", offset, 0, 1)


def _nms(
    ctx: Any, bboxes: Tensor, scores: Tensor, iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> Tensor:
    if offset:
        bboxes = bboxes + bboxes.new_tensor([0, 0, offset, offset])
    keep = ops.nms(bboxes, scores, float(iou_threshold))
    if score_threshold > 0:
        keep = keep[scores[keep] > score_threshold]
    return keep[:max_num] if max_num > 0 else keep


def _covers_soft_nms(boxes: Any, scores: Any, offset: Any, **decay: Any) -> None:
    if isinstance(boxes, np.ndarray) and isinstance(scores, np.ndarray):
        boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
    _require_boxes(boxes, scores, taken(torch.float32))
    _require_decay(**decay)
    require_integer("offset", offset, 0, 1)


def _options(config: Any) -> dict[str, Any]:
    """An `nms_cfg` as the arguments of `ops.multiclass_nms`, if it is plain suppression within each class."""
    require(isinstance(config, Mapping), "there is no nms_cfg")
    options, module = dict(config), sys.modules["mmcv.ops.nms"]
    kind = options.pop("type", "nms")  # a config in pure Python gives the function itself
    require_integer("split_thr", options.pop("split_thr", 0), 0)  # where mmcv starts to loop over the classes
    require(not options.pop("class_agnostic", False), "the suppression is across classes")
    if kind in ("nms", module.nms) and list(options) == ["iou_threshold"]:
        require_number("iou_threshold", options["iou_threshold"], 0)
        return {**options, "method": "hard"}
    if kind in ("soft_nms", module.soft_nms) and all(name in _SOFT_DEFAULTS for name in options):
        _require_decay(**{**_SOFT_DEFAULTS, **options})
        return {**_SOFT_DEFAULTS, **options}
    raise Uncovered("nms_cfg has another type or further options")


def _covers_batched_nms(boxes: Any, scores: Any, idxs: Any, nms_cfg: Any, class_agnostic: Any) -> None:
    _options(nms_cfg)
    require(not class_agnostic, "the suppression is across classes")
    _require_boxes(boxes, scores, taken(torch.float32))
    require_tensor("idxs", idxs, boxes.shape[:1], INTEGERS)
    require(boxes.shape[0] > 0, "there are no boxes")


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: Any, class_agnostic: bool) -> Any:
    options = _options(nms_cfg)
    if options["method"] == "hard":
        keep = ops.batched_nms(boxes, scores, idxs, options["iou_threshold"])
        return torch.cat([boxes[keep], scores[keep, None]], 1), keep
    dets, keep = ops.soft_nms(boxes, scores, **options, idxs=idxs)
    return torch.cat([boxes[keep], dets[:, 4:]], 1), keep


def _covers_multiclass_nms(
    multi_bboxes: Any,
    multi_scores: Any,
    score_thr: Any,
    nms_cfg: Any,
    max_num: Any,
    score_factors: Any,
    return_inds: Any,
    box_dim: Any,
) -> None:
    require_eager()
    _options(nms_cfg)
    require(score_factors is None and not return_inds and box_dim == 4, "score_factors, return_inds or box_dim is set")
    require_integer("max_num", max_num, 1, MAX_BOXES)
    require_number("score_thr", score_thr, -1e38)
    require_tensor("multi_scores", multi_scores, (None, None), taken(torch.float32))
    require_tensor("multi_bboxes", multi_bboxes, (len(multi_scores), None), taken(torch.float32))
    classes = multi_scores.shape[1] - 1
    require(len(multi_scores) > 0 and classes > 0, "there are no boxes or classes")
    require(multi_bboxes.shape[1] in (4, 4 * classes), "multi_bboxes has another shape")
    wants_gradient = torch.is_grad_enabled() and (multi_bboxes.requires_grad or multi_scores.requires_grad)
    require(not wants_gradient, "the detections need a gradient")


def _multiclass_nms(
    multi_bboxes: Tensor, multi_scores: Tensor, score_thr: float, nms_cfg: Any, max_num: int, **unset: Any
) -> tuple[Tensor, Tensor]:
    boxes = multi_bboxes.unflatten(1, (-1, 4)) if multi_bboxes.shape[1] > 4 else multi_bboxes
    threshold = torch.tensor(score_thr, dtype=multi_scores.dtype).item()  # as a comparison with the scores rounds it
    *padded, counts = ops.multiclass_nms(
        boxes[None], multi_scores[None, :, :-1], score_threshold=threshold, max_detections=max_num, **_options(nms_cfg)
    )
    count = int(counts)
    boxes, scores, labels = (each[0, :count] for each in padded)
    return torch.cat([boxes, scores[:, None]], 1), labels


MMCV_ROUTES = [
    Route("mmcv.ops.nms:NMSop.forward", _covers_nms, _nms),
    Route("mmcv.ops.nms:soft_nms", _covers_soft_nms, ops.soft_nms, [":SoftNMSop.forward"]),
    Route("mmcv.ops.nms:batched_nms", _covers_batched_nms, _batched_nms, _KERNELS),
]
MMDET_ROUTES = [
    Route(
        "mmdet.models.layers:multiclass_nms",
        _covers_multiclass_nms,
        _multiclass_nms,
        [":bbox_nms.batched_nms", *_KERNELS],
    )
]
