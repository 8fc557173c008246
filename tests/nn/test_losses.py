from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection import _utils, ssd
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from fastdet import models
from fastdet.nn.boxes import BoxCoder, Targets
from fastdet.nn.losses import multibox_loss, sample
from fastdet.ops import BACKGROUND, IGNORED

CODER = BoxCoder(0.1, 0.2, limit_shrink=False)


@pytest.fixture(scope="module")
def priors():
    return models.create("ssd300", prior_sizes=(21, 45, 99, 153, 207, 261, 315), clip_priors=True).priors.value


def test_priors_can_equal_torchvisions(priors):
    ratios, scales = [[2], [2, 3], [2, 3], [2, 3], [2], [2]], [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
    generator = DefaultBoxGenerator(ratios, scales=scales, steps=[8, 16, 32, 64, 100, 300])
    maps = [torch.empty(1, 1, side, side) for side in (38, 19, 10, 5, 3, 1)]
    assert_close(priors, generator(ImageList(torch.empty(1, 3, 300, 300), [(300, 300)]), maps)[0], atol=1e-4, rtol=0)


def test_the_multibox_loss_and_its_gradients_equal_torchvisions(priors, backend):
    boxes = torch.tensor([[21.3, 30.1, 140.7, 201.2], [150.5, 41.9, 283.1, 122.3], [201.1, 221.3, 219.7, 246.2]])
    targets = [{"boxes": boxes, "labels": torch.tensor([0, 2, 1])}, {"boxes": boxes[2:], "labels": torch.tensor([2])}]
    deltas, logits = (torch.randn(2, len(priors), 4, requires_grad=True) for _ in range(2))
    inputs = (x.to(backend.device) for x in (deltas, logits, priors, Targets.pad(targets)))
    ours = multibox_loss(*inputs, CODER)
    theirs = ssd.SSD.compute_loss(
        SimpleNamespace(box_coder=_utils.BoxCoder((10.0, 10.0, 5.0, 5.0)), neg_to_pos_ratio=3),
        [{**target, "labels": target["labels"] + 1} for target in targets],
        {"bbox_regression": deltas, "cls_logits": logits},
        [priors] * 2,
        [_utils.SSDMatcher(0.5)(box_iou(target["boxes"], priors)) for target in targets],
    )
    assert_close([ours["box"].cpu(), ours["class"].cpu()], [theirs["bbox_regression"], theirs["classification"]])
    assert_close(*(torch.autograd.grad(sum(losses.values()), [deltas, logits]) for losses in (ours, theirs)))


def test_decoding_undoes_encoding_and_limits_the_scale():
    priors, boxes = torch.tensor([[10.0, 10, 30, 50]]), torch.tensor([[5.0, 20, 45, 40]])
    assert_close(CODER.decode(CODER.encode(boxes, priors), priors), boxes)
    extreme = torch.tensor([[0.0, 0, 99, -99]])
    assert_close(BoxCoder().decode(extreme, priors), torch.tensor([[-605, 29.68, 645, 30.32]]))
    assert CODER.decode(extreme, priors)[0, 3] == 30


@pytest.mark.parametrize(
    ("positives", "negatives", "drawn"),
    [(50, 50, (4, 12)), (1, 50, (1, 15)), (0, 50, (0, 16)), (50, 2, (4, 2)), (0, 0, (0, 0))],
)
def test_sampling_caps_positives_and_fills_up_with_background(positives, negatives, drawn):
    matches = torch.tensor([7] * positives + [BACKGROUND] * negatives + [IGNORED] * 30)[None]
    indices, sampled = sample(matches, torch.rand(matches.shape[1]), 16, positive_fraction=0.25)
    assert ((sampled == 7).sum(), (sampled == BACKGROUND).sum()) == drawn
    assert len(indices.unique()) == 16
    assert matches.gather(1, indices)[sampled != IGNORED].equal(sampled[sampled != IGNORED])
