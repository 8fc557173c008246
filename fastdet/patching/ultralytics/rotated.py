"""Ultralytics' oriented boxes: the ProbIoU of its loss, assigner, metrics and trackers, and its suppression."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    MAX_BOXES,
    is_autocast,
    require,
    require_eager,
    require_number,
    require_tensor,
)
from fastdet.patching.routes import Route

_METRICS = "ultralytics.utils.metrics"
_COVARIANCE = f"{_METRICS}:_get_covariance_matrix"
_MAX_EPS = 1e-4  # up to which 1 - exp(-eps) is eps
_MIN_THRESHOLD = 1e-4  # below it, the original's rounding decides about distant boxes


def _require_lists(obb1: Any, obb2: Any, eps: Any) -> None:
    """One list may be in half precision, as predictions are under autocast."""
    require_tensor("obb1", obb1, None, FLOATS)
    dtypes = (*FULL, torch.get_autocast_dtype(obb1.device.type)) if is_autocast(obb1) else FLOATS
    require_tensor("obb1", obb1, (None, 5), dtypes)
    require_tensor("obb2", obb2, (None, 5), dtypes if obb1.dtype in FULL else FULL)
    require_number("eps", eps, 0, _MAX_EPS)


def _covers_pairs(obb1: Any, obb2: Any, CIoU: Any, eps: Any, floor: Any = 0) -> None:
    require(not CIoU, "CIoU is set")
    _require_lists(obb1, obb2, eps)
    require_tensor("obb2", obb2, obb1.shape, FLOATS)
    require_number("floor", floor, 0, 1e9)


def _pairs(obb1: Tensor, obb2: Tensor, CIoU: bool, eps: float, floor: float = 0) -> Tensor:
    return ops.box_iou_rotated(obb1, obb2, kind="probiou", aligned=True, eps=eps, added_variance=floor)[:, None]


def _tensor(boxes: Any) -> Any:
    return torch.from_numpy(boxes) if isinstance(boxes, np.ndarray) else boxes


def _covers_all_pairs(obb1: Any, obb2: Any, eps: Any) -> None:
    first, second = _tensor(obb1), _tensor(obb2)
    _require_lists(first, second, eps)
    require(first.device == second.device, "the arguments are on several devices")


def _all_pairs(obb1: Any, obb2: Any, eps: float) -> Tensor:
    return ops.box_iou_rotated(_tensor(obb1), _tensor(obb2), kind="probiou", eps=eps)


def _covers_suppression(
    boxes: Any, scores: Any, iou_threshold: Any, use_triu: Any, iou_func: Any, exit_early: Any
) -> None:
    require_eager()
    require(iou_func is sys.modules[_METRICS].batch_probiou, "iou_func is not batch_probiou")
    require(use_triu is True, "use_triu is not set")
    require_tensor("boxes", boxes, (None, 5), FULL)
    require_tensor("scores", scores, boxes.shape[:1], FLOATS)
    require(len(boxes) <= MAX_BOXES, "there are too many boxes")
    require_number("iou_threshold", iou_threshold, _MIN_THRESHOLD)


def _suppress(boxes: Tensor, scores: Tensor, iou_threshold: float, **unused: Any) -> Tensor:
    return ops.nms_rotated(boxes, scores, iou_threshold, kind="probiou", rule="fast")


ROUTES = [
    Route(f"{_METRICS}:probiou", _covers_pairs, _pairs, [_COVARIANCE]),
    Route(f"{_METRICS}:batch_probiou", _covers_all_pairs, _all_pairs, [_COVARIANCE]),
    Route(
        "ultralytics.utils.nms:TorchNMS.fast_nms",
        _covers_suppression,
        _suppress,
        [f"{_METRICS}:batch_probiou", _COVARIANCE],
    ),
]
