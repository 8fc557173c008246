"""NMS, Soft-NMS and SSD's post-processing."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.ssd import SSD

from baselines import suppression as plain
from fastdet import ops
from harness import checks, inputs
from harness.case import COMPILED, Case, Setting, Work, compiled, in_fp32, size_in_bytes
from harness.results import OURS
from harness.targets import Target

NMS_IOU = 0.7
SOFT_IOU = 0.5  # as in HR-Cascade R-CNN
MIN_SCORE = 1e-3
MATRIX_LIMIT = 20_000  # boxes; the sync-free NMS needs their square in bytes
SSD_SCORE, SSD_TOP_K, SSD_IOU, SSD_KEPT = 0.01, 400, 0.45, 200


def candidates(setting: Setting) -> tuple[Tensor, Tensor, Tensor, str]:
    """Boxes, scores and labels, and a description."""
    count = setting.scaled(5000)
    if setting.ssd_outputs is None:
        boxes, owners = inputs.clustered_boxes(count, objects=setting.scaled(50))
        scores, labels, kind = inputs.distinct_scores(count), owners % 20, "clustered"
    else:  # the best 5,000 of as many images as it takes, which then lie side by side
        all_boxes, all_scores = setting.ssd_outputs
        best, all_labels = all_scores.max(2)
        each = min(5000, best.shape[1])
        tiles = torch.arange(count) // each
        images = tiles % len(best)
        rows = best.argsort(dim=1, descending=True)[images, torch.arange(count) % each]
        boxes = all_boxes[images, rows] + (tiles * all_boxes.max())[:, None] * torch.tensor([1, 0, 1, 0])
        scores, labels, kind = best[images, rows], all_labels[images, rows], "real SSD"
        order = torch.randperm(count)
        boxes, scores, labels = boxes[order], scores[order], labels[order]
    device = setting.device
    return boxes.to(device), scores.to(device), labels.to(device), f"{count:,} {kind} boxes"


def matrix_nms(boxes: Tensor, scores: Tensor, labels: Tensor | None) -> Callable[[], Tensor]:
    """NMS with no sync: a box survives if no better survivor overlaps it, iterated to the fixed point.

    It is told how many iterations this input needs, which a real caller could not know.
    """

    @compiled
    def overlaps(boxes: Tensor, scores: Tensor, labels: Tensor | None) -> Tensor:
        beaten = (torchvision.ops.box_iou(boxes, boxes) > NMS_IOU) & (scores[:, None] < scores)
        return beaten if labels is None else beaten & (labels[:, None] == labels)

    step = compiled(lambda beaten, alive: (beaten & alive).to(torch.uint8).amax(1) == 0)
    iterations: list[int] = []

    def run() -> Tensor:
        beaten, alive = overlaps(boxes, scores, labels), torch.ones_like(scores, dtype=torch.bool)
        if not iterations:
            while not torch.equal(alive, alive := step(beaten, alive)):
                iterations.append(1)
            return alive
        for _ in iterations:
            alive = step(beaten, alive)
        return alive

    return run


def same_survivors(ours: Tensor, theirs: Tensor) -> None:
    indices = theirs.nonzero()[:, 0] if theirs.dtype == torch.bool else theirs
    checks.check_same_indices(ours, indices, slack=0.002)


def mmcv_batched_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    return import_module("mmcv.ops").batched_nms(boxes, scores, labels, {"iou_threshold": iou_threshold})[1]


def nms(setting: Setting) -> Work:
    boxes, scores, _, size = candidates(setting)
    work = Work(setting, f"{size}, IoU {NMS_IOU}", same_survivors, size_in_bytes(boxes, scores))
    work.add(OURS, lambda: ops.nms(boxes, scores, NMS_IOU))
    work.add("torchvision", lambda: torchvision.ops.nms(boxes, scores, NMS_IOU))
    work.add("mmcv", lambda: import_module("mmcv.ops").nms(boxes, scores, NMS_IOU)[1])
    if len(boxes) <= MATRIX_LIMIT:
        work.add(COMPILED, matrix_nms(boxes, scores, None))
    return work


def batched_nms(setting: Setting) -> Work:
    boxes, scores, labels, size = candidates(setting)
    size = f"{size}, {len(labels.unique())} classes, IoU {NMS_IOU}"
    work = Work(setting, size, same_survivors, size_in_bytes(boxes, scores, labels))
    for library, function in (
        (OURS, ops.batched_nms),
        ("torchvision", torchvision.ops.batched_nms),
        ("mmcv", mmcv_batched_nms),
    ):
        work.add(library, partial(function, boxes, scores, labels, NMS_IOU))
    if len(boxes) <= MATRIX_LIMIT:
        work.add(COMPILED, matrix_nms(boxes, scores, labels))
    return work


def soft_nms(setting: Setting, limit: int | None) -> Work:
    boxes, scores, _, size = candidates(setting)

    def ours() -> tuple[Tensor, Tensor]:
        dets, keep = ops.soft_nms(boxes, scores, SOFT_IOU, min_score=MIN_SCORE, max_output=limit)
        return dets[:, 4], keep

    def mmcv() -> tuple[Tensor, Tensor]:
        dets, keep = import_module("mmcv.ops").soft_nms(boxes, scores, SOFT_IOU, min_score=MIN_SCORE)
        return dets[:, 4], keep

    def check(*results: tuple[Tensor, Tensor]) -> None:
        one, other = (torch.zeros_like(scores).index_copy(0, keep, picked) for picked, keep in results)
        checks.check_close(one, other, 1e-3)

    work = Work(setting, f"{size}, linear, IoU {SOFT_IOU}", check, size_in_bytes(boxes, scores))
    work.add(OURS, ours)
    if limit is None:  # mmcv cannot stop early
        work.add("mmcv", mmcv)
    steps = limit or len(ours()[1]) + 1  # told where the end is, the loop needs no sync to find it

    def loop(step: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        picked, keep = plain.soft_nms(boxes[None], scores[None, :, None], SOFT_IOU, steps, step)
        return picked[picked >= MIN_SCORE], keep[picked >= MIN_SCORE]

    work.add("eager", partial(loop, plain.soft_nms_step))
    work.add(COMPILED, partial(loop, compiled(plain.soft_nms_step)))
    return work


def torchvision_postprocess(boxes: Tensor, logits: Tensor) -> list[checks.Found]:
    """`SSD.postprocess_detections` itself, handed boxes that are already decoded."""
    ssd = SimpleNamespace(
        box_coder=SimpleNamespace(decode_single=lambda boxes, _: boxes),
        score_thresh=SSD_SCORE,
        topk_candidates=SSD_TOP_K,
        nms_thresh=SSD_IOU,
        detections_per_img=SSD_KEPT,
    )
    outputs = {"bbox_regression": boxes, "cls_logits": logits}
    found = SSD.postprocess_detections(ssd, outputs, [None] * len(boxes), [(300, 300)] * len(boxes))
    return [image | {"labels": image["labels"] - 1} for image in found]


def ssd_postprocessing(setting: Setting) -> Work:
    boxes, scores = setting.ssd_outputs or inputs.generated_ssd_outputs()
    images = torch.arange(setting.scaled(len(boxes))) % len(boxes)
    boxes, scores = boxes[images].to(setting.device), scores[images].to(setting.device)
    logits = torch.cat([(1 - scores.sum(2, keepdim=True)).clamp(min=0), scores], dim=2).log()

    def ours() -> tuple[Tensor, ...]:
        return ops.multiclass_nms(
            boxes,
            logits.softmax(2)[..., 1:],
            score_threshold=SSD_SCORE,
            iou_threshold=SSD_IOU,
            max_detections=SSD_KEPT,
            top_k=SSD_TOP_K,
        )

    def per_image(batched_nms: plain.BatchedNms) -> list[checks.Found]:
        pairs = zip(boxes, logits.softmax(2)[..., 1:], strict=True)
        found = [plain.above(*pair, SSD_SCORE, SSD_TOP_K) for pair in pairs]
        return [plain.best_survivors(image, SSD_IOU, SSD_KEPT, batched_nms) for image in found]

    def check(padded: tuple[Tensor, ...], found: list[checks.Found]) -> None:
        checks.check_same_detections(checks.unpad(*padded), found, checks.Tolerance(score=1e-6, iou=0.999, share=0.98))

    size = f"{len(boxes)} images, {boxes.shape[1]:,} boxes, {scores.shape[2]} classes"
    work = Work(setting, size, check, size_in_bytes(boxes, logits))
    work.add(OURS, ours)
    work.add("torchvision", lambda: torchvision_postprocess(boxes, logits))
    work.add("mmcv", lambda: per_image(mmcv_batched_nms))
    work.add("eager", lambda: per_image(torchvision.ops.batched_nms))
    return work


def decoding(setting: Setting) -> Work:
    """As SSD's head leaves them, the deltas are four columns among the logits."""
    images = setting.scaled(4)
    priors = inputs.clustered_boxes(8732, 300, 300)[0].to(setting.device)
    deltas = torch.randn(images, 8732, 25, device=setting.device)[..., :4]
    sizes, coder = torch.full((images, 2), 300, device=setting.device), BoxCoder((10, 10, 5, 5))
    check = partial(checks.check_close, tolerance=1e-5)
    work = Work(setting, f"{images} images, 8,732 boxes", check, size_in_bytes(deltas, deltas, priors))
    formula = ops.reference.decode_boxes
    for library, function in ((OURS, ops.decode_boxes), ("eager", formula), (COMPILED, compiled(formula))):
        work.add(library, partial(function, deltas, priors, sizes, stds=(0.1, 0.2)))

    def theirs() -> Tensor:
        boxes = coder.decode_single(deltas.flatten(0, 1), priors.repeat(images, 1))
        return torchvision.ops.clip_boxes_to_image(boxes, (300, 300)).view(images, -1, 4)

    work.add("torchvision", theirs)
    return work


CASES = in_fp32(
    Case("nms", "NMS", nms, cpu=[Target("torchvision", 8)], gpu=[Target("torchvision", 4)]),
    Case("batched_nms", "Batched NMS", batched_nms),
    Case("soft_nms", "Soft-NMS to the end", partial(soft_nms, limit=None), cpu=[Target("mmcv", 8)]),
    Case(
        "soft_nms_100",
        "Soft-NMS to 100 boxes",
        partial(soft_nms, limit=100),
        cpu=[Target("eager", 40)],
        gpu=[Target("eager", 25)],
    ),
    Case("multiclass_nms", "SSD post-processing", ssd_postprocessing, gpu=[Target("torchvision", 30)]),
    Case("decode_boxes", "Box decoding", decoding),
)
