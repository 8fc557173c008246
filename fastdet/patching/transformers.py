"""transformers: the attention of Deformable DETR, RT-DETR and their kin, and their matchers' costs."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fastdet import ops
from fastdet.patching.attention import attend
from fastdet.patching.changes import Change, Part, Route, covered, require_version

Matches = list[tuple[Tensor, Tensor]]


def _attention_layer(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _attention_v2(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str,
) -> Tensor:
    """The levels' points lie on one axis, and their numbers may differ. Padding has no weight."""
    if method != "default":
        return NotImplemented
    most = max(num_points_list)

    def by_level(samples: Tensor) -> Tensor:
        if min(num_points_list) == most:
            return samples.unflatten(3, (-1, most))
        return torch.stack([pad(own, (0, 0, 0, most - own.shape[3])) for own in samples.split(num_points_list, 3)], 3)

    weights = by_level(attention_weights[..., None])[..., 0]
    return attend(value, value_spatial_shapes, by_level(sampling_locations), weights)


def _generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return ops.generalized_box_iou(boxes1, boxes2) if _upright(boxes1, boxes2) else NotImplemented


def _upright(first: Tensor, second: Tensor) -> bool:
    """The original raises for inverted or NaN boxes, which is how a run learns that it has diverged."""
    return bool((first[..., 2:] >= first[..., :2]).all() & (second[..., 2:] >= second[..., :2]).all())


def _match(self: Any, outputs: Any, targets: Sequence[Any], focal: tuple[float, float] | None) -> Matches:
    """Costs each image's queries against its own boxes, where the original costs them against the whole batch's."""
    from scipy.optimize import linear_sum_assignment
    from transformers.image_transforms import center_to_corners_format

    logits, boxes = outputs["logits"], outputs["pred_boxes"]
    if not covered([logits]) or len(targets) != len(logits):
        return NotImplemented
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    logits, boxes = logits.to(dtype), boxes.to(dtype)
    truth = pad_sequence([target["boxes"].reshape(-1, 4).to(dtype) for target in targets], batch_first=True)
    corners = center_to_corners_format(boxes), center_to_corners_format(truth)
    if not _upright(*corners):
        return NotImplemented
    labels = pad_sequence([target["class_labels"].long() for target in targets], batch_first=True)
    cost = (
        self.bbox_cost * torch.cdist(boxes, truth, p=1)
        + self.class_cost * _class_cost(logits, labels[:, None].expand(-1, logits.shape[1], -1), focal)
        - self.giou_cost * ops.generalized_box_iou(*corners)
    )
    worst = torch.finfo(dtype).max
    images = zip(cost.nan_to_num(worst, worst, worst).cpu(), targets, strict=True)
    solved = [linear_sum_assignment(own[:, : len(target["boxes"])]) for own, target in images]
    return [(torch.from_numpy(queries), torch.from_numpy(objects)) for queries, objects in solved]


def _class_cost(logits: Tensor, labels: Tensor, focal: tuple[float, float] | None) -> Tensor:
    """Minus the label's probability, or what the focal loss gains if the query is given it."""
    if focal is None:
        return -logits.softmax(2).gather(2, labels)
    (alpha, gamma), p = focal, logits.gather(2, labels).sigmoid()
    return (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (p + 1e-8).log()


def _matcher(owner: Any, focal: Callable[[Any], tuple[float, float] | None]) -> Change:
    return Route(owner, "forward", lambda self, outputs, targets: _match(self, outputs, targets, focal(self)))


def _version(transformers: ModuleType) -> list[Change]:
    require_version(transformers, ">=4.57,<6")
    return []


def _models(names: str, part: Part) -> dict[str, Part]:
    return {f"transformers.models.{name}.modeling_{name}": part for name in names.split()}


PARTS: dict[str, Part] = {
    "transformers": _version,
    "transformers.loss.loss_for_object_detection": lambda module: [
        Route(module, "generalized_box_iou", _generalized_box_iou),
        _matcher(module.HungarianMatcher, lambda self: None),
    ],
    "transformers.loss.loss_deformable_detr": lambda module: [
        _matcher(module.DeformableDetrHungarianMatcher, lambda self: (0.25, 2.0))
    ],
    "transformers.loss.loss_rt_detr": lambda module: [
        _matcher(module.RTDetrHungarianMatcher, lambda self: (self.alpha, self.gamma) if self.use_focal_loss else None)
    ],
    **_models(
        "deformable_detr grounding_dino lw_detr mm_grounding_dino omdet_turbo pp_doclayout_v2 pp_doclayout_v3 "
        "pp_doclayout_v4 rf_detr rt_detr",
        lambda module: [Route(module.MultiScaleDeformableAttention, "forward", _attention_layer)],
    ),
    **_models(
        "d_fine deimv2 rt_detr_v2", lambda module: [Route(module, "multi_scale_deformable_attention_v2", _attention_v2)]
    ),
    **_models("mask2former oneformer", lambda module: [Route(module, "multi_scale_deformable_attention", attend)]),
}
