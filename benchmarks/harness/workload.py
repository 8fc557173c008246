"""What fps.py runs: a model, and as many images as its time allows."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from baselines.detectors import Baseline, CascadeBaseline, baseline_of
from fastdet import models
from fastdet.models import Detector
from harness.weights import background_shift, rescale_layers, vary_norms

CANDIDATES = 3000  # an image, as a trained SSD gives
MAX_IMAGES = 32
LOGIT_STD = 2.0


def untrained(name: str) -> Detector:
    """With the classes of the model's paper: RTTS has 5, VOC 20."""
    torch.manual_seed(0)
    return vary_norms(models.create(name, num_classes=5 if "cascade" in name else 20)).eval()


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
        logits.append(baseline.network([image]).logits[0].cpu())
        if (time.perf_counter() - start) * (len(chosen) + 1) / len(chosen) > seconds:
            break
    if calibrate:
        shift = background_shift(torch.cat(logits), 0, model.config.score_threshold, CANDIDATES * len(chosen))
        for layer in baseline.predictors():
            _rows(layer.bias, model.config)[:, 4] += shift
        model.load_state_dict(baseline.state_dict())
    return chosen


def batches_of(model: Detector, images: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Full batches of images that pad to the same shape, so that no side pads more. Images repeat to fill the last."""
    groups = defaultdict(list)
    for image in images:
        groups[model.padded_size(*model.input_size(*image.shape[1:]))].append(image)
    for group in groups.values():
        for start in range(0, len(group), size):
            yield [group[index % len(group)] for index in range(start, start + size)]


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
