"""Ultralytics: its suppression, RT-DETR's attention, YOLO's detection losses, and oriented boxes."""

from fastdet.patching.ultralytics import inference, losses, rotated

CHANGES = [*inference.ROUTES, *losses.ROUTES, *rotated.ROUTES]
