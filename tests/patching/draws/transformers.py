import torch
import transformers
from transformers.loss import loss_d_fine, loss_deformable_detr, loss_for_object_detection

from tests.patching.differential import Call
from tests.patching.draws import owner_of, target_of

SAMPLES = ("value", "sampling_locations", "attention_weights")
MASK_MODELS = ("MaskFormer", "Mask2Former", "OneFormer", "Eomt", "EomtDinov3", "Videomt")


def giou(draw, route):
    first, second = draw.boxes(draw.size(9)), draw.boxes(draw.size(9)) + 0.25
    if draw.random() < 0.2:
        draw.choice([first, second])[:1, 2] = draw.choice([0, torch.nan])
    return Call(target_of(route), {"boxes1": first, "boxes2": second}, ("boxes1", "boxes2"))


def matcher(draw, route):
    if "RTDetr" in route.name:
        model = owner_of(route)(transformers.RTDetrConfig(use_focal_loss=draw.random() < 0.6, matcher_gamma=1.5))
    else:
        model = owner_of(route)(2, 5, 2)
    images, queries = draw.size(3), draw.size(8)
    outputs = {"logits": 3 * draw.values(images, queries, 3), "pred_boxes": draw.scores(images, queries, 4)}
    counts = [draw.size(10) for _ in range(images)]
    targets = [{"boxes": draw.scores(n, 4), "class_labels": torch.randint(3, (n,))} for n in counts]
    if targets and draw.random() < 0.25:
        spoilt, value = draw.choice(
            [
                (outputs["logits"][0], torch.nan),
                (outputs["pred_boxes"][0], torch.nan),
                (targets[0]["boxes"], -1),
                (targets[0]["class_labels"], -1),
                (targets[0]["class_labels"], 3),
            ]
        )
        spoilt[:1] = value
    arguments = {"outputs": outputs, "targets": targets}
    if "LwDetr" in route.name:
        arguments["group_detr"] = draw.choice([1, 2, 2, 3])
    if "GroundingDino" in route.name:
        phrases = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 1, 0]])
        outputs["label_maps"] = tuple(phrases[torch.randperm(3)] for _ in range(images))
    return Call(model.forward, arguments)


def mask_matcher(draw, route):
    model = owner_of(route)(2, 5, 3, **{} if "MaskFormer" in route.name else {"num_points": 40})
    images, queries = draw.size(3), draw.size(8)
    counts = [draw.size(10) for _ in range(images)]
    arguments = {
        "masks_queries_logits": 3 * draw.values(images, queries, 6, 8),
        "class_queries_logits": 3 * draw.values(images, queries, 4),
        "mask_labels": [(torch.rand(n, 12, 16) < 0.4).float() for n in counts],
        "class_labels": [torch.randint(3, (n,)) for n in counts],
    }
    if images and draw.random() < 0.25:
        name, value = draw.choice([("masks_queries_logits", torch.nan), ("class_labels", -1), ("class_labels", 4)])
        arguments[name][0][:1] = value
    return Call(model.forward, arguments)


def _layer(draw, images, queries, columns):
    return {"logits": 3 * draw.values(images, queries, columns), "pred_boxes": draw.scores(images, queries, 4)}


def whole_loss(draw, route):
    images, queries, groups = draw.randint(1, 3), draw.randint(1, 6), draw.randint(1, 2)
    counts = [draw.size(8) for _ in range(images)]
    targets = [{"boxes": draw.scores(n, 4), "class_labels": torch.randint(3, (n,))} for n in counts]
    columns, is_fine = 3, False
    if "RTDetr" in route.name:
        is_fine = draw.random() < 0.5
        config = transformers.DFineConfig(num_labels=3, max_num_bins=4)
        model = (loss_d_fine.DFineLoss if is_fine else owner_of(route))(config)
    else:
        losses = draw.choice([["labels", "boxes", "cardinality"]] * 9 + [["boxes"]])
        if draw.random() < 0.5:
            matcher = loss_deformable_detr.DeformableDetrHungarianMatcher(2, 5, 2)
            model = loss_deformable_detr.DeformableDetrImageLoss(matcher, 3, 0.3, losses)
        else:
            model, columns = owner_of(route)(loss_for_object_detection.HungarianMatcher(1, 5, 2), 3, 0.1, losses), 4
    outputs = _layer(draw, images, queries, columns)
    if draw.random() < 0.8:
        outputs["auxiliary_outputs"] = [_layer(draw, images, queries, columns) for _ in range(3)]
    if "RTDetr" in route.name and draw.random() < 0.7:
        rows = [torch.arange(groups)[:, None] * 8 + torch.arange(n) for n in counts]
        outputs["denoising_meta_values"] = {"dn_num_group": groups, "dn_positive_idx": [x.flatten() for x in rows]}
        outputs["dn_auxiliary_outputs"] = [_layer(draw, images, 16, 3) for _ in range(2)]
    if draw.random() < 0.2:
        last = [outputs, *outputs.get("auxiliary_outputs", ()), *outputs.get("dn_auxiliary_outputs", ())][-1]
        labels = targets[0]["class_labels"]
        spoilt, value = draw.choice(
            [(last["logits"], torch.nan), (last["pred_boxes"], torch.nan), (labels, 3), (labels, -1)]
        )
        spoilt[:1] = value
    for own in [*outputs.get("auxiliary_outputs", [])[:2], *outputs.get("dn_auxiliary_outputs", [])] * is_fine:
        shape = own["logits"].shape[:2]
        own |= {"pred_corners": draw.values(*shape, 20), "ref_points": draw.scores(*shape, 4)}

    def forward(outputs, targets):
        for name in ("auxiliary_outputs", "dn_auxiliary_outputs"):  # the last layer with distributions teaches
            taught = [own for own in outputs.get(name, ()) if "pred_corners" in own]
            for own in taught:
                own |= {"teacher_corners": taught[-1]["pred_corners"], "teacher_logits": taught[-1]["logits"]}
        return model(outputs, targets)

    return Call(forward, {"outputs": outputs, "targets": targets}, ("outputs",))


def layer(draw, route):
    value, shapes, locations, weights = draw.attention()
    arguments = {"value": value, "value_spatial_shapes": torch.tensor(shapes), "value_spatial_shapes_list": shapes}
    arguments |= {"level_start_index": None, "sampling_locations": locations, "attention_weights": weights}
    return Call(owner_of(route)().forward, {**arguments, "im2col_step": 64}, SAMPLES)


def function(draw, route):
    is_v2 = route.name.endswith("v2")
    value, shapes, locations, weights = draw.attention(one_axis=is_v2)
    arguments = {"value": value, "value_spatial_shapes": draw.choice([shapes, torch.tensor(shapes)])}
    arguments |= {"sampling_locations": locations, "attention_weights": weights}
    if is_v2:
        total = locations.shape[3]
        ends = [0, *sorted(draw.sample(range(1, total), len(shapes) - 1)), total]
        arguments["num_points_list"] = torch.tensor(ends).diff().tolist()
        arguments |= draw.optional(method=["default", "default", "discrete"])
    return Call(target_of(route), arguments, SAMPLES)


DRAWS = {
    "generalized_box_iou": giou,
    **{f"{kind}HungarianMatcher": matcher for kind in ("", "DeformableDetr", "RTDetr", "LwDetr", "GroundingDino")},
    **{f"{kind}HungarianMatcher": mask_matcher for kind in MASK_MODELS},
    "ImageLoss": whole_loss,
    "RTDetrLoss": whole_loss,
    "MultiScaleDeformableAttention": layer,
    "multi_scale_deformable_attention": function,
    "multi_scale_deformable_attention_v2": function,
}
