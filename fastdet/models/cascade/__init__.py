"""Cascade R-CNN, on HRNet or on any other backbone."""

from fastdet.models.cascade.network import CascadeConfig, CascadeRCNN
from fastdet.models.cascade.recipes import CascadeRecipes
from fastdet.models.registry import register

_BASELINE = CascadeConfig(backbone="resnet50", frozen_stages=1, box_loss="smooth_l1", nms="hard")

register("cascade-rcnn-r50", CascadeRCNN, _BASELINE, CascadeRecipes())
for _width in (18, 32, 40):
    register(f"hr-cascade-rcnn-w{_width}", CascadeRCNN, CascadeConfig(backbone=f"hrnet_w{_width}"), CascadeRecipes())
