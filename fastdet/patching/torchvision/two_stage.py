"""The proposals, matching and sampling of torchvision's R-CNNs, for a whole batch.

The samples come from the same distribution as the original's, but a seed gives other ones.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torchvision.models.detection import _utils, roi_heads

from fastdet import ops
from fastdet.patching.coverage import (
    MAX_BOXES,
    Uncovered,
    require,
    require_eager,
    require_integer,
    require_number,
    require_tensor,
)
from fastdet.patching.padding import Padding, take, upload
from fastdet.patching.routes import Route
from fastdet.patching.torchvision.suppression import BY_CLASS
from fastdet.patching.torchvision.targets import (
    ENCODER,
    INVALID,
    MATCHER,
    OVERLAP,
    UTILS,
    Truth,
    require_anchors,
    require_coder,
    require_matcher,
    require_own,
    require_targets,
    single_precision,
    stds_of,
)

Targets = Sequence[Mapping[str, Tensor]]
_RPN = "torchvision.models.detection.rpn:RegionProposalNetwork"
_SAMPLER = f"{UTILS}:BalancedPositiveNegativeSampler.__call__"
_SELECTION = ("add_gt_proposals", "assign_targets_to_proposals", "subsample")


def _covers_proposals(
    self: Any, proposals: Any, objectness: Any, image_shapes: Any, num_anchors_per_level: Any
) -> None:
    require_eager()
    require_tensor("proposals", proposals, (len(image_shapes), sum(num_anchors_per_level), 4), (torch.float32,))
    require_tensor("objectness", objectness, (proposals.shape[0] * proposals.shape[1], 1), single_precision(proposals))
    require(proposals.numel() > 0 and not proposals.requires_grad, "there are no proposals, or they need a gradient")
    require(all(type(side) is int for shape in image_shapes for side in shape), "a size is not a Python integer")
    require_integer("pre_nms_top_n", self.pre_nms_top_n(), 1)
    require_integer("post_nms_top_n", self.post_nms_top_n(), 1, MAX_BOXES)
    for name in ("nms_thresh", "score_thresh", "min_size"):
        require_number(name, getattr(self, name), 0)


def _proposals(
    self: Any, proposals: Tensor, objectness: Tensor, image_shapes: Sequence[Any], num_anchors_per_level: list[int]
) -> tuple[list[Tensor], list[Tensor]]:
    """The levels stand for classes, so that each is suppressed by itself."""
    objectness, device = objectness.detach().reshape(proposals.shape[:2]), proposals.device
    rows = self._get_top_n_idx(objectness, num_anchors_per_level)
    limits = upload(np.tile(np.array(image_shapes, np.float32)[:, None, ::-1], 2), device)
    boxes, scores = take(proposals, rows).clamp(min=0).minimum(limits), take(objectness, rows).sigmoid()
    eligible = (boxes[..., 2:] - boxes[..., :2] >= self.min_size).all(2) & (scores >= self.score_thresh)
    edges = upload(np.cumsum([0, *num_anchors_per_level]), device)
    in_level = (rows[..., None] >= edges[:-1]) & (rows[..., None] < edges[1:])
    boxes, scores, _, counts = ops.multiclass_nms(
        boxes,
        scores[..., None].where(in_level & eligible[..., None], -1),
        score_threshold=-0.5,
        iou_threshold=self.nms_thresh,
        max_detections=min(self.post_nms_top_n(), rows.shape[1]),
    )
    sizes = counts.tolist()
    return _unpadded(boxes, sizes), _unpadded(scores, sizes)


def _unpadded(values: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [own[:size] for own, size in zip(values, sizes, strict=True)]


def _covers_anchor_targets(self: Any, anchors: Any, targets: Any) -> None:
    require_targets(targets, labelled=False)
    require_anchors(anchors, len(targets))
    require_matcher(self.proposal_matcher)
    require(self.box_similarity is torchvision.ops.box_iou, "the similarity is not IoU")


def _anchor_targets(self: Any, anchors: list[Tensor], targets: Targets) -> Any:
    """Labels are 1 for an object, 0 for the background and -1 for an ignored anchor."""
    truth, priors = Truth(targets), torch.stack(anchors)
    if not truth.are_reached(priors):
        return Uncovered(INVALID)
    matches = truth.match(self.proposal_matcher, priors)
    boxes = truth.boxes_of(matches) * truth.padding.is_real[:, :1, None]
    return list((matches.clamp(max=0) + 1).float()), list(boxes)


def _require_sampler(sampler: Any) -> None:
    require_own(sampler, _utils.BalancedPositiveNegativeSampler, "__call__")
    require_integer("batch_size_per_image", sampler.batch_size_per_image, 1, MAX_BOXES)
    require_number("positive_fraction", sampler.positive_fraction, 0, 1)


def _sample(sampler: Any, matches: Tensor) -> Tensor:
    return ops.sample_matches(matches, sampler.batch_size_per_image, sampler.positive_fraction)


def _covers_rpn_loss(self: Any, objectness: Any, pred_bbox_deltas: Any, labels: Any, regression_targets: Any) -> None:
    require_eager()
    _require_sampler(self.fg_bg_sampler)
    anchors = len(labels[0])
    require(anchors > 0 and len(labels) == len(regression_targets), "there are no anchors, or too few targets")
    for own_labels, deltas in zip(labels, regression_targets, strict=True):
        require_tensor("each of labels", own_labels, (anchors,), (torch.float32,))
        require_tensor("each of regression_targets", deltas, (anchors, 4), (torch.float32,))
    require_tensor("objectness", objectness, (len(labels) * anchors, 1), single_precision(objectness))
    require_tensor("pred_bbox_deltas", pred_bbox_deltas, (len(objectness), 4), single_precision(objectness))


def _rpn_loss(
    self: Any, objectness: Tensor, pred_bbox_deltas: Tensor, labels: list[Tensor], regression_targets: list[Tensor]
) -> tuple[Tensor, Tensor]:
    truth = torch.stack(labels)
    rows = _sample(self.fg_bg_sampler, torch.where(truth >= 1, 0, torch.where(truth == 0, ops.BACKGROUND, ops.IGNORED)))
    is_real, rows = rows >= 0, rows.clamp(min=0)
    wanted, total = take(truth, rows), is_real.sum()
    losses = F.binary_cross_entropy_with_logits(take(objectness.reshape_as(truth), rows), wanted, reduction="none")
    errors = take(pred_bbox_deltas.reshape(*truth.shape, 4), rows) - take(torch.stack(regression_targets), rows)
    errors = errors.where((is_real & (wanted >= 1))[..., None], 0)
    box_loss = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=1 / 9, reduction="sum")
    return losses.where(is_real, 0).sum() / total, box_loss / total


def _covers_samples(self: Any, proposals: Any, targets: Any) -> None:
    require_targets(targets)
    require_own(self, roi_heads.RoIHeads, *_SELECTION)
    require(isinstance(proposals, list) and len(proposals) == len(targets), "the images' proposals are not all given")
    for each in proposals:
        require_tensor("each of proposals", each, (None, 4), (torch.float32,))
        require(not each.requires_grad, "the proposals need a gradient")
    require_matcher(self.proposal_matcher)
    require(not self.proposal_matcher.allow_low_quality_matches, "the matcher allows matches of low quality")
    require_coder(self.box_coder)
    _require_sampler(self.fg_bg_sampler)


def _samples(self: Any, proposals: list[Tensor], targets: Targets) -> Any:
    """The true boxes are proposals too."""
    self.check_targets(targets)
    truth, parts = Truth(targets), [(own, target["boxes"]) for own, target in zip(proposals, targets, strict=True)]
    padding = Padding([len(own) + len(boxes) for own, boxes in parts], truth.boxes.device)
    candidates, gt_labels = padding([part for pair in parts for part in pair]), truth.labels()
    matches = truth.match(self.proposal_matcher, candidates).where(padding.is_real, ops.IGNORED)
    rows = _sample(self.fg_bg_sampler, matches)
    valid = truth.have_area() & (gt_labels > 0).all() & candidates.isfinite().all()
    *sizes, is_valid = torch.cat([(rows >= 0).sum(1), valid[None]]).tolist()
    if not is_valid:
        return Uncovered(INVALID)
    rows = rows.clamp(min=0)
    boxes, matches = take(candidates, rows), take(matches, rows)
    gt_rows = matches.clamp(min=0)
    wanted = take(truth.boxes * truth.padding.is_real[..., None], gt_rows)
    deltas = ops.encode_boxes(wanted, boxes, stds=stds_of(self.box_coder))
    labels = take(gt_labels, gt_rows) * (matches >= 0)
    return *(_unpadded(each, sizes) for each in (boxes, gt_rows, labels)), tuple(_unpadded(deltas, sizes))


def _covers_encoding(self: Any, reference_boxes: Any, proposals: Any) -> None:
    require_tensor("reference_boxes", reference_boxes, (None, 4), (torch.float32,))
    require_tensor("proposals", proposals, reference_boxes.shape, single_precision(reference_boxes))
    require(not (reference_boxes.requires_grad or proposals.requires_grad), "the deltas need a gradient")
    require_coder(self)


def _covers_resizing(boxes: Any, original_size: Any, new_size: Any) -> None:
    require_eager()
    require_tensor("boxes", boxes, (None, 4), (torch.float32,))
    require(boxes.is_contiguous() and len(original_size) == len(new_size) == 2, "boxes or a size has another layout")
    for side in (*original_size, *new_size):
        require_integer("each size", side, 1)


def _resized(boxes: Tensor, original_size: Sequence[int], new_size: Sequence[int]) -> Tensor:
    """The original uploads the four sizes one at a time, and each upload waits for the device."""
    return boxes * upload(
        np.tile((np.array(new_size, np.float32) / np.array(original_size, np.float32))[::-1], 2), boxes.device
    )


ROUTES = [
    Route(
        f"{_RPN}.filter_proposals",
        _covers_proposals,
        _proposals,
        [*(f":box_ops.{name}" for name in ("clip_boxes_to_image", "remove_small_boxes", "batched_nms")), *BY_CLASS],
    ),
    Route(f"{_RPN}.assign_targets_to_anchors", _covers_anchor_targets, _anchor_targets, [*OVERLAP, *MATCHER]),
    Route(f"{_RPN}.compute_loss", _covers_rpn_loss, _rpn_loss, [_SAMPLER]),
    Route(
        "torchvision.models.detection.roi_heads:RoIHeads.select_training_samples",
        _covers_samples,
        _samples,
        [
            *(f":RoIHeads.{name}" for name in _SELECTION),
            *OVERLAP,
            *MATCHER,
            *ENCODER,
            f"{UTILS}:BoxCoder.encode",
            _SAMPLER,
        ],
    ),
    Route(
        f"{UTILS}:BoxCoder.encode_single",
        _covers_encoding,
        lambda self, reference_boxes, proposals: ops.encode_boxes(reference_boxes, proposals, stds=stds_of(self)),
        [":encode_boxes"],
    ),
    Route("torchvision.models.detection.transform:resize_boxes", _covers_resizing, _resized),
]
