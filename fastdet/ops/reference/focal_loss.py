"""The sigmoid focal loss (Lin et al., 2017) as a formula, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.losses import Reduction, expanded, reduced


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: Reduction = "none",
    *,
    weight: Tensor | None = None,
) -> Tensor:
    """See `fastdet.ops.sigmoid_focal_loss`."""
    inputs, targets, weight = prepared(inputs, targets, alpha, weight)
    dtype = box_precision(inputs)
    logits, targets = inputs.to(dtype), targets.to(dtype) if targets.is_floating_point() else _one_hot(targets, inputs)
    if weight is not None:
        padding = (weight == 0) & ~(logits.isfinite() & targets.isfinite())
        logits, targets = torch.where(padding, 0, logits), torch.where(padding, 0, targets)

    miss = targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    loss = (miss.square() if gamma == 2 else miss.clamp(min=torch.finfo(dtype).tiny) ** gamma) * entropy
    if alpha >= 0:
        loss = (alpha * targets + (1 - alpha) * (1 - targets)) * loss
    if weight is not None:
        loss = weight * torch.where(padding, 0, loss)
    return in_result_dtype(reduced(loss, reduction), inputs)


def _one_hot(labels: Tensor, inputs: Tensor) -> Tensor:
    labels, classes = labels.long()[..., None], inputs.shape[-1]
    targets = (labels == torch.arange(classes, device=labels.device)).to(box_precision(inputs))
    return torch.where((labels >= 0) & (labels <= classes), targets, torch.nan)


def prepared(
    inputs: Tensor, targets: Tensor, alpha: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensors as the op takes them: all but labels in one dtype, and weights for each row or for each logit."""
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"Invalid argument: alpha must be from 0 to 1, or -1 for no balance, got {alpha}")
    if not inputs.is_floating_point():
        raise TypeError("inputs must be floating-point logits")
    if targets.is_floating_point() or targets.dim() == inputs.dim():
        dtype = torch.promote_types(inputs.dtype, targets.dtype)
        inputs, targets = inputs.to(dtype), targets.to(dtype)
    if weight is not None:
        weight = _aligned(weight, list(inputs.shape)).to(torch.promote_types(inputs.dtype, torch.float32))
    return inputs, targets, weight


def _aligned(weight: Tensor, shape: list[int]) -> Tensor:
    result = weight
    if len(shape) > 0:
        result = weight.unsqueeze(-1) if weight.dim() < len(shape) else weight
        rows = shape[:-1]
        rows.append(1)
        shape = rows if result.size(-1) == 1 else shape
    if weight.dim() == 0 or result.dim() == len(shape):
        result = expanded(result, shape)
    if list(result.shape) != shape:
        raise ValueError(
            "weight must have a value for each row of inputs, or broadcast to inputs with as many dimensions "
            f"([1, classes] weighs the classes), got shape {list(weight.shape)}"
        )
    return result


def in_result_dtype(loss: Tensor, inputs: Tensor) -> Tensor:
    """As with torch's own losses, half precision stays so, except under autocast."""
    if loss.dtype == inputs.dtype:
        return loss
    empty = inputs.new_empty([0])  # asking `is_autocast_enabled` instead crashes TorchScript
    return loss.to(F.binary_cross_entropy_with_logits(empty, empty, reduction="none").dtype)
