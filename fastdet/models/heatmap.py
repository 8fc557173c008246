"""Heat maps: where in an image a backbone stage or a pyramid level is most active."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.batching import evaluating, make_batch
from fastdet.inference.inputs import as_tensor
from fastdet.models.detector import Detector
from fastdet.nn.enhancement import L2Norm


def feature_maps(model: Detector, batch: Tensor, image_sizes: Tensor | None = None) -> dict[str, Tensor]:
    """Every feature map of a model by name, in the order in which they are computed.

    `stageN` is the map that the backbone's Nth stage adds, `branchN` one of HRNet's outputs, finest first, and
    `levelN` one of the maps that the heads read, finest first.

    Args:
        model: The detector, which runs in the mode that it is in.
        batch: Float `[B, 3, H, W]` RGB in 0 to 1.
        image_sizes: As for `Detector.forward`.

    Returns:
        `[B, C, h, w]` for each name.
    """
    named, maps = {}, [model.normalize(batch, image_sizes)]
    for index in range(len(model.backbone.stage_layers)):
        maps = model.backbone.run_stage(index, maps)
        named[f"stage{index + 1}"] = maps[-1]
    if model.backbone.has_branches:
        named |= {f"branch{index + 1}": x for index, x in enumerate(maps)}
    return named | {f"level{index + 1}": x for index, x in enumerate(model.pyramid(maps))}


def heat_maps(model: Detector, image: Tensor, layers: Sequence[str] | None = None) -> dict[str, Tensor]:
    """Heat maps of a model's feature maps: the L2 norm over the channels at each position.

    Args:
        model: The detector, in either mode.
        image: uint8 `[3, H, W]`.
        layers: Names as `feature_maps` gives them. By default all.

    Returns:
        For each name, fp32 `[H, W]` in 0 to 1, on the image's device.
    """
    image = as_tensor(model, image)
    with evaluating(model), _noting_lengths(model) as lengthened:
        batch, sizes = make_batch(model, [image])
        maps = feature_maps(model, batch, sizes)
    names = [layers] if isinstance(layers, str) else list(layers or maps)
    if unknown := [name for name in names if name not in maps]:
        raise FastdetError(f"{model.name} has no map {unknown[0]!r}. It has: {', '.join(maps)}")
    size = model.input_size(*image.shape[1:])
    return {name: _heat(lengthened.get(maps[name], maps[name]), batch, size, image) for name in names}


@contextmanager
def _noting_lengths(model: Detector) -> Iterator[dict[Tensor, Tensor]]:
    """An `L2Norm` gives every position one length. This yields, for each of its outputs, that with the input's."""
    lengthened: dict[Tensor, Tensor] = {}

    def note(layer: object, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        lengthened[output] = output.float() * torch.linalg.vector_norm(inputs[0].float(), dim=1, keepdim=True)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, L2Norm):
                hooks.enter_context(layer.register_forward_hook(note))
        yield lengthened


def _heat(activations: Tensor, batch: Tensor, unpadded: tuple[int, int], image: Tensor) -> Tensor:
    strength = torch.linalg.vector_norm(activations.float(), dim=1, keepdim=True)
    strength = F.interpolate(strength, batch.shape[2:], mode="bilinear")[..., : unpadded[0], : unpadded[1]]
    heat = F.interpolate(strength, image.shape[1:], mode="bilinear")[0, 0].to(image.device)
    # The floor keeps a flat map, such as a 1×1 one, from showing its rounding errors at full contrast.
    return (heat - heat.min()) / (heat.max() - heat.min()).clamp(min=1e-3 * heat.max() + 1e-12)


def draw_heat_map(image: Tensor, heat: Tensor, opacity: float = 0.5) -> Tensor:
    """Lays a heat map over an image, from blue at 0 to red at 1.

    Args:
        image: uint8 `[3, H, W]`.
        heat: Float `[H, W]` in 0 to 1.
        opacity: The opacity of the heat map, from 0 to 1.

    Returns:
        uint8 `[3, H, W]`, on the CPU.
    """
    from matplotlib import colormaps

    colours = torch.from_numpy(colormaps["turbo"](heat.cpu().numpy(), bytes=True)[..., :3]).permute(2, 0, 1)
    return torch.lerp(image.cpu().float(), colours.float(), opacity).round().byte()
