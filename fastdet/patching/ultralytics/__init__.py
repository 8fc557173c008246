"""Ultralytics: its suppression, RT-DETR's attention, and YOLO's detection losses."""

from fastdet.patching.ultralytics import inference, losses

CHANGES = [*inference.ROUTES, *losses.ROUTES]
