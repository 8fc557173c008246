import functools
import math

import pytest
import torch
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops.rotated import BAD_BOXES, EMPTY_BOXES, clustered

kinds = pytest.mark.parametrize("kind", ["polygon", "probiou"])
rules = pytest.mark.parametrize("rule", ["greedy", "fast"])
BATCH = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_detections": 40}


def kept(backend, boxes, scores, threshold, idxs=None, **options):
    idxs = None if idxs is None else idxs.to(backend.device)
    return ops.nms_rotated(boxes.to(backend.device), scores.to(backend.device), threshold, idxs=idxs, **options).cpu()


def detected(backend, boxes, scores, **options):
    found = ops.multiclass_nms_rotated(boxes.to(backend.device), scores.to(backend.device), **options)
    return [each.cpu() for each in found]


def assert_as_reference(backend, boxes, scores, threshold, **options):
    expected = reference.nms_rotated(boxes, scores, threshold, **options)
    assert torch.equal(kept(backend, boxes, scores, threshold, **options), expected)


@pytest.mark.parametrize(("rule", "expected"), [("greedy", [0, 2]), ("fast", [0])])
def test_only_under_the_fast_rule_a_removed_box_removes_others(backend, rule, expected):
    chain, scores = torch.tensor([[step, step, 10, 2, math.pi / 4] for step in (0, 2, 4)]), torch.tensor([3.0, 2, 1])
    assert kept(backend, chain, scores, 0.5, rule=rule).tolist() == expected
    assert reference.nms_rotated(chain, scores, 0.5, rule=rule).tolist() == expected


@kinds
@rules
@pytest.mark.parametrize(("count", "classes"), [(0, None), (1, None), (17, None), (129, 40), (300, None), (300, 3)])
def test_indices_are_those_of_the_reference(backend, kind, rule, count, classes):
    scores = torch.randint(50, (count,)) / 50  # with many ties
    idxs = classes and torch.randint(classes, (count,)) - 1
    assert_as_reference(backend, clustered(count), scores, 0.4, idxs=idxs, kind=kind, rule=rule)


@kinds
@pytest.mark.parametrize("threshold", [-1, 0, 1e-4, 0.05, 0.8, 0.999, 1])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (0.1, 1e5)])
def test_no_pair_above_the_threshold_is_taken_for_distant(backend, kind, threshold, scale, shift):
    boxes = clustered(40, spread=400, objects=15) * torch.tensor([scale] * 4 + [1]) + torch.tensor(
        [shift] * 2 + [0] * 3
    )
    boxes = torch.cat([boxes, boxes[:5], boxes[:20] * torch.tensor([1, 1, 1.02, 0.99, 1])])
    assert_as_reference(backend, boxes, torch.rand(len(boxes)), threshold, kind=kind, rule="fast")


@functools.cache
def long_list(rule):
    """Over two strips of a GPU. Its parts are far apart, so the reference can take them one at a time."""
    torch.manual_seed(1)
    boxes, scores = clustered(45, 100), torch.randperm(4500).view(45, 100).float()
    boxes[..., 0] += 1000 * torch.arange(45)[:, None]
    parts = [100 * i + reference.nms_rotated(boxes[i], scores[i], 0.3, rule=rule) for i in range(45)]
    keep, scores = torch.cat(parts), scores.flatten()
    return boxes.flatten(0, 1), scores, keep[scores[keep].argsort(descending=True)]


@rules
def test_a_long_list(backend, rule):
    boxes, scores, expected = long_list(rule)
    assert torch.equal(kept(backend, boxes, scores, 0.3, rule=rule), expected)


@kinds
@rules
def test_a_bad_or_empty_box_changes_no_other_row(backend, kind, rule):
    good, scores = clustered(40, spread=10), torch.rand(40)
    boxes = torch.cat([good, EMPTY_BOXES, BAD_BOXES, good[:1]])
    all_scores = torch.cat([scores, torch.full((11,), 2), torch.tensor([math.nan])])
    expected = [*range(40, 45), *kept(backend, good, scores, 0.3, kind=kind, rule=rule).tolist()]
    assert kept(backend, boxes, all_scores, 0.3, kind=kind, rule=rule).tolist() == expected
    assert reference.nms_rotated(boxes, all_scores, 0.3, kind=kind, rule=rule).tolist() == expected


@kinds
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int64])
def test_other_dtypes(backend, kind, dtype):
    scores = torch.randint(30, (90,)).to(dtype) + (0 if dtype == torch.float16 else 2**40)  # fp32 would tie them all
    assert_as_reference(backend, clustered(90).to(dtype), scores, 0.4, idxs=torch.randint(2, (90,)) / 2, kind=kind)


@pytest.mark.parametrize("box_per_class", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 9},
        {"top_k": 0},
        {"class_agnostic": True},
        {"max_detections": 200, "rule": "fast", "kind": "probiou"},
    ],
    ids=str,
)
def test_a_batch_has_the_references_detections(backend, box_per_class, options):
    boxes, scores = clustered(3, 50, *[3] * box_per_class, spread=60), torch.rand(3, 50, 4)[..., 1:]
    scores[1], scores[2, :3], boxes[2, :3] = 0, 2, math.nan
    options = BATCH | options | {"return_indices": True}
    expected = reference.multiclass_nms_rotated(boxes, scores, **options)
    assert_close(detected(backend, boxes, scores, **options), expected, rtol=0, atol=0)


def test_a_batch_is_each_class_suppressed_alone(backend):
    boxes, scores = clustered(1, 60, 3, spread=60), torch.rand(1, 60, 3)
    boxes[0, scores[0, :, 0].argmax(), 0] = math.inf  # which must not use up a place among the best
    picks = []
    for label in range(3):
        own = [row for row in scores[0, :, label].argsort(descending=True) if boxes[0, row, label].isfinite().all()]
        own = torch.stack(own[:10])
        picks += [(int(row), label) for row in own[ops.nms_rotated(boxes[0, own, label], scores[0, own, label], 0.4)]]
    rows, labels = torch.tensor(sorted(picks, key=lambda pick: -scores[0][pick])).T
    *found, counts, indices = detected(backend, boxes, scores, **BATCH, top_k=10, return_indices=True)
    assert counts.tolist() == [len(rows)]
    expected = boxes[0, rows, labels], scores[0, rows, labels], labels, rows
    for padded, values, padding in zip([*found, indices], expected, [0, 0, -1, -1], strict=True):
        assert torch.equal(padded[0, : len(rows)], values)
        assert (padded[0, len(rows) :] == padding).all()


@pytest.mark.parametrize(("shape", "limit"), [((0, 5, 2), 4), ((2, 0, 2), 4), ((2, 5, 0), 4), ((2, 5, 2), 0)])
def test_an_empty_batch_is_all_padding(backend, shape, limit):
    boxes, _, labels, counts = detected(
        backend, clustered(*shape[:2]), torch.ones(shape), **BATCH | {"max_detections": limit}
    )
    assert torch.equal(boxes, torch.zeros(shape[0], limit, 5))
    assert (labels == -1).all()
    assert counts.tolist() == [0] * shape[0]


def test_only_a_list_waits_for_the_device(emulator):
    ops.multiclass_nms_rotated(clustered(2, 50), torch.rand(2, 50, 3), **BATCH)
    assert (emulator.launches, emulator.reads) == (5, 0)
    ops.nms_rotated(clustered(50), torch.rand(50), 0.5)
    assert (emulator.launches, emulator.reads) == (10, 1)


def test_both_functions_compile_whole():
    def both(boxes, scores):
        keep = ops.nms_rotated(boxes[0], scores[0, :, 0], 0.5)
        return keep, *ops.multiclass_nms_rotated(boxes, scores, **BATCH, top_k=20)

    arguments = clustered(2, 50), torch.rand(2, 50, 3)
    assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(*arguments), both(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(3, 4)}, "boxes must have shape"),
        ({"scores": torch.zeros(4)}, "scores must have shape"),
        ({"idxs": torch.zeros(4)}, "idxs must have shape"),
        ({"iou_threshold": math.nan}, "iou_threshold must not be NaN"),
        ({"kind": "circle"}, "kind must be one of"),
        ({"rule": "soft"}, "rule must be one of"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.nms_rotated(**{"boxes": torch.zeros(3, 5), "scores": torch.zeros(3), "iou_threshold": 0.5} | change)


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": torch.zeros(2, 3, 4)},
        {"scores": torch.zeros(2, 3)},
        {"score_threshold": math.nan},
        {"top_k": -1},
        {"max_detections": -1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_wrong_argument_of_a_batch_is_refused_by_name(change):
    with pytest.raises((ValueError, RuntimeError), match=f"{next(iter(change))} must"):
        ops.multiclass_nms_rotated(**{"boxes": torch.zeros(2, 3, 5), "scores": torch.zeros(2, 3, 2)} | BATCH | change)
