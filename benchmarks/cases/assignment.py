"""The assigners, beside SciPy and the libraries whose assigners they replace, and the R-CNNs' sampling and encoding."""

import os
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder

from baselines.mmdetection import import_mmdet
from fastdet import ops
from fastdet.ops import reference
from harness import inputs
from harness.case import Case, Setting, Work, in_fp32
from harness.checks import Mismatch, check_close
from harness.results import OURS
from harness.targets import Target

IMAGES, SIDE, CLASSES, STRIDES = 16, 640, 80, (8, 16, 32)
HUNGARIAN = "torch-hungarian"


def linear_assignment(setting: Setting) -> Work:
    """Seven decoder layers of 16 images. SciPy gets all the costs in one copy."""
    problems, queries, boxes = setting.scaled(112), 300, 50
    predicted, truth = (inputs.object_boxes(problems * n, 1, 1).view(problems, n, 4) for n in (queries, boxes))
    cost = 5 * torch.cdist(predicted, truth, p=1) - 2 * ops.generalized_box_iou(predicted, truth)
    cost, counts = (cost + torch.rand_like(cost)).to(setting.device), torch.full((problems,), boxes).to(setting.device)

    def scipy() -> list[Any]:
        solve = import_module("scipy.optimize").linear_sum_assignment
        return [solve(own) for own in cost.cpu().numpy()]

    def totals(found: Any) -> Tensor:
        if isinstance(found, list):
            found = torch.stack([torch.from_numpy(rows[columns.argsort()]) for rows, columns in found])
        return cost.gather(1, found.to(cost.device)[:, None]).sum((1, 2))

    size = f"{problems} problems of {queries} × {boxes}"
    work, by_box = (
        Work(setting, size, lambda ours, theirs: check_close(totals(ours), totals(theirs), 1e-6)),
        cost.mT.contiguous(),
    )
    work.add(OURS, partial(ops.linear_assignment, cost, counts))
    work.add("scipy", scipy)
    work.add(HUNGARIAN, lambda: import_module("torch_linear_assignment").batch_linear_assignment(by_box))
    work.add("eager", partial(reference.linear_assignment, cost, counts))
    return work


def head(setting: Setting, objects: int) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """A head's logits, boxes and points on a batch, the points' strides, and the ground truth."""
    images = setting.scaled(IMAGES)
    levels = [(torch.cartesian_prod(*[torch.arange(SIDE // step) + 0.5] * 2) * step).flip(1) for step in STRIDES]
    points = torch.cat(levels)
    strides = torch.cat([torch.full((len(level),), float(step)) for level, step in zip(levels, STRIDES, strict=True)])
    reach = (1 + 4 * torch.rand(images, len(points), 4)) * strides[:, None]
    boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2)
    predictions = torch.randn(images, len(points), CLASSES) - 3, boxes, points
    gt_boxes = inputs.object_boxes(images * objects, SIDE, SIDE).view(images, objects, 4)
    truth = gt_boxes, torch.randint(CLASSES, (images, objects)), torch.full((images,), objects)
    return (
        [x.to(setting.device) for x in predictions],
        strides.to(setting.device),
        [x.to(setting.device) for x in truth],
    )


def same_assignment(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """Rounding and ties may settle a few points differently."""
    if (ours[0] != theirs[0]).sum() > 0.01 * (theirs[0] >= 0).sum():
        raise Mismatch("more than 1% of the matches differ")
    same = ours[0] == theirs[0]
    check_close(ours[1] * same, theirs[1] * same, tolerance=0.02)


def task_aligned(setting: Setting, objects: int) -> Work:
    (logits, boxes, points), _, truth = head(setting, setting.scaled(objects))
    given = logits.sigmoid(), boxes, points
    labels, is_real = truth[1][..., None].float(), torch.ones_like(truth[0][..., :1])

    @cache
    def assigner() -> Any:
        os.environ["YOLO_OFFLINE"] = "1"
        return import_module("ultralytics.utils.tal").TaskAlignedAssigner(10, CLASSES, 0.5, 6.0, list(STRIDES))

    def check(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        if len(theirs) > 2:
            quality = theirs[2].sum(2)
            theirs = theirs[4].where(quality > 0, -1), quality
        same_assignment(ours, theirs)

    work = Work(setting, f"{len(boxes)} images, {len(points):,} points, {truth[0].shape[1]} boxes each", check)
    work.add(OURS, partial(ops.task_aligned_assign, *given, *truth, min_size=STRIDES[1]))
    work.add("ultralytics", lambda: assigner()(*given, labels, truth[0], is_real))
    work.add("eager", partial(reference.task_aligned_assign, *given, *truth, min_size=STRIDES[1]))
    return work


def dynamic_k(setting: Setting, name: str, **options: Any) -> Work:
    (logits, boxes, points), strides, truth = head(setting, 7)
    scores = logits.sigmoid() if options["cost"] == "yolox" else logits
    priors = torch.cat([points, strides[:, None].expand(-1, 2)], 1)

    @cache
    def library() -> tuple[Any, Any]:
        import_mmdet()
        assigner = getattr(import_module("mmdet.models.task_modules"), name)()
        return assigner, import_module("mmengine.structures").InstanceData

    def mmdet() -> tuple[Tensor, Tensor]:
        assigner, instances = library()
        found = [
            assigner.assign(instances(scores=own, bboxes=predicted, priors=priors), instances(bboxes=gt, labels=labels))
            for own, predicted, gt, labels in zip(scores, boxes, *truth[:2], strict=True)
        ]
        return torch.stack([x.gt_inds for x in found]) - 1, torch.stack([x.max_overlaps for x in found]).clamp(min=0)

    work = Work(setting, f"{len(boxes)} images, {len(points):,} points, 7 boxes each", same_assignment)
    work.add(OURS, partial(ops.dynamic_k_assign, scores, boxes, points, strides, *truth, **options))
    work.add("mmdet", mmdet)
    work.add("eager", partial(reference.dynamic_k_assign, scores, boxes, points, strides, *truth, **options))
    return work


def sampling(setting: Setting) -> Work:
    """An RPN's anchors, of which one in a thousand has a box. The draws differ, so their sizes are compared."""
    matches = (torch.rand(8, setting.scaled(250_000), device=setting.device) < 0.001).long() - 1

    def check(rows: Tensor, masks: Sequence[Sequence[Tensor]]) -> None:
        kinds = matches.gather(1, rows.clamp(min=0)).where(rows >= 0, ops.IGNORED)
        sizes = torch.stack([(kinds == 0).sum(1), (kinds == ops.BACKGROUND).sum(1)])
        if sizes.tolist() != [[int(mask.sum()) for mask in kind] for kind in masks]:
            raise Mismatch("the samples have different numbers of positives or of background priors")

    work = Work(setting, f"256 of {matches.shape[1]:,} anchors, 8 images", check)
    work.add(OURS, partial(ops.sample_matches, matches, 256, 0.5))
    work.add("torchvision", partial(BalancedPositiveNegativeSampler(256, 0.5), list(matches + 1)))
    return work


def encoding(setting: Setting) -> Work:
    boxes, priors = (inputs.object_boxes(setting.scaled(250_000), 800, 1344).to(setting.device) for _ in range(2))
    work = Work(setting, f"{len(boxes):,} boxes", partial(check_close, tolerance=1e-5), 3 * boxes.nbytes)
    work.add(OURS, partial(ops.encode_boxes, boxes, priors, stds=(0.1, 0.2)))
    work.add("torchvision", partial(BoxCoder((10, 10, 5, 5)).encode_single, boxes, priors))
    return work


ALIGNED = [Target("ultralytics", 10), Target("ultralytics", 10, measure="peak_mib")]
DYNAMIC = [Target("mmdet", 10)]
YOLOX = partial(dynamic_k, name="SimOTAAssigner", cost="yolox")
RTMDET = partial(dynamic_k, name="DynamicSoftLabelAssigner", cost="rtmdet", top_k=13, radius=3)
CASES = in_fp32(
    Case("linear_assignment", "Linear assignment", linear_assignment, [Target("scipy", 2)], [Target(HUNGARIAN, 2)]),
    Case("task_aligned_assign_sparse", "Task-aligned assignment, few boxes", partial(task_aligned, objects=30)),
    Case("task_aligned_assign", "Task-aligned assignment", partial(task_aligned, objects=300), ALIGNED, ALIGNED),
    Case("dynamic_k_assign_yolox", "SimOTA with YOLOX's cost", YOLOX, DYNAMIC, DYNAMIC),
    Case("dynamic_k_assign_rtmdet", "SimOTA with RTMDet's cost", RTMDET, DYNAMIC, DYNAMIC),
    Case("sample_matches", "Balanced sampling", sampling),
    Case("encode_boxes", "Box encoding", encoding),
)
