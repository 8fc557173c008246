"""The detectors: `create(name, num_classes=...)` builds any of `NAMES`."""

from fastdet.models.catalog import NAMES, configure, create
from fastdet.models.config import DetectorConfig
from fastdet.models.detector import Detector, Frozen
from fastdet.models.heatmap import draw_heat_map, feature_maps, heat_maps
from fastdet.models.optimized import OptimizedDetector
from fastdet.nn.boxes import Candidates, Detections, Targets

__all__ = [
    "NAMES",
    "Candidates",
    "Detections",
    "Detector",
    "DetectorConfig",
    "Frozen",
    "OptimizedDetector",
    "Targets",
    "configure",
    "create",
    "draw_heat_map",
    "feature_maps",
    "heat_maps",
]
