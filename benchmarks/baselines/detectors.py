"""The detectors as a competent user would write them: eager PyTorch, torchvision's ops, and the same weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms.v2.functional import resize

from baselines import suppression
from baselines.blocks import pyramid_roi_align
from baselines.layers import plain_layers
from fastdet.errors import FastdetError
from fastdet.models import Candidates, Detector
from fastdet.models.cascade import CascadeRCNN
from fastdet.models.ssd import SSD
from harness.checks import Found

MAX_LOG_SCALE = math.log(1000 / 16)
CASCADE_STDS = ((0.1, 0.2), (0.05, 0.1), (0.033, 0.067))
RPN_IOU = 0.7
ROI_BINS = 7 * 7


def decode(deltas: Tensor, priors: Tensor, stds: tuple[float, float], min_log_scale: float | None) -> Tensor:
    sizes = priors[..., 2:] - priors[..., :2]
    centres = priors[..., :2] + sizes * (0.5 + deltas[..., :2] * stds[0])
    halves = 0.5 * sizes * (deltas[..., 2:] * stds[1]).clamp(min_log_scale, MAX_LOG_SCALE).exp()
    return torch.cat([centres - halves, centres + halves], dim=-1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(image_sizes.flip(1).repeat(1, 2)[:, None])


class Baseline:
    stds: tuple[float, float]  # of the last deltas
    min_log_scale: float | None

    def __init__(self, model: Detector, dtype: torch.dtype, layout: torch.memory_format) -> None:
        if model.config.nms == "gaussian":
            raise FastdetError(f"the baseline has hard and linear suppression, and this {model.name} uses gaussian")
        self.config: Any = model.config
        self.device, self.dtype = model.device, dtype
        self.layout = layout
        self.layers = plain_layers(model).to(dtype, memory_format=self.layout)

    def predict(self, images: Sequence[Tensor]) -> list[Found]:
        return self.finish(self.network(images), images)

    def network(self, images: Sequence[Tensor]) -> Candidates:
        """From uint8 images on the host to deltas and logits."""
        layers = self.layers
        sizes = [layers.input_size(*image.shape[1:]) for image in images]
        padded = layers.padded_size(max(height for height, _ in sizes), max(width for _, width in sizes))
        batch = torch.empty(len(images), 3, *padded, device=self.device, dtype=self.dtype, memory_format=self.layout)
        for slot, image, (height, width) in zip(batch.zero_(), images, sizes, strict=True):
            pixels = resize(image.to(self.device), [height, width]) / 255
            slot[:, :height, :width] = (pixels - layers.mean.value) / layers.std.value
        return self.candidates(layers.pyramid(layers.backbone([batch])), torch.tensor(sizes, device=self.device))

    def postprocess(self, candidates: Candidates) -> list[Found]:
        boxes = decode(candidates.deltas.float(), candidates.priors, self.stds, self.min_log_scale)
        pairs = zip(clip(boxes, candidates.image_sizes), candidates.logits.float().softmax(2)[..., 1:], strict=True)
        return [self._suppress(*pair) for pair in pairs]

    def finish(self, candidates: Candidates, images: Sequence[Tensor]) -> list[Found]:
        """Detections on the host, in each image's own pixels."""
        results = [{key: value.cpu() for key, value in found.items()} for found in self.postprocess(candidates)]
        for found, image in zip(results, images, strict=True):
            height, width = self.layers.input_size(*image.shape[1:])
            found["boxes"] *= torch.tensor([image.shape[2] / width, image.shape[1] / height] * 2)
        return results

    def candidates(self, levels: list[Tensor], image_sizes: Tensor) -> Candidates:
        raise NotImplementedError

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        """The layers whose rows are four deltas and then the logits, for each prior of a cell."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The weights as the fastdet model holds them."""
        return self.layers.state_dict()

    def _suppress(self, boxes: Tensor, scores: Tensor) -> Found:
        config = self.config
        found = suppression.above(boxes, scores, config.score_threshold, getattr(config, "top_k", None))
        if config.nms == "hard":
            return suppression.best_survivors(found, config.nms_iou, config.max_detections)
        boxes, labels = found["boxes"], found["labels"]
        min_score = min(1e-3, config.score_threshold)
        scores, keep = suppression.soft_nms(
            boxes, found["scores"], labels, config.nms_iou, min_score, config.max_detections
        )
        return {"boxes": boxes[keep], "scores": scores, "labels": labels[keep]}


class SsdBaseline(Baseline):
    stds, min_log_scale = (0.1, 0.2), None

    def candidates(self, levels: list[Tensor], image_sizes: Tensor) -> Candidates:
        deltas, logits = self.layers.head(levels)
        return Candidates(self.layers.priors.value, deltas, logits, image_sizes)

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        return list(self.layers.head.predictors)


class CascadeBaseline(Baseline):
    stds, min_log_scale = CASCADE_STDS[-1], -MAX_LOG_SCALE

    def __init__(self, model: Detector, dtype: torch.dtype, layout: torch.memory_format) -> None:
        super().__init__(model, dtype, layout)
        self._anchors: dict[torch.Size, list[Tensor]] = {}
        for stage in self.layers.head.stages:  # torchvision's RoIAlign puts channels first, so `fc1` should too
            stage.fc1.weight.data = stage.fc1.weight.unflatten(1, (ROI_BINS, -1)).mT.flatten(1)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            key: value.unflatten(1, (-1, ROI_BINS)).mT.flatten(1) if key.endswith(".fc1.weight") else value
            for key, value in super().state_dict().items()
        }

    def candidates(self, levels: list[Tensor], image_sizes: Tensor) -> Candidates:
        proposals = self._propose(levels, image_sizes)
        counts = [len(boxes) for boxes in proposals]
        boxes, all_logits = pad_sequence(proposals, batch_first=True), []
        maps = [level.to(torch.float32).contiguous() for level in levels[:4]]  # once, where RoIAlign would each time
        images = torch.arange(len(boxes), device=self.device)[:, None, None].expand(-1, boxes.shape[1], 1)
        for index, stage in enumerate(self.layers.head.stages):
            rois = torch.cat([images, boxes], dim=2).flatten(0, 1)
            pooled = pyramid_roi_align(maps, rois, self.layers.head.strides, sampling_ratio=0).to(self.dtype)
            rows = stage.predictor(stage.fc2(stage.fc1(pooled.flatten(1)).relu_()).relu_())
            deltas, logits = rows.float().unflatten(0, boxes.shape[:2]).tensor_split([4], dim=2)
            all_logits.append(logits)
            if index < 2:
                boxes = clip(decode(deltas, boxes, CASCADE_STDS[index], self.min_log_scale), image_sizes)
        logits = torch.stack(all_logits).mean(0)
        for image, count in enumerate(counts):
            logits[image, count:, 1:] = -math.inf
        return Candidates(boxes, deltas, logits, image_sizes)

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        return [stage.predictor for stage in self.layers.head.stages]

    def _propose(self, levels: list[Tensor], image_sizes: Tensor) -> list[Tensor]:
        rpn, count = self.layers.rpn, self.config.test_proposals
        if levels[0].shape not in self._anchors:
            self._anchors[levels[0].shape] = rpn.anchors(levels)
        parts = []
        for level, (rows, anchors) in enumerate(zip(rpn(levels), self._anchors[levels[0].shape], strict=True)):
            logits, best = rows[..., 4].topk(min(count, len(anchors)))
            deltas = rows[..., :4].take_along_dim(best[..., None], dim=1).float()
            boxes = decode(deltas, anchors[best], (1, 1), self.min_log_scale)
            parts.append((boxes, logits.float().sigmoid(), torch.full_like(best, level)))
        all_boxes, all_scores, all_levels = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        proposals = []
        for boxes, scores, groups in zip(clip(all_boxes, image_sizes), all_scores, all_levels, strict=True):
            kept = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero()[:, 0]
            best = torchvision.ops.batched_nms(boxes[kept], scores[kept], groups[kept], RPN_IOU)[:count]
            proposals.append(boxes[kept[best]])
        return proposals


def baseline_of(
    model: Detector, dtype: torch.dtype = torch.float32, layout: torch.memory_format = torch.channels_last
) -> Baseline:
    if not isinstance(model, SSD | CascadeRCNN):
        raise FastdetError(f"there is no baseline for {model.name}")
    return (SsdBaseline if isinstance(model, SSD) else CascadeBaseline)(model, dtype, layout)
