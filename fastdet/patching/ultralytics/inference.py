"""Ultralytics: the suppression of validation and prediction, and RT-DETR's attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.attention import attend, require_levels, require_samples
from fastdet.patching.coverage import (
    FLOATS,
    MAX_BOXES,
    require,
    require_eager,
    require_integer,
    require_number,
    require_tensor,
)
from fastdet.patching.padding import take
from fastdet.patching.routes import Route

_CLASS_SHIFT = 7680  # the default of `max_wh`, by which the original moves the classes apart


def _covers_attention(value: Any, value_spatial_shapes: Any, sampling_locations: Any, attention_weights: Any) -> None:
    """Newer releases put the points of all levels on one axis."""
    levels = require_levels(value_spatial_shapes)
    on_one_axis = _takes_one_axis()
    require_samples(value, sampling_locations, attention_weights, (None,) if on_one_axis else (levels, None))
    require(sampling_locations.shape[3] % levels == 0, "the levels do not have the same number of points")


@torch.compiler.assume_constant_result
def _takes_one_axis() -> bool:
    return "num_total_points" in _ATTENTION.original_code().co_varnames


def _attention(value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Any:
    samples = (*sampling_locations.shape[:3], len(value_spatial_shapes), -1)
    locations = sampling_locations.reshape(*samples, 2)
    return attend(value, value_spatial_shapes, locations, attention_weights.reshape(samples))


def _covers_suppression(prediction: Any, classes: Any, nc: Any, labels: Any = None, **options: Any) -> None:
    require_eager()
    if isinstance(prediction, list | tuple) and prediction:
        prediction = prediction[0]
    require_tensor("prediction", prediction, (None,) * 3, FLOATS)
    for name in ("agnostic", "multi_label", "rotated", "end2end", "return_idxs"):
        require_integer(name, options[name], 0, 1)
    require(not options["rotated"], "the boxes are rotated, so that only its call of fast_nms is routed")
    require(not options["end2end"] and prediction.shape[-1] != 6, "the model is end-to-end, and needs no suppression")
    require(not prediction.requires_grad, "the detections need a gradient")
    require(prediction.numel() > 0 and prediction.shape[1] > 4, "there are no images, anchors or classes")
    require(labels is None or (isinstance(labels, list | tuple) and not labels), "labels are given")
    require_integer("nc", nc, 0, prediction.shape[1] - 4)
    for each in [] if classes is None else classes if isinstance(classes, list | tuple) else [classes]:
        require_integer("each of classes", each, -(2**62))
    require_number("conf_thres", options["conf_thres"], 0, 1)
    require_number("iou_thres", options["iou_thres"], 0, 1)
    require_number("max_time_img", options["max_time_img"], 0, math.inf)
    require_number("max_wh", options["max_wh"], 0)
    require(not 0 < options["max_wh"] < _CLASS_SHIFT, "max_wh may be too small to keep the classes apart")
    require_integer("max_det", options["max_det"], 1)
    require_integer("max_nms", options["max_nms"], 1, MAX_BOXES)


def _suppress(
    prediction: Any,
    conf_thres: float,
    iou_thres: float,
    classes: Sequence[int] | None,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
    nc: int,
    max_time_img: float,  # after which the original drops the batch's remaining images
    max_nms: int,
    max_wh: int,
    rotated: bool,
    end2end: bool,
    return_idxs: bool,
    labels: Sequence[Any] = (),
) -> Any:
    """`prediction` is `[B, 4 + classes + extras, N]`. Each image gets rows of corners, score, class and extras."""
    if isinstance(prediction, list | tuple):
        prediction = prediction[0]
    nc = nc or prediction.shape[1] - 4
    centres, sizes, scores, extras = prediction.split([2, 2, nc, prediction.shape[1] - nc - 4], 1)
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1).mT.to(dtype)
    threshold = torch.tensor(conf_thres, dtype=scores.dtype).item()  # as a comparison with the scores rounds it
    agnostic, wanted = bool(agnostic or not max_wh), _wanted(classes, nc, scores.device)
    if not multi_label and nc > 1:
        candidates = [_best_classes(image, threshold, wanted) for image in scores]
    else:
        scores = scores if wanted is None else scores.where(wanted[:, None], -math.inf)
        *found, counts, anchors = ops.multiclass_nms(
            boxes,
            scores.mT,
            score_threshold=threshold,
            iou_threshold=iou_thres,
            max_detections=min(max_det, max_nms, scores.shape[1] * scores.shape[2]),
            class_agnostic=agnostic,
            return_indices=True,
        )
        # Only what scores at least as well as an image's last detection has played a part.
        floors = found[1].where(found[2] >= 0, math.inf).amin(1)
        took_part = scores >= floors[:, None, None]
        *lengths, most = torch.cat([counts, took_part.count_nonzero((1, 2)).max()[None]]).tolist()
        if most <= max_nms:
            columns = [found[0], found[1][..., None], found[2][..., None], take(extras.mT, anchors.clamp(min=0))]
            rows = torch.cat([each.to(dtype) for each in columns], 2)
            results = [_or_nothing(own[:size], rows.shape[2]) for own, size in zip(rows, lengths, strict=True)]
            kept = [_or_nothing(own[:size], 1) for own, size in zip(anchors, lengths, strict=True)]
            return (results, kept) if return_idxs else results
        candidates = [image.mT.nonzero(as_tuple=True) for image in took_part]  # the original cuts them to `max_nms`
    results, kept = [], []
    for image, (anchor, label) in enumerate(candidates):
        score = scores[image, label, anchor]
        if len(score) > max_nms:
            best = score.argsort(descending=True, stable=True)[:max_nms]
            anchor, label, score = anchor[best], label[best], score[best]
        keep = ops.batched_nms(boxes[image, anchor], score, label * (not agnostic), iou_thres)[:max_det]
        own = anchor[keep]
        columns = [boxes[image, own], score[keep, None], label[keep, None], extras[image].mT[own]]
        results.append(_or_nothing(torch.cat([each.to(dtype) for each in columns], 1), 6 + extras.shape[1]))
        kept.append(_or_nothing(own, 1))
    return (results, kept) if return_idxs else results


def _or_nothing(rows: Tensor, columns: int) -> Tensor:
    """An image without detections gets a matrix of the default dtype, whatever the others get."""
    return rows if len(rows) else torch.zeros(0, columns, device=rows.device)


def _wanted(classes: Sequence[int] | None, count: int, device: torch.device) -> Tensor | None:
    if classes is None:
        return None
    return torch.isin(torch.arange(count, device=device), torch.as_tensor(classes, device=device))


def _best_classes(scores: Tensor, threshold: float, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
    """The anchors of `scores [classes, N]` whose best class passes and is wanted, and that class."""
    (anchor,) = (scores.amax(0) > threshold).nonzero(as_tuple=True)
    label = scores.mT[anchor].argmax(1)
    return (anchor, label) if wanted is None else (anchor[wanted[label]], label[wanted[label]])


_ATTENTION = Route("ultralytics.nn.modules.utils:multi_scale_deformable_attn_pytorch", _covers_attention, _attention)
ROUTES = [
    Route(
        "ultralytics.utils.nms:non_max_suppression",
        _covers_suppression,
        _suppress,
        [":xywh2xyxy", ":TorchNMS.nms", "ultralytics.utils.ops:empty_like", "torchvision.ops:nms"],
    ),
    _ATTENTION,
]
