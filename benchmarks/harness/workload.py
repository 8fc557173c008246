"""What fps.py runs: a model, and as many images as its time allows."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from baselines.detectors import Baseline, CascadeBaseline, baseline_of
from fastdet import models
from fastdet.models import Detector
from harness.inputs import generated_image
from harness.weights import background_shift, rescale_layers, vary_norms

MODELS = ("afe-ssd300", "rmfe-ssd300", "hr-cascade-rcnn-w40")
FULL_BATCH = 8
CANDIDATES = 3000  # an image, as a trained SSD gives
MAX_IMAGES = 32
LOGIT_STD = 2.0


def untrained(name: str) -> Detector:
    """With the classes of the model's paper: RTTS has 5, VOC 20."""
    torch.manual_seed(0)
    return vary_norms(models.create(name, num_classes=5 if "cascade" in name else 20)).eval()


@torch.no_grad()
def choose_images(model: Detector, images: Iterable[Tensor], seconds: float, calibrate: bool) -> list[Tensor]:
    """The first images, as many as the baseline gets through in `seconds`.

    With `calibrate`, the model's weights are rescaled to act like trained ones on these images, and its background
    bias is set so that `CANDIDATES` an image pass the score threshold.
    """
    baseline = baseline_of(model)
    chosen: list[Tensor] = []
    logits: list[Tensor] = []
    start = time.perf_counter()
    for image in itertools.islice(images, MAX_IMAGES):
        if calibrate and not chosen:
            rescale_layers(baseline.layers, partial(baseline.network, [image]), _head_deviations(baseline))
            start = time.perf_counter()
        chosen.append(image)
        rows = baseline.network([image]).logits[0].cpu()
        logits.append(rows[rows[:, -1] > -math.inf])  # without the rows that pad a cascade's proposals
        if (time.perf_counter() - start) * (len(chosen) + 1) / len(chosen) > seconds:
            break
    if calibrate:
        shift = background_shift(torch.cat(logits), 0, model.config.score_threshold, CANDIDATES * len(chosen))
        for layer in baseline.predictors():
            _rows(layer.bias, model.config)[:, 4] += shift
        model.load_state_dict(baseline.state_dict())
    return chosen


def commonest_shape(model: Detector, images: Iterable[Tensor]) -> list[Tensor]:
    """Of the first images, those that pad to the commonest shape. Each shape costs a peer a compilation."""
    groups = defaultdict(list)
    for image in itertools.islice(images, 2 * MAX_IMAGES):
        groups[model.padded_size(*model.input_size(*image.shape[1:]))].append(image)
    return max(groups.values(), key=len)


def batches_of(images: Sequence[Tensor], size: int) -> list[list[Tensor]]:
    """Full batches. Images repeat to fill the last."""
    return [[images[i % len(images)] for i in range(start, start + size)] for start in range(0, len(images), size)]


def generated_images(count: int) -> list[Tensor]:
    """Pictures of one aspect ratio in four sizes."""
    torch.manual_seed(0)
    return [generated_image(480 - 24 * (index % 4), 800 - 40 * (index % 4)) for index in range(count)]


def _head_deviations(baseline: Baseline) -> dict[nn.Module, Tensor]:
    """Deltas of the size that their coders expect, and logits that spread the scores."""
    heads: dict[nn.Module, Tensor] = {}
    for layer in baseline.predictors():
        heads[layer] = torch.full((len(layer.weight),), LOGIT_STD)
        _rows(heads[layer], baseline.config)[:, :4] = 1
    if isinstance(baseline, CascadeBaseline):
        rpn = baseline.layers.rpn
        heads[rpn.predictor] = torch.tensor([0.2, 0.2, 0.2, 0.2, 1]).repeat(rpn.anchors_per_cell)
    return heads


def _rows(values: Any, config: models.DetectorConfig) -> Tensor:
    return values.view(-1, 5 + config.num_classes)
