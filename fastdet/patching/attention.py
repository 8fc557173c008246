"""Deformable attention under the parameters' names that mmcv, Ultralytics and transformers all use."""

from typing import Any

from torch import Tensor

from fastdet import ops


def attend(value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
    pairs = value_spatial_shapes.tolist() if isinstance(value_spatial_shapes, Tensor) else value_spatial_shapes
    shapes = [(int(height), int(width)) for height, width in pairs]
    return ops.deformable_attention(value, shapes, sampling_locations, attention_weights)
