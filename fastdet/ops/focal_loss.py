"""The sigmoid focal loss, with one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops._script import script_form
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.focal_loss import in_result_dtype, prepared
from fastdet.ops.reference.losses import MEAN, UNREDUCED, Reduction, reduction_number

_INPUTS = "Tensor inputs, Tensor targets, float alpha, float gamma, int reduction, Tensor? weight"

_loss = define(f"sigmoid_focal_loss({_INPUTS}) -> Tensor")
_loss_backward = define(f"sigmoid_focal_loss_backward(Tensor grad, {_INPUTS}, bool wants_targets) -> (Tensor, Tensor)")


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: Reduction = "none",
    *,
    weight: Tensor | None = None,
) -> Tensor:
    """The focal loss, `α_t (1 - p_t)^γ` times the cross-entropy, of each logit. Gradients reach all float tensors.

    Args:
        inputs: Float logits of any shape. They must be `[..., C]` if `targets` are labels or `weight` is per row.
        targets: Values from 0 to 1 in the shape of `inputs`, of any dtype. Or integer labels `[...]`, where `C` means
            the background. Any label outside 0 to `C` makes its row NaN.
        alpha: From 0 to 1, the weight of positives. Negatives get `1 - alpha`. With -1, both get 1.
        gamma: The exponent, not negative. If it is 0 and `targets` are not labels, torch's own binary cross-entropy
            computes the loss, weighted by `alpha`.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of logits whatever their weights. With no
            logits it is 0.
        weight: Float or bool: `[...]` for each row, or with as many dimensions as `inputs`, and broadcast to it. Where
            it is 0, loss and gradient are 0 whatever the logit and the target hold.

    Returns:
        The shape of `inputs` or a scalar, in the wider dtype of `inputs` and `targets`. Under autocast, at least fp32.
    """
    is_cross_entropy = gamma == 0 and targets.shape == inputs.shape  # which then equals torch's, bit for bit
    if is_cross_entropy or not has_kernels(inputs) or torch.onnx.is_in_onnx_export():
        return reference.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction, weight=weight)
    return _with_kernels(inputs, targets, alpha, gamma, reduction, weight)


@script_form(sigmoid_focal_loss)
def _with_kernels(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    weight: Tensor | None = None,
) -> Tensor:
    inputs, targets, weight = prepared(inputs, targets, alpha, weight)
    return in_result_dtype(_loss(inputs, targets, alpha, gamma, reduction_number(reduction), weight), inputs)


@torch.library.register_fake("fastdet::sigmoid_focal_loss")
def _fake(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: int, weight: Tensor | None) -> Tensor:
    require_one_device(inputs=inputs, targets=targets, weight=weight)
    return inputs.new_empty(inputs.shape if reduction == UNREDUCED else (), dtype=box_precision(inputs))


@torch.library.register_fake("fastdet::sigmoid_focal_loss_backward")
def _fake_backward(grad: Tensor, inputs: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, weight, wants_targets = rest
    require_one_device(grad=grad, inputs=inputs, targets=targets, weight=weight)
    return inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape if wants_targets else (0,))


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    logits, targets, ctx.alpha, ctx.gamma, ctx.reduction, weight = inputs
    ctx.save_for_backward(logits, targets, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    inputs, targets, weight = ctx.saved_tensors
    _, wants_targets, *_, wants_weight = ctx.needs_input_grad
    arguments = inputs, targets, ctx.alpha, ctx.gamma
    grad_inputs, grad_targets = _loss_backward(grad, *arguments, ctx.reduction, weight, wants_targets)
    grad_weight = None
    if wants_weight:
        losses = _loss(*arguments, UNREDUCED, None)
        losses = torch.where((weight != 0) | losses.isfinite(), losses, 0)
        grad_weight = (grad * losses / (inputs.numel() if ctx.reduction == MEAN else 1)).sum_to_size(weight.shape)
    return grad_inputs, grad_targets if wants_targets else None, None, None, None, grad_weight


_loss.register_gradient(_backward, _setup_context)
_loss_backward.refuse_gradient("sigmoid_focal_loss")
