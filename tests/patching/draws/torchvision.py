import functools
from types import SimpleNamespace

import torch
from torchvision import ops
from torchvision.models import detection, resnet

from tests.patching.differential import Call
from tests.patching.draws import target_of, torchvision_training

REDUCTIONS = ["none", "mean", "sum", "sum", "other"]


def nms(draw, route):
    count = draw.size(40)
    classes = {"idxs": torch.randint(-1, 3, (count,))} if "batched" in route.name else {}
    arguments = {"boxes": draw.boxes(count), "scores": draw.scores(count), **classes}
    return Call(target_of(route), {**arguments, "iou_threshold": draw.choice([0.2345, 0.5, 1])}, ("boxes", "scores"))


def ssd(draw, route):
    images, anchors, classes = draw.size(3), draw.size(20), draw.randint(1, 4)
    model = SimpleNamespace(
        box_coder=detection._utils.BoxCoder((10.0, 10.0, 5.0, 5.0)),
        score_thresh=draw.choice([0.01, 0.3]),
        nms_thresh=0.4321,
        detections_per_img=draw.choice([0, 5, 200]),
        topk_candidates=draw.choice([3, 400]),
    )
    outputs = {"bbox_regression": draw.values(images, anchors, 4), "cls_logits": draw.values(images, anchors, classes)}
    arguments = {"head_outputs": outputs, "image_anchors": [draw.boxes(anchors)] * images}
    function = functools.partial(target_of(route), model)
    gradients = draw.choice([(), (), (), ("head_outputs",)])
    return Call(function, {**arguments, "image_shapes": [(50, 45)] * images}, gradients)


def roi_align(draw, route):
    boxes = draw.choice([draw.rois(1), [draw.boxes(draw.size(5))], (draw.boxes(3),), []])
    arguments = {"input": draw.values(2, draw.size(5), 12, 10), "boxes": boxes}
    arguments["output_size"] = draw.choice([1, 3, (2, 3), [3, 2]])
    options = draw.optional(spatial_scale=[0.25, 1], sampling_ratio=[-1, 0, 2], aligned=[False, True])
    return Call(ops.roi_align, arguments | options, ("input",), fixed=draw.choice([("boxes",), ()]), without=("shape",))


def pyramid(draw, route):
    levels, channels = draw.randint(1, 3), draw.randint(1, 4)
    arguments = {
        "x_filtered": [draw.values(2, channels, 24 >> level, 24 >> level) for level in range(levels)],
        "boxes": [draw.boxes(draw.size(9)) for _ in range(draw.randint(1, 2))],
        "output_size": draw.choice([(2, 3), (1, 1), (2, 2), [2, 2]]),
        "sampling_ratio": draw.choice([0, 2]),
        "scales": [0.5 ** (level + 1) for level in range(levels)],
        "mapper": ops.poolers.LevelMapper(1, levels + draw.choice([0, 0, 0, 1]), 61, 4, draw.choice([1e-6, 1e-6, 0.4])),
    }
    return Call(target_of(route), arguments, ("x_filtered",), without=("shape",))


def overlap(draw, route):
    batch = draw.choice([(), (), (2,)])
    first, second = draw.boxes(*batch, draw.size(9)), draw.boxes(*draw.choice([batch, batch, ()]), draw.size(9))
    options = {}
    if route.name.endswith(".box_iou") and draw.random() < 0.3:
        return rotated_overlap(draw, route)
    if route.name.endswith(".box_iou"):
        options = draw.optional(fmt=["xyxy", "xywh", "cxcywh", "other"])
    elif "generalized" not in route.name:
        options = draw.optional(eps=[1e-7, 1e-9, 0.1])
    # The gradient where two sides coincide is a matter of convention.
    return Call(target_of(route), {"boxes1": first, "boxes2": second + 0.25, **options}, ("boxes1", "boxes2"))


def rotated_overlap(draw, route):
    fmt, boxes = draw.choice(["cxcywhr", "xywhr", "xyxyxyxy"]), draw.rotated_boxes(draw.size(18))
    boxes = ops.box_convert(boxes * torch.tensor([1, 1, 1, 1, 64]), "cxcywhr", fmt)
    return Call(target_of(route), {"boxes1": boxes[::2], "boxes2": boxes[1::2], "fmt": fmt})


def box_loss(draw, route):
    shape, scale = draw.choice([(draw.size(9),), (2, draw.size(4)), ()]), draw.choice([1, 1, 1, 2**-6, 2**-13])
    arguments = {"boxes1": draw.boxes(*shape) * scale, "boxes2": (draw.boxes(*shape) + 0.25) * scale}
    options = draw.optional(reduction=REDUCTIONS, eps=[1e-7, 1e-7, 0.1])
    return Call(target_of(route), arguments | options, ("boxes1", "boxes2"))


def focal_loss(draw, route):
    shape = draw.choice([(draw.size(9), 3), (2, 3, 2, 4), (5,), ()])
    targets = draw.choice([torch.randint(2, shape), torch.randint(5, shape) / 4]).float()
    options = draw.optional(alpha=[0.4, -1, 0, 2, torch.rand(3)], gamma=[0, 1.5, 2, 3], reduction=REDUCTIONS)
    gradients = draw.choice([("inputs",)] * 4 + [("inputs", "targets")])
    return Call(ops.sigmoid_focal_loss, {"inputs": draw.values(*shape), "targets": targets, **options}, gradients)


def inference(draw, model, name, *shape):
    model.train(draw.random() < 0.1).to(
        memory_format=draw.choice([torch.contiguous_format] * 4 + [torch.channels_last])
    )
    context = draw.choice([torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad])
    return Call(model.forward, {name: draw.values(*shape)}, context=context)


def block(draw, route):
    options = draw.choice([{}] * 6 + [{"norm_layer": None}, {"stride": 2}, {"groups": 2}, {"kernel_size": 1}])
    return inference(draw, ops.Conv2dNormActivation(128, 128, **options), "input", draw.size(2), 128, 16, 17)


def mask_head(draw, route):
    return inference(draw, detection.mask_rcnn.MaskRCNNHeads(4, [4, 6], 1), "input", draw.size(3), 4, 5, 6)


def backbone(draw, route):
    body = torch.nn.Sequential(resnet.conv3x3(3, 4), resnet.BasicBlock(4, 4), resnet.conv3x3(4, 6, 2))
    model = detection.backbone_utils.BackboneWithFPN(body, {"1": "0", "2": "1"}, [4, 6], 5)
    return inference(draw, model, "x", draw.size(3), 3, 8, 12)


DRAWS = {
    "nms": nms,
    "batched_nms": nms,
    "SSD.postprocess_detections": ssd,
    "roi_align": roi_align,
    "_multiscale_roi_align": pyramid,
    **{f"{kind}box_iou": overlap for kind in ("", "generalized_", "distance_", "complete_")},
    **{f"{kind}_box_iou_loss": box_loss for kind in ("generalized", "distance", "complete")},
    "sigmoid_focal_loss": focal_loss,
    "Conv2dNormActivation": block,
    "MaskRCNNHeads": mask_head,
    "BackboneWithFPN": backbone,
    **torchvision_training.DRAWS,
}
