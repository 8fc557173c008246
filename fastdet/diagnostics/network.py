"""A detector in miniature, for the checks of what several ops do together."""

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.devices import preferred_layout
from fastdet.nn import DilatedConvChain
from fastdet.nn.boxes import BoxCoder, Targets
from fastdet.nn.constant import Constant
from fastdet.nn.conv import ConvSequence, conv_block
from fastdet.nn.heads import BoxHead, MultiboxHead
from fastdet.nn.losses import multibox_loss
from fastdet.nn.priors import centred_boxes, tile_boxes

SIDE = 32
_WIDTH = 16


class Miniature(nn.Module):
    """An SSD with one level and a box head, for batches of `SIDE` pixels. It starts with the same weights each time."""

    coder = BoxCoder(0.1, 0.2)

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.stem = ConvSequence(*conv_block(3, _WIDTH, 3), nn.MaxPool2d(2))
            self.deeper = ConvSequence(*conv_block(_WIDTH, _WIDTH, 3, norm=True), nn.MaxPool2d(2)).eval()
            self.chain = DilatedConvChain(2 * _WIDTH)
            self.head = MultiboxHead([2 * _WIDTH], [1], 3)
            self.box_head = BoxHead(2 * _WIDTH, 3, 64, 3)
        self.priors = Constant(tile_boxes(torch.tensor(centred_boxes([(9, 9)], 1)), SIDE // 2, SIDE // 2, 2))

    def forward(self, batch: Tensor) -> list[Tensor]:
        """What the box head makes of the detections."""
        features = self._features(batch)
        deltas, logits = self.head([features])
        boxes, scores = self.coder.decode(deltas, self.priors.value), logits.float().softmax(-1)[..., 1:]
        found = ops.multiclass_nms(boxes, scores, score_threshold=0.01, iou_threshold=0.5, max_detections=16)[0]
        return list(self.box_head(ops.roi_align(features, list(found), 3, 0.5)))

    def step(self, batch: Tensor, targets: Targets, dtype: torch.dtype) -> Tensor:
        """How one step of fused SGD moves the weights, with the forward pass under autocast to `dtype`."""
        before = nn.utils.parameters_to_vector(self.parameters())
        with torch.autocast(batch.device.type, dtype, enabled=dtype.itemsize == 2):
            features = self._features(batch.contiguous(memory_format=preferred_layout(batch.device, dtype)))
            deltas, logits = self.head([features])
            losses = multibox_loss(deltas, logits, self.priors.value, targets, self.coder)
            logits = self.box_head(ops.roi_align(features, list(targets.boxes), 3, 0.5))[1]
            loss = losses["class"] + losses["box"] - logits.log_softmax(1)[:, 1].mean()
        loss.backward()
        torch.optim.SGD(self.parameters(), lr=1, fused=True).step()
        return nn.utils.parameters_to_vector(self.parameters()) - before

    def _features(self, batch: Tensor) -> Tensor:
        fine = self.stem(batch)
        return self.chain(ops.upsample_concat([fine, self.deeper(fine)]))
