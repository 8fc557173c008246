"""The IoU and focal losses, prior matching, hard negative mining, and SSD's whole loss."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD

from fastdet import models, ops
from fastdet.models import Targets
from fastdet.models.ssd import SSD as SsdModel
from fastdet.nn.losses import multibox_loss
from fastdet.ops import reference
from harness import inputs
from harness.case import COMPILED, Backward, Case, Setting, Work, compiled, in_fp32, size_in_bytes
from harness.checks import Mismatch, check_close
from harness.results import FLOOR, OURS
from harness.targets import Target

IMAGES, BOXES, CLASSES, MATCH_IOU, RATIO = 32, 8, 20, 0.5, 3


def with_gradients(loss: Callable[..., Tensor], leaves: list[Tensor], *rest: Tensor) -> tuple[Tensor, ...]:
    value = loss(*leaves, *rest)
    return value, *torch.autograd.grad(value, leaves)


def iou_loss(setting: Setting, count: int, name: str = "complete_box_iou_loss") -> Work:
    truth = inputs.object_boxes(setting.scaled(count), 800, 1344)
    boxes, truth = inputs.jitter(truth, 0.2).to(setting.device).requires_grad_(), truth.to(setting.device)
    check = partial(check_close, tolerance=1e-3)
    work = Work(setting, f"{len(boxes):,} boxes, mean", check, size_in_bytes(boxes, truth, boxes))
    for library, loss in (
        (OURS, getattr(ops, name)),
        ("torchvision", getattr(torchvision.ops, name)),
        ("eager", getattr(reference, name)),
        (COMPILED, compiled(getattr(torchvision.ops, name))),
    ):
        work.add(library, partial(with_gradients, partial(loss, reduction="mean"), [boxes], truth))
    return work


def focal_loss(setting: Setting, backward: bool) -> Work:
    """The peers are given their one-hot targets ready made. One prior in a hundred is an object."""
    rows, classes = setting.scaled(200_000), 80
    logits = (setting.features(rows, classes) * 2 - 4).requires_grad_(backward)
    labels = torch.randint(100 * classes, (rows,), device=setting.device).clamp(max=classes)
    one_hot = F.one_hot(labels, classes + 1)[:, :classes].to(logits.dtype).contiguous()
    moved = size_in_bytes(logits, labels, logits) if backward else size_in_bytes(logits, labels)
    work = Work(setting, f"{rows:,} × {classes} logits, mean", partial(check_close, tolerance=setting.tolerance), moved)
    for library, variant, loss, targets in (
        (OURS, "labels", ops.sigmoid_focal_loss, labels),
        (OURS, "one-hot", ops.sigmoid_focal_loss, one_hot),
        ("torchvision", "", torchvision.ops.sigmoid_focal_loss, one_hot),
        (COMPILED, "", compiled(torchvision.ops.sigmoid_focal_loss), one_hot),
    ):
        forward = partial(loss, logits, targets, reduction="mean")
        scale = torch.tensor(2.0**15)  # as a gradient scaler's, or half precision would underflow
        work.add(library, Backward(forward, [logits], scale) if backward else forward, variant)
    return work


def ssd_batch(setting: Setting) -> tuple[Tensor, Targets]:
    """SSD300's priors, and ground truth for a batch."""
    images = setting.scaled(IMAGES)
    boxes = inputs.object_boxes(images * BOXES, 300, 300).view(images, BOXES, 4)
    targets = Targets(boxes, torch.randint(CLASSES, (images, BOXES)), torch.full((images,), BOXES))
    return ssd_priors().to(setting.device), targets.to(setting.device)


@cache
def ssd_priors() -> Tensor:
    with torch.random.fork_rng([]):
        return models.create("ssd300").get_buffer("priors.value")


def torchvision_matches(priors: Tensor, boxes: Tensor) -> list[Tensor]:
    matcher = SSDMatcher(MATCH_IOU)
    return [matcher(torchvision.ops.box_iou(image, priors)) for image in boxes]


def batched_matches(priors: Tensor, boxes: Tensor) -> Tensor:
    """torchvision's rule for the whole batch at once, with no sync."""
    overlaps = torchvision.ops.box_iou(boxes.flatten(0, 1), priors).unflatten(0, boxes.shape[:2])
    best, box = overlaps.max(1)
    owners = torch.arange(boxes.shape[1], device=boxes.device).expand(len(boxes), -1)
    return torch.where(best >= MATCH_IOU, box, -1).scatter(1, overlaps.argmax(2), owners)


def same_marks(ours: Tensor, theirs: Tensor | list[Tensor], unmarked: int, slack: float) -> None:
    differing, marked = int((ours != torch.stack(list(theirs))).sum()), int((ours != unmarked).sum())
    if differing > slack * marked:
        raise Mismatch(f"{differing} priors differ, where fastdet marks {marked}")


def match_priors(priors: Tensor, targets: Targets) -> Tensor:
    return ops.match_priors(
        priors, targets.boxes, targets.counts, positive_iou=MATCH_IOU, negative_iou=MATCH_IOU, force="bipartite"
    )


def matching(setting: Setting) -> Work:
    priors, targets = ssd_batch(setting)
    images = len(targets.boxes)
    # Where two boxes want the same prior, the peers leave one of them without any.
    check = partial(same_marks, unmarked=-1, slack=0.01)
    moved = size_in_bytes(priors, targets.boxes) + 8 * images * len(priors)
    work = Work(setting, f"{images} images, {len(priors):,} priors, {BOXES} boxes each", check, moved)
    work.add(OURS, lambda: match_priors(priors, targets))
    work.add("torchvision", lambda: torchvision_matches(priors, targets.boxes))
    work.add("eager", lambda: batched_matches(priors, targets.boxes))
    work.add(COMPILED, partial(compiled(batched_matches), priors, targets.boxes))
    return work


def sorted_negatives(losses: Tensor, matches: Tensor) -> Tensor:
    """Hard negative mining with one sort and no sync."""
    positive = matches >= 0
    order = losses.masked_fill(positive, -torch.inf).argsort(1, descending=True)
    taken = torch.arange(losses.shape[1], device=losses.device) < RATIO * positive.sum(1, keepdim=True)
    return torch.zeros_like(taken).scatter(1, order, taken)


def mining(setting: Setting) -> Work:
    priors, targets = ssd_batch(setting)
    matches = batched_matches(priors, targets.boxes)
    losses = F.softplus(2 * torch.randn(matches.shape, device=setting.device) - 3)
    check = partial(same_marks, unmarked=0, slack=0.001)
    moved = size_in_bytes(losses, matches) + matches.numel()
    work = Work(setting, f"{len(matches)} images, {len(priors):,} priors", check, moved)
    work.add(OURS, lambda: ops.hard_negative_mask(losses, matches, RATIO))
    work.add("eager", lambda: sorted_negatives(losses, matches))
    work.add(COMPILED, partial(compiled(sorted_negatives), losses, matches))
    return work


def batched_ssd_loss(deltas: Tensor, logits: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    """SSD's loss for the whole batch at once, with no sync."""
    matches = batched_matches(priors, boxes)
    positive, rows = matches >= 0, matches.clamp(min=0)
    classes = torch.where(positive, labels.gather(1, rows) + 1, 0)
    losses = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)
    wanted = SsdModel.coder.encode(boxes.take_along_dim(rows[..., None], dim=1), priors)
    box_losses = F.smooth_l1_loss(deltas, wanted, reduction="none").sum(2)
    counted = positive | sorted_negatives(losses.detach(), matches)
    return (losses * counted + box_losses * positive).sum() / positive.sum()


def ssd_loss(setting: Setting) -> Work:
    priors, targets = ssd_batch(setting)
    images = len(targets.boxes)
    leaves = [torch.randn(images, len(priors), n, device=setting.device, requires_grad=True) for n in (4, CLASSES + 1)]
    ssd = SimpleNamespace(box_coder=BoxCoder((10.0, 10.0, 5.0, 5.0)), neg_to_pos_ratio=RATIO)
    truth = [{"boxes": boxes, "labels": labels + 1} for boxes, labels in zip(*targets[:2], strict=True)]

    def ours(deltas: Tensor, logits: Tensor) -> Tensor:
        return torch.add(*multibox_loss(deltas, logits, priors, targets, SsdModel.coder).values())

    def theirs(deltas: Tensor, logits: Tensor) -> Tensor:
        outputs = {"bbox_regression": deltas, "cls_logits": logits}
        matches = torchvision_matches(priors, targets.boxes)
        return torch.add(*SSD.compute_loss(ssd, truth, outputs, [priors] * images, matches).values())

    def check(one: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> None:
        check_close(one[0], other[0], 0.005)
        check_close(one[1:], other[1:], 0.15)  # about the square root of the share of matches that may differ

    size = f"{images} images, {len(priors):,} priors, {CLASSES} classes, forward and backward"
    work = Work(setting, size, check, size_in_bytes(*leaves, *leaves))
    work.add(OURS, partial(with_gradients, ours, leaves))
    work.add("torchvision", partial(with_gradients, theirs, leaves))
    for library, loss in (("eager", batched_ssd_loss), (COMPILED, compiled(batched_ssd_loss))):
        work.add(library, partial(with_gradients, loss, leaves, priors, targets.boxes, targets.labels))
    return work


CIOU_GPU = [Target("torchvision", 10)]
FOCAL_CPU, FOCAL_GPU = [Target("torchvision", 4)], [Target(FLOOR, 0.7, "labels")]

CASES = in_fp32(
    Case("ciou", "CIoU both ways, small", partial(iou_loss, count=1024), [Target("torchvision", 3)], CIOU_GPU),
    Case("ciou_large", "CIoU both ways, large", partial(iou_loss, count=100_000), [Target("torchvision", 8)], CIOU_GPU),
    Case(
        "giou",
        "GIoU loss both ways",
        partial(iou_loss, count=100_000, name="generalized_box_iou_loss"),
        [Target("torchvision", 10)],
    ),
    Case(
        "diou",
        "DIoU loss both ways",
        partial(iou_loss, count=100_000, name="distance_box_iou_loss"),
        [Target("torchvision", 10)],
    ),
    Case("match_priors", "Matching", matching, cpu=[Target("torchvision", 15)]),
    Case("hard_negative_mask", "Hard negative mining", mining),
    Case("ssd_loss", "SSD matching and loss", ssd_loss, gpu=[Target("torchvision", 30)]),
)
CASES += [
    Case("focal_loss", "Focal loss forward", partial(focal_loss, backward=False), FOCAL_CPU, FOCAL_GPU),
    Case("focal_loss_backward", "Focal loss backward", partial(focal_loss, backward=True), FOCAL_CPU, FOCAL_GPU),
]
