"""The whole losses of DETR, Deformable DETR, RT-DETR and D-FINE. The decoder's layers are stacked, and go as one batch.

A call waits once, to learn whether every box, label and cost was valid. If not, the original gets the call, so a run
that has diverged stops as it would have.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    Uncovered,
    require,
    require_integer,
    require_method,
    require_number,
    require_skippable,
    require_tensor,
)
from fastdet.patching.padding import Padding, take, upload
from fastdet.patching.routes import Route
from fastdet.patching.transformers import localization, matching
from fastdet.patching.transformers.matching import DEFORMABLE, DETR, INVALID, RT_DETR, Truth
from fastdet.patching.transformers.pairs import Layer, Pairs, stacked

D_FINE = "transformers.loss.loss_d_fine"
_SHARED = ("get_loss", "loss_boxes", "_get_source_permutation_idx")
_DETR_METHODS = (*_SHARED, "loss_labels", "loss_cardinality")
_RT_DETR_METHODS = (*_SHARED, "loss_labels_vfl", "get_cdn_matched_indices")
_D_FINE_METHODS = ("get_loss", "loss_local", "unimodal_distribution_focal_loss")


def _is_a(instance: Any, module: str, name: str) -> bool:
    return isinstance(instance, getattr(sys.modules.get(module), name, ()))


def _require_criterion(self: Any, module: str, name: str, methods: Sequence[str]) -> None:
    owner = getattr(sys.modules[module], name)
    is_theirs = type(self).__module__.startswith("transformers.")
    require(type(self) is owner or not is_theirs, "the loss is of another model")
    for method in methods:
        require_method(self, owner, method)


def _require_layers(self: Any, layers: Sequence[Any], targets: Any, columns: int) -> None:
    """The layers have one shape, and the matcher is one whose costs are known."""
    kinds = [kind for kind in matching.MATCHERS if _is_a(self.matcher, *kind)]
    require(kinds, "the matcher is of another kind")
    require_skippable(self.matcher, getattr(sys.modules[kinds[-1][0]], kinds[-1][1]))
    matching.covers_matcher(self.matcher, layers[0], targets)
    require(any(len(target["boxes"]) for target in targets), "there are no objects")
    require(not any(target["boxes"].requires_grad for target in targets), "the true boxes need a gradient")
    for layer in layers:
        matching.require_predictions(layer, len(targets))
        require(layer["logits"].shape[1:] == (layers[0]["logits"].shape[1], columns), "the layers differ in shape")


def _layers(outputs: Layer) -> list[Layer]:
    return [outputs, *outputs.get("auxiliary_outputs", ())]


def _matched(self: Any, layers: Sequence[Layer], truth: Truth) -> tuple[Pairs, Tensor]:
    logits, boxes = stacked(layers, "logits"), stacked(layers, "pred_boxes")
    queries, valid = matching.solve(self.matcher, logits.detach(), boxes.detach(), truth)
    count = sum(min(size, logits.shape[2]) for size in truth.padding.sizes)
    return Pairs(logits, boxes, queries, truth.boxes, truth.labels, count), valid


def _by_layer(losses: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    return [dict(zip(losses, own, strict=True)) for own in zip(*map(torch.unbind, losses.values()), strict=True)]


def _named(by_layer: Sequence[Mapping[str, Tensor]], suffixes: Sequence[str]) -> dict[str, Tensor]:
    return {name + end: loss for own, end in zip(by_layer, suffixes, strict=True) for name, loss in own.items()}


def _covers_detr(self: Any, outputs: Any, targets: Any) -> None:
    is_focal = _is_a(self, DEFORMABLE, "DeformableDetrImageLoss")
    _require_criterion(
        self, *((DEFORMABLE, "DeformableDetrImageLoss") if is_focal else (DETR, "ImageLoss")), _DETR_METHODS
    )
    require(self.losses == ["labels", "boxes", "cardinality"], "other losses are asked for")
    _require_layers(self, _layers(outputs), targets, self.num_classes + (not is_focal))
    if is_focal:
        require_number("focal_alpha", self.focal_alpha, 0, 1)
    else:
        require(self.empty_weight.dtype == targets[0]["boxes"].dtype, "the classes' weights have another dtype")


def _detr(self: Any, outputs: Layer, targets: Sequence[Any]) -> Any:
    truth, layers = Truth(targets), _layers(outputs)
    pairs, valid = _matched(self, layers, truth)
    if not (valid & (truth.labels < self.num_classes).all()):
        return Uncovered(INVALID)
    objects = _mean_over_processes(sum(truth.padding.sizes), truth.boxes.device)
    logits, labels = pairs.logits, pairs.by_query(pairs.labels, self.num_classes)
    if _is_a(self, DEFORMABLE, "DeformableDetrImageLoss"):
        class_loss = ops.sigmoid_focal_loss(logits, labels, self.focal_alpha).sum((1, 2, 3)) / objects
        found = logits.detach().amax(-1).sigmoid() > 0.5
    else:
        each = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), self.empty_weight, reduction="none")
        class_loss = each.view(len(layers), -1).sum(1) / self.empty_weight[labels].sum((1, 2))
        found = logits.argmax(-1) != self.num_classes
    losses = {"loss_ce": class_loss} | {name: total / objects for name, total in pairs.box_losses().items()}
    losses["cardinality_error"] = (found.sum(2) - truth.padding.counts).abs().float().mean(1)
    return _named(_by_layer(losses), ["", *(f"_{i}" for i in range(len(layers) - 1))])


def _mean_over_processes(objects: int, device: torch.device) -> Any:
    """Under accelerate, the processes share their counts of objects, through the same collective as the original."""
    module = sys.modules[DETR]
    if not (module.is_accelerate_available() and module.PartialState._shared_state):
        return max(objects, 1)
    total = module.reduce(upload(np.array([objects], np.float32), device))
    return (total[0] / module.PartialState().num_processes).clamp(min=1)


def _covers_rt_detr(self: Any, outputs: Any, targets: Any) -> None:
    is_fine = _is_a(self, D_FINE, "DFineLoss")
    if is_fine:
        _require_criterion(self, D_FINE, "DFineLoss", (*_RT_DETR_METHODS, *_D_FINE_METHODS))
    else:
        _require_criterion(self, RT_DETR, "RTDetrLoss", _RT_DETR_METHODS)
    require(self.losses == ["vfl", "boxes", *["local"] * is_fine], "other losses are asked for")
    names = ["loss_vfl", "loss_bbox", "loss_giou", *["loss_fgl", "loss_ddf"] * is_fine]
    for value in (self.alpha, self.gamma, *(self.weight_dict.get(name) for name in names)):
        require_number("one of the loss's weights", value, 0)
    groups = [_layers(outputs), *([outputs["dn_auxiliary_outputs"]] if "dn_auxiliary_outputs" in outputs else [])]
    for layers in groups:
        _require_layers(self, layers, targets, self.num_classes)
        if is_fine:
            localization.require_distributions(self, layers)
    if "dn_auxiliary_outputs" in outputs:
        meta = outputs["denoising_meta_values"]
        require_integer("dn_num_group", meta["dn_num_group"], 1)
        for target, queries in zip(targets, meta["dn_positive_idx"], strict=True):
            require_tensor("dn_positive_idx", queries, (len(target["boxes"]) * meta["dn_num_group"],), (torch.int64,))


def _rt_detr(self: Any, outputs: Layer, targets: Sequence[Any]) -> Any:
    truth, layers = Truth(targets), _layers(outputs)
    objects = sum(truth.padding.sizes)
    pairs, valid = _matched(self, layers, truth)
    groups = [(layers, pairs, objects, ["", *(f"_aux_{i}" for i in range(len(layers) - 1))])]
    if layers := outputs.get("dn_auxiliary_outputs", []):
        pairs, also_valid = _denoising(layers, outputs["denoising_meta_values"], truth)
        groups.append((layers, pairs, pairs.count, [f"_dn_{i}" for i in range(len(layers))]))
        valid = valid & also_valid
    if not valid:
        return Uncovered(INVALID)
    is_fine = _is_a(self, D_FINE, "DFineLoss") and any("pred_corners" in x for group in groups for x in group[0])
    bins = sys.modules[D_FINE].weighting_function(self.max_num_bins, self.up, abs(self.reg_scale)) if is_fine else None
    result: dict[str, Tensor] = {}
    for layers, pairs, objects, suffixes in groups:
        overlaps = pairs.overlaps()
        totals = {"loss_vfl": _varifocal_loss(self, pairs, overlaps)} | pairs.box_losses()
        by_layer = _by_layer({name: total * (self.weight_dict[name] / objects) for name, total in totals.items()})
        if bins is not None and (span := localization.span_of(layers)):
            fine, distilled = localization.losses(self, layers[span], pairs.of_layers(span), overlaps[span], bins)
            weights = self.weight_dict["loss_fgl"] / objects, self.weight_dict["loss_ddf"]
            local = _by_layer({"loss_fgl": fine * weights[0], "loss_ddf": distilled * weights[1]})
            for own, more in zip(by_layer[span], local, strict=True):
                own |= more
        result |= _named(by_layer, suffixes)
    return result


def _denoising(layers: Sequence[Layer], meta: Mapping[str, Any], truth: Truth) -> tuple[Pairs, Tensor]:
    """The queries that began as noisy copies of the true boxes. Each group of them goes through the boxes in order."""
    logits, boxes = stacked(layers, "logits"), stacked(layers, "pred_boxes")
    padding = Padding([len(each) for each in meta["dn_positive_idx"]], logits.device)
    queries = padding(meta["dn_positive_idx"])
    rows = torch.arange(queries.shape[1], device=logits.device) % truth.padding.counts.clamp(min=1)[:, None]
    valid = ((queries >= 0) & (queries < logits.shape[2])).all() & (boxes[..., 2:] >= 0).all() & boxes.isfinite().all()
    valid = valid & logits.isfinite().all()
    queries = queries.where(padding.is_real, -1).expand(len(layers), -1, -1)
    return Pairs(logits, boxes, queries, take(truth.boxes, rows), take(truth.labels, rows), sum(padding.sizes)), valid


def _varifocal_loss(self: Any, pairs: Pairs, overlaps: Tensor) -> Tensor:
    """Zhang et al., 2021: a matched query's target and weight are its IoU, and other scores are weighted as in the
    focal loss."""
    logits = pairs.logits
    is_target = pairs.by_query(pairs.labels, -1)[..., None] == torch.arange(self.num_classes, device=logits.device)
    target = pairs.by_query(overlaps.to(logits.dtype), 0)[..., None] * is_target
    weight = target.where(is_target, self.alpha * logits.detach().sigmoid() ** self.gamma).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, target, weight, reduction="none").sum((1, 2, 3))


def _methods(module: str, name: str, methods: Sequence[str]) -> list[str]:
    return [f"{module}:{name}.{method}" for method in methods]


_HELPERS = [
    *(f"{module}:{name}.forward" for module, name in matching.MATCHERS),
    *(f"{module}:generalized_box_iou" for module, _ in matching.MATCHERS),
    *matching.GIOU_HELPERS,
    *(f"{module}:center_to_corners_format" for module, _ in matching.MATCHERS),
    "transformers.image_transforms:_center_to_corners_format_torch",
]
ROUTES = [
    Route(
        f"{DETR}:ImageLoss.forward",
        _covers_detr,
        _detr,
        [
            *_HELPERS,
            *_methods(DETR, "ImageLoss", _DETR_METHODS),
            *_methods(DEFORMABLE, "DeformableDetrImageLoss", _DETR_METHODS),
            f"{DEFORMABLE}:sigmoid_focal_loss",
        ],
    ),
    Route(
        f"{RT_DETR}:RTDetrLoss.forward",
        _covers_rt_detr,
        _rt_detr,
        [
            *_HELPERS,
            ":box_iou",
            *_methods(RT_DETR, "RTDetrLoss", _RT_DETR_METHODS),
            *_methods(D_FINE, "DFineLoss", _D_FINE_METHODS),
            *(f"{D_FINE}:{name}" for name in ("bbox2distance", "translate_gt", "box_iou", "center_to_corners_format")),
            f"{D_FINE}:weighting_function",
        ],
    ),
]
