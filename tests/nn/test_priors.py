import pytest
import torch
from torchvision.ops import box_iou

from fastdet import models
from fastdet.data import open_dataset
from fastdet.errors import FastdetError
from fastdet.nn.priors import anchor_shapes, fit_sizes, tile_boxes

SIZES, STRIDES = (32.0, 64.0, 128.0), (4, 8, 16)


def fit(boxes, labels=None):
    return fit_sizes(SIZES, lambda sizes: anchor_shapes(sizes, [1]), STRIDES, boxes, labels)


def test_tiles_run_along_rows_with_a_cells_boxes_together():
    tiles = tile_boxes(torch.tensor([[0.0, 0, 1, 1], [0, 0, 2, 2]]), 2, 3, 10)
    assert tiles[[0, 1, 2, 6]].tolist() == [[0, 0, 1, 1], [0, 0, 2, 2], [10, 0, 11, 1], [0, 10, 1, 11]]


def test_sizes_move_to_the_boxes_and_ignore_unusable_ones():
    boxes = torch.tensor([[10.0, 10], [30, 30], [300, 300], [0, 5], [torch.nan, 5], [-3, -3]])
    assert fit(boxes) == pytest.approx((10, 30, 300), rel=0.2)


def test_labels_make_a_rare_class_count():
    boxes = torch.cat([torch.linspace(30, 150, 999), torch.tensor([8.0])])[:, None].repeat(1, 2)
    assert fit(boxes)[0] > 25
    assert fit(boxes, (torch.arange(1000) == 999).long())[0] < 11


@pytest.mark.parametrize("side", [1e-3, 1e6])
def test_absurd_boxes_still_give_rising_sizes(side):
    first, second, third = fit(torch.full((1, 2), side))
    assert 2 <= first < second < third <= 1e6


@pytest.mark.parametrize("boxes", [torch.zeros(0, 2), torch.zeros(3, 2), torch.ones(3, 4)])
def test_no_usable_boxes_is_an_error(boxes):
    with pytest.raises(FastdetError, match="box"):
        fit(boxes)


def test_fitted_priors_cover_the_platelets_that_the_papers_miss(shared_data):
    dataset = open_dataset(shared_data / "bccd", "train")
    boxes = (
        torch.cat([torch.as_tensor(record.boxes) for record in dataset.records]) * 300 / torch.tensor([640, 480] * 2)
    )
    labels = torch.cat([torch.as_tensor(record.labels) for record in dataset.records])
    platelets = boxes[labels == dataset.class_names.index("Platelets")]
    paper = models.create("afe-ssd300", fusion=False, mfem="none")
    fitted = paper.with_options(**paper.fit_priors(boxes[:, 2:] - boxes[:, :2], labels))
    before, after = ((box_iou(platelets, m.priors.value).amax(1) >= 0.5).float().mean() for m in (paper, fitted))
    assert before < 0.1 and after > 0.85
