"""Ultralytics: its suppression, RT-DETR's attention, and YOLO's detection losses."""

from fastdet.patching.ultralytics import inference, losses, rotated

CHANGES = [*inference.ROUTES, *rotated.ROUTES, *losses.ROUTES]
