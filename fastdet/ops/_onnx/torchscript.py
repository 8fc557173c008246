"""Registers the drop-in ops' translations with the exporter that is built on TorchScript (`dynamo=False`)."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from fastdet.ops._onnx import resampling, suppression
from fastdet.ops._onnx.graph import DOUBLE, FLOAT, HALF, Value

TRANSLATIONS = (suppression.nms, suppression.batched_nms, suppression.soft_nms, resampling.roi_align)
_OUTPUTS = {"TopK": 2, "Unique": 4}
_ONNX_TYPES = {"Float": FLOAT, "Double": DOUBLE, "Half": HALF}
_KINDS = {int: "i", float: "f", str: "s", list: "i"}
_CONSTANTS: dict[Any, Any] = {int: "i", float: "f", bool: "b"}  # as `parse_args` names them


class _Graph:
    """The translations are written for opset 18. This exporter goes back to 11, where a few operators differ."""

    def __init__(self, context: Any) -> None:
        self.context, self.opset = context, context.opset

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return partial(self._add, name)

    def _add(self, name: str, *inputs: Value, **attributes: Any) -> Value:
        if self.opset < 13 and name in ("ReduceSum", "Squeeze", "Unsqueeze"):
            inputs, attributes["axes"] = inputs[:1], inputs[1]
        if self.opset < 15 and name == "CastLike":
            name, inputs, attributes["to"] = "Cast", inputs[:1], _ONNX_TYPES[inputs[1].type().scalarType() or "Float"]
        if self.opset < 16 and name == "RoiAlign" and attributes.pop("coordinate_transformation_mode") == "half_pixel":
            raise ValueError(f"roi_align with aligned=True needs opset_version=16 or more, got {self.opset}")
        typed = {f"{key}_{_KINDS[type(value)]}": value for key, value in attributes.items()}
        return self.context.op(name, *map(self._value, inputs), outputs=_OUTPUTS.get(name, 1), **typed)

    def is_double(self, value: Value) -> bool:
        return value.type().scalarType() == "Double"

    def call(self, function: Any, *inputs: Value) -> tuple[Value, ...]:
        outputs = len(function.to_function_proto().output)
        return self.context.onnxscript_op(function, *map(self._value, inputs), outputs=outputs)

    def _value(self, value: Value) -> Value:
        return value if isinstance(value, torch.Value) else self.context.op("Constant", value_t=torch.tensor(value))


def _translate(translation: Callable[..., Any], context: Any, *values: Value) -> Value:
    """Gives `translation` a Python constant for each of its numeric parameters, and None for a missing value."""
    _, *parameters = inspect.signature(translation).parameters.values()

    @torch.onnx.symbolic_helper.parse_args(*(_CONSTANTS.get(each.annotation, "v") for each in parameters))
    @wraps(translation)  # `parse_args` reads the parameters' names
    def translate(context: Any, *arguments: Any) -> Value:
        given = [None if isinstance(each, torch.Value) and each.node().mustBeNone() else each for each in arguments]
        return translation(_Graph(context), *given)

    return translate(context, *values)


def register() -> None:
    """Does nothing if this torch no longer has the exporter."""
    onnx = sys.modules["torch.onnx"]  # while it is being imported, it is not yet an attribute of torch
    if not hasattr(onnx, "register_custom_op_symbolic"):
        return
    for translation in TRANSLATIONS:
        onnx.register_custom_op_symbolic(f"fastdet::{translation.__name__}", partial(_translate, translation), 11)
