"""D-FINE's losses on the distributions of a box's four sides (Peng et al., 2024), for all layers at once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.patching.coverage import FLOATS, require, require_integer, require_number, require_tensor
from fastdet.patching.transformers.pairs import Layer, Pairs, stacked

_TEMPERATURE = 5


def span_of(layers: Sequence[Layer]) -> slice | None:
    """From the first layer that has distributions to the last."""
    found = [i for i, layer in enumerate(layers) if "pred_corners" in layer]
    return slice(found[0], found[-1] + 1) if found else None


def require_distributions(self: Any, layers: Sequence[Layer]) -> None:
    require_integer("max_num_bins", self.max_num_bins, 4)
    require_number("reg_scale", self.reg_scale, 1e-3)
    require(self.max_num_bins % 2 == 0 and not self.up.requires_grad, "the bins are odd in number, or are learned")
    layers = layers[span_of(layers) or slice(0)]
    for layer in layers:
        queries = layer["logits"].shape[:2]
        require(layer["logits"].dtype != torch.float64, "the distributions are in fp64")
        for name in ("pred_corners", "teacher_corners"):
            require_tensor(name, layer.get(name), (*queries, 4 * (self.max_num_bins + 1)), (layer["logits"].dtype,))
        require_tensor("ref_points", layer.get("ref_points"), (*queries, 4), FLOATS)
        require_tensor("teacher_logits", layer.get("teacher_logits"), layer["logits"].shape, FLOATS)
        for name in ("teacher_corners", "teacher_logits"):
            require(layer[name] is layers[0][name], "the layers have different teachers")


def losses(self: Any, layers: Sequence[Layer], pairs: Pairs, overlaps: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Each layer's sum of the localisation loss, and its distillation loss. `bins` holds each bin's distance."""
    logits = stacked(layers, "pred_corners")
    sides = _sides(pairs.by_pair(stacked(layers, "ref_points").detach()), pairs.true_corners, self.reg_scale)
    fine = _between_bins(pairs.by_pair(logits).unflatten(-1, (4, -1)), sides, bins.to(sides.dtype))
    fine = (fine.sum(-1) * overlaps).where(pairs.is_real, 0).sum((1, 2))
    return fine, _distillation(logits, layers[0], pairs, overlaps).to(fine.dtype)


def _sides(references: Tensor, truth: Tensor, scale: float) -> Tensor:
    """How far each side of the true box lies outside the reference box's, in `1 / scale` of its size."""
    centres, units = references[..., :2], references[..., 2:] / scale + 1e-16
    return torch.cat([(centres - truth[..., :2]) / units, (truth[..., 2:] - centres) / units], -1) - scale / 2


def _between_bins(logits: Tensor, values: Tensor, bins: Tensor) -> Tensor:
    """The distribution focal loss: the cross-entropy with the two bins around each value, the nearer weighing more."""
    lower = (torch.searchsorted(bins, values, right=True) - 1).clamp(0, len(bins) - 2)
    share = ((values - bins[lower]) / bins.diff()[lower]).clamp(0, 1)
    chosen = logits.to(values.dtype).log_softmax(-1).gather(-1, torch.stack([lower, lower + 1], -1))
    return -torch.lerp(chosen[..., 0], chosen[..., 1], share)


def _distillation(logits: Tensor, layer: Layer, pairs: Pairs, overlaps: Tensor) -> Tensor:
    """The divergence from the last layer's distributions. Matched and other queries are averaged apart, and the two
    means are weighted by the roots of their numbers."""
    teacher = layer["teacher_corners"].detach()
    student, target = (each.unflatten(-1, (4, -1)) / _TEMPERATURE for each in (logits, teacher))
    divergence = F.kl_div(student.log_softmax(-1), target.softmax(-1).expand_as(student), reduction="none")
    matched, others = pairs.count, teacher.shape[0] * teacher.shape[1] - pairs.count
    scale = _TEMPERATURE**2 / 4 / (matched**0.5 + others**0.5)
    confidence = layer["teacher_logits"].detach().amax(-1).sigmoid() * (scale / max(others, 1) ** 0.5)
    weights = pairs.by_query(overlaps * (scale / matched**0.5), -1)
    total = (divergence.sum((-2, -1)) * weights.where(weights >= 0, confidence)).sum((1, 2))
    return total.where((logits != teacher).flatten(1).any(1), 0)
