"""Writes a detector, from pixels through suppression, as one file of standard ONNX."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.files import write_atomically
from fastdet.models import Detections, Detector
from fastdet.nn import DilatedConvChain
from fastdet.nn.folding import fold_batch_norms

OPSET = 18
MAX_PIXELS = 1 << 28  # the most pixels in a batch


def export_onnx(
    model: Detector, path: str | Path, size: tuple[int, int] | None = None, batch: int | None = 1
) -> dict[str, list[int | str]]:
    """Writes a detector as one ONNX file in fp32, for images of one size.

    The inputs and outputs are those of `model(images, image_sizes)`. A model that stretches its images, as an SSD does,
    takes no `image_sizes`. The graph cannot cut and merge tiles, so a model with `tile` is refused.

    Args:
        model: The detector, which is left as it is.
        path: The file to write, whose name ends in `.onnx`.
        size: The images' `(height, width)`. By default the largest landscape input that `model.predict` makes.
        batch: The number of images in a call, or None for any number.

    Returns:
        The shape of each of the graph's inputs, by name. A number of images that is left open is `"batch"`.
    """
    path = Path(path)
    _check_tile(model)
    _check_destination(path)
    if missing := [name for name in ("onnx", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise FastdetError(f"export needs packages that are not installed: pip install {' '.join(missing)}")
    inputs = _example_inputs(model, size, 2 if batch is None else batch)  # torch.export takes a size of 1 as fixed
    exported = _to_onnx(_for_tracing(model), inputs, dynamic_batch=batch is None)
    for key, value in {"model": model.name, "class_names": json.dumps(model.class_names)}.items():
        exported.metadata_props.add(key=key, value=value)
    write_atomically(path, exported.SerializeToString())
    return {name: [batch or "batch", *tensor.shape[1:]] for name, tensor in inputs.items()}


def _to_onnx(model: Detector, inputs: dict[str, Tensor], dynamic_batch: bool) -> Any:
    """The `onnx.ModelProto`."""
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    with _quiet():
        program = torch.onnx.export(
            model,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(Detections._fields),
            opset_version=OPSET,
            dynamic_shapes=tuple({0: "batch"} for _ in inputs) if dynamic_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # every node's stack trace, with the paths of this machine
    return program.model_proto


def _check_tile(model: Detector) -> None:
    if tile := model.config.tile:
        raise FastdetError(
            f"this model detects in tiles of {tile} pixels, and an ONNX graph cannot cut and merge them. Export the "
            f"detector of one tile with `--set tile=0`, or `model.with_options(tile=0)`, and give it {tile}×{tile} "
            "windows of your images, each resized as an image would be"
        )


def _check_destination(path: Path) -> None:
    """Before the slow part. The suffix also keeps swapped arguments from replacing a checkpoint."""
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise FastdetError(f"the output must be a file whose name ends in .onnx, got {path}")
    path.parent.mkdir(parents=True, exist_ok=True)


def _example_inputs(model: Detector, size: tuple[int, int] | None, batch: int) -> dict[str, Tensor]:
    if largest := model.config.largest_size():
        height, width = size or largest
    else:
        height, width = model.input_size(1, 1)
        if size is not None and tuple(size) != (height, width):
            raise FastdetError(f"{model.name} takes {height}×{width} images only, got a size of {size[0]}×{size[1]}")
    if min(batch, height, width) < 1 or batch * height * width > MAX_PIXELS:
        raise FastdetError(
            f"batch and size must be positive, with at most {MAX_PIXELS:,} pixels in all; got {batch}×{height}×{width}"
        )
    inputs = {"images": torch.empty(batch, 3, height, width)}  # only traced, never read
    if largest:
        inputs["image_sizes"] = torch.tensor([[height, width]] * batch)
    return inputs


def _for_tracing(model: Detector) -> Detector:
    plain = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    fold_batch_norms(plain)
    for layer in plain.modules():
        if isinstance(layer, DilatedConvChain):
            layer.implementation = "reference"  # it is exported as its reference implementation
    return plain


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs notes and deprecations about its own insides, on which a user cannot act."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "# The axis name: batch")  # which two inputs share
            yield
    finally:
        logger.setLevel(level)
