"""The matchers of MaskFormer, Mask2Former and their kin.

The costs come from the library's own functions, with the same random points. The originals then copy each image's
costs to the CPU for SciPy, whereas these routes solve the whole batch on its device and synchronise once.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from fastdet import ops
from fastdet.patching.coverage import FLOATS, FULL, Uncovered, require, require_eager, require_number, require_tensor
from fastdet.patching.padding import upload
from fastdet.patching.routes import Route
from fastdet.patching.transformers.matching import INVALID, as_indices

# From a model's module, its matcher, and one image's predicted and true masks, to the mask cost and the Dice cost.
MaskCosts = Callable[[ModuleType, Any, Tensor, Tensor], tuple[Tensor, Tensor]]

_CLAMP = 1e10  # older releases clamp their costs to this


def _at_random_points(module: ModuleType, count: int, *masks: Tensor) -> list[Tensor]:
    points = torch.rand(1, count, 2, device=masks[0].device)
    return [module.sample_point(x[:, None], points.repeat(len(x), 1, 1), align_corners=False).squeeze(1) for x in masks]


def _mask2former(module: ModuleType, matcher: Any, predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    pair = _at_random_points(module, matcher.num_points, predicted, true.to(predicted))
    return module.pair_wise_sigmoid_cross_entropy_loss(*pair), module.pair_wise_dice_loss(*pair)


def _oneformer(module: ModuleType, matcher: Any, predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    pair = [samples.float() for samples in _at_random_points(module, matcher.num_points, predicted, true)]
    with torch.autocast("cuda", enabled=False):
        return module.pair_wise_sigmoid_cross_entropy_loss(*pair), module.pair_wise_dice_loss(*pair)


def _maskformer(module: ModuleType, matcher: Any, predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    pair = predicted.flatten(1), interpolate(true[:, None], predicted.shape[1:]).flatten(1)
    return module.pair_wise_sigmoid_focal_loss(*pair), module.pair_wise_dice_loss(*pair)


def _covers(
    self: Any, masks_queries_logits: Any, class_queries_logits: Any, mask_labels: Any, class_labels: Any
) -> None:
    require_eager()
    require_tensor("masks_queries_logits", masks_queries_logits, (None,) * 4, FLOATS)
    require_tensor("class_queries_logits", class_queries_logits, (*masks_queries_logits.shape[:2], None), FLOATS)
    require(masks_queries_logits.numel() and class_queries_logits.numel(), "there are no images, queries or classes")
    require(len(mask_labels) == len(class_labels) == len(class_queries_logits), "the labels are for another batch")
    for masks, labels in zip(mask_labels, class_labels, strict=True):
        require_tensor("an image's mask_labels", masks, (None,) * 3, FLOATS)
        require_tensor("an image's class_labels", labels, (len(masks),), (torch.int64,))
    for value in (self.cost_mask, self.cost_class, self.cost_dice):
        require_number("one of the matcher's weights", value, -1e38)


@torch.no_grad()
def _match(
    module: str,
    mask_costs: MaskCosts,
    self: Any,
    masks_queries_logits: Tensor,
    class_queries_logits: Tensor,
    mask_labels: Sequence[Tensor],
    class_labels: Sequence[Tensor],
) -> Any:
    device = masks_queries_logits.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state, costs = generator.get_state(), []
    for predicted, logits, true, labels in zip(
        masks_queries_logits, class_queries_logits, mask_labels, class_labels, strict=True
    ):
        probabilities = logits.softmax(-1)[:, labels]
        mask, dice = mask_costs(sys.modules[module], self, predicted, true)
        costs.append((self.cost_mask * mask - self.cost_class * probabilities + self.cost_dice * dice).T)
    cost = pad_sequence(costs, batch_first=True).mT
    found: Any = Uncovered(INVALID)  # SciPy takes no bf16, and ties are common in fp16
    if cost.dtype in FULL:
        counts = upload(np.array([len(labels) for labels in class_labels]), device)
        found = as_indices(ops.linear_assignment(cost, counts)[None], (cost.abs() <= _CLAMP).all())
    if isinstance(found, Uncovered):
        generator.set_state(state)  # so that the original draws the points that it would have drawn
    return found


def _route(model: str, prefix: str, mask_costs: MaskCosts, *helpers: str) -> Route:
    module = f"transformers.models.{model}.modeling_{model}"
    run = functools.partial(_match, module, mask_costs)
    return Route(f"{module}:{prefix}HungarianMatcher.forward", _covers, run, helpers)


ROUTES = [
    _route("maskformer", "MaskFormer", _maskformer),
    _route("mask2former", "Mask2Former", _mask2former),
    _route("oneformer", "OneFormer", _oneformer, ":maybe_autocast"),
    _route("eomt", "Eomt", _mask2former),
    _route("eomt_dinov3", "EomtDinov3", _mask2former),
    _route("videomt", "Videomt", _mask2former),
]
