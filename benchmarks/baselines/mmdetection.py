"""Four of MMDetection's models as they ship, with random weights that act like trained ones. Nothing is downloaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastdet
from harness.checks import Found
from harness.inputs import object_boxes
from harness.weights import background_shift, rescale_layers, vary_norms
from libraries import OBJECTS, shift_to_pass

CONFIGS = {
    "mask-rcnn": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "rtmdet": "rtmdet/rtmdet_s_8xb32-300e_coco.py",
    "deformable-detr": "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
}


def import_mmdet() -> Path:
    """Imports all of it, which beside mmcv 2.2 or mmcv-lite takes the patch, and returns the folder of its configs."""
    with fastdet.patch("mmdet"):
        import mmdet.utils

        mmdet.utils.register_all_modules()
    return Path(mmdet.__path__[0], ".mim", "configs")


class MmdetModel:
    """A model with one `[3, H, W]` image in 0 to 255, on which `candidates` scores pass the model's threshold.

    `overrides` are dotted keys of the config's `model`.
    """

    batch = 1  # copies of the image in a call

    def __init__(self, name: str, image: Tensor, candidates: int, overrides: Mapping[str, Any] | None = None) -> None:
        folder = import_mmdet()
        from mmdet.registry import MODELS
        from mmengine import Config
        from mmengine.model import revert_sync_batchnorm

        config = Config.fromfile(folder / CONFIGS[name])
        config.merge_from_dict({f"model.{key}": value for key, value in (overrides or {}).items()})
        torch.manual_seed(0)
        self.model = vary_norms(revert_sync_batchnorm(MODELS.build(config.model))).to(image.device).eval()
        self.image, self.boxes = image, object_boxes(OBJECTS, *image.shape[1:])
        with torch.no_grad(), fastdet.patch("mmdet"):
            getattr(self, "_calibrate_" + name.replace("-", "_"))(candidates)

    @torch.no_grad()
    def predict(self) -> Found:
        found = self.model.eval().test_step(self._batch(training=False))[0].pred_instances
        return {"boxes" if key == "bboxes" else key: value for key, value in found.items()}

    def train(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The losses and gradients of one step, with the same random draws each time."""
        torch.manual_seed(0)
        batch = self.model.data_preprocessor(self._batch(training=True), training=True)
        loss, parts = self.model.parse_losses(self.model.train()(**batch, mode="loss"))
        gradients = torch.autograd.grad(loss, [p for p in self.model.parameters() if p.requires_grad])
        return parts, list(gradients)

    def _batch(self, training: bool) -> dict[str, Any]:
        from mmdet.structures import DetDataSample
        from mmdet.structures.mask import PolygonMasks
        from mmengine.structures import InstanceData

        size = tuple(self.image.shape[1:])
        sample = DetDataSample(metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1, 1)})
        sample.gt_instances = InstanceData(bboxes=self.boxes, labels=torch.arange(OBJECTS))
        if training and self.model.with_mask:
            triangles = [[box[[0, 1, 2, 1, 0, 3]]] for box in self.boxes.numpy()]
            sample.gt_instances.masks = PolygonMasks(triangles, *size).to_bitmap()
        return {"inputs": [self.image] * self.batch, "data_samples": [sample.clone() for _ in range(self.batch)]}

    def _rescale(self, heads: Mapping[nn.Module, float], classifiers: list[Any]) -> list[Tensor]:
        """Rescales the layers, and returns what the `classifiers` then gave."""
        logits: list[Tensor] = []

        def run() -> None:  # hooks run in the order they were added, so these see the rescaled outputs
            hooks = [each.register_forward_hook(lambda _, __, output: logits.append(output)) for each in classifiers]
            self.predict()
            for hook in hooks:
                hook.remove()

        rescale_layers(self.model, run, heads)
        return logits

    def _calibrate_mask_rcnn(self, candidates: int) -> None:
        rpn, head = self.model.rpn_head, self.model.roi_head.bbox_head
        heads = {rpn.rpn_cls: 1.0, rpn.rpn_reg: 0.2, head.fc_cls: 3.0, head.fc_reg: 1.0}
        (logits,) = self._rescale(heads, [head.fc_cls])
        head.fc_cls.bias[-1] += background_shift(logits, -1, self.model.test_cfg.rcnn.score_thr, candidates)

    def _calibrate_retinanet(self, candidates: int) -> None:
        head = self.model.bbox_head
        self._calibrate_dense([head.retina_cls], {head.retina_reg: 0.2}, candidates)

    def _calibrate_rtmdet(self, candidates: int) -> None:
        head = self.model.bbox_head
        self._calibrate_dense(list(head.rtm_cls), dict.fromkeys(head.rtm_reg, 1.0), candidates)
        for layer in head.rtm_reg:
            layer.bias += 4  # distances to the sides, in strides

    def _calibrate_dense(self, classifiers: list[Any], regressors: dict[nn.Module, float], candidates: int) -> None:
        outputs = self._rescale(dict.fromkeys(classifiers, 1.0) | regressors, classifiers)
        logits = torch.cat([each.flatten() for each in outputs])
        for layer in classifiers:
            layer.bias += shift_to_pass(logits, self.model.test_cfg.score_thr, candidates)

    def _calibrate_deformable_detr(self, candidates: int) -> None:
        """It has no threshold. Its attention starts alike for all queries, and is made to depend on them."""
        self.model.level_embed.normal_()
        for name, layer in self.model.named_modules():
            if name.endswith(("sampling_offsets", "attention_weights")):
                layer.weight.normal_(0, layer.in_features**-0.5)
        rescale_layers(self.model.backbone, self.predict, {})
