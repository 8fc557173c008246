"""torchvision: suppression, pooling, overlaps and losses, as its detectors and their users call them."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from fastdet import ops
from fastdet.patching.changes import Change, Route, require_version


def _changes(torchvision: ModuleType) -> Iterator[Change]:
    require_version(torchvision, ">=0.25,<0.30")
    host = torchvision.ops
    yield Route(host, "nms", ops.nms)
    yield Route(host, "batched_nms", ops.batched_nms)
    yield Route(host, "roi_align", _roi_align)
    yield Route(host.poolers, "_multiscale_roi_align", _multiscale_roi_align)


def _roi_align(input: Tensor, boxes: Tensor | Sequence[Tensor], **sampling: Any) -> Tensor:
    return ops.roi_align(input, boxes, **sampling).contiguous()


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: list[Tensor], output_size: list[int], sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor:
    return NotImplemented


PARTS = {"torchvision": _changes}
