"""The detectors by name."""

from collections.abc import Sequence
from typing import Any

from fastdet.errors import FastdetError
from fastdet.models.afe_ssd import AFESSD, AFESSDConfig
from fastdet.models.cascade_rcnn import CascadeConfig, CascadeRCNN
from fastdet.models.config import DetectorConfig
from fastdet.models.detector import Detector
from fastdet.models.rmfe_ssd import RMFESSD, RMFESSDConfig
from fastdet.models.ssd import SSD, SSDConfig

_SIZES_512 = (35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6)

_MODELS: dict[str, tuple[type[Detector], DetectorConfig]] = {
    "ssd300": (SSD, SSDConfig()),
    "ssd512": (SSD, SSDConfig(size=512, prior_sizes=_SIZES_512, priors_per_cell=(4, 6, 6, 6, 6, 4, 4))),
    "afe-ssd300": (AFESSD, AFESSDConfig()),
    "rmfe-ssd300": (RMFESSD, RMFESSDConfig()),
    "rmfe-ssd512": (RMFESSD, RMFESSDConfig(size=512, prior_sizes=_SIZES_512, priors_per_cell=(6, 6, 6, 6, 6, 4, 4))),
    "cascade-rcnn-r50": (
        CascadeRCNN,
        CascadeConfig(backbone="resnet50", frozen_stages=1, box_loss="smooth_l1", nms="hard"),
    ),
    "hr-cascade-rcnn-w18": (CascadeRCNN, CascadeConfig(backbone="hrnet_w18")),
    "hr-cascade-rcnn-w32": (CascadeRCNN, CascadeConfig(backbone="hrnet_w32")),
    "hr-cascade-rcnn-w40": (CascadeRCNN, CascadeConfig(backbone="hrnet_w40")),
}

NAMES = tuple(_MODELS)


def configure(name: str, **options: Any) -> DetectorConfig:
    """The checked configuration that `create` would build, at no cost."""
    if name not in NAMES:
        raise FastdetError(f"unknown model {name!r}. The models are: {', '.join(NAMES)}")
    return _MODELS[name][1].updated(options)


def create(
    name: str,
    num_classes: int | None = None,
    pretrained_backbone: bool = False,
    *,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> Detector:
    """A new detector, in training mode. `options` are the other fields of its configuration.

    `num_classes` leaves out the background; `class_names` implies it. `pretrained_backbone` downloads ImageNet weights.
    """
    if num_classes is not None:
        options["num_classes"] = num_classes
    elif class_names is not None:
        options["num_classes"] = len(class_names)
    config = configure(name, **options)
    model = _MODELS[name][0](name, config, pretrained_backbone)
    if class_names is not None:
        model.class_names = class_names
    return model
