"""transformers' three variants of deformable attention. Each model's file has its own copy of one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.patching.attention import attend, covers_attention, require_levels, require_samples
from fastdet.patching.coverage import require, require_integer
from fastdet.patching.routes import Route


def _covers_layer(
    value: Any, value_spatial_shapes_list: Any, sampling_locations: Any, attention_weights: Any, **unused: Any
) -> None:
    covers_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _layer(
    value: Tensor, value_spatial_shapes_list: Any, sampling_locations: Tensor, attention_weights: Tensor, **unused: Any
) -> Any:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _covers_v2(
    value: Any,
    value_spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    num_points_list: Any,
    method: Any,
) -> None:
    require(method == "default", "the sampling is not bilinear")
    levels = require_levels(value_spatial_shapes)
    is_list = isinstance(num_points_list, list | tuple)
    require(is_list and len(num_points_list) == levels, "there is not a number of points for each level")
    for count in num_points_list:
        require_integer("each of num_points_list", count, 1)
    require_samples(value, sampling_locations, attention_weights, (sum(num_points_list),))


def _attention_v2(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str,
) -> Any:
    """The levels' points lie on one axis, and their numbers may differ. Padding has no weight."""
    most = max(num_points_list)

    def by_level(samples: Tensor) -> Tensor:
        if min(num_points_list) == most:
            return samples.unflatten(3, (-1, most))
        samples = samples.to(torch.promote_types(samples.dtype, torch.float32))  # as the op would
        return torch.stack([pad(own, (0, 0, 0, most - own.shape[3])) for own in samples.split(num_points_list, 3)], 3)

    weights = by_level(attention_weights[..., None])[..., 0]
    return attend(value, value_spatial_shapes, by_level(sampling_locations), weights)


def _routes(models: str, path: str, *functions: Any) -> list[Route]:
    return [Route(f"transformers.models.{name}.modeling_{name}:{path}", *functions) for name in models.split()]


LAYERS = _routes(
    "deformable_detr grounding_dino lw_detr mm_grounding_dino omdet_turbo pp_doclayout_v2 pp_doclayout_v3 "
    "pp_doclayout_v4 rf_detr rt_detr",
    "MultiScaleDeformableAttention.forward",
    _covers_layer,
    _layer,
)
ROUTES = [
    *LAYERS,
    *_routes("d_fine deimv2 rt_detr_v2", "multi_scale_deformable_attention_v2", _covers_v2, _attention_v2),
    *_routes("mask2former oneformer", "multi_scale_deformable_attention", covers_attention, attend),
]
