"""MMDetection's Cascade R-CNN with HRNet or ResNet-50, from version 2.0 on."""

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.interop import mmdet_config
from fastdet.interop.conversion import Source
from fastdet.interop.reading import Checkpoint
from fastdet.models.cascade.network import CascadeRCNN
from fastdet.nn.cascade import ROI_SIZE
from fastdet.nn.necks import HRFPN

DESCRIPTION = "MMDetection's Cascade R-CNN with HRNet W18, W32, W40 or ResNet-50"
MARK = "roi_head.bbox_head.0.fc_cls.weight"

_FIRST_BRANCH = "backbone.transition1.0.0.weight"


def convert(checkpoint: Checkpoint) -> models.Detector:
    # A Cascade Mask R-CNN finds the same boxes without its mask heads.
    source = Source({key: value for key, value in checkpoint.weights.items() if not key.startswith("roi_head.mask_")})
    settings = mmdet_config.read_settings(checkpoint.meta)
    logits, head_channels = source.shape(MARK, 2)
    model = models.create(
        _model_name(source),
        logits - 1,
        class_names=mmdet_config.class_names(checkpoint.meta, logits - 1),
        neck_channels=source.shape("rpn_head.rpn_conv.weight", 4)[1],
        head_channels=head_channels,
        box_loss="smooth_l1",
        **mmdet_config.model_options(settings),
    )
    assert isinstance(model, CascadeRCNN)
    source.copy_layer("backbone", model.backbone)
    if mmdet_config.takes_bgr(settings):
        stem = model.backbone.get_parameter("conv1.weight").data
        stem.copy_(stem.flip(1))
    _copy_neck(source, model)
    source.copy_layer("rpn_head.rpn_conv", model.rpn.conv)
    source.merge_predictor("rpn_head.rpn_reg", "rpn_head.rpn_cls", model.rpn.predictor, columns=5)
    _copy_heads(source, model)
    source.require_used()
    return model


def _model_name(source: Source) -> str:
    if _FIRST_BRANCH not in source.left:
        return "cascade-rcnn-r50"
    width = source.shape(_FIRST_BRANCH, 4)[0]
    if f"hr-cascade-rcnn-w{width}" not in models.NAMES:
        raise FastdetError(f"its backbone is HRNet W{width}")
    return f"hr-cascade-rcnn-w{width}"


def _copy_neck(source: Source, model: CascadeRCNN) -> None:
    if isinstance(model.neck, HRFPN):
        source.copy_layer("neck.reduction_conv.conv", model.neck.reduce)
    else:
        for level, conv in enumerate(model.neck.laterals):
            source.copy_layer(f"neck.lateral_convs.{level}.conv", conv)
    for level, conv in enumerate(model.neck.outputs):
        source.copy_layer(f"neck.fpn_convs.{level}.conv", conv)


def _copy_heads(source: Source, model: CascadeRCNN) -> None:
    for index, stage in enumerate(model.head.stages):
        name = f"roi_head.bbox_head.{index}"
        source.copy_layer(f"{name}.shared_fcs.0", stage.get_submodule("fc1"))
        source.copy_layer(f"{name}.shared_fcs.1", stage.get_submodule("fc2"))
        columns = 5 + model.config.num_classes
        source.merge_predictor(f"{name}.fc_reg", f"{name}.fc_cls", stage.get_submodule("predictor"), columns, roll=1)
        weight = stage.get_parameter("fc1.weight").data  # it read a RoI channels first, and now reads it channels last
        weight.copy_(weight.unflatten(1, (-1, ROI_SIZE**2)).mT.flatten(1))
