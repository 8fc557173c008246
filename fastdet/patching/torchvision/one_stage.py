"""The matching and losses of torchvision's SSD, RetinaNet and FCOS, for a whole batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import _utils, anchor_utils, retinanet
from torchvision.models.detection.image_list import ImageList

from fastdet import ops
from fastdet.patching.coverage import Uncovered, require, require_number, require_skippable, require_tensor
from fastdet.patching.padding import take, upload
from fastdet.patching.routes import Route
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

Tensors = Mapping[str, Tensor]
_MODELS = "torchvision.models.detection"


def _require_predictions(targets: Any, head_outputs: Any, anchors: Any) -> None:
    require_targets(targets)
    require_anchors(anchors, len(targets))
    for name, columns in ("cls_logits", None), ("bbox_regression", 4):
        shape = len(targets), len(anchors[0]), columns
        require_tensor(name, head_outputs[name], shape, single_precision(anchors[0]))


def _covers_ssd_step(self: Any, images: Any, targets: Any) -> None:
    require(self.training, "the model is not training")
    require(not _SSD_STEP.verifies, "verifying it would run the network twice")
    require_targets(targets, labelled=False)
    require(len(images) == len(targets) and all(image.dim() == 3 for image in images), "the images are not all given")
    require_matcher(self.proposal_matcher, _utils.SSDMatcher)
    require(not self.proposal_matcher.allow_low_quality_matches, "the matcher allows matches of low quality")
    require_skippable(self.anchor_generator, anchor_utils.DefaultBoxGenerator)


def _ssd_step(self: Any, images: Sequence[Tensor], targets: Sequence[Tensors]) -> Any:
    """The original matches inside `forward`, an image at a time. All images have the same default boxes."""
    batch, targets = self.transform(images, targets)
    truth = Truth(targets)
    if not truth.have_area():
        return Uncovered(INVALID)
    features = self.backbone(batch.tensors)
    features = [features] if isinstance(features, Tensor) else list(features.values())
    head_outputs = self.head(features)
    (anchors,) = self.anchor_generator(ImageList(batch.tensors, batch.image_sizes[:1]), features)
    # Each box also takes the prior that it overlaps most, and of two that want one prior the later wins.
    closest = ops.box_iou(truth.boxes, anchors.float()).argmax(2)
    rows = torch.arange(closest.shape[1], device=closest.device).where(truth.padding.is_real, -1)
    matches = truth.match(self.proposal_matcher, anchors)
    forced = torch.full_like(matches, -1).scatter_reduce_(1, closest, rows, "amax")
    matches = matches.where(forced < 0, forced)
    return self.eager_outputs(self.compute_loss(targets, head_outputs, [anchors] * len(targets), list(matches)), [])


def _covers_ssd_loss(self: Any, targets: Any, head_outputs: Any, anchors: Any, matched_idxs: Any) -> None:
    _require_predictions(targets, head_outputs, anchors)
    require(head_outputs["cls_logits"].is_contiguous(), "cls_logits is not contiguous")
    require(len(matched_idxs) == len(targets), "the images' matches are not all given")
    for each in matched_idxs:
        require_tensor("each of matched_idxs", each, anchors[0].shape[:1], (torch.int64,))
    require_coder(self.box_coder)
    require_number("neg_to_pos_ratio", self.neg_to_pos_ratio, 0)
    require(self.neg_to_pos_ratio % 1 == 0, "neg_to_pos_ratio is not a whole number")


def _ssd_loss(
    self: Any, targets: Sequence[Tensors], head_outputs: Tensors, anchors: list[Tensor], matched_idxs: list[Tensor]
) -> Any:
    truth, logits, matches = Truth(targets), head_outputs["cls_logits"], torch.stack(matched_idxs)
    gt_labels, is_object = truth.labels(), matches >= 0
    objects = is_object.sum(1)
    valid = ((gt_labels > 0) & (gt_labels < logits.shape[2])).all() & (matches < truth.padding.counts[:, None]).all()
    if not valid & (objects.max() * (1 + self.neg_to_pos_ratio) <= matches.shape[1]):
        return Uncovered("a label or a match is not valid, or there is too little background")
    labels = take(gt_labels, matches.clamp(min=0)) * is_object
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    counted = is_object | ops.hard_negative_mask(losses, matches.clamp(min=-1), self.neg_to_pos_ratio)
    errors = _errors(
        self.box_coder, head_outputs["bbox_regression"], truth.boxes_of(matches), torch.stack(anchors), is_object
    )
    total = objects.sum().clamp(min=1)
    box_loss = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum")
    return {"bbox_regression": box_loss / total, "classification": losses.where(counted, 0).sum() / total}


def _errors(coder: Any, deltas: Tensor, boxes: Tensor, anchors: Tensor, is_object: Tensor) -> Tensor:
    return (deltas - ops.encode_boxes(boxes, anchors, stds=stds_of(coder))).where(is_object[..., None], 0)


def _covers_retinanet(self: Any, targets: Any, head_outputs: Any, anchors: Any) -> None:
    _require_predictions(targets, head_outputs, anchors)
    require_matcher(self.proposal_matcher)
    classes, boxes = self.head.classification_head, self.head.regression_head
    require_own(self.head, retinanet.RetinaNetHead, "compute_loss")
    require_own(classes, retinanet.RetinaNetClassificationHead, "compute_loss")
    require_own(boxes, retinanet.RetinaNetRegressionHead, "compute_loss")
    require(classes.BETWEEN_THRESHOLDS == ops.IGNORED, "the head has other codes")
    require_coder(boxes.box_coder)
    require(boxes._loss_type in ("l1", "smooth_l1", "giou"), "the box loss is of another kind")
    require(boxes.box_coder.bbox_xform_clip == math.log(1000 / 16), "the box coder has another limit")


def _retinanet(self: Any, targets: Sequence[Tensors], head_outputs: Tensors, anchors: list[Tensor]) -> Any:
    truth, priors, head = Truth(targets), torch.stack(anchors), self.head.regression_head
    logits, deltas, gt_labels = head_outputs["cls_logits"], head_outputs["bbox_regression"], truth.labels()
    if not truth.are_reached(priors) & ((gt_labels >= 0) & (gt_labels < logits.shape[2])).all():
        return Uncovered(INVALID)
    matches = truth.match(self.proposal_matcher, priors)
    is_object, boxes = matches >= 0, truth.boxes_of(matches)
    share = 1 / (is_object.sum(1, keepdim=True).clamp(min=1) * len(targets))
    labels = take(gt_labels, matches.clamp(min=0)).where(is_object, logits.shape[2])
    class_loss = ops.sigmoid_focal_loss(logits, labels, reduction="sum", weight=share * (matches != ops.IGNORED))
    if head._loss_type == "giou":
        predicted = ops.decode_boxes(deltas, priors, stds=stds_of(head.box_coder), limit_shrink=False)
        box_loss = ops.generalized_box_iou_loss(predicted, boxes, "sum", weight=share * is_object)
    else:
        errors = _errors(head.box_coder, deltas, boxes, priors, is_object)
        beta = float(head._loss_type == "smooth_l1")
        box_loss = (
            F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=beta).sum(2) * share
        ).sum()
    return {"classification": class_loss, "bbox_regression": box_loss}


def _covers_fcos(self: Any, targets: Any, head_outputs: Any, anchors: Any, num_anchors_per_level: Any) -> None:
    require_targets(targets, labelled=False)
    require_anchors(anchors, len(targets))
    require_number("center_sampling_radius", self.center_sampling_radius, 0)
    require(all(type(each) is int and each > 0 for each in num_anchors_per_level), "a level has no anchors")


def _fcos(
    self: Any,
    targets: Sequence[Tensors],
    head_outputs: Tensors,
    anchors: list[Tensor],
    num_anchors_per_level: list[int],
) -> Any:
    """A point goes to the smallest box that holds it near its centre, of those whose size suits the point's level."""
    truth, priors = Truth(targets), torch.stack(anchors)[:, :, None]
    low, high = truth.boxes[:, None, :, :2], truth.boxes[:, None, :, 2:]
    points, sizes = (priors[..., :2] + priors[..., 2:]) / 2, priors[..., 2] - priors[..., 0]
    factors = np.tile(np.array([4, 8], np.float32), (len(anchors[0]), 1))
    factors[: num_anchors_per_level[0], 0], factors[-num_anchors_per_level[-1] :, 1] = 0, np.inf
    least, most = (sizes * upload(factors, sizes.device)).split(1, 2)
    before, after = points - low, high - points
    farthest = torch.maximum(before, after).amax(3)
    suits = (points - (low + high) / 2).abs_().amax(3) < self.center_sampling_radius * sizes
    suits &= (torch.minimum(before, after).amin(3) > 0) & (farthest > least) & (farthest < most)
    # The original ranks boxes by this difference, whose rounding ties those of nearly one area.
    ranks = (1e8 - (high - low).prod(3)) * truth.padding.is_real[:, None]
    best, matches = (suits * ranks).max(2)
    return self.head.compute_loss(targets, head_outputs, anchors, list(matches.masked_fill_(best < 1e-5, -1)))


_SSD_STEP = Route(
    f"{_MODELS}.ssd:SSD.forward",
    _covers_ssd_step,
    _ssd_step,
    [*OVERLAP, *MATCHER, *ENCODER, f"{UTILS}:SSDMatcher.__call__", ":DefaultBoxGenerator.forward"],
)
ROUTES = [
    _SSD_STEP,
    Route(f"{_MODELS}.ssd:SSD.compute_loss", _covers_ssd_loss, _ssd_loss, ENCODER),
    Route(
        f"{_MODELS}.retinanet:RetinaNet.compute_loss",
        _covers_retinanet,
        _retinanet,
        [
            *OVERLAP,
            *MATCHER,
            *ENCODER,
            *(f":RetinaNet{part}Head.compute_loss" for part in ("", "Classification", "Regression")),
            *(":_sum", ":_box_loss", ":sigmoid_focal_loss"),
            *(f"{UTILS}:{name}" for name in ("BoxCoder.decode_single", "generalized_box_iou_loss")),
            *(f"torchvision.ops.giou_loss:{name}" for name in ("_loss_inter_union", "_upcast_non_float")),
        ],
    ),
    Route(f"{_MODELS}.fcos:FCOS.compute_loss", _covers_fcos, _fcos),
]
