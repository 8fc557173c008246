"""torchvision: suppression, pooling, overlaps and losses; and on a CPU, its detectors' 3×3 convolutions."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.ops.conv3x3 import kernel_pays
from fastdet.patching.changes import Change, Route, Swap, covered, require_version

_OVERLAPS = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")


def _changes(torchvision: ModuleType) -> Iterator[Change]:
    require_version(torchvision, ">=0.25,<0.30")
    host = torchvision.ops
    yield Route(host, "nms", ops.nms)
    yield Route(host, "batched_nms", ops.batched_nms)
    yield Route(host, "roi_align", _roi_align)
    yield Route(host.poolers, "_multiscale_roi_align", _multiscale_roi_align)
    yield Route(host, "box_iou", _box_iou)
    for name in _OVERLAPS:
        yield Route(host, name, _overlap(getattr(ops, name)))
        yield Route(host, f"{name}_loss", _box_loss(getattr(ops, f"{name}_loss")))
    yield Route(host, "sigmoid_focal_loss", _focal_loss)
    yield Route(torchvision.models.detection.ssd.SSD, "postprocess_detections", _ssd_detections)
    yield Swap(host.Conv2dNormActivation, "forward", _convolution_block)


def _roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    return ops.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned).contiguous()


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: list[Tensor], output_size: list[int], sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor:
    if type(mapper).__name__ != "LevelMapper" or len(x_filtered) != mapper.k_max - mapper.k_min + 1:
        return NotImplemented  # its loop over the levels still reaches our roi_align
    strides, finest = [1 / scale for scale in scales], mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0)
    return ops.multiscale_roi_align(
        x_filtered, boxes, output_size, strides, sampling_ratio=sampling_ratio, aligned=False, finest_scale=finest
    ).contiguous()


def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    return _overlap(ops.box_iou)(boxes1, boxes2, fmt=fmt) if fmt in ("xyxy", "xywh", "cxcywh") else NotImplemented


def _overlap(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(op)
    def overlap(boxes1: Tensor, boxes2: Tensor, **options: Any) -> Tensor:
        lists = all(boxes.dim() >= 2 and boxes.shape[-1] == 4 for boxes in (boxes1, boxes2))
        return op(boxes1, boxes2, **options) if lists else NotImplemented

    return overlap


def _box_loss(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda boxes1, boxes2, reduction, eps: op(*torch.broadcast_tensors(boxes1, boxes2), reduction, eps)


def _focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: Any) -> Tensor:
    if targets.requires_grad or targets.shape != inputs.shape:
        return NotImplemented
    return ops.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)


def _ssd_detections(
    self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: list[tuple[int, int]]
) -> list[dict[str, Tensor]]:
    from torchvision.ops import clip_boxes_to_image

    deltas, logits = head_outputs["bbox_regression"], head_outputs["cls_logits"]
    if not covered([deltas]) or deltas.requires_grad or logits.requires_grad:  # the original's results have gradients
        return NotImplemented
    images = zip(deltas, image_anchors, image_shapes, strict=True)
    boxes = [clip_boxes_to_image(self.box_coder.decode_single(own, anchors), shape) for own, anchors, shape in images]
    *padded, counts = ops.multiclass_nms(
        torch.stack(boxes),
        logits.softmax(-1)[..., 1:],
        score_threshold=self.score_thresh,
        iou_threshold=self.nms_thresh,
        max_detections=self.detections_per_img,
        top_k=self.topk_candidates,
    )
    return [
        {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count] + 1}
        for boxes, scores, labels, count in zip(*padded, counts.tolist(), strict=True)
    ]


@functools.wraps(nn.Sequential.forward)  # whose source TorchScript then compiles
def _convolution_block(self: nn.Sequential, input: Tensor) -> Tensor:
    """The pyramids and most heads are made of these blocks, and take most of an R-CNN's time on a CPU."""
    for layer in self:
        if _suits_winograd(layer, input):
            conv: Any = layer
            layout = torch.contiguous_format if input.is_contiguous() else torch.channels_last
            input = ops.conv3x3(input, conv.weight, conv.bias).contiguous(memory_format=layout)
        else:
            input = layer(input)
    return input


def _suits_winograd(layer: nn.Module, input: Tensor) -> bool:
    if type(layer) is not nn.Conv2d or torch.is_grad_enabled() or torch.compiler.is_compiling() or not covered([input]):
        return False
    form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    hooked = nn.modules.module._has_any_global_hook() or layer._forward_hooks or layer._forward_pre_hooks
    plain = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and not hooked
    # On narrower maps the two changes of layout cost what the algorithm saves.
    return plain and min(layer.weight.shape[:2]) >= 128 and kernel_pays(input, layer.weight, is_packed=False)


PARTS = {"torchvision": _changes}
