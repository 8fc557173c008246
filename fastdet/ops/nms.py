"""Non-maximum suppression: hard and soft, of one list of boxes or of a whole batch."""

from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, comparable_labels, constant, require_one_device
from fastdet.ops._library import define, has_kernels, library
from fastdet.ops._script import script_form
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.nms import SoftMethod, SuppressionMethod, result_type

if TYPE_CHECKING:
    import numpy as np

Array = TypeVar("Array", Tensor, "np.ndarray")

METHODS = ("hard", "linear", "gaussian", "naive")

_nms = define("nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor", waits=True)
_batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor", waits=True
)
_soft_nms = define(
    "soft_nms(Tensor boxes, Tensor scores, float iou_threshold, float sigma, float min_score, int method, int offset, "
    "Tensor? idxs, SymInt? max_output) -> (Tensor scores, Tensor keep)",
    waits=True,
)
_BATCH_INPUTS = (
    "Tensor boxes, Tensor scores, float score_threshold, float iou_threshold, SymInt max_detections, int method, "
    "float sigma, float min_score, SymInt? top_k, bool class_agnostic=False"
)
_DETECTIONS = "Tensor boxes, Tensor scores, Tensor labels, Tensor counts"
_multiclass_nms = define(f"multiclass_nms({_BATCH_INPUTS}) -> ({_DETECTIONS})")
_multiclass_nms_with_indices = define(
    f"multiclass_nms_with_indices({_BATCH_INPUTS}) -> ({_DETECTIONS}, Tensor indices)"
)
# Their float results have no gradient.
library.impl("soft_nms", torch.library.fallthrough_kernel, "Autograd")
library.impl("multiclass_nms", torch.library.fallthrough_kernel, "Autograd")
library.impl("multiclass_nms_with_indices", torch.library.fallthrough_kernel, "Autograd")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Greedy NMS: keeps each box unless a kept box with a higher score overlaps it by more than `iou_threshold`.

    A box with a NaN score or a non-finite coordinate is never kept and suppresses nothing.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`, float or integer, with any strides.
        scores: `[N]`, float or integer. Its dtype need not be that of `boxes`.
        iou_threshold: A kept box suppresses the lower-scoring boxes whose IoU with it is above this.

    Returns:
        `[K]` int64 indices, best first. Equal scores go by index.
    """
    if not torch.jit.is_scripting() and not has_kernels(boxes):
        return reference.nms(boxes, scores, iou_threshold)
    return _nms(constant(boxes), constant(scores, torch.float64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """As `nms`, but boxes suppress each other only within their class.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`, float or integer, with any strides.
        scores: `[N]`, float or integer.
        idxs: `[N]` classes, of any real dtype and value.
        iou_threshold: A kept box suppresses the lower-scoring boxes of its class whose IoU with it is above this.

    Returns:
        `[K]` int64 indices, best first over all classes. Equal scores go by index.
    """
    # torchvision takes `torch.tensor([])` for no boxes, and then looks at no other argument.
    if (boxes.dim() == 1 or scores is None or idxs is None or iou_threshold is None) and boxes.numel() == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    if not torch.jit.is_scripting() and not has_kernels(boxes):
        return reference.batched_nms(boxes, scores, idxs, iou_threshold)
    return _batched_nms(constant(boxes), constant(scores, torch.float64), comparable_labels(idxs), iou_threshold)


def soft_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: SoftMethod = "linear",
    offset: int = 0,
    *,
    idxs: Array | None = None,
    max_output: int | None = None,
) -> tuple[Array, Array]:
    """Soft-NMS: picks the best box that is left, lowers the scores of those that it overlaps, and repeats.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`, float or integer. NumPy boxes give NumPy results.
        scores: `[N]`, float or integer.
        iou_threshold: The minimum IoU at which `"linear"` and `"naive"` lower a score.
        sigma: The σ of `"gaussian"`.
        min_score: A box is dropped once its score falls below this.
        method: Each picked box multiplies the other boxes' scores by `1 - IoU` (`"linear"`), 0 (`"naive"`) or
            `exp(-IoU² / sigma)` (`"gaussian"`).
        offset: 1 adds a pixel to every width and height.
        idxs: `[N]` classes, of any real dtype and value. A pick then affects only its own class.
        max_output: Stops after this many boxes are picked. They are the first rows of the full result.

    Returns:
        `dets` and `keep`, in the order picked. `dets` is `[K, 5]`, each box and its score when it was picked, with no
        gradient. Its dtype holds both, and integers count as fp32. `keep` is `[K]` int64 indices.
    """
    classes = None if idxs is None else _tensor(idxs)
    dets, keep = _scriptable_soft_nms(
        _tensor(boxes), _tensor(scores), iou_threshold, sigma, min_score, method, offset, classes, max_output
    )
    return (dets, keep) if isinstance(boxes, Tensor) else (dets.numpy(), keep.numpy())


@script_form(soft_nms)
def _scriptable_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    number = 1 + choice("method", method, ("linear", "gaussian", "naive"))
    if not torch.jit.is_scripting() and not has_kernels(boxes):
        name = cast(SoftMethod, method)
        return reference.soft_nms(
            boxes, scores, iou_threshold, sigma, min_score, name, offset, idxs=idxs, max_output=max_output
        )
    corners, ranked, labels = (
        constant(boxes),
        constant(scores, torch.float64),
        None if idxs is None else comparable_labels(idxs),
    )
    decayed, keep = _soft_nms(corners, ranked, iou_threshold, sigma, min_score, number, offset, labels, max_output)
    dtype = torch.promote_types(corners.dtype, result_type(scores))
    return torch.cat([corners.index_select(0, keep).to(dtype), decayed[:, None].to(dtype)], dim=1), keep


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    method: SuppressionMethod = "hard",
    sigma: float = 0.5,
    min_score: float = 1e-3,
    top_k: int | None = None,
    class_agnostic: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, ...]:
    """Turns a batch's predictions into detections of a static shape, by suppression within or across classes.

    Args:
        boxes: `[B, N, 4]`, or `[B, N, C, 4]` with a box for each class, as `(x1, y1, x2, y2)`, float or integer.
        scores: `[B, N, C]`, with no background column. A slice such as `probabilities[..., 1:]` is read in place.
        score_threshold: Only scores above this take part.
        iou_threshold: As for `nms` or `soft_nms`.
        max_detections: `M`, the number of rows returned for each image.
        method: `"hard"` for `nms`, or one of the methods of `soft_nms`.
        sigma: As for `soft_nms`.
        min_score: As for `soft_nms`. `"hard"` ignores it.
        top_k: Only this many of each class's highest scores take part. By default all do.
        class_agnostic: Candidates of different classes suppress each other too, even two from the same row of `scores`.
        return_indices: Also returns `indices [B, M]`, int64: each detection's row of the input, or -1 past the count.
            Use them to gather the detections' masks or keypoints.

    Returns:
        `boxes [B, M, 4]`, `scores [B, M]` after any decay, int64 `labels [B, M]` from 0, and int64 `counts [B]`. Rows
        are best first, and past an image's count they hold zeros and label -1. Boxes and scores keep a float dtype, are
        fp32 for integers, and have no gradient.
    """
    number = choice("method", method, METHODS)
    if not has_kernels(boxes):
        return reference.multiclass_nms(
            boxes,
            scores,
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            method=method,
            sigma=sigma,
            min_score=min_score,
            top_k=top_k,
            class_agnostic=class_agnostic,
            return_indices=return_indices,
        )
    corners, values = constant(boxes), constant(scores, torch.float64)
    best_boxes, best_scores, *integers = (_multiclass_nms_with_indices if return_indices else _multiclass_nms)(
        corners, values, score_threshold, iou_threshold, max_detections, number, sigma, min_score, top_k, class_agnostic
    )
    return best_boxes.to(corners.dtype), best_scores.to(result_type(scores)), *integers


def _tensor(values: "Tensor | np.ndarray") -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values.copy())


def _fake_keep(boxes: Tensor, scores: Tensor, idxs: Tensor | None) -> Tensor:
    require_one_device(boxes=boxes, scores=scores, idxs=idxs)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.register_fake("fastdet::nms")
def _fake_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _fake_keep(boxes, scores, None)


@torch.library.register_fake("fastdet::batched_nms")
def _fake_batched(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return _fake_keep(boxes, scores, idxs)


@torch.library.register_fake("fastdet::soft_nms")
def _fake_soft(boxes: Tensor, scores: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    *_, idxs, _ = options
    keep = _fake_keep(boxes, scores, idxs)
    return scores.new_empty(keep.shape, dtype=box_precision(scores)), keep


@torch.library.register_fake("fastdet::multiclass_nms")
def _fake_multiclass(
    boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float, max_detections: int, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_one_device(boxes=boxes, scores=scores)
    shape = (scores.shape[0], max_detections)
    return (
        boxes.new_empty((*shape, 4), dtype=box_precision(boxes)),
        scores.new_empty(shape, dtype=box_precision(scores)),
        scores.new_empty(shape, dtype=torch.int64),
        scores.new_empty(shape[0], dtype=torch.int64),
    )


@torch.library.register_fake("fastdet::multiclass_nms_with_indices")
def _fake_multiclass_with_indices(*arguments: Any) -> tuple[Tensor, ...]:
    detections = _fake_multiclass(*arguments)
    return *detections, torch.empty_like(detections[2])
