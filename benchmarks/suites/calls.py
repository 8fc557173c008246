"""The host's cost of each op: its call and backward pass on tiny tensors, beside the torch calls that it replaces.

On a CPU the kernels then take next to nothing. On a GPU each side also pays for its launches.
"""

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from baselines import blocks
from fastdet import ops
from fastdet.nn import DilatedConvChain
from fastdet.ops import reference
from harness import inputs
from harness.case import Case, Setting, Suite, Work
from harness.checks import check_close
from harness.results import OURS
from harness.targets import FASTEST, Target

Call = Callable[[], Any]
LIMITS = {"conv_epilogue": 1.5, "upsample_concat": 1.5, "roi_align": 0.8}  # of the peer's time; 1 for the others


def _calls(device: torch.device) -> dict[str, tuple[Call, str, Call, list[Tensor]]]:
    """For each op: its call, the peer's name and call, and the tensors that get a gradient."""

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    def against(peer: ModuleType, name: str, leaves: list[Tensor], *arguments: Any, **options: Any) -> dict[str, Any]:
        ours, theirs = (partial(getattr(module, name), *arguments, **options) for module in (ops, peer))
        return {name: (ours, "eager" if peer is reference else "torchvision", theirs, leaves)}

    x, residual, small, weight, bias = leaf(1, 8, 2, 2), leaf(1, 8, 2, 2), leaf(1, 8, 1, 1), leaf(8), leaf(8)
    norm = ops.FrozenNorm(torch.zeros(8, device=device), torch.ones(8, device=device), weight, bias, 1e-5)
    chain, vision = DilatedConvChain(8).to(device), torchvision.ops
    boxes, truth = (inputs.object_boxes(4, 64, 64).to(device) for _ in range(2))
    moving, scores, labels = (
        boxes.clone().requires_grad_(),
        inputs.distinct_scores(4).to(device),
        boxes[:, 0].long() % 2,
    )
    rois, deltas, logits = F.pad(boxes, (1, 0)), leaf(1, 4, 4), leaf(1, 4, 3)
    counts, matches = torch.tensor([4], device=device), torch.tensor([[0, -1, 1, -1]], device=device)
    value, shares = leaf(1, 4, 1, 8), leaf(1, 2, 1, 1, 2)
    places = torch.rand(1, 2, 1, 1, 2, 2, device=device, requires_grad=True)
    image = torch.zeros(3, 4, 4, dtype=torch.uint8, device=device) + 9
    suppression = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_detections": 4}
    calls = {
        "conv_epilogue": (
            lambda: ops.conv_epilogue(x, norm=norm, residuals=[residual], relu=True),
            "eager",
            lambda: (F.batch_norm(x, *norm[:4]) + residual).relu(),
            [x, residual, weight, bias],
        ),
        "upsample_concat": (
            partial(ops.upsample_concat, [x, small]),
            "eager",
            partial(blocks.upsample_concat, [x, small]),
            [x, small],
        ),
        "DilatedConvChain": (
            partial(chain, x),
            "eager",
            partial(blocks.dilated_chain, chain, x),
            [x, *chain.parameters()],
        ),
        **against(vision, "roi_align", [x], x, rois, 2, 1 / 32, 2),
        **against(reference, "multiscale_roi_align", [x], [x], rois, 2, [32], sampling_ratio=2),
        **against(reference, "deformable_attention", [value, places, shares], value, [(2, 2)], places, shares),
        **against(reference, "prepare_images", [], [image], [(2, 2)]),
        **against(reference, "decode_boxes", [deltas], deltas, boxes),
        **against(vision, "nms", [], boxes, scores, 0.5),
        **against(vision, "batched_nms", [], boxes, scores, labels, 0.5),
        **against(reference, "soft_nms", [], boxes, scores, 0.5),
        **against(reference, "multiclass_nms", [], boxes[None], scores[None, :, None], **suppression),
        **against(reference, "match_priors", [], boxes, boxes[None], counts, positive_iou=0.5, negative_iou=0.4),
        **against(reference, "hard_negative_mask", [], scores[None], matches),
        **against(
            reference, "multibox_losses", [deltas, logits], deltas, logits, boxes, truth[None], labels[None], matches
        ),
        **against(vision, "sigmoid_focal_loss", [logits], logits, torch.ones_like(logits)),
    }
    for name in ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"):
        calls |= against(vision, name, [moving], moving, boxes + 1)
        calls |= against(vision, f"{name}_loss", [moving], moving, truth) if name != "box_iou" else {}
    return calls


def _both_ways(call: Call, leaves: list[Tensor]) -> Call:
    def outputs() -> tuple[Tensor, ...]:
        return result if isinstance(result := call(), tuple) else (result,)

    def run() -> tuple[Tensor, ...]:
        results = outputs()
        if leaves:
            torch.autograd.grad(results, leaves, grads)
        return results

    grads = [torch.ones_like(output) for output in outputs()]
    return run


def build(name: str, setting: Setting) -> Work:
    ours, peer, theirs, leaves = _calls(setting.device)[name]
    work = Work(setting, "forward and backward" if leaves else "", partial(check_close, tolerance=setting.tolerance))
    work.add(OURS, _both_ways(ours, leaves))
    work.add(peer, _both_ways(theirs, leaves))
    return work


def cases(_: argparse.Namespace) -> list[Case]:
    targets = {name: [Target(FASTEST, 1 / LIMITS.get(name, 1))] for name in _calls(torch.device("cpu"))}
    return [Case(name, f"`{name}`", partial(build, name), own, own, fp32_only=True) for name, own in targets.items()]


SUITE = Suite(cases, peers=("eager", "torchvision"), cpu_seconds=0.5, gpu_seconds=0.2)
