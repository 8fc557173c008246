"""Registers the translations with the default exporter, which is built on `torch.export` and ONNX Script."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnxscript import opset18

from fastdet.ops import private_torch
from fastdet.ops._onnx import resampling, suppression
from fastdet.ops._onnx.graph import DOUBLE, Value

TRANSLATIONS = (
    suppression.nms,
    suppression.batched_nms,
    suppression.soft_nms,
    suppression.multiclass_nms,
    suppression.multiclass_nms_with_indices,
    resampling.roi_align,
    resampling.multiscale_roi_align,
    resampling.upsample_concat,
)


class _Graph:
    opset = 18  # the exporter converts it to the one that was asked for

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return getattr(opset18, name)

    def is_double(self, value: Value) -> bool:
        return value.dtype == DOUBLE

    def call(self, function: Any, *inputs: Value) -> tuple[Value, ...]:
        return function(*inputs)


def register() -> None:
    for translation in TRANSLATIONS:
        private_torch.register_onnx_translation(
            getattr(torch.ops.fastdet, translation.__name__).default, partial(translation, _Graph())
        )
