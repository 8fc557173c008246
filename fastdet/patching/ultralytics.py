"""Ultralytics: the suppression of validation and prediction, and RT-DETR's attention."""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.attention import attend
from fastdet.patching.changes import Change, Route, require_version


def _changes(ultralytics: ModuleType) -> Iterator[Change]:
    require_version(ultralytics, ">=8.3.200,<8.5")
    from ultralytics.nn.modules import utils
    from ultralytics.utils import nms

    yield Route(nms, "non_max_suppression", _suppress)
    yield Route(utils, "multi_scale_deformable_attn_pytorch", _attention)


def _attention(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    samples = (*sampling_locations.shape[:3], len(value_spatial_shapes), -1)
    locations = sampling_locations.reshape(*samples, 2)
    return attend(value, value_spatial_shapes, locations, attention_weights.reshape(samples))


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
    max_wh: int,  # by which the original shifts the classes apart
    rotated: bool,
    end2end: bool,
    return_idxs: bool,
    labels: Sequence[Any] = (),
) -> Any:
    """`prediction` is `[B, 4 + classes + extras, N]`. Each image gets rows of corners, score, class and extras."""
    if isinstance(prediction, list | tuple):
        prediction = prediction[0]
    in_range = 0 <= conf_thres <= 1 and 0 <= iou_thres <= 1 and max_det > 0
    if rotated or end2end or prediction.shape[-1] == 6 or len(labels) or prediction.requires_grad or not in_range:
        return NotImplemented
    nc = nc or prediction.shape[1] - 4
    centres, sizes, scores, extras = prediction.split([2, 2, nc, prediction.shape[1] - nc - 4], 1)
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1).mT.to(dtype)
    threshold = torch.tensor(conf_thres, dtype=scores.dtype).item()  # as a comparison with the scores rounds it
    agnostic, wanted = agnostic or not max_wh, _wanted(classes, nc, scores.device)
    if multi_label or nc == 1:
        scores = scores if wanted is None else scores.where(wanted[:, None], -math.inf)
        *padded, counts = ops.multiclass_nms(
            boxes,
            scores.mT,
            score_threshold=threshold,
            iou_threshold=iou_thres,
            max_detections=min(max_det, scores.shape[1] * scores.shape[2]),
            class_agnostic=agnostic,
        )
        # Only what scores at least as well as an image's last detection has played a part.
        floors = padded[1].where(padded[2] >= 0, math.inf).amin(1)
        took_part = scores >= floors[:, None, None]
        if not (return_idxs or extras.shape[1]) and took_part.count_nonzero((1, 2)).max() <= max_nms:
            rows = torch.cat([padded[0], padded[1][..., None], padded[2][..., None]], 2).to(dtype)
            return [image[:count] for image, count in zip(rows, counts.tolist(), strict=True)]
        candidates = [image.mT.nonzero(as_tuple=True) for image in took_part]
    else:
        candidates = [_best_classes(image, threshold, wanted) for image in scores]
    results, anchors = [], []
    for image, (anchor, label) in enumerate(candidates):
        score = scores[image, label, anchor]
        if len(score) > max_nms:
            best = score.argsort(descending=True, stable=True)[:max_nms]
            anchor, label, score = anchor[best], label[best], score[best]
        keep = ops.batched_nms(boxes[image, anchor], score, label * (not agnostic), iou_thres)[:max_det]
        anchors.append(kept := anchor[keep])
        columns = [boxes[image, kept], score[keep, None], label[keep, None], extras[image].mT[kept]]
        results.append(torch.cat(columns, 1))
    return (results, anchors) if return_idxs else results


def _wanted(classes: Sequence[int] | None, count: int, device: torch.device) -> Tensor | None:
    if classes is None:
        return None
    return torch.isin(torch.arange(count, device=device), torch.as_tensor(classes, device=device))


def _best_classes(scores: Tensor, threshold: float, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
    """The anchors of `scores [classes, N]` whose best class passes and is wanted, and that class."""
    (anchor,) = (scores.amax(0) > threshold).nonzero(as_tuple=True)
    label = scores.mT[anchor].argmax(1)
    return (anchor, label) if wanted is None else (anchor[wanted[label]], label[wanted[label]])


PARTS = {"ultralytics": _changes}
