"""The detectors as a competent user would write them: plain layers, torchvision's ops, and the same weights.

Everything but the upload, the resize and torchvision's NMS has static shapes and no wait, so it can be compiled and
captured in CUDA graphs. An SSD is one graph, and a cascade is two with the proposals' NMS between them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import resize

from baselines import blocks, suppression
from baselines.graphs import Graphed
from baselines.layers import fold_batch_norms, plain_layers
from fastdet.errors import FastdetError
from fastdet.models import Candidates, Detector
from fastdet.models.cascade import CascadeRCNN
from fastdet.models.ssd import SSD
from fastdet.nn.backbones import HRNet
from harness.case import compiled
from harness.checks import Found

MAX_LOG_SCALE = math.log(1000 / 16)
CASCADE_STDS = ((0.1, 0.2), (0.05, 0.1), (0.033, 0.067))
ROI_BINS = 7 * 7

Wrapper = Callable[[Any], Any]


def decode(deltas: Tensor, priors: Tensor, stds: tuple[float, float], min_log_scale: float | None) -> Tensor:
    sizes = priors[..., 2:] - priors[..., :2]
    centres = priors[..., :2] + sizes * (0.5 + deltas[..., :2] * stds[0])
    halves = 0.5 * sizes * (deltas[..., 2:] * stds[1]).clamp(min_log_scale, MAX_LOG_SCALE).exp()
    return torch.cat([centres - halves, centres + halves], dim=-1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(image_sizes.flip(1).repeat(1, 2)[:, None])


class Baseline:
    """Runs eagerly, in fp32 and with its batch norms, until `optimize` is called."""

    stds: tuple[float, float]  # of the last deltas
    min_log_scale: float | None

    def __init__(self, model: Detector) -> None:
        if model.config.nms == "gaussian":
            raise FastdetError(f"the baseline has hard and linear suppression, and this {model.name} uses gaussian")
        self.config: Any = model.config
        self.device, self.dtype, self.layout = model.device, torch.float32, torch.channels_last
        self.layers = plain_layers(model).to(self.dtype, memory_format=self.layout)
        self.compiled: Wrapper = _unchanged
        self.graphed: Wrapper = _unchanged
        self._inputs: dict[object, tuple[Tensor, Tensor]] = {}

    def optimize(
        self, dtype: torch.dtype, layout: torch.memory_format, compile: bool = False, graphs: bool = False
    ) -> "Baseline":
        """Folds the batch norms, in place. The compiled regions end where a convolution reads a whole map anyway."""
        fold_batch_norms(self.layers)
        self.dtype, self.layout = dtype, layout
        self.layers.to(dtype, memory_format=layout)
        self.compiled = functools.cache(compiled) if compile else _unchanged
        self.graphed = functools.cache(Graphed) if graphs else _unchanged
        return self

    def predict(self, images: Sequence[Tensor]) -> list[Found]:
        """From uint8 images on the host to detections on the host, in each image's own pixels."""
        results = self._to_host(self.graphed(self._detect)(*self.features(*self._upload(images))))
        for found, image in zip(results, images, strict=True):
            height, width = self.config.input_size(*image.shape[1:])
            found["boxes"] = found["boxes"] * torch.tensor([image.shape[2] / width, image.shape[1] / height] * 2)
        return results

    def network(self, images: Sequence[Tensor]) -> Candidates:
        return self.compiled(self.candidates)(*self.features(*self._upload(images)))

    def postprocess(self, candidates: Candidates) -> list[Found]:
        return self._to_host(self.graphed(self._select)(*candidates))

    def features(self, pixels: Tensor, image_sizes: Tensor) -> Sequence[Tensor]:
        """The arguments of `candidates`. This part may wait for the device."""
        return pixels, image_sizes

    def candidates(self, *features: Tensor) -> Candidates:
        raise NotImplementedError

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        """The layers whose rows are four deltas and then the logits, for each prior of a cell."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The weights as the fastdet model holds them."""
        return self.layers.state_dict()

    def _upload(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Resizes the images on the device, into tensors that every batch of this shape uses."""
        sizes = [self.config.input_size(*image.shape[1:]) for image in images]
        shape = len(images), 3, *self.config.padded_size(*map(max, zip(*sizes, strict=True)))
        if shape not in self._inputs:
            self._inputs[shape] = torch.zeros(shape, device=self.device), torch.tensor(sizes, device=self.device)
        pixels, image_sizes = self._inputs[shape]
        for slot, image, (height, width) in zip(pixels, images, sizes, strict=True):
            shrinks = height < image.shape[1] or width < image.shape[2]  # or else antialiasing changes nothing
            if pixels.is_cuda:
                image = image.pin_memory().to(self.device, non_blocking=True).float()
            slot[:, :height, :width] = resize(image, [height, width], antialias=shrinks or image.is_cpu)
        return pixels, image_sizes.copy_(torch.tensor(sizes), non_blocking=True)

    def _normalize(self, pixels: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        values = (pixels / 255 - self.layers.mean.value) / self.layers.std.value
        if image_sizes is not None:
            rows = torch.arange(pixels.shape[2], device=pixels.device) < image_sizes[:, :1]
            columns = torch.arange(pixels.shape[3], device=pixels.device) < image_sizes[:, 1:]
            values = values * (rows[:, None, :, None] & columns[:, None, None, :])
        return values.to(self.dtype, memory_format=self.layout)

    def _detect(self, *features: Tensor) -> Sequence[Tensor]:
        return self._select(*self.compiled(self.candidates)(*features))

    def _select(self, *candidates: Tensor) -> Sequence[Tensor]:
        """As much of the post-processing as needs no wait, which for Soft-NMS is all of it."""
        config = self.config
        if config.nms == "hard":
            return self.compiled(self._rank)(*candidates)
        boxes, scores = self.compiled(self._passing)(*candidates)
        step, classes = self.compiled(suppression.soft_nms_step), scores.shape[2]
        picked, indices = suppression.soft_nms(boxes, scores, config.nms_iou, config.max_detections, step)
        return [suppression.as_rows(boxes.take_along_dim(indices[..., None] // classes, 1), picked, indices % classes)]

    def _decode(self, priors: Tensor, deltas: Tensor, logits: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        boxes = decode(deltas.float(), priors, self.stds, self.min_log_scale)
        return clip(boxes, image_sizes), logits.float().softmax(2)[..., 1:]

    def _rank(self, *candidates: Tensor) -> Sequence[Tensor]:
        boxes, scores = self._decode(*candidates)
        count = min(getattr(self.config, "top_k", scores.shape[1]), scores.shape[1])
        best, indices = (x.flatten(1) for x in scores.mT.contiguous().topk(count, sorted=False))
        labels = (torch.arange(best.shape[1], device=best.device) // count).expand_as(best)
        rows = suppression.as_rows(boxes.take_along_dim(indices[..., None], 1), best, labels)
        return suppression.rank(rows, self.config.score_threshold)

    def _passing(self, *candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes, and scores that are -1 where they are no candidate."""
        boxes, scores = self._decode(*candidates)
        passes = scores > self.config.score_threshold
        if (count := getattr(self.config, "top_k", scores.shape[1])) < scores.shape[1]:
            passes &= scores >= scores.topk(count, 1).values[:, -1:]
        return boxes, scores.where(passes, -1).contiguous()

    def _to_host(self, selected: Sequence[Tensor]) -> list[Found]:
        config = self.config
        if config.nms == "hard":
            kept = suppression.survivors(selected, config.nms_iou, config.max_detections)
            images: Sequence[Tensor] = torch.cat(kept).cpu().split([len(rows) for rows in kept])
        else:
            least = min(config.nms_min_score, config.score_threshold)
            images = [rows[rows[:, 4] >= least] for rows in selected[0].cpu()]
        return [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()} for rows in images]


class SsdBaseline(Baseline):
    stds, min_log_scale = (0.1, 0.2), None

    def candidates(self, *features: Tensor) -> Candidates:
        (pixels, image_sizes), layers = features, self.layers
        deltas, logits = layers.head(layers.pyramid(layers.backbone([self._normalize(pixels)])))
        return Candidates(layers.priors.value, deltas, logits, image_sizes)

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        return list(self.layers.head.predictors)


class CascadeBaseline(Baseline):
    stds, min_log_scale = CASCADE_STDS[-1], -MAX_LOG_SCALE

    def __init__(self, model: Detector) -> None:
        super().__init__(model)
        self._constants: dict[torch.Size, tuple[list[Tensor], Tensor]] = {}
        for stage in self.layers.head.stages:  # torchvision's RoIAlign puts channels first, so `fc1` should too
            stage.fc1.weight.data = stage.fc1.weight.unflatten(1, (ROI_BINS, -1)).mT.flatten(1)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            key: value.unflatten(1, (-1, ROI_BINS)).mT.flatten(1) if key.endswith(".fc1.weight") else value
            for key, value in super().state_dict().items()
        }

    def features(self, pixels: Tensor, image_sizes: Tensor) -> Sequence[Tensor]:
        stacked, geometry, *ranked = self.graphed(self._before_nms)(pixels, image_sizes)
        proposals = pixels.new_zeros(len(pixels), self.config.test_proposals, 6)
        kept = suppression.survivors(ranked, self.config.proposal_iou, self.config.test_proposals)
        for slot, rows in zip(proposals, kept, strict=True):
            slot[: len(rows)] = rows
        return stacked, geometry, proposals, image_sizes

    def candidates(self, *features: Tensor) -> Candidates:
        stacked, geometry, proposals, image_sizes = features
        boxes, all_logits = proposals[..., :4], []
        for index, stage in enumerate(self.layers.head.stages):
            pooled = blocks.stacked_roi_align(stacked, geometry, boxes).to(self.dtype)
            rows = stage.predictor(stage.fc2(stage.fc1(pooled.flatten(1)).relu_()).relu_())
            rows = rows.float().unflatten(0, boxes.shape[:2])
            all_logits.append(rows[..., 4:])
            if index < 2:
                boxes = clip(decode(rows[..., :4], boxes, CASCADE_STDS[index], self.min_log_scale), image_sizes)
        logits = torch.stack(all_logits).mean(0)
        possible = (proposals[..., 4:5] > 0) | (torch.arange(logits.shape[2], device=logits.device) == 0)
        return Candidates(boxes, rows[..., :4], logits.where(possible, -math.inf), image_sizes)

    def predictors(self) -> Sequence[nn.Conv2d | nn.Linear]:
        return [stage.predictor for stage in self.layers.head.stages]

    def _before_nms(self, pixels: Tensor, image_sizes: Tensor) -> Sequence[Tensor]:
        layers = self.layers
        levels = self.compiled(layers.neck)(self._backbone(pixels, image_sizes))
        if pixels.shape not in self._constants:
            geometry = blocks.level_geometry(levels[:4], layers.head.strides)
            self._constants[pixels.shape] = layers.rpn.anchors(levels), geometry
        anchors, geometry = self._constants[pixels.shape]
        stacked, *ranked = self.compiled(self._propose)(levels, anchors, image_sizes)
        return stacked, geometry, *ranked

    def _backbone(self, pixels: Tensor, image_sizes: Tensor) -> list[Tensor]:
        """HRNet's repeated modules are regions of their own, so that each kind is compiled once."""
        backbone, maps = self.layers.backbone, self.compiled(self._stem)(pixels, image_sizes)
        for names in backbone.stage_layers[1:] if isinstance(backbone, HRNet) else ():
            transitions, modules = (getattr(backbone, name) for name in names)
            maps = self.compiled(_add_branch)(transitions, maps)
            for module in modules:
                maps = self.compiled(module)(maps)
        return maps

    def _stem(self, pixels: Tensor, image_sizes: Tensor) -> list[Tensor]:
        backbone = self.layers.backbone
        return backbone([self._normalize(pixels, image_sizes)], stop=1 if isinstance(backbone, HRNet) else None)

    def _propose(self, levels: list[Tensor], all_anchors: list[Tensor], image_sizes: Tensor) -> Sequence[Tensor]:
        count, parts = self.config.level_proposals or self.config.test_proposals, []
        for level, (rows, anchors) in enumerate(zip(self.layers.rpn(levels), all_anchors, strict=True)):
            logits, best = rows[..., 4].topk(min(count, len(anchors)), sorted=False)
            deltas = rows[..., :4].take_along_dim(best[..., None], dim=1)
            parts.append((deltas, anchors[best], logits, torch.full_like(best, level)))
        deltas, anchors, logits, groups = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        boxes = clip(decode(deltas.float(), anchors, (1, 1), self.min_log_scale), image_sizes)
        scores = logits.float().sigmoid() * (boxes[..., 2:] > boxes[..., :2]).all(2)
        return blocks.stack_levels(levels[:4]), *suppression.rank(suppression.as_rows(boxes, scores, groups), 0)


def baseline_of(model: Detector) -> Baseline:
    if not isinstance(model, SSD | CascadeRCNN):
        raise FastdetError(f"there is no baseline for {model.name}")
    return (SsdBaseline if isinstance(model, SSD) else CascadeBaseline)(model)


def _add_branch(transitions: nn.ModuleList, maps: list[Tensor]) -> list[Tensor]:
    return [layer(x) for layer, x in zip(transitions, [*maps, maps[-1]], strict=True)]


def _unchanged(function: Any) -> Any:
    return function
