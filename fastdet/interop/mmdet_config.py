"""What an MMDetection checkpoint's `meta` says about its model. The configuration is parsed, never run."""

import ast
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from fastdet.errors import FastdetError
from fastdet.interop.coco import COCO_CLASSES
from fastdet.models.cascade.network import STRIDES
from fastdet.nn.cascade import STAGES

Settings = dict[str, Any]  # by dotted path, such as "model.backbone.style"; lists of numbers are tuples

_HEADS = "model.roi_head.bbox_head"
_EXTRACTOR = "model.roi_head.bbox_roi_extractor"
_ANCHORS = "model.rpn_head.anchor_generator"

# Settings that change what the weights mean, leave no trace in their shapes, and have no option in fastdet.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model.backbone.type": ("HRNet", "ResNet"),
    "model.backbone.style": ("pytorch",),
    "model.backbone.strides": ((1, 2, 2, 2),),
    "model.backbone.dilations": ((1, 1, 1, 1),),
    "model.backbone.conv_cfg.type": ("Conv2d", "Conv"),
    "model.neck.type": ("HRFPN", "FPN"),
    "model.neck.pooling_type": ("AVG",),
    "model.neck.stride": (1,),
    "model.neck.upsample_cfg.mode": ("nearest",),
    "model.neck.act_cfg.type": (),
    f"{_ANCHORS}.type": ("AnchorGenerator",),
    f"{_ANCHORS}.strides": (STRIDES,),
    f"{_ANCHORS}.center_offset": (0,),
    f"{_ANCHORS}.base_sizes": (None, STRIDES),
    "model.*.bbox_coder.type": ("DeltaXYWHBBoxCoder",),
    "model.*.bbox_coder.target_means": ((0, 0, 0, 0),),
    "model.*.bbox_coder.clip_border": (True,),
    "model.rpn_head.bbox_coder.target_stds": ((1, 1, 1, 1),),
    **{
        f"{_HEADS}.{index}.bbox_coder.target_stds": ((stage.coder.centre_std,) * 2 + (stage.coder.size_std,) * 2,)
        for index, stage in enumerate(STAGES)
    },
    f"{_HEADS}.*.loss_cls.use_sigmoid": (False,),
    f"{_HEADS}.*.cls_predictor_cfg.type": ("Linear",),
    f"{_HEADS}.*.reg_class_agnostic": (True,),
    f"{_EXTRACTOR}.type": ("SingleRoIExtractor",),
    f"{_EXTRACTOR}.featmap_strides": (STRIDES[:4],),
    f"{_EXTRACTOR}.finest_scale": (56,),
    f"{_EXTRACTOR}.roi_layer.type": ("RoIAlign",),
    f"{_EXTRACTOR}.roi_layer.sampling_ratio": (0, -1),
    f"{_EXTRACTOR}.roi_layer.aligned": (True,),
    f"{_EXTRACTOR}.roi_layer.pool_mode": ("avg",),
    "*test_cfg.rpn.min_bbox_size": (0,),
    "*test_cfg.rpn.nms_across_levels": (False,),
    "*test_cfg.rpn.nms.type": ("nms",),
    "*test_cfg.rcnn.nms.type": ("nms", "soft_nms"),
    "*test_cfg.rcnn.nms.method": ("linear", "gaussian"),
    "*test_cfg.*.nms.class_agnostic": (False,),
    "*test_cfg.*.nms.offset": (0,),
    "*test_cfg.*.nms.score_threshold": (0,),
    "*test_cfg.*.nms.max_num": (-1,),
}
_CARRIED = ("*test_cfg.rpn*", "*test_cfg.rcnn*", f"{_ANCHORS}*", "img_norm_cfg.*", "model.data_preprocessor.*")
_COMPUTED = object()  # a name or an expression


def read_settings(meta: Mapping[str, Any]) -> Settings:
    """The literal values in the stored configuration, after checking that fastdet's model can honour them."""
    text = meta.get("cfg", meta.get("config"))
    if not isinstance(text, str):
        return {}
    # Early versions stored each file's path and text, the bases first, so later assignments refine earlier ones.
    try:
        statements = ast.parse(re.sub(r"(?m)^[^\s#'\"][^=\n]*\.py$", "", text)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FastdetError(
            "its configuration (meta's cfg) is not Python, so its settings are unknown; "
            "save its state_dict alone to load it with MMDetection's defaults"
        ) from None
    settings: Settings = {}
    for statement in statements:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            settings.update(_flatten(statement.targets[0].id, statement.value))
    for path, value in settings.items():
        if value is _COMPUTED and any(fnmatchcase(path, pattern) for pattern in (*_SUPPORTED, *_CARRIED)):
            raise FastdetError(f"its configuration computes {path}, and fastdet reads only values that are written out")
    settings = {path: value for path, value in settings.items() if value is not _COMPUTED}
    for pattern, allowed in _SUPPORTED.items():
        for path, value in settings.items():
            if fnmatchcase(path, pattern) and _unqualified(value) not in allowed:
                raise FastdetError(f"it was trained with {path}={value!r}, which fastdet's Cascade R-CNN does not have")
    return settings


def takes_bgr(settings: Settings) -> bool:
    return not _first(settings, "model.data_preprocessor.bgr_to_rgb", "img_norm_cfg.to_rgb", default=True)


def model_options(settings: Settings) -> dict[str, Any]:
    """The options of `models.create` that the settings fix."""
    options = {
        "anchor_ratios": settings.get(f"{_ANCHORS}.ratios"),
        "test_proposals": _first(settings, "*test_cfg.rpn.max_per_img", "*test_cfg.rpn.max_num"),
        "level_proposals": _first(settings, "*test_cfg.rpn.nms_pre"),
        "proposal_iou": _first(settings, "*test_cfg.rpn.nms.iou_threshold", "*test_cfg.rpn.nms_thr"),
        "score_threshold": _first(settings, "*test_cfg.rcnn.score_thr"),
        "nms_iou": _first(settings, "*test_cfg.rcnn.nms.iou_threshold", "*test_cfg.rcnn.nms.iou_thr"),
        "max_detections": _first(settings, "*test_cfg.rcnn.max_per_img"),
        "nms": "hard",
    }
    if options["level_proposals"] is not None and options["level_proposals"] < 1:
        raise FastdetError("its RPN has no limit in nms_pre, and fastdet's needs one")
    if _first(settings, "*test_cfg.rcnn.nms.type") == "soft_nms":
        options["nms"] = _first(settings, "*test_cfg.rcnn.nms.method", default="linear")
        options["nms_sigma"] = _first(settings, "*test_cfg.rcnn.nms.sigma")
        options["nms_min_score"] = least = _first(settings, "*test_cfg.rcnn.nms.min_score")
        if least and least > _first(settings, "*test_cfg.rcnn.score_thr", default=0.05):
            raise FastdetError(f"its Soft-NMS has min_score={least}, and fastdet's cannot be above the score_thr")
    for name in ("mean", "std"):
        if values := _first(settings, f"model.data_preprocessor.{name}", f"img_norm_cfg.{name}"):
            options[name] = [value / 255 for value in (values[::-1] if takes_bgr(settings) else values)]
    if scales := settings.get(f"{_ANCHORS}.scales"):
        if len(scales) != 1:
            raise FastdetError(
                f"it has anchors of {len(scales)} scales on each level, and fastdet's Cascade R-CNN has one"
            )
        options["anchor_sizes"] = [scales[0] * stride for stride in STRIDES]
    if size := _first(settings, "test_dataloader.*.scale", "data.test.*.img_scale", "test_pipeline.*scale"):
        options["short_side"], options["long_side"] = min(size), max(size)
    return {name: value for name, value in options.items() if value is not None}


def class_names(meta: Mapping[str, Any], count: int) -> list[str] | None:
    """The stored names. Users often leave a head wider than their data set; the spare classes get numbers."""
    dataset = meta.get("dataset_meta")
    names = dataset.get("classes", dataset.get("CLASSES")) if isinstance(dataset, Mapping) else meta.get("CLASSES")
    names = [names] if isinstance(names, str) else names  # a tuple of one that lost its comma
    if not isinstance(names, list | tuple):
        return list(COCO_CLASSES) if count == len(COCO_CLASSES) else None  # as MMDetection itself assumes
    return None if len(names) > count else [*map(str, names), *map(str, range(len(names), count))]


def _flatten(path: str, node: ast.expr) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Call):
        children = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        children = [(str(getattr(key, "value", "")), item) for key, item in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.List | ast.Tuple) and not all(map(_is_scalar, node.elts)):
        children = [(str(index), item) for index, item in enumerate(node.elts)]
    else:
        children = []
        try:
            value = ast.literal_eval(node)
        except (ValueError, TypeError):
            value = _COMPUTED
        yield path, tuple(value) if isinstance(value, list) else value
    for name, child in children:
        yield from _flatten(f"{path}.{name}", child)


def _is_scalar(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant | ast.UnaryOp)


def _unqualified(value: Any) -> Any:
    """A type's name without its package, as in "mmdet.ResNet"."""
    return value.rpartition(".")[2] if isinstance(value, str) else value


def _first(settings: Settings, *patterns: str, default: Any = None) -> Any:
    return next(
        (value for pattern in patterns for path, value in settings.items() if fnmatchcase(path, pattern)), default
    )
