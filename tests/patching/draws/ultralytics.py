import torch
import torchvision  # noqa: F401  # the original suppresses with it, once it is imported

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


DRAWS = {"non_max_suppression": suppression, "multi_scale_deformable_attn_pytorch": attention}
