"""transformers' matcher alone, and Deformable DETR, RT-DETR and D-FINE, with random weights."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher

from harness.case import Setting
from harness.checks import Mismatch, check_close
from harness.inputs import generated_image, object_boxes
from harness.weights import rescale_layers
from libraries import COUNTED_IMAGES, OBJECTS, Forward, Load, batch_size, inference, training_step

CLASSES = 80


def _centred_boxes(count: int, device: torch.device) -> Tensor:
    low, high = object_boxes(count, 1, 1).to(device).split(2, 1)
    return torch.cat([(low + high) / 2, high - low], 1)


def _targets(images: int, device: torch.device) -> list[dict[str, Tensor]]:
    return [
        {"boxes": _centred_boxes(OBJECTS, device), "class_labels": torch.randint(CLASSES, (OBJECTS,), device=device)}
        for _ in range(images)
    ]


def _matcher(setting: Setting) -> Load:
    def check(ours: Any, theirs: Any) -> str:
        if [[side.tolist() for side in pair] for pair in ours] != [[side.tolist() for side in pair] for pair in theirs]:
            raise Mismatch("the matches differ")
        return f"{OBJECTS} objects"

    boxes = _centred_boxes(16 * 900, setting.device).view(16, 900, 4)
    outputs = {"logits": torch.randn(16, 900, CLASSES, device=setting.device) - 3, "pred_boxes": boxes}
    return Load(partial(DeformableDetrHungarianMatcher(2, 5, 2), outputs, _targets(16, setting.device)), check, 16)


def _model(name: str, setting: Setting) -> tuple[Any, Tensor]:
    if name != "DeformableDetr":
        config, size = getattr(transformers, f"{name}Config")(num_labels=CLASSES), (640, 640)
    else:
        backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
        config = transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=CLASSES, auxiliary_loss=True)
        size = 800, 1333
    model = getattr(transformers, f"{name}ForObjectDetection")(config).to(setting.device).eval()
    batch = generated_image(*size)[None].to(setting.device) / 255
    for layer in model.modules():  # some start at zero, so that every query would sample alike
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            torch.nn.init.normal_(layer.weight, std=0.02)
    rescale_layers(torch.nn.ModuleList(_convolutions(model)), lambda: model(batch), {})
    return model, batch.repeat(batch_size(setting, 2 if name == "DeformableDetr" else 4), 1, 1, 1)


def _convolutions(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]


def _inference(name: str, setting: Setting) -> Load:
    def check(ours: Any, theirs: Any) -> str:
        check_close([ours.logits, ours.pred_boxes], [theirs.logits, theirs.pred_boxes], setting.tolerance)
        return f"{ours.logits.shape[1]} queries"

    model, batch = _model(name, setting)
    return Load(inference(setting, lambda: model(batch)), check, len(batch))


def _training(name: str, setting: Setting) -> Load:
    model, batch = _model(name, setting)
    targets = _targets(len(batch), setting.device)
    return training_step(model, lambda: model(batch, labels=targets).loss, setting, len(batch))


def small_model(name: str, **options: Any) -> Any:
    """Narrow, and by default with the usual six decoder layers."""
    stages: dict[str, Any] = {"hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "embedding_size": 8}
    stages |= {"out_features": ["stage2", "stage3", "stage4"], "layer_type": "basic"}
    options |= {"d_model": 32, "encoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    options |= {"num_labels": 3, "num_queries": 12, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if name in ("Detr", "DeformableDetr"):
        options |= {"backbone_config": transformers.ResNetConfig(**stages), "auxiliary_loss": True}
    else:
        options |= {"backbone_config": transformers.RTDetrResNetConfig(**stages), "num_denoising": 6}
        options |= {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    return getattr(transformers, f"{name}ForObjectDetection")(getattr(transformers, f"{name}Config")(**options))


def _forward(name: str) -> Forward:
    model, images = small_model(name).train(), torch.rand(COUNTED_IMAGES, 3, 64, 96)
    labels = [own | {"class_labels": own["class_labels"] % 3} for own in _targets(len(images), images.device)]
    return Forward(lambda: model(images, labels=labels), [model.model])


FORWARDS = {
    "RT-DETRv2": partial(_forward, "RTDetrV2"),
    "D-FINE": partial(_forward, "DFine"),
    "Deformable DETR": partial(_forward, "DeformableDetr"),
}
LOADS = {
    "Matcher alone, 900 queries": _matcher,
    "Deformable DETR inference": partial(_inference, "DeformableDetr"),
    "RT-DETR inference": partial(_inference, "RTDetr"),
    "Deformable DETR training step": partial(_training, "DeformableDetr"),
    "RT-DETR training step": partial(_training, "RTDetr"),
    "D-FINE training step": partial(_training, "DFine"),
}
CPU_TARGETS = {"Matcher alone, 900 queries": 2}
