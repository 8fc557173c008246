"""Wrong arguments to the box ops, given straight to `torch.ops.fastdet` so that no Python check can help."""

import pytest
import torch

from fastdet import ops
from tests.ops.boxes import INF, NAN

zeros = torch.zeros


def whole(*shape):
    return zeros(shape, dtype=torch.int64)


def rows(count, *shape):
    """A huge tensor that takes no memory."""
    return zeros(1, *shape).expand(count, *shape)


LIST = {"boxes": zeros(5, 4), "scores": zeros(5), "iou_threshold": 0.5}
DECAY = {"sigma": 0.5, "min_score": 0.0, "method": 2}
PAIRS = {"boxes1": zeros(5, 4), "boxes2": zeros(5, 4), "reduction": 0, "eps": 1e-7, "weight": zeros(5)}
LISTS = {"boxes1": zeros(2, 5, 4), "boxes2": zeros(2, 3, 4), "kind": 2, "eps": 1e-7}
LOGITS = {"inputs": zeros(5, 3), "targets": whole(5), "alpha": 0.5, "gamma": 2, "reduction": 0, "weight": zeros(5, 1)}
LOSSES = ["generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"]
VALID = {
    "nms": LIST,
    "batched_nms": LIST | {"idxs": whole(5)},
    "soft_nms": LIST | DECAY | {"offset": 0, "idxs": whole(5), "max_output": 3},
    "multiclass_nms": DECAY
    | {"boxes": zeros(2, 5, 4), "scores": zeros(2, 5, 3)}
    | {"score_threshold": 0.1, "iou_threshold": 0.5, "max_detections": 4, "top_k": 2},
    **dict.fromkeys(LOSSES, PAIRS),
    **{f"{name}_backward": PAIRS | {"grad": zeros(5), "wants1": True, "wants2": True} for name in LOSSES},
    "box_iou": LISTS,
    "box_iou_backward": LISTS | {"grad": zeros(2, 5, 3), "wants1": True, "wants2": True},
    "sigmoid_focal_loss": LOGITS,
    "sigmoid_focal_loss_backward": LOGITS | {"grad": zeros(5, 3), "wants_targets": False},
    "match_priors": {"priors": zeros(5, 4), "gt_boxes": zeros(2, 3, 4), "gt_counts": whole(2)}
    | {"positive_iou": 0.5, "negative_iou": 0.4, "force": 1, "min_iou": 0.0},
    "hard_negative_mask": {"losses": zeros(2, 5), "matches": whole(2, 5), "ratio": 3.0, "min_negatives": 0},
}

# Each value is wrong for every op that has an argument of that name.
WRONG = {
    "boxes": [zeros(()), zeros(4), zeros(5, 5), zeros(2, 5, 2, 4), zeros(2, 5, 3, 5), whole(5, 4), rows(2**24 + 1, 4)],
    "scores": [zeros(()), zeros(4), zeros(5, 1), whole(5), zeros(5, dtype=torch.complex64)],
    "idxs": [whole(4), whole(5, 1), zeros(5)],
    "iou_threshold": [NAN],
    "score_threshold": [NAN],
    "sigma": [0.0, -1.0, NAN],
    "min_score": [NAN],
    "method": [-1, 4],
    "offset": [2],
    "max_output": [-1],
    "max_detections": [-1, 2**40],
    "top_k": [-1],
    "boxes1": [zeros(()), zeros(5, 3), whole(5, 4), zeros(5, 4).half()],
    "boxes2": [zeros(4, 4), zeros(4), zeros(5, 4).double()],
    "weight": [zeros(4), zeros(5, 4), zeros(5).double()],
    "grad": [zeros(()), zeros(6), zeros(5).double()],
    "reduction": [-1, 3],
    "eps": [-1.0, NAN, INF],
    "kind": [-1, 4],
    "inputs": [whole(5, 3), zeros(())],
    "targets": [whole(4), whole(5, 3), zeros(5), zeros(5, 3).double(), zeros(5).bool()],
    "alpha": [-0.5, 1.5, NAN],
    "gamma": [-1.0, NAN, INF],
    "priors": [zeros(4), zeros(5, 3), zeros(3, 5, 4), whole(5, 4), rows(2**31, 4)],
    "gt_boxes": [zeros(3, 4), zeros(2, 3, 5), whole(2, 3, 4)],
    "gt_counts": [whole(), whole(1), zeros(2)],
    "positive_iou": [0.3, NAN],
    "negative_iou": [0.6, NAN],
    "force": [-1, 3],
    "min_iou": [NAN],
    "losses": [zeros(10), whole(2, 5)],
    "matches": [whole(2, 4), zeros(2, 5)],
    "ratio": [-1.0, NAN, INF],
    "min_negatives": [-1],
}


def call_directly(backend, op, **changes):
    def place(value):
        if not torch.is_tensor(value):
            return value
        return value[:1].to(backend.device).expand_as(value) if 0 in value.stride() else value.to(backend.device)

    return getattr(torch.ops.fastdet, op)(**{name: place(value) for name, value in (VALID[op] | changes).items()})


@pytest.mark.parametrize("op", VALID)
def test_a_wrong_argument_is_refused_by_name(backend, op):
    call_directly(backend, op)
    for name in VALID[op]:
        for value in WRONG.get(name, []):
            with pytest.raises(RuntimeError, match=rf"^{op}: .*\b{name}\b"):
                call_directly(backend, op, **{name: value})


def test_multiclass_nms_refuses_too_many_scores_and_a_negative_min_score(backend):
    scores = zeros(1, 1, 1).expand(1, 2**20, 2**20)
    with pytest.raises(RuntimeError, match="scores may have at most"):
        torch.ops.fastdet.multiclass_nms(**VALID["multiclass_nms"] | {"boxes": rows(2**20, 4)[None], "scores": scores})
    with pytest.raises(RuntimeError, match="min_score must not be negative"):
        call_directly(backend, "multiclass_nms", min_score=-1.0)


@pytest.mark.parametrize("op", VALID)
def test_a_tensor_on_another_device_is_refused(op):
    for name in [name for name, value in VALID[op].items() if torch.is_tensor(value)]:
        with pytest.raises(RuntimeError, match=f"one device, got .*{name} on meta"):
            getattr(torch.ops.fastdet, op)(**VALID[op] | {name: VALID[op][name].to("meta")})


def test_a_wrong_option_lists_the_right_ones():
    with pytest.raises(ValueError, match="method must be one of 'linear', 'gaussian', 'naive', got 'hard'"):
        ops.soft_nms(**LIST, method="hard")
    with pytest.raises(ValueError, match="method must be one of 'hard', "):
        ops.multiclass_nms(**VALID["multiclass_nms"] | {"method": "soft"})
    with pytest.raises(ValueError, match="reduction must be one of 'none', "):
        ops.complete_box_iou_loss(**PAIRS | {"reduction": "average"})
    with pytest.raises(ValueError, match="force must be one of 'none', "):
        ops.match_priors(**VALID["match_priors"] | {"force": True})


@pytest.mark.parametrize("change", [{"boxes2": zeros(3, 4)}, {"boxes2": zeros(5, 1)}, {"weight": zeros(5, 1)}])
def test_shapes_that_do_not_broadcast_are_refused_by_name(change):
    with pytest.raises(RuntimeError, match=f"{next(iter(change))} must have shape"):
        ops.complete_box_iou_loss(**PAIRS | {"reduction": "none"} | change)
