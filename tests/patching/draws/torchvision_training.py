"""Calls of the routes of torchvision's training. The samplers take everything, since their draws differ."""

from types import SimpleNamespace

import torch
from torch import nn
from torchvision.models.detection import _utils, anchor_utils, fcos, retinanet, roi_heads, rpn, ssd

from tests.patching.differential import Call
from tests.patching.draws import target_of

ANCHORS, CLASSES = 40, 4


def _targets(draw, images):
    targets = [
        {"boxes": draw.boxes(n), "labels": torch.randint(1, CLASSES, (n,))} for n in map(draw.size, [4] * images)
    ]
    if draw.random() < 0.2:
        name, value = draw.choice(
            [
                ("labels", 0),
                ("labels", CLASSES),
                ("labels", -1),
                ("boxes", torch.tensor([9, 9, 5, 12])),
                ("boxes", torch.nan),
            ]
        )
        targets[0][name][:1] = value
    elif draw.random() < 0.1:
        targets[0]["boxes"][:1] += 100  # where no anchor is
    return targets


def _batch(draw, anchors=None):
    images = draw.randint(1, 3)
    outputs = {"cls_logits": draw.values(images, ANCHORS, CLASSES), "bbox_regression": draw.values(images, ANCHORS, 4)}
    anchors = draw.boxes(ANCHORS) if anchors is None else anchors
    return {"targets": _targets(draw, images), "head_outputs": outputs, "anchors": [anchors] * images}


def _bare(kind, **attributes):
    """A model's methods without its layers."""
    model = kind.__new__(kind)
    nn.Module.__init__(model)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def ssd_step(draw, route):
    backbone = nn.Conv2d(3, 2, 8, 8)
    backbone.out_channels = [2]
    anchors = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.5])
    model = ssd.SSD(backbone, anchors, (48, 48), CLASSES).train(draw.random() < 0.9)
    images = [draw.values(3, 48, 56) for _ in range(draw.randint(1, 2))]
    arguments = {"images": images, "targets": _targets(draw, len(images))}
    return Call(model.requires_grad_(model.training).forward, arguments, ("images",) * model.training)


def ssd_loss(draw, route):
    arguments = _batch(draw)
    sizes = [len(target["boxes"]) for target in arguments["targets"]]
    matches = [torch.randint(-draw.choice([1, 9, 9, 9]) * max(size, 1), size, (ANCHORS,)) for size in sizes]
    model = _bare(ssd.SSD, box_coder=_utils.BoxCoder((10, 10, 5, 5)), neg_to_pos_ratio=draw.choice([3.0, 3.0, 1, 1.5]))
    return Call(
        model.compute_loss, arguments | {"matched_idxs": [each.clamp(min=-1) for each in matches]}, ("head_outputs",)
    )


def retinanet_loss(draw, route):
    boxes = _bare(retinanet.RetinaNetRegressionHead, box_coder=_utils.BoxCoder((1, 1, 1, 1)))
    boxes._loss_type = draw.choice(["l1", "smooth_l1", "giou", "ciou"])
    classes = _bare(retinanet.RetinaNetClassificationHead, BETWEEN_THRESHOLDS=-2)
    head = _bare(retinanet.RetinaNetHead, classification_head=classes, regression_head=boxes)
    model = _bare(retinanet.RetinaNet, head=head, proposal_matcher=_utils.Matcher(0.5, 0.3, draw.random() < 0.8))
    return Call(model.compute_loss, _batch(draw), ("head_outputs",))


def fcos_matches(draw, route):
    corners = torch.randint(8, 32, (ANCHORS, 2))
    arguments = _batch(draw, torch.cat([corners, corners + torch.randint(1, 5, (ANCHORS, 1))], 1).float())
    head = SimpleNamespace(compute_loss=lambda targets, outputs, anchors, matches: matches)
    model = _bare(fcos.FCOS, head=head, center_sampling_radius=draw.choice([1.5, 4]))
    return Call(model.compute_loss, arguments | {"num_anchors_per_level": [10, 20, 10]})


def _rpn(draw):
    most = [dict.fromkeys(("training", "testing"), draw.choice([3, 100])) for _ in range(2)]
    return rpn.RegionProposalNetwork(None, None, 0.5, 0.3, 100, 0.5, *most, 0.4321, draw.choice([0, 0.6]))


def proposals(draw, route):
    images = draw.size(3)
    arguments = {"proposals": draw.boxes(images, 8) - 4}
    arguments["objectness"] = (torch.randperm(images * 8)[:, None] - 12) / 8  # distinct after a sigmoid in bf16
    arguments |= {"image_shapes": [(draw.randint(10, 40), 30) for _ in range(images)], "num_anchors_per_level": [6, 2]}
    return Call(_rpn(draw).filter_proposals, arguments)


def anchor_targets(draw, route):
    arguments = _batch(draw)
    return Call(_rpn(draw).assign_targets_to_anchors, {name: arguments[name] for name in ("anchors", "targets")})


def rpn_loss(draw, route):
    images = draw.randint(1, 3)
    arguments = {"objectness": draw.values(images * ANCHORS, 1), "pred_bbox_deltas": draw.values(images * ANCHORS, 4)}
    arguments["labels"] = list(torch.randint(-1, 2, (images, ANCHORS)).float())
    arguments["regression_targets"] = list(draw.values(images, ANCHORS, 4))
    return Call(_rpn(draw).compute_loss, arguments, ("objectness", "pred_bbox_deltas"))


def samples(draw, route):
    heads = roi_heads.RoIHeads(None, None, None, 0.5, draw.choice([0.5, 0.2]), 100, 0.5, None, 0.05, 0.5, 100)
    boxes = [draw.boxes(draw.size(20)) for _ in range(draw.randint(1, 3))]
    return Call(heads.select_training_samples, {"proposals": boxes, "targets": _targets(draw, len(boxes))})


def encoding(draw, route):
    coder, count = _utils.BoxCoder(draw.choice([(1, 1, 1, 1), (10, 10, 5, 5), (1, 2, 3, 4)])), draw.size(20)
    arguments = {"reference_boxes": draw.boxes(count), "proposals": draw.boxes(count)}
    return Call(coder.encode_single, arguments, draw.choice([(), (), ("proposals",)]))


def resizing(draw, route):
    sizes = {name: [draw.randint(1, 99), draw.randint(1, 99)] for name in ("original_size", "new_size")}
    return Call(target_of(route), {"boxes": draw.boxes(draw.size(9)), **sizes}, ("boxes",))


DRAWS = {
    "SSD": ssd_step,
    "SSD.compute_loss": ssd_loss,
    "RetinaNet.compute_loss": retinanet_loss,
    "FCOS.compute_loss": fcos_matches,
    "filter_proposals": proposals,
    "assign_targets_to_anchors": anchor_targets,
    "RegionProposalNetwork.compute_loss": rpn_loss,
    "select_training_samples": samples,
    "encode_single": encoding,
    "resize_boxes": resizing,
}
