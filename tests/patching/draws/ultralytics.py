from types import SimpleNamespace

import torch
import torchvision  # noqa: F401  # the original suppresses with it, once it is imported
from ultralytics.utils import metrics

from tests.patching.differential import Call
from tests.patching.draws import owner_of, target_of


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


def losses(draw, route):
    """Each prediction overlaps every box that holds its point well, since alignments of 0 are ties."""
    bins, images, objects = draw.choice([1, 6]), draw.randint(1, 3), draw.size(7)
    head = SimpleNamespace(stride=torch.tensor([8.0, 16.0]), nc=3, reg_max=bins)
    model = SimpleNamespace(parameters=lambda: iter([head.stride]), model=[head])
    model.args, model.class_weights = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5), draw.choice([None, draw.scores(3)])
    loss = owner_of(route)(model, *draw.choice([(10,), (1,), (7, 1), (4, 2)]))
    preds = {
        "feats": [torch.zeros(images, 1, 6, 8), torch.zeros(images, 1, 3, 4)],
        "scores": draw.values(images, 3, 60),
    }
    preds["boxes"] = draw.values(images, 4 * bins, 60) / 4 + 2 * (bins == 1)
    boxes = torch.cat([torch.rand(objects, 2) * 0.6 + 0.2, torch.rand(objects, 2) * 0.2 + 0.5], 1)
    batch = {"batch_idx": torch.randint(images, (objects,)).sort().values.float(), "bboxes": boxes}
    batch["cls"] = torch.randint(3, (objects, 1)).float()
    if draw.random() < 0.2:
        spoilt, value = draw.choice([(batch["cls"], 3), (batch["bboxes"], 0), (batch["batch_idx"], images)])
        spoilt[-1:] = value
    return Call(loss.get_assigned_targets_and_loss, {"preds": preds, "batch": batch}, ("preds",))


DRAWS = {
    "non_max_suppression": suppression,
    "multi_scale_deformable_attn_pytorch": attention,
    "probiou": probiou,
    "batch_probiou": probiou,
    "fast_nms": rotated_suppression,
    "get_assigned_targets_and_loss": losses,
}
