import torch
import torchvision  # noqa: F401  # the original suppresses with it, once it is imported
from ultralytics.utils import metrics

from tests.patching.differential import Call
from tests.patching.draws import target_of


def suppression(draw, route):
    images, anchors, classes, extras = draw.size(3), draw.size(20), draw.randint(1, 4), draw.choice([0, 0, 2])
    scores = draw.scores(images, anchors, classes) * torch.tensor([1, 1 / 8, 1])[:images, None, None]
    prediction = torch.cat(
        [draw.boxes(images, anchors), scores, draw.values(images, anchors, extras)], 2
    ).mT.contiguous()
    options = draw.optional(
        conf_thres=[0.001, 0.3, 0.3, 1],
        iou_thres=[0.2345, 0.7654],
        classes=[None, [0, 2], [], 1],
        agnostic=[False, True],
        multi_label=[False, True],
        max_det=[3, 300, 10**9, None],
        max_nms=[4, 30000],
        max_wh=[7680, 7680, 0, 5],
        return_idxs=[False, True],
    )
    options |= draw.choice([{}] * 12 + [{"labels": None}, {"labels": []}, {"rotated": True}, {"end2end": True}])
    options |= {"nc": classes} if extras else {}
    return Call(target_of(route), {"prediction": draw.choice([prediction, (prediction, None)]), **options})


def attention(draw, route):
    names = "value", "value_spatial_shapes", "sampling_locations", "attention_weights"
    arguments = dict(zip(names, draw.attention(one_axis=draw.random() < 0.5), strict=True))
    return Call(target_of(route), arguments, ("value", "sampling_locations", "attention_weights"))


def probiou(draw, route):
    count = draw.size(9)
    first, second = draw.rotated_boxes(2 * count).view(2, count, 5)
    options = draw.optional(eps=[1e-7, 1e-5, 0.1])
    if route.name.endswith(".probiou"):
        options |= draw.optional(CIoU=[False, False, True], floor=[0, 0.5])
    elif draw.random() < 0.2:
        second = second[1:].numpy()
    return Call(target_of(route), {"obb1": first, "obb2": second, **options}, ("obb1", "obb2"))


def rotated_suppression(draw, route):
    count = draw.size(20)
    arguments = {
        "boxes": draw.rotated_boxes(count),
        "scores": draw.scores(count),
        "iou_threshold": draw.choice([0.2345, 0.6]),
    }
    arguments |= draw.choice([{"iou_func": metrics.batch_probiou}] * 7 + [{}])
    return Call(target_of(route), arguments | draw.optional(use_triu=[True, True, False], exit_early=[False, True]))


DRAWS = {
    "non_max_suppression": suppression,
    "multi_scale_deformable_attn_pytorch": attention,
    "probiou": probiou,
    "batch_probiou": probiou,
    "fast_nms": rotated_suppression,
}
