"""A small, seeded call of every op, written once for both `fastdet.ops` and `fastdet.ops.reference`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from fastdet.ops import ChainLayer, ChainNorm, FrozenNorm


@dataclass
class Inputs:
    """Draws the same values whatever the device and dtype, so that the reference can get them in float64."""

    device: torch.device
    stored: torch.dtype  # the dtype under test, whose rounding the values carry
    dtype: torch.dtype
    layout: torch.memory_format

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.device)

    def integers(self, below: int, *shape: int) -> Tensor:
        return (self.uniform(*shape) * below).long()

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = (torch.randn(shape, generator=self.generator) * scale).to(self.stored).to(self.device, self.dtype)
        return values.contiguous(memory_format=self.layout) if len(shape) == 4 else values

    def boxes(self, *shape: int) -> Tensor:
        corner = self.uniform(*shape, 2) * 100
        return torch.cat([corner, corner + 4 + self.uniform(*shape, 2) * 60], -1)

    def rotated_boxes(self, *shape: int) -> Tensor:
        return torch.cat(
            [self.uniform(*shape, 2) * 100, 4 + self.uniform(*shape, 2) * 60, self.uniform(*shape, 1) * 7], -1
        )

    def rois(self, count: int) -> Tensor:
        return torch.cat([self.integers(2, count, 1), self.boxes(count)], 1)

    def leaf(self, tensor: Tensor) -> Tensor:
        """Marks a tensor whose gradient is compared too."""
        self.leaves.append(tensor.requires_grad_())
        return tensor

    def features(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.leaf(self.normal(*shape, scale=scale))


Case = Callable[[ModuleType, Inputs], Tensor | tuple[Tensor, ...]]


def _multiclass_nms(ops: ModuleType, x: Inputs, method: str) -> tuple[Tensor, ...]:
    boxes, scores = x.boxes(2, 700), x.uniform(2, 700, 3)
    return ops.multiclass_nms(
        boxes,
        scores,
        score_threshold=0.4,
        iou_threshold=0.45,
        max_detections=60,
        method=method,
        return_indices=method == "hard",
    )


def _multiclass_nms_rotated(ops: ModuleType, x: Inputs) -> tuple[Tensor, ...]:
    options = {"score_threshold": 0.4, "iou_threshold": 0.6, "max_detections": 60, "kind": "probiou", "rule": "fast"}
    return ops.multiclass_nms_rotated(x.rotated_boxes(2, 100), x.uniform(2, 100, 3), **options)


def _roi_align_rotated(ops: ModuleType, x: Inputs) -> Tensor:
    rois = torch.cat([x.integers(2, 12, 1), x.rotated_boxes(12)], 1)
    return ops.roi_align_rotated(x.features(2, 24, 12, 14), rois, 7, 0.125, 2)


def _match_priors(ops: ModuleType, x: Inputs, force: str) -> Tensor:
    counts = torch.tensor([9, 0, 4], device=x.device)
    return ops.match_priors(x.boxes(1500), x.boxes(3, 9), counts, positive_iou=0.6, negative_iou=0.4, force=force)


def _linear_assignment(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.linear_assignment(x.uniform(3, 12, 140), torch.tensor([9, 0, 140], device=x.device))


def _dense_assignment(ops: ModuleType, x: Inputs, cost: str | None) -> tuple[Tensor, ...]:
    predictions = x.uniform(2, 300, 4), x.boxes(2, 300), x.uniform(300, 2) * 160
    truth = x.boxes(2, 9), x.integers(4, 2, 9), torch.tensor([9, 4], device=x.device)
    if cost is None:
        return ops.task_aligned_assign(*predictions, *truth, min_size=16, keep=7)
    return ops.dynamic_k_assign(*predictions, 8 + 8 * x.integers(2, 300), *truth, cost=cost)


def _multibox_losses(ops: ModuleType, x: Inputs) -> Tensor:
    truth = x.boxes(300), x.boxes(2, 5), x.integers(20, 2, 5), x.integers(7, 2, 300) - 2
    return torch.stack(ops.multibox_losses(x.features(2, 300, 4), x.features(2, 300, 21), *truth))


def _overlaps(ops: ModuleType, x: Inputs, name: str) -> Tensor:
    return getattr(ops, name)(x.leaf(x.boxes(2, 300)), x.leaf(x.boxes(2, 37)))


def _overlap_loss(ops: ModuleType, x: Inputs, name: str) -> Tensor:
    return getattr(ops, name)(x.leaf(x.boxes(300)), x.leaf(x.boxes(300)))


def _probiou(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.box_iou_rotated(x.leaf(x.rotated_boxes(2, 140)), x.leaf(x.rotated_boxes(2, 37)), kind="probiou")


def _focal_loss_of_labels(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.sigmoid_focal_loss(x.features(301, 21, scale=4), x.integers(22, 301), weight=x.uniform(301))


def _focal_loss_of_soft_targets(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.sigmoid_focal_loss(x.features(301, 21, scale=4), x.leaf(x.uniform(301, 21)), 0.4, 1.5, "mean")


def _multiscale_roi_align(ops: ModuleType, x: Inputs) -> Tensor:
    levels = [x.features(2, 24, 160 // stride, 168 // stride) for stride in (4, 8, 16)]
    return ops.multiscale_roi_align(levels, x.rois(30), 7, [4, 8, 16], finest_scale=12)


def _deformable_attention(ops: ModuleType, x: Inputs) -> Tensor:
    value, weights = x.features(2, 19 * 22 + 5 * 6, 3, 32), x.features(2, 70, 3, 2, 4)
    locations = x.leaf(x.uniform(2, 70, 3, 2, 4, 2) * 1.2 - 0.1)
    return ops.deformable_attention(value, [(19, 22), (5, 6)], locations, weights)


def _decode_boxes(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.decode_boxes(x.features(2, 300, 4), x.boxes(300), 60 + x.integers(80, 2, 2), stds=(0.1, 0.2))


def _prepare_images(ops: ModuleType, x: Inputs) -> Tensor:
    images = [x.integers(256, 3, 70, 150).byte(), x.integers(256, 19, 11, 3).byte().permute(2, 0, 1)]
    options = {"dtype": x.dtype, "memory_format": x.layout, "channels": 8}
    options |= {"color_steps": x.uniform(2, 2, 13) * 0.5 - 0.05, "color_regions": x.integers(9, 2, 4).cumsum(1) * 2}
    return ops.prepare_images(images, [(30, 47), (40, 23)], mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25), **options)


def _residual_epilogue(ops: ModuleType, x: Inputs) -> Tensor:
    norm = FrozenNorm(x.normal(24), x.normal(24).abs() + 0.5, x.features(24), x.features(24))
    input, *residuals = (x.features(2, 24, 20 // factor, 28 // factor) for factor in (1, 1, 2, 4))
    return ops.conv_epilogue(input, norm=norm, residuals=residuals, relu=True)


def _pooled_epilogue(ops: ModuleType, x: Inputs) -> Tensor:
    return ops.conv_epilogue(x.features(2, 24, 19, 22), x.features(24), relu=True, pool=True, ceil_mode=True)


def _chain(ops: ModuleType, x: Inputs, training: bool) -> Tensor:
    def norm(channels: int) -> ChainNorm:
        mean, variance = x.normal(channels, scale=0.1), x.normal(channels).abs() + 0.5
        return ChainNorm(mean, variance, x.features(channels), x.features(channels), training)

    layers = [
        ChainLayer(
            norm(width), x.features(48, width, 1, 1, scale=0.1), norm(48), x.features(12, 48, 3, 3, scale=0.05), i
        )
        for i, width in enumerate((40, 52, 64), start=1)
    ]
    return ops.dilated_conv_chain(x.features(2, 40, 9, 10), layers, x.features(40, 76, 1, 1, scale=0.1), x.features(40))


_PENALISED = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")

# Their reference runs in float32 too, since which box passes a threshold depends on the precision.
BOX_CASES: dict[str, Case] = {
    "nms": lambda ops, x: ops.nms(x.boxes(1500), x.uniform(1500), 0.5),
    "batched_nms": lambda ops, x: ops.batched_nms(x.boxes(700), x.uniform(700), x.integers(5, 700), 0.5),
    "soft_nms": lambda ops, x: ops.soft_nms(x.boxes(300), x.uniform(300), 0.3, min_score=0.05),
    "multiclass_nms, hard": partial(_multiclass_nms, method="hard"),
    "multiclass_nms, linear": partial(_multiclass_nms, method="linear"),
    "nms_rotated": lambda ops, x: ops.nms_rotated(x.rotated_boxes(300), x.uniform(300), 0.4),
    "multiclass_nms_rotated": _multiclass_nms_rotated,
    "match_priors, bipartite": partial(_match_priors, force="bipartite"),
    "match_priors, best": partial(_match_priors, force="best"),
    "sample_matches": lambda ops, x: ops.sample_matches(x.integers(4, 2, 3000) - 2, 64, 0.25, keys=x.uniform(2, 3000)),
    "encode_boxes": lambda ops, x: ops.encode_boxes(x.leaf(x.boxes(2, 300)), x.leaf(x.boxes(300)), stds=(0.1, 0.2)),
    "linear_assignment": _linear_assignment,
    "task_aligned_assign": partial(_dense_assignment, cost=None),
    "dynamic_k_assign, yolox": partial(_dense_assignment, cost="yolox"),
    "dynamic_k_assign, rtmdet": partial(_dense_assignment, cost="rtmdet"),
    "hard_negative_mask": lambda ops, x: ops.hard_negative_mask(x.uniform(2, 3000), x.integers(21, 2, 3000) // 20 - 1),
    **{name: partial(_overlaps, name=name) for name in ("box_iou", *_PENALISED)},
    **{f"{name}_loss": partial(_overlap_loss, name=f"{name}_loss") for name in _PENALISED},
    "box_iou_rotated, polygon": lambda ops, x: ops.box_iou_rotated(x.rotated_boxes(2, 37), x.rotated_boxes(2, 140)),
    "box_iou_rotated, probiou": _probiou,
    "probiou_loss": lambda ops, x: ops.probiou_loss(x.leaf(x.rotated_boxes(300)), x.leaf(x.rotated_boxes(300))),
    "sigmoid_focal_loss, labels": _focal_loss_of_labels,
    "sigmoid_focal_loss, soft targets": _focal_loss_of_soft_targets,
    "multibox_losses": _multibox_losses,
    "decode_boxes": _decode_boxes,
}

# Checked in each layout, in full and in half precision.
FEATURE_CASES: dict[str, Case] = {
    "prepare_images": _prepare_images,
    "roi_align": lambda ops, x: ops.roi_align(x.features(2, 24, 40, 42), x.rois(30), 7, 0.25, 2),
    "multiscale_roi_align": _multiscale_roi_align,
    "roi_align_rotated": _roi_align_rotated,
    "deformable_attention": _deformable_attention,
    "upsample_concat": lambda ops, x: ops.upsample_concat([x.features(2, 16, 19, 19), x.features(2, 24, 10, 10)]),
    "dilated_conv_chain, running statistics": partial(_chain, training=False),
    "dilated_conv_chain, batch statistics": partial(_chain, training=True),
    "conv_epilogue, norm and residuals": _residual_epilogue,
    "conv_epilogue, bias and pool": _pooled_epilogue,
    "conv3x3": lambda ops, x: ops.conv3x3(x.features(2, 18, 13, 14), x.features(20, 18, 3, 3), x.features(20)),
}
