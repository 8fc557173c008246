"""The detectors. `create` builds any of `NAMES`, and `register` adds yours."""

from fastdet.inference.optimized import OptimizedDetector
from fastdet.models import cascade, registry, ssd  # noqa: F401  # each family registers its models
from fastdet.models.checkpoint import save_model
from fastdet.models.config import DetectorConfig
from fastdet.models.detector import Detector, Frozen
from fastdet.models.heatmap import draw_heat_map, feature_maps, heat_maps
from fastdet.models.recipes import Recipes, Survey
from fastdet.models.registry import configure, create, register
from fastdet.nn.boxes import Candidates, Detections, Targets

NAMES: tuple[str, ...]
"""The names of all registered models."""

__all__ = [
    "NAMES",
    "Candidates",
    "Detections",
    "Detector",
    "DetectorConfig",
    "Frozen",
    "OptimizedDetector",
    "Recipes",
    "Survey",
    "Targets",
    "configure",
    "create",
    "draw_heat_map",
    "feature_maps",
    "heat_maps",
    "register",
    "save_model",
]


def __getattr__(name: str) -> tuple[str, ...]:
    if name == "NAMES":
        return tuple(registry.MODELS)
    raise AttributeError(f"module 'fastdet.models' has no attribute {name!r}")
