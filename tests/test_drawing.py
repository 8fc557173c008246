import numpy as np
import pytest
import torch

from fastdet import drawing
from fastdet.drawing import draw_detections


def scattered(count, side, size=(480, 640)):
    generator = torch.Generator().manual_seed(count)
    corners = (torch.rand(count, 2, generator=generator) * (torch.tensor(size[::-1]) - side)).round()
    scores, labels = torch.rand(count, generator=generator) / 2 + 0.5, torch.arange(count) % 3
    return {"boxes": torch.cat([corners, corners + side], 1), "scores": scores, "labels": labels}


@pytest.fixture
def texts(monkeypatch):
    """Makes each label a block of one grey, and lists the text and area that each grey stands for."""

    def tag(text, size, colour):
        shape = original(text, size, colour).shape
        made.append((text, shape[0] * shape[1]))
        return np.full(shape, len(made), np.uint8)

    made, original = [], drawing._tag
    monkeypatch.setattr(drawing, "_tag", tag)
    return made


@pytest.mark.parametrize(("count", "side"), [(45, 60), (45, 10), (600, 8)])
def test_labels_are_whole_and_hide_little_of_any_box(texts, count, side):
    found = scattered(count, side)
    picture = draw_detections(torch.zeros(3, 480, 640, dtype=torch.uint8), found, ["car", "lorry", "pedestrian"])
    greys = picture[0] * (picture == picture[0]).all(0)
    areas = torch.bincount(greys.flatten(), minlength=len(texts) + 1)[1:].tolist()
    shown = {
        grey: area / whole
        for grey, ((text, whole), area) in enumerate(zip(texts, areas, strict=True), 1)
        if area and "×" not in text
    }
    assert len(shown) > 15 and set(shown.values()) == {1}
    for x1, y1, x2, y2 in found["boxes"].int().tolist():
        under = torch.bincount(greys[y1 : y2 + 1, x1 : x2 + 1].flatten(), minlength=256)
        assert under[list(shown)].max() <= 0.2 * (side + 1) ** 2
    assert (greys > 0).float().mean() < 0.15


@pytest.mark.parametrize(("count", "legend"), [(3, []), (90, ["a ×30", "b ×30", "c ×30"])])
def test_a_legend_appears_when_names_are_left_out(texts, count, legend):
    draw_detections(torch.zeros(3, 480, 640, dtype=torch.uint8), scattered(count, 30), ["a", "b", "c"])
    assert [text for text, _ in texts if "×" in text] == legend


@pytest.mark.parametrize("size", [(1, 1), (5, 300), (300, 5), (64, 64)])
def test_any_image_takes_boxes_at_its_edges_and_is_left_as_it_was(size):
    image, boxes = (
        torch.zeros(3, *size, dtype=torch.uint8),
        torch.tensor([[0, 0, *size[::-1]], [-5, -5, 0, 0], [900] * 4]),
    )
    found = {"boxes": boxes.float(), "scores": torch.ones(3), "labels": torch.tensor([0, 1, 2])}
    picture = draw_detections(image, found, ["", "a very long name " * 9, " "])
    assert picture.shape == image.shape and picture[:, -1, -1].any() and not image.any()


def test_eighty_classes_have_eighty_colours():
    assert len(set(map(drawing._colour, range(80)))) == 80
