import torch
import transformers

from tests.patching.differential import Call
from tests.patching.draws import owner_of, target_of

SAMPLES = ("value", "sampling_locations", "attention_weights")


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
    return Call(model.forward, {"outputs": outputs, "targets": targets})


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
    **{f"{kind}HungarianMatcher": matcher for kind in ("", "DeformableDetr", "RTDetr")},
    "MultiScaleDeformableAttention": layer,
    "multi_scale_deformable_attention": function,
    "multi_scale_deformable_attention_v2": function,
}
