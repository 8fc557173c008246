"""torchvision's SSD300 and MMDetection's Cascade R-CNN as they ship, with random weights that act like trained ones.

Nothing is downloaded. Each can `save` a checkpoint in the format that its project publishes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from harness.checks import Found
from harness.weights import background_shift, rescale_layers, vary_norms

MMDET_CONFIGS = {
    "cascade-rcnn-r50": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "hr-cascade-rcnn-w18": "hrnet/cascade-rcnn_hrnetv2p-w18-20e_coco.py",
    "hr-cascade-rcnn-w32": "hrnet/cascade-rcnn_hrnetv2p-w32-20e_coco.py",
    "hr-cascade-rcnn-w40": "hrnet/cascade-rcnn_hrnetv2p-w40-20e_coco.py",
}


class TorchvisionSsd:
    """Takes `[3, H, W]` RGB images in 0 to 1. Its labels are given from 0, as fastdet's are."""

    def __init__(self, image: Tensor, num_classes: int = 90, candidates: int = 3000) -> None:
        build = torchvision.models.detection.ssd300_vgg16
        self.model = build(weights=None, weights_backbone=None, num_classes=num_classes + 1).to(image.device).eval()
        self.model.requires_grad_(False).backbone.scale_weight.uniform_(15, 25)
        _vary_biases(self.model)
        classes, boxes = self.model.head.classification_head, self.model.head.regression_head
        heads = dict.fromkeys(classes.module_list, 2.0) | dict.fromkeys(boxes.module_list, 1.0)
        (logits,) = _rescale(self, image, heads, [classes])
        shift = background_shift(logits[0], 0, self.model.score_thresh, candidates)
        for layer in classes.module_list:
            layer.bias[:: num_classes + 1] += shift

    def __call__(self, images: Sequence[Tensor]) -> list[Found]:
        return [found | {"labels": found["labels"] - 1} for found in self.model(images)]

    def save(self, path: Path) -> None:
        torch.save(self.model.state_dict(), path)


class MmdetCascade:
    """Takes `[3, H, W]` RGB images in 0 to 1 that are already resized. `overrides` are dotted configuration keys."""

    def __init__(
        self, name: str, image: Tensor, candidates: int = 3000, overrides: dict[str, Any] | None = None
    ) -> None:
        import mmcv

        mmcv.__version__ = min(mmcv.__version__, "2.1.0")  # mmdet 3.3 refuses mmcv 2.2, and yet runs on it
        import mmdet.utils
        import mmengine
        from mmdet.registry import MODELS

        mmdet.utils.register_all_modules()
        self.config = mmengine.Config.fromfile(Path(mmdet.__path__[0], ".mim", "configs", MMDET_CONFIGS[name]))
        self.config.merge_from_dict(overrides or {})
        self.model = vary_norms(MODELS.build(self.config.model)).to(image.device).eval().requires_grad_(False)
        rpn, stages = self.model.rpn_head, self.model.roi_head.bbox_head
        classes = [stage.fc_cls for stage in stages]
        heads = {rpn.rpn_cls: 1.0, rpn.rpn_reg: 0.2, **dict.fromkeys(classes, 3.0)}
        logits = _rescale(self, image, heads | {stage.fc_reg: 1.0 for stage in stages}, classes)
        shift = background_shift(torch.stack(logits).mean(0), -1, self.config.model.test_cfg.rcnn.score_thr, candidates)
        for layer in classes:
            layer.bias[-1] += shift

    def __call__(self, images: Sequence[Tensor]) -> list[Found]:
        from mmdet.structures import DetDataSample

        shapes = [tuple(image.shape[1:]) for image in images]
        samples = [DetDataSample(metainfo={"img_shape": s, "ori_shape": s, "scale_factor": (1, 1)}) for s in shapes]
        model = self.model
        batch = model.data_preprocessor({"inputs": [image.flip(0) * 255 for image in images], "data_samples": samples})
        levels = model.extract_feat(batch["inputs"])
        proposals = model.rpn_head.predict(levels, samples, rescale=False)
        # As `model.predict`, but mmcv's RoIAlign takes a map in any layout for NCHW.
        found = model.roi_head.predict([level.contiguous() for level in levels], proposals, samples, rescale=True)
        return [{"boxes": each.bboxes, "scores": each.scores, "labels": each.labels} for each in found]

    def save(self, path: Path) -> None:
        from mmdet.datasets import CocoDataset

        classes = CocoDataset.METAINFO["classes"][: self.model.roi_head.bbox_head[0].num_classes]
        meta = {
            "cfg": self.config.pretty_text,
            "dataset_meta": CocoDataset.METAINFO | {"classes": classes},
            "epoch": 20,
        }
        torch.save({"meta": meta, "state_dict": self.model.state_dict()}, path, _use_new_zipfile_serialization=False)


def _vary_biases(model: nn.Module) -> None:
    """torchvision starts them at zero, where a bias that went missing would not show."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            layer.bias.normal_(0, 0.1)


def _rescale(peer: Any, image: Tensor, heads: dict[nn.Module, float], watched: Sequence[nn.Module]) -> list[Tensor]:
    """Rescales the peer's layers on `image`, and returns what the `watched` modules then gave."""
    outputs: list[Tensor] = []

    def run() -> None:  # hooks run in the order they were added, so these see the rescaled outputs
        handles = [module.register_forward_hook(lambda _, __, output: outputs.append(output)) for module in watched]
        peer([image])
        for handle in handles:
            handle.remove()

    rescale_layers(peer.model, run, heads)
    return outputs
