"""torchvision's `ssd300_vgg16`."""

from torch import nn

from fastdet import models
from fastdet.interop.coco import coco_classes_by_id
from fastdet.interop.conversion import Source
from fastdet.interop.reading import Checkpoint
from fastdet.models.ssd import SSD

DESCRIPTION = "torchvision's ssd300_vgg16"
MARK = "head.classification_head.module_list.0.weight"

# Its convolutions, in the order in which they run.
_TRUNK = (
    *(f"backbone.features.{index}" for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)),
    *(f"backbone.extra.0.{index}" for index in ("1", "3", "5", "7.1", "7.3")),
    *(f"backbone.extra.{block}.{index}" for block in (1, 2, 3, 4) for index in (0, 2)),
)


def convert(checkpoint: Checkpoint) -> models.Detector:
    """Its label `n` becomes `n - 1`, since fastdet does not count the background."""
    source = Source(checkpoint.weights)
    classes = source.shape(MARK, 4)[0] // 4 - 1
    model = models.create(
        "ssd300",
        classes,
        class_names=coco_classes_by_id() if classes == 90 else None,
        mean=(0.48235, 0.45882, 0.40784),
        std=(1 / 255,) * 3,
        prior_sizes=(21, 45, 99, 153, 207, 261, 315),
        clip_priors=True,
    )
    assert isinstance(model, SSD)
    model.norm.weight.data.copy_(source.take("backbone.scale_weight", *model.norm.weight.shape))
    convs = [
        layer for part in (model.backbone, model.extras) for layer in part.modules() if isinstance(layer, nn.Conv2d)
    ]
    for name, conv in zip(_TRUNK, convs, strict=True):
        source.copy_layer(name, conv)
    for level, predictor in enumerate(model.head.predictors):
        boxes, logits = (f"head.{kind}_head.module_list.{level}" for kind in ("regression", "classification"))
        source.merge_predictor(boxes, logits, predictor, 5 + classes)
    source.require_used()
    return model
