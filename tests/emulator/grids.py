"""Lists each CUDA kernel's blocks at a detector's size at batch 1, from the emulator's launches.

`python -m tests.emulator.grids` writes the table into docs/kernel-benchmark.md.
"""

import re
from pathlib import Path

import torch

from fastdet import nn, ops
from tests import builds
from tests.emulator import Emulator

PAGE = Path(__file__).parents[2] / "docs/kernel-benchmark.md"
TABLE = re.compile(r"(?<=<!-- grids -->\n).*?(?=<!-- end of grids -->)", re.DOTALL)
MULTIPROCESSORS = 132
PRIORS = 8732  # SSD300's


def features(*shape):
    return torch.empty(shape, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last).requires_grad_()


def floats(*shape):
    return torch.empty(shape, requires_grad=True)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def suppress(rows, classes, limit, **options):
    boxes, scores = torch.empty(1, rows, 4), torch.empty(1, rows, classes)
    ops.multiclass_nms(boxes, scores, score_threshold=0.01, iou_threshold=0.5, max_detections=limit, **options)


def pool(count, bins):
    levels = [features(1, 256, 800 // stride, 1344 // stride) for stride in (4, 8, 16, 32)]
    return ops.multiscale_roi_align(levels, torch.zeros(count, 5), bins, [4, 8, 16, 32])


def attend():
    shapes = [(100, 152), (50, 76), (25, 38), (13, 19)]
    value = torch.empty(1, sum(h * w for h, w in shapes), 8, 32, dtype=torch.bfloat16, requires_grad=True)
    return ops.deformable_attention(value, shapes, floats(1, 300, 8, 4, 4, 2), floats(1, 300, 8, 4, 4))


def chain():
    with torch.no_grad():
        nn.DilatedConvChain(768).eval()(features(1, 768, 38, 38).float())


def multibox():
    truth = torch.empty(PRIORS, 4), torch.empty(1, 8, 4), integers(1, 8), integers(1, PRIORS)
    return torch.stack(ops.multibox_losses(floats(1, PRIORS, 4), floats(1, PRIORS, 21), *truth))


def prepare():
    image = torch.empty(3, 375, 500, dtype=torch.uint8)
    return ops.prepare_images([image], [(300, 300)], mean=(0, 0, 0), std=(1, 1, 1), dtype=torch.bfloat16)


# A result that has a gradient is followed by its backward pass.
CALLS = {
    "`prepare_images`, to 300×300": prepare,
    "`conv_epilogue`, 512×38×38": lambda: ops.conv_epilogue(features(1, 512, 38, 38), floats(512), relu=True),
    "`conv_epilogue`, 128×150×150, pooled": lambda: ops.conv_epilogue(features(1, 128, 150, 150), relu=True, pool=True),
    "`upsample_concat`, 19×19 to 38×38": lambda: ops.upsample_concat(
        [features(1, 256, 38, 38), features(1, 512, 19, 19)]
    ),
    "`dilated_conv_chain` in inference, 768×38×38": chain,
    "`decode_boxes`, 8,732": lambda: ops.decode_boxes(
        torch.empty(1, PRIORS, 4), torch.empty(PRIORS, 4), integers(1, 2)
    ),
    "`multiclass_nms`, SSD: 8,732 × 20": lambda: suppress(PRIORS, 20, 200, top_k=400),
    "`multiclass_nms`, RPN: 1,000 × 5": lambda: suppress(1000, 5, 1000),
    "`multiclass_nms`, linear: 1,000 × 80": lambda: suppress(1000, 80, 100, method="linear"),
    "`nms`, 1,000": lambda: ops.nms(torch.empty(1000, 4), torch.empty(1000), 0.5),
    "`soft_nms`, 1,000": lambda: ops.soft_nms(torch.empty(1000, 4), torch.empty(1000), 0.3)[1],
    "`multiscale_roi_align`, 1,000 to 7×7": lambda: pool(1000, 7),
    "`multiscale_roi_align`, 10 to 14×14": lambda: pool(10, 14).detach(),
    "`deformable_attention`, 300 queries": attend,
    "`match_priors`, 8,732 × 8": lambda: ops.match_priors(
        torch.empty(PRIORS, 4), torch.empty(1, 8, 4), integers(1), positive_iou=0.5, negative_iou=0.5, force="bipartite"
    ),
    "`hard_negative_mask`, 8,732": lambda: ops.hard_negative_mask(torch.empty(1, PRIORS), integers(1, PRIORS)),
    "`multibox_losses`, 8,732 × 21": multibox,
    "`sigmoid_focal_loss`, 120,000 × 80": lambda: ops.sigmoid_focal_loss(
        floats(120_000, 80), integers(120_000), reduction="sum"
    ),
    "`box_iou`, 1,000 × 20": lambda: ops.box_iou(floats(1000, 4), floats(20, 4)),
    "`complete_box_iou_loss`, 512": lambda: ops.complete_box_iou_loss(floats(512, 4), torch.empty(512, 4)),
}


def describe(launches):
    counted = {launch: launches.count(launch) for launch in launches}
    return ", ".join(
        f"`{kernel.removesuffix('_kernel')}` {blocks:,} × {threads}{f' ({times} times)' if times > 1 else ''}"
        for (kernel, blocks, threads), times in counted.items()
    )


def table(emulator):
    lines = ["| Call | Forward: blocks × threads | Backward |", "|---|---|---|"]
    with emulator.multiprocessors(MULTIPROCESSORS), emulator.dry_run() as launches:
        for name, call in CALLS.items():
            launches.clear()
            result = call()
            count = len(launches)
            if result is not None and result.requires_grad:
                result.backward(torch.empty_like(result))
            lines.append(f"| {name} | {describe(launches[:count])} | {describe(launches[count:])} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with builds.using(module := builds.kernels("emulated")):
        PAGE.write_text(TABLE.sub(table(Emulator(module)), PAGE.read_text("utf-8")), "utf-8")
