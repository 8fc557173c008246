"""MMDetection's assigners. Its heads call them an image at a time, and each call then waits at most once."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    Uncovered,
    require,
    require_eager,
    require_integer,
    require_method,
    require_number,
    require_ordinary,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.routes import Route

_ASSIGNERS = "mmdet.models.task_modules.assigners"
_MAX_IOU, _SIM_OTA = f"{_ASSIGNERS}.max_iou_assigner", f"{_ASSIGNERS}.sim_ota_assigner"
_SOFT_LABEL, _CALCULATOR = f"{_ASSIGNERS}.dynamic_soft_label_assigner", f"{_ASSIGNERS}.iou2d_calculator"
_OVERLAP = [
    *(f"{_CALCULATOR}:{name}" for name in ("BboxOverlaps2D.__call__", "bbox_overlaps", "get_box_tensor")),
    "mmdet.structures.bbox.bbox_overlaps:fp16_clamp",
]
_INVALID = "a box, a score or a label is not valid"


def _require_instances(self: Any, gt_instances: Any, predictions: Sequence[Any]) -> None:
    require_eager()
    calculator = self.iou_calculator
    require(type(calculator) is sys.modules[_CALCULATOR].BboxOverlaps2D, "the IoU calculator is of another kind")
    require(calculator.dtype is None, "the IoU calculator has a dtype")
    require_tensor("the true boxes", gt_instances.bboxes, (None, 4), (torch.float32,))
    require_tensor("the labels", gt_instances.labels, (len(gt_instances.bboxes),), (torch.int64,))
    tensors = [gt_instances.bboxes, gt_instances.labels, *predictions]
    require_ordinary(tensors)
    require(all(each.numel() for each in tensors), "there are no boxes or no priors")
    require(not any(each.requires_grad for each in tensors), "an argument needs a gradient")


def _count(boxes: Tensor) -> Tensor:
    return torch.full((1,), len(boxes), device=boxes.device)


def _result(matches: Tensor, gt_labels: Tensor, overlaps: Tensor | None) -> Any:
    """MMDetection numbers the boxes from 1. The background is 0, and an ignored prior -1."""
    labels = gt_labels[matches.clamp(min=0)].where(matches >= 0, -1)
    return sys.modules[f"{_ASSIGNERS}.assign_result"].AssignResult(len(gt_labels), matches + 1, overlaps, labels)


def _covers_max_iou(self: Any, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any, **_: Any) -> None:
    require_tensor("priors", pred_instances.priors, (None, 4), (torch.float32,))
    _require_instances(self, gt_instances, [pred_instances.priors])
    require_method(self, sys.modules[_MAX_IOU].MaxIoUAssigner, "assign_wrt_overlaps")
    ignored = 0 if gt_instances_ignore is None else gt_instances_ignore.bboxes.numel()
    require(self.ignore_iof_thr <= 0 or not ignored, "some regions are ignored")
    require(self.perm_repeat_gt_cfg is None, "perm_repeat_gt_cfg is set")
    require(not 0 < self.gpu_assign_thr < len(gt_instances.bboxes), "there are more boxes than gpu_assign_thr")
    require(self.gt_max_assign_all or not self.match_low_quality, "gt_max_assign_all is off")
    require(isinstance(self.neg_iou_thr, float), "neg_iou_thr is not a float")
    require_number("pos_iou_thr", self.pos_iou_thr, self.neg_iou_thr)
    require_number("min_pos_iou", self.min_pos_iou, 0)


def _max_iou(self: Any, pred_instances: Any, gt_instances: Any, **_: Any) -> Any:
    priors, boxes = pred_instances.priors, gt_instances.bboxes
    overlaps = ops.box_iou(boxes, priors)
    forces_any = self.match_low_quality and self.min_pos_iou == 0  # then a box that meets no prior would take them all
    if not (overlaps.amax(1) > (0 if forces_any else -1)).all():
        return Uncovered("a box is not valid, or overlaps no prior")
    (matches,) = ops.match_priors(
        priors,
        boxes[None],
        _count(boxes),
        positive_iou=self.pos_iou_thr,
        negative_iou=self.neg_iou_thr,
        force="best" if self.match_low_quality else "none",
        min_iou=self.min_pos_iou,
    )
    return _result(matches, gt_instances.labels, overlaps.amax(0))


def _options(module: str, self: Any) -> dict[str, Any]:
    if module == _SOFT_LABEL:
        return {"top_k": self.topk, "radius": self.soft_center_radius, "iou_weight": self.iou_weight}
    weights = {"iou_weight": self.iou_weight, "class_weight": self.cls_weight}
    return {"top_k": self.candidate_topk, "radius": self.center_radius, **weights}


def _covers_dynamic_k(module: str, self: Any, pred_instances: Any, gt_instances: Any, **_: Any) -> None:
    priors, boxes, scores = pred_instances.priors, pred_instances.bboxes, pred_instances.scores
    require_tensor("priors", priors, (None, 4), FLOATS)
    require_tensor("bboxes", boxes, priors.shape, FLOATS)
    require_tensor("scores", scores, (len(priors), None), FLOATS)
    for each in (priors, boxes, scores):
        require(torch.float32 in same_under_autocast(each), "the predictions are not in fp32")
    _require_instances(self, gt_instances, [priors, boxes, scores])
    own = sys.modules[module]
    if module == _SIM_OTA:
        require_method(self, own.SimOTAAssigner, "get_in_gt_and_in_center_info")
        require_method(self, own.SimOTAAssigner, "dynamic_k_matching")
    else:
        require_method(self, own.DynamicSoftLabelAssigner, "dynamic_k_matching")
        require(not hasattr(gt_instances, "masks"), "the objects have masks")
    require(own.EPS == 1e-7 and (module != _SIM_OTA or own.INF == 1e5), "the module's constants have other values")
    options = _options(module, self)
    require_integer("the top k", options["top_k"], 1, 32)
    for name, value in options.items():
        require_number(name, value, 0)


def _dynamic_k(module: str, self: Any, pred_instances: Any, gt_instances: Any, **_: Any) -> Any:
    priors, boxes, scores = pred_instances.priors, pred_instances.bboxes, pred_instances.scores
    gt_boxes, gt_labels, is_yolox = gt_instances.bboxes, gt_instances.labels, module == _SIM_OTA
    lowest, highest = scores.aminmax()
    valid = (
        (lowest >= 0) & (highest <= 1) & (priors[:, 2] == priors[:, 3]).all()
        if is_yolox
        else (highest - lowest).isfinite()
    )
    valid = valid & torch.cat([boxes, gt_boxes]).isfinite().all()
    if not valid & ((gt_labels >= 0) & (gt_labels < scores.shape[1])).all():
        return Uncovered(_INVALID)
    given = scores[None], boxes[None], priors[:, :2], priors[:, 2], gt_boxes[None], gt_labels[None], _count(gt_boxes)
    (matches,), (overlaps,) = ops.dynamic_k_assign(
        *given, cost="yolox" if is_yolox else "rtmdet", **_options(module, self)
    )
    is_background = matches < 0  # its overlap is marked, unless the whole image is background
    return _result(
        matches, gt_labels, overlaps.masked_fill(is_background & ~is_background.all(), -sys.modules[module].INF)
    )


def _covers_hungarian(self: Any, pred_instances: Any, gt_instances: Any, img_meta: Any, **_: Any) -> None:
    require_eager()
    require(len(pred_instances) > 0 and len(gt_instances) > 0, "there are no boxes or no queries")
    require_tensor("the labels", gt_instances.labels, (len(gt_instances),), (torch.int64,))
    require_ordinary([gt_instances.labels])


def _hungarian(self: Any, pred_instances: Any, gt_instances: Any, img_meta: Any, **_: Any) -> Any:
    given = {"pred_instances": pred_instances, "gt_instances": gt_instances, "img_meta": img_meta}
    cost, labels = torch.stack([each(**given) for each in self.match_costs]).sum(0), gt_instances.labels
    if cost.shape != (len(pred_instances), len(labels)) or cost.device != labels.device or cost.dtype == torch.bfloat16:
        return Uncovered("the costs have another shape, device or dtype")
    (queries,) = ops.linear_assignment(cost[None], _count(labels))
    if queries[0] == ops.UNSOLVED:
        return Uncovered("a cost is not valid")
    matches = labels.new_full((len(cost) + 1,), ops.BACKGROUND)  # the last place takes the boxes that are left over
    matches[queries] = torch.arange(len(labels), device=labels.device)
    return _result(matches[:-1], labels, None)


def _dynamic_route(module: str, name: str, *methods: str) -> Route:
    helpers = [*(f":{name}.{method}" for method in methods), *_OVERLAP]
    return Route(f"{module}:{name}.assign", partial(_covers_dynamic_k, module), partial(_dynamic_k, module), helpers)


ROUTES = [
    Route(
        f"{_MAX_IOU}:MaxIoUAssigner.assign",
        _covers_max_iou,
        _max_iou,
        [":MaxIoUAssigner.assign_wrt_overlaps", *_OVERLAP],
    ),
    _dynamic_route(_SIM_OTA, "SimOTAAssigner", "get_in_gt_and_in_center_info", "dynamic_k_matching"),
    _dynamic_route(_SOFT_LABEL, "DynamicSoftLabelAssigner", "dynamic_k_matching"),
    Route(f"{_ASSIGNERS}.hungarian_assigner:HungarianAssigner.assign", _covers_hungarian, _hungarian),
]
