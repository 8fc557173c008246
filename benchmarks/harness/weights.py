"""Random weights that behave like trained ones.

As initialised, a deep detector's activations explode or vanish and its scores all tie. It then gives NMS an unreal
load, and comparing two implementations of it shows nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


@torch.no_grad()
def vary_norms(model: Module) -> Module:
    """Gives every BatchNorm statistics and a scale of its own. A fresh one does nothing, so its loss would not show."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.6, 1.4)
            norm.weight.uniform_(0.6, 1.4)
            norm.bias.normal_(0, 0.1)
    return model


@torch.no_grad()
def rescale_layers(model: nn.Module, run: Callable[[], object], heads: Mapping[nn.Module, float | Tensor]) -> None:
    """During one `run`, scales each convolution and linear layer so that its output has unit size.

    Each channel of a layer in `heads` is also centred, and gets the standard deviation given there.
    """

    def rescale(layer: Any, _: object, output: Tensor) -> Tensor:
        handles.pop(layer).remove()  # a layer shared between pyramid levels is set on the first
        if layer not in heads:
            gain = output.square().mean().rsqrt()
            for parameter in layer.parameters():
                parameter *= gain
            return output * gain
        channels_last = output.movedim(1, -1)
        samples = channels_last.flatten(0, -2)
        if len(samples) > 16:
            mean, spread = samples.mean(0), (samples - samples.mean(0)).std()
        else:  # too few positions to tell a channel's mean from its signal
            mean, spread = torch.zeros_like(samples[0]), samples.std()
        gain = torch.as_tensor(heads[layer]).to(output) / spread
        layer.weight.movedim(0, -1).mul_(gain)
        layer.bias.sub_(mean).mul_(gain)
        return ((channels_last - mean) * gain).movedim(-1, 1)

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)]
    handles = {layer: layer.register_forward_hook(rescale) for layer in layers}
    run()
    for handle in handles.values():
        handle.remove()


def background_shift(logits: Tensor, background: int, threshold: float, wanted: int) -> float:
    """What to add to the background's logit so that `wanted` of the other scores in `logits[N, C]` pass `threshold`."""
    others = logits.float()[:, torch.arange(logits.shape[1]) != background % logits.shape[1]]
    # A score passes while exp(logit) / threshold - sum(exp(others)) exceeds exp(background + shift).
    peak = others.amax(1, keepdim=True)
    weights = (others - peak).exp()
    room = (weights / threshold - weights.sum(1, keepdim=True)).clamp(min=1e-30)
    limits = room.log() + peak - logits[:, background, None]
    return float(limits.flatten().topk(min(wanted + 1, limits.numel())).values[-1])
